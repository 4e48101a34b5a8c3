"""Runs the GPU kernels on the CPU, in Triton's interpreter."""

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from common.engines.torch.buffers import Gradients
from common.engines.torch.gpu_kernels import batch_norm, folding, stem, tuning
from common.engines.torch.model import ResNet
from common.model.resnet import Network, Stage

NETWORK = Network(5, (Stage(64, 2, 1), Stage(64, 1, 2)))  # every kind of block


def teach_bfloat16(monkeypatch):
    """The interpreter holds bf16 as integers, which it truncates to and multiplies as such."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def rounding_cast(builder, value, target):
        if target.scalar != tl.bfloat16:
            return cast(builder, widened(value), target)
        return TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def widening_dot(builder, a, b, *rest):
        return dot(builder, widened(a), widened(b), *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)


def use_tile(monkeypatch, index):
    """In place of timing them."""
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "choose", lambda _, tiles, launch: tiles[index % len(tiles)])


def use_few_programs(monkeypatch):
    """The interpreter takes long over each program, however small its block is."""
    use_tile(monkeypatch, 0)
    monkeypatch.setattr(batch_norm, "CHANNELS", tl.constexpr(64))
    monkeypatch.setattr(batch_norm, "_PARTIALS_AT_ONCE", tl.constexpr(4))
    monkeypatch.setattr(batch_norm, "_ROWS", tl.constexpr(256))
    monkeypatch.setattr(folding, "_DEPTH", tl.constexpr(64))
    monkeypatch.setattr(folding, "_BIAS_COLUMNS", tl.constexpr(64))
    monkeypatch.setattr(stem, "_ROWS", tl.constexpr(128))
    monkeypatch.setattr(stem, "_SQUARES", tl.constexpr(1024))


def scrambled_state(network):
    state, random = network.initial_state(0), np.random.default_rng(0)
    for unit in network.units:  # some scales are negative
        for part in ("weight", "bias", "running_mean"):
            state[f"{unit.norm}.{part}"] += random.standard_normal(unit.outputs, np.float32)
    return state


def group_batch(rank):
    """Images, and their features' gradient. The ranks' statistics differ."""
    torch.manual_seed(rank)
    images = torch.randint(128 << rank, (2, 17, 17, 3), dtype=torch.uint8)
    return images, torch.randn(2, NETWORK.features)


def through_trunk(kind, network, state, dtype, images, gradient, group=None):
    """All that a trunk computes: features, gradients, statistics, and features in evaluation."""
    model = ResNet(network, dtype, torch.device("cpu"))
    if dtype == torch.float64:
        model.double()
    model.bn_group = group
    model.load_state_dict({name: torch.tensor(state[name]) for name in network.tensors}, False)
    trunk, grads = kind(model), Gradients(dict(model.named_parameters()), accumulates=False)

    found = {"evaluation": trunk.forward(images, training=False)}
    found["features"] = trunk.forward(images, training=True)
    trunk.backward(gradient.to(dtype), grads, lambda: found.update(late=grads.rows.clone()))
    found |= {name: view for name, view in grads.views.items() if not name.startswith("fc.")}
    found |= {name: model.get_buffer(name) for name in network.bn_stats}
    return {name: value.double().numpy() for name, value in found.items()}
