"""The GPU kernels in Triton's interpreter, against autograd in float64."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from common.checkpoint.weights import load_weights
from common.engines.protocol import Placement
from common.engines.selftest.step_trial import StepTrial
from common.engines.torch import engine as torch_engine
from common.engines.torch.gpu_kernels import gemm, tuning, wgrad
from common.engines.torch.gpu_kernels.batch_norm import BatchNorm
from common.engines.torch.gpu_kernels.folding import FoldedConv
from common.engines.torch.gpu_kernels.trunk import GpuTrunk
from common.engines.torch.trunk import PlainTrunk
from common.model.resnet import BN_EPSILON, Network, Stage
from common.settings.schema import UpdateSettings
from tests.interpreter import (
    NETWORK,
    group_batch,
    scrambled_state,
    teach_bfloat16,
    through_trunk,
    use_few_programs,
    use_tile,
)
from tests.support import launch, make_engine, picture, random_batch, relative_error

pytestmark = pytest.mark.slow

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def each_tile(tiles):
    """In fp32, which shows the smallest fault. Rounding is alike in every tile."""
    cases = [(index, torch.float32) for index in range(len(tiles))]
    cases += [(0, torch.float16), (1, torch.bfloat16)]
    return pytest.mark.parametrize(("tile", "dtype"), cases, ids=str)


@pytest.fixture(autouse=True)
def seeded_and_with_bfloat16(monkeypatch):
    teach_bfloat16(monkeypatch)
    torch.manual_seed(0)


def assert_close(found, expected, dtype):
    error = relative_error(found.double().numpy(), expected.detach().numpy())
    assert error < TOLERANCES[dtype]


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def random_norm(width):
    """Some of its scales are negative."""
    weight, bias = torch.randn(2, width)
    statistics = torch.zeros(width), torch.ones(width)
    return BatchNorm(weight, bias, *statistics, torch.empty(8, width), None)


def normalize(z, weight, bias):
    flat = functional.batch_norm(z.flatten(0, 2), None, None, weight, bias, True, eps=BN_EPSILON)
    return flat.view_as(z)


@each_tile(wgrad.TILES)
def test_wgrad(tile, dtype, monkeypatch):
    use_tile(monkeypatch, tile)
    monkeypatch.setattr(wgrad, "multiprocessors", lambda _: 8)  # so that every tile splits
    gradient, x = torch.randn(2, 3, 7, 7, 256).to(dtype)
    (weight,) = leaves(torch.randn(256, 256))
    (x.double() @ weight.T).backward(gradient.double())

    assert_close(wgrad.wgrad(gradient, x), weight.grad, torch.float32)
    flat = x.double().flatten(0, 2)
    with_ones = functional.pad(flat, (0, wgrad.MARGIN.value), value=1)
    assert_close(wgrad.wgrad(x, margin=True), flat.T @ with_ones, torch.float32)


@each_tile(gemm.TILES)
def test_fprop_and_its_statistics(tile, dtype, monkeypatch):
    use_tile(monkeypatch, tile)
    x, weight = torch.randn(3, 7, 7, 128).to(dtype), torch.randn(256, 128).to(dtype)
    z, partials = gemm.fprop_with_sums(x, weight)

    expected = x.double() @ weight.double().T
    assert_close(z, expected, dtype)
    assert_close(partials[0].sum(1), expected.sum((0, 1, 2)), dtype)
    assert_close(partials[1].sum(1), expected.square().sum((0, 1, 2)), dtype)


@each_tile(gemm.TILES)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_block_boundary_and_its_gates(stride, tile, dtype, monkeypatch):
    """A block ends with either kind of shortcut, and the next reads it with either stride."""
    use_tile(monkeypatch, tile)
    x, other_x = torch.randn(2, 3, 7, 7, 128).to(dtype)
    weight, other_weight = (torch.randn(2, 256, 128) / 10).to(dtype)
    bias, other_bias = torch.randn(2, 256)
    shortcut = added = torch.randn(3, 7, 7, 256).to(dtype)
    if stride == 2:
        shortcut = gemm.Affine(other_x, other_weight, other_bias)
        added = other_x.double() @ other_weight.double().T + other_bias
    next_weight = torch.randn(128, 256).to(dtype)
    gradient = torch.randn(3, 7, 7, 128).to(dtype)
    residual = torch.randn(3, 7, 7, 256).to(dtype)[:, ::stride, ::stride].contiguous()

    gates = torch.empty(3, 7, 7, 32, dtype=torch.uint8)
    y = gemm.fprop_relu(gemm.Affine(x, weight, bias), shortcut, gates)
    dx = gemm.dgrad_residual(gradient, next_weight, residual, stride, gates)

    (before,) = leaves(x.double() @ weight.double().T + bias + added)
    after = before.relu()
    outputs = [after @ next_weight.double().T, after[:, ::stride, ::stride]]
    torch.autograd.backward(outputs, [gradient.double(), residual.double()])
    assert_close(y, after, dtype)
    assert_close(dx, before.grad, dtype)


@each_tile(gemm.TILES)
def test_a_norm_then_a_folded_convolution(tile, dtype, monkeypatch):
    use_few_programs(monkeypatch)
    use_tile(monkeypatch, tile)
    z, weight = (torch.randn(3, 7, 7, 128) + 2).to(dtype), (torch.randn(128, 128) / 10).to(dtype)
    gradient = torch.randn(3, 7, 7, 128).to(dtype)
    first, last = random_norm(128), random_norm(128)

    first.finalize(first.partial_sums(z), 3 * 7 * 7)
    folded = FoldedConv(first.activate(z), weight, last, training=True)
    y = gemm.fprop_relu(folded.affine)
    weight_grad, dx, partials = folded.backward(gradient, z, first.factors)
    found = [first.backward(z, dx, partials), weight_grad, *first.gradients, *last.gradients]

    inputs = leaves(z, weight, first.weight, first.bias, last.weight, last.bias)
    expected = normalize(normalize(inputs[0], *inputs[2:4]).relu() @ inputs[1].T, *inputs[4:])
    expected.backward(gradient.double())
    assert_close(y, expected.relu(), dtype)
    for value, leaf in zip(found, inputs, strict=True):
        assert_close(value, leaf.grad, dtype)


def test_small_fp16_gradients_keep_the_norms_feedback(monkeypatch):
    """The gradient of x is orthogonal to x's own scale, unless the feedback has underflowed."""
    use_few_programs(monkeypatch)
    x, weight = torch.randn(4, 32, 32, 64).half(), (torch.randn(64, 64) / 8).half()
    gradient = (torch.randn(4, 32, 32, 64) * 1e-5).half()
    folded = FoldedConv(x, weight, random_norm(64), training=True)
    _, dx, _ = folded.backward(gradient)

    products = (dx.double() * x).sum((0, 1, 2))
    assert products.sum().abs() < 0.02 * products.norm()


