"""Each engine is the other's check."""

from functools import partial

import numpy as np
import pytest
import scipy.special
from scipy.special import softmax

from common.distributed.cluster import Cluster
from common.engines.protocol import EngineConfig, Placement
from common.model.resnet import Network, Stage
from common.settings.schema import TrainSettings, UpdateSettings
from common.training.context import RunContext
from tests.support import SHALLOW, WIDE, make_engine, random_batch, relative_error

PLAIN_SGD = {"optimizer": "sgd", "mom": 0, "wd": 0}


def test_engines_agree_on_loss_and_gradients():
    results = []
    for name in ("mxnet", "torch"):
        engine = make_engine(name, **PLAIN_SGD)
        engine.train_step(*random_batch(0), lr=1)
        results.append((engine.take_totals(), engine.state()))
    (mxnet_totals, mxnet), (torch_totals, torch) = results
    assert mxnet_totals.loss == pytest.approx(torch_totals.loss, rel=1e-6)
    for name in SHALLOW.parameters:  # at rate 1, the last step is minus the gradient
        assert relative_error(mxnet[f"momentum/{name}"], torch[f"momentum/{name}"]) < 1e-4, name


def test_dense_only_descends_the_gradient_of_the_predictions(engine_name):
    engine = make_engine(engine_name, **PLAIN_SGD | {"dense_only": True, "label_smoothing": 0})
    images, labels = random_batch(0)
    before = engine.state(SHALLOW.tensors)
    probabilities = scipy.special.softmax(engine.logits(images), axis=1)
    engine.train_step(images, labels, lr=1)

    after = engine.state(SHALLOW.tensors)
    moved = {name for name in before if not np.array_equal(after[name], before[name])}
    assert moved == {"fc.weight", "fc.bias"}
    expected = (np.eye(SHALLOW.classes)[labels] - probabilities).mean(axis=0)
    assert relative_error(after["fc.bias"] - before["fc.bias"], expected) < 1e-4


@pytest.mark.parametrize(("optimizer", "lr"), [("lars", 2), ("adamw", 0.1)])
def test_state_of_one_engine_carries_on_in_the_other(optimizer, lr):
    settings = {"optimizer": optimizer, "adam_epsilon": 0.1, "clip_global_norm": 1.0}
    mxnet, torch = (make_engine(name, **settings) for name in ("mxnet", "torch"))
    mxnet.train_step(*random_batch(0), lr=lr)
    start = mxnet.state()
    torch.load_state(start)
    for step in (1, 2):
        for engine in (mxnet, torch):
            engine.train_step(*random_batch(step), lr=lr * step)
    found, expected = mxnet.state(), torch.state()
    assert found.keys() == expected.keys()
    for name in SHALLOW.tensors:
        if "running_var" in name:  # MXNet's CPU kernel leaves out n / (n - 1), with n >= 128 here
            assert relative_error(found[name], expected[name]) < 1 / 127
        else:
            assert relative_error(found[name] - start[name], expected[name] - start[name]) < 1e-3


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_loss_is_smoothed_cross_entropy_and_ignores_padding(engine_name, loss):
    engine = make_engine(engine_name, loss=loss, label_smoothing=0.1, **PLAIN_SGD)
    bias = np.float32([2, -1, 0.5, 0, 3])
    engine.load_state({"fc.weight": np.zeros((5, SHALLOW.features), "f4"), "fc.bias": bias})
    labels = np.array([0, 1, 1, 4, 2, -1, -1, -1])
    engine.train_step(random_batch(0)[0], labels, lr=1)
    targets = 0.9 * np.eye(5)[labels[:5]] + 0.1 / 5
    chances = softmax(bias) if loss == "softmax" else np.exp(bias) / (np.exp(bias) + 4)
    losses = -targets * np.log(chances) - (loss == "sigmoid") * (1 - targets) * np.log(1 - chances)
    totals = engine.take_totals()
    assert totals.samples == 5
    assert totals.loss == pytest.approx(losses.sum(), rel=1e-6)
    gradient = (chances - targets).sum(axis=0) / len(labels)
    np.testing.assert_allclose(bias - engine.state()["fc.bias"], gradient, atol=1e-6)