def test_rounded_weights_put_no_drift_into_the_gradient(monkeypatch):
    """A norm ignores a shift of its input, so dx sums to zero, even if all of g points one way."""
    use_few_programs(monkeypatch)
    x, weight = torch.rand(4, 32, 32, 64).bfloat16(), (torch.randn(64, 64) / 8).bfloat16()
    gradient = (torch.randn(4, 32, 32, 64) + 4 * x).bfloat16()
    _, dx, _ = FoldedConv(x, weight, random_norm(64), training=True).backward(gradient)

    rounding_noise = 2**-9 * dx.double().norm()
    assert dx.double().sum((0, 1, 2)).norm() < 2 * rounding_noise


def assert_trunk_is_plain(network, state, dtype, images):
    """In 16 bits, rounding flips ReLUs. So the yardstick is the plain trunk's own error there."""
    matrices = {name: torch.tensor(value) for name, value in state.items() if value.ndim > 1}
    state = state | {name: value.to(dtype).float().numpy() for name, value in matrices.items()}
    batch = images, torch.randn(len(images), network.features)
    expected = through_trunk(PlainTrunk, network, state, torch.float64, *batch)
    plain = through_trunk(PlainTrunk, network, state, dtype, *batch)
    found = through_trunk(GpuTrunk, network, state, dtype, *batch)
    errors = {name: relative_error(plain[name], value) for name, value in expected.items()}
    gradients = [name for name in expected if name in network.parameters or name == "late"]
    usual = np.median([errors[name] for name in gradients])
    for name, value in expected.items():
        allowed = 3 * errors[name] + TOLERANCES[dtype]
        if name in gradients:
            allowed = max(allowed, 3 * usual + TOLERANCES[dtype])
        assert relative_error(found[name], value) < allowed, name


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(16, torch.float32), (19, torch.float32), (21, torch.float16), (23, torch.bfloat16)],
    ids=str,
)
def test_the_trunk_is_the_plain_one(size, dtype, monkeypatch):
    use_tile(monkeypatch, 0)
    if size != 19:  # once with the blocks that a GPU gets
        use_few_programs(monkeypatch)
    images = torch.randint(256, (3, size, size, 3), dtype=torch.uint8)
    assert_trunk_is_plain(NETWORK, scrambled_state(NETWORK), dtype, images)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_trained_weights_whose_variances_could_cancel(dtype, monkeypatch):
    use_few_programs(monkeypatch)
    state = load_weights(Path(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))).state
    network = Network(1000, (Stage(64, 3, 1), Stage(128, 2, 2)))
    state |= {"fc.weight": np.zeros((1000, network.features), np.float32)}
    images = torch.tensor(np.stack([picture(seed, 45, 45) for seed in range(3)]))
    assert_trunk_is_plain(network, state, dtype, images)