def test_predictions_follow_every_change_of_state(engine_name):
    engine, (images, labels) = make_engine(engine_name), random_batch(0)
    for change in (
        lambda: engine.train_step(images, labels, lr=10),
        lambda: engine.load_state({"bn1.running_mean": np.ones(8, "f4")}),
    ):
        engine.logits(images)
        change()
        fresh = make_engine(engine_name)
        fresh.load_state(engine.state())
        assert relative_error(engine.logits(images), fresh.logits(images)) < 1e-6


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("mxnet", "float16", 0.05), ("torch", "float16", 0.1), ("torch", "bfloat16", 0.3)],
)
def test_half_precision_stays_near_fp32(name, dtype, tolerance):
    steps = []
    for each in ("float32", dtype):
        engine = make_engine(name, dtype=each)
        engine.train_step(*random_batch(0), lr=1)
        state = engine.state()
        steps.append(np.concatenate([state[f"momentum/{n}"].ravel() for n in SHALLOW.parameters]))
    assert 0 < relative_error(*steps) < tolerance


def test_overflowed_step_leaves_statistics_alone_too(engine_name):
    engine = make_engine(engine_name, dtype="float16")
    engine.train_step(*random_batch(0), lr=1)
    engine.load_state({"loss_scale": np.float32([2**24]), "steps_since_overflow": np.float32([0])})
    engine.take_totals()
    before = engine.state()
    engine.train_step(*random_batch(1), lr=2)
    changed = [name for name, value in engine.state().items() if (value != before[name]).any()]
    assert changed == ["loss_scale"]
    totals = engine.take_totals()
    assert (totals.loss, totals.samples, totals.skipped_steps) == (0, 0, 1)


def test_accumulation_applies_the_mean_gradient(engine_name):
    start, steps = SHALLOW.initial_state(0), []
    for seed in (0, 1):
        engine = make_engine(engine_name, **PLAIN_SGD)
        engine.train_step(*random_batch(seed), lr=1)
        steps.append(engine.state())
    engine = make_engine(engine_name, accumulate=2, **PLAIN_SGD)
    for _ in range(2):  # the second round must not see the first one's gradients
        engine.load_state(start)
        engine.accumulate(*random_batch(0))
        engine.train_step(*random_batch(1), lr=1)
    assert engine.take_totals().samples == 32
    for name, found in engine.state([f"momentum/{n}" for n in SHALLOW.parameters]).items():
        assert relative_error(found, (steps[0][name] + steps[1][name]) / 2) < 1e-5, name


def test_updating_bn_statistics_moves_them_as_a_step_does_and_nothing_else(cpu_path):
    network = WIDE if cpu_path.wide else SHALLOW
    stepped, updated = (
        make_engine(cpu_path.engine, network, fused=cpu_path.wide, accumulate=2) for _ in range(2)
    )
    stepped.accumulate(*random_batch(0))
    updated.update_bn_stats(random_batch(0)[0])
    np.testing.assert_equal(updated.state(), stepped.state())

    stepped = make_engine(cpu_path.engine, network, fused=cpu_path.wide, accumulate=2)
    for engine in (stepped, updated):
        engine.train_step(*random_batch(1), lr=1)
    np.testing.assert_equal(updated.state(network.parameters), stepped.state(network.parameters))


def test_warm_up_leaves_no_trace(engine_name):
    settings = TrainSettings(
        data_train="x", data_val="x", engine=engine_name, device="cpu", dtype="float32",
        global_batch_size=8, image_shape="32",
    )  # fmt: skip
    warmed, cold = make_engine(engine_name), make_engine(engine_name)
    context = RunContext.check(settings, Cluster(), [])
    context.warm_up(warmed, context.start_decoder(), context.start_decoder(), [16, 32])
    for engine in (warmed, cold):
        engine.train_step(*random_batch(0), lr=1)
    assert warmed.take_totals() == cold.take_totals()
    np.testing.assert_equal(warmed.state(), cold.state())