def test_a_mean_far_above_the_spread_leaves_the_variance_right(monkeypatch):
    use_few_programs(monkeypatch)
    x, weight = (torch.randn(4, 16, 16, 64) + 30).half(), torch.rand(64, 64).half() / 8
    direct, folded = random_norm(64), random_norm(64)
    direct.finalize(direct.partial_sums(x), 4 * 16 * 16)
    FoldedConv(x, weight, folded, training=True)

    for norm, z in ((direct, x.double()), (folded, x.double() @ weight.double().T)):
        variance = (norm.running_var - 0.9) / 0.1
        assert relative_error(variance.numpy(), z.var((0, 1, 2)).numpy()) < 5e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 2e-2)])
def test_twenty_steps_follow_the_plain_losses(dtype, tolerance, monkeypatch):
    use_few_programs(monkeypatch)
    network = Network(5, (Stage(64, 1, 1),))

    def losses(dtype):
        engine = make_engine("torch", network, batch=6, size=16, dtype=dtype)
        for step in range(20):
            engine.train_step(*random_batch(step % 2, 6, 16), lr=2.0)
            totals = engine.take_totals()
            yield totals.loss / totals.samples

    plain = list(losses("float32"))
    monkeypatch.setattr(torch_engine, "choose_trunk", lambda config, model: GpuTrunk(model))
    assert plain[-1] < 0.8 * plain[0]
    assert list(losses(dtype)) == pytest.approx(plain, rel=tolerance)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernels_pass_the_self_test_with_room_to_spare(dtype, monkeypatch):
    def choose_trunk(config, model):
        return GpuTrunk(model) if config.placement.fused else PlainTrunk(model)

    use_few_programs(monkeypatch)
    monkeypatch.setattr(torch_engine, "choose_trunk", choose_trunk)
    placement = Placement("torch", None, "interpreter", dtype, 2, fused=True)
    trial = StepTrial(placement, NETWORK, 32, (24,), 24, UpdateSettings(wd=0))
    assert all(error < 0.6 * allowed for _, error, allowed in trial.compare().errors)


@pytest.mark.mpi
def test_a_bn_group_is_one_batch(tmp_path):
    done = launch("-m", "tests.ranks", "fused_group", "torch", tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    ranks = [np.load(tmp_path / f"group{rank}.npz") for rank in (0, 1)]

    batch = [torch.cat(halves) for halves in zip(*map(group_batch, (0, 1)), strict=True)]
    expected = through_trunk(PlainTrunk, NETWORK, scrambled_state(NETWORK), torch.float64, *batch)
    for name, value in expected.items():
        parts = [rank[name] for rank in ranks]
        found = np.concatenate(parts) if name in ("features", "evaluation") else sum(parts)
        assert relative_error(found / (2 if "running" in name else 1), value) < 1e-4, name


def test_no_kernel_spills_or_does_without_tensor_cores(tmp_path):
    """On an H100. Each further GPU and type takes minutes, so they are left to the benchmark."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    words = ["-m", "benchmarks.kernel_resources", 90, "--dtypes", "float16"]
    done = launch(*words, env=env, timeout=600)  # it can take 4 minutes on a busy 2 GHz core
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("_wgrad") > len(wgrad.TILES)


def test_tuning_takes_the_fastest_tile_that_fits_and_does_not_spill(monkeypatch):
    too_big, spills, slow, fast, _ = tiles = list(gemm.TILES)
    milliseconds, timed = {spills: 1, fast: 2}, []

    def launch(tile, compile_only=False):
        if tile == too_big and not compile_only:
            raise OutOfResources(2, 1, "shared memory")
        return SimpleNamespace(n_spills=tile == spills, tile=tile), {}

    def do_bench(launch, **_):
        timed.append(launch()[0].tile)
        return milliseconds.get(timed[-1], 3)

    monkeypatch.setattr(tuning, "do_bench", do_bench)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    assert [tuning.choose(("problem",), tiles, launch) for _ in range(2)] == [fast, fast]
    assert timed.count(slow) == 1  # the second answer came from the cache