def test_gpu_symbol_is_fp16_and_transposes_only_its_pixels():
    from common.engines.mxnet.symbol import SymbolBuilder

    network = Network(1000)
    symbol = SymbolBuilder(network, "float16", on_gpu=True).loss(UpdateSettings(), 4)
    inputs = {"images": (4, 224, 224, 3), "labels": (4,), "loss_scale": (1,)}
    inputs |= dict.fromkeys(("pixel_mean", "pixel_std"), (1, 1, 1, 3))
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(**inputs)[0], strict=True))
    types, outputs, _ = symbol.infer_type()
    types = dict(zip(symbol.list_arguments(), types, strict=True))
    assert outputs == [np.float32, np.float32]
    assert symbol.tojson().count('"op": "transpose"') == 1
    for name, shape in network.parameters.items():
        assert shapes[name] == shape
        assert types[name] == (np.float16 if len(shape) > 1 else np.float32)


@pytest.mark.slow
def test_compiled_step_has_no_graph_break_and_is_the_eager_step(monkeypatch):
    import torch

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    compiled, eager = make_engine("torch", compile=True), make_engine("torch")
    for engine in (compiled, eager):
        engine.train_step(*random_batch(0), lr=1)
    assert "compiled" in compiled.description  # with fullgraph, under which a break raises
    found = compiled.state()
    for name, expected in eager.state().items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("optimizer", "loss"), [("lars", "softmax"), ("muon", "sigmoid")])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_torch_step_never_reads_the_device(dtype, optimizer, loss):
    """As a CUDA graph requires. Tensors on the meta device hold no values, so a read raises."""
    import torch

    from common.engines.torch import model, step, trunk
    from common.engines.torch.optimizer import Optimizer

    update = UpdateSettings(optimizer=optimizer, loss=loss, clip_global_norm=1.0)
    meta = torch.device("meta")
    config = EngineConfig(
        SHALLOW, 32, 8, Placement("torch", 0, "test", dtype, 1), Cluster(), update
    )
    resnet = model.ResNet(SHALLOW, getattr(torch, dtype), meta)
    rule, forward_passes = Optimizer(update, dict(resnet.named_parameters())), []
    run = step.Step(config, resnet, trunk.PlainTrunk(resnet), rule)
    images, labels = (torch.tensor(part, device=meta) for part in random_batch(0))
    run.train(images, labels, torch.ones(1, device=meta), lambda: forward_passes.append(1))
    assert forward_passes == [1]
    with pytest.raises(RuntimeError, match="meta"):
        run.totals[0].item()


def test_smaller_images_train_as_in_an_engine_made_for_them(engine_name):
    large, small = make_engine(engine_name, size=48), make_engine(engine_name, size=32)
    large.train_step(*random_batch(0, size=48), lr=1)
    small.load_state(large.state())
    for engine in (large, small):
        engine.train_step(*random_batch(1), lr=1)
    np.testing.assert_equal(large.state(), small.state())


def test_a_strided_convolution_of_one_pixel_moves_only_its_central_weights():
    network = Network(5, (Stage(8, 1, 1), Stage(8, 1, 2), Stage(8, 1, 2), Stage(512, 1, 2)))
    engine = make_engine("torch", network, 64, 16, "bfloat16", optimizer="sgd", wd=0)
    for step in range(3):
        engine.train_step(*random_batch(step, 64, 16), lr=0.01)
    moved = engine.state()["momentum/layer4.0.conv2.weight"].any(axis=(0, 1))
    assert moved.tolist() == [[False] * 3, [False, True, False], [False] * 3]
