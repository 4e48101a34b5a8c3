"""The open division's fast recipe, and each of its parts."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.checkpoint.format import list_checkpoints, load_checkpoint
from common.model.resnet import Network
from common.settings.presets import FAST_RECIPE
from common.settings.saved import to_toml
from common.training.growth import GrowingEngine, can_stay_shallow
from tests.support import (
    SHALLOW,
    make_engine,
    parse,
    plan,
    random_batch,
    relative_error,
    schedule_of,
    shallow_run,
    summary,
    values,
    write,
)

DATA = ("--data-train=/t", "--data-val=/v")


def test_the_recipe_goes_over_a_config_and_under_flags(tmp_path):
    settings = parse("--config=imagenette", "--recipe=fast", "--wd=0.5", *DATA)
    assert {name: getattr(settings, name) for name in FAST_RECIPE} == FAST_RECIPE | {"wd": 0.5}
    assert settings.image_size == 64
    saved = write(tmp_path / "config.toml", to_toml(settings))
    assert parse(f"--config={saved}") == parse(f"--config={saved}", "--recipe=fast") == settings
    assert parse(f"--config={saved}", "--recipe=closed").optimizer == "lars"
    assert parse("--config=imagenet-8xh100", "--recipe=closed", *DATA).lr == 11
    assert parse("--config=demo", "--recipe=fast").min_random_area == 0.7


def test_mxnet_refuses_muon_by_name(tiny, tmp_path):
    done = shallow_run(tiny, tmp_path, "--recipe=fast", "--engine=mxnet")
    assert done.returncode == 2 and "Muon" in done.stderr


def test_the_shallow_network_computes_what_the_whole_one_does(engine_name):
    start, first = SHALLOW.initial_state(0, zero_gamma=True), SHALLOW.truncated(1)
    shallow, whole, plain = (make_engine(engine_name, net) for net in (first, SHALLOW, SHALLOW))
    growing = GrowingEngine(shallow, whole, shallow_steps=2)
    growing.load_state(start)
    for step in range(3):
        assert can_stay_shallow(SHALLOW, growing.state())
        growing.train_step(*random_batch(step), lr=1)
        plain.load_state(growing.state())
        images = random_batch(9)[0]
        assert relative_error(growing.logits(images), plain.logits(images)) < 1e-5
    assert not can_stay_shallow(SHALLOW, growing.state())
    assert growing.take_totals().samples == 24


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("flags", "ranks", "stop"),
    [
        (["--engine=torch"], 2, 1),
        (["--engine=torch"], 1, 8),
        (["--engine=mxnet", "--optimizer=lars"], 2, 4),
    ],
)
def test_resuming_is_bit_identical_while_shallow_and_after(tiny, tmp_path, flags, ranks, stop):
    flags = [*flags, "--recipe=fast", "--seed=3", "--image-shape=64", "--shallow-share=0.7"]
    flags += ["--num-classes=3", "--tensorboard=false", "--resume"]
    for name, faults, status in (("whole", "", 0), ("cut", f"0:{stop}:term", 75), ("cut", "", 0)):
        done = shallow_run(tiny, tmp_path / name, *flags, faults=faults, ranks=ranks, wide=True)
        assert done.returncode == status, done.stdout + done.stderr
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut"))
    np.testing.assert_equal(resumed, whole)
    assert whole["layer1.1.bn3.weight"].any()
    assert values(tmp_path / "whole")["submission_division"] == "open"
    assert summary(tmp_path / "cut")["resumed"]


@pytest.mark.parametrize(("gpus", "batch"), [(1, 2048), (6, 2052), (8, 2048), (24, 2040)])
def test_imagenet_fast_keeps_its_batch_and_its_budget(gpus, batch):
    found = plan("imagenet-fast", gpus)
    assert (found["global_batch_size"], found["training_sides"]) == (batch, [88, 120, 144, 176])
    assert 350 < found["pflop"] <= 400
    assert found["images_per_second_per_device"] == pytest.approx(36 * 1281167 / gpus / 300, 0.01)


def test_mosaics_start():
    state = Network(1000).initial_state(0, init="mosaic")
    scales = np.concatenate([state[f"{unit.norm}.weight"] for unit in Network(1000).units])
    assert np.quantile(scales, [0, 0.25, 0.5, 1]) == pytest.approx([0, 0.25, 0.5, 1], abs=0.02)
    assert state["fc.weight"].std() == pytest.approx((2 / 2048) ** 0.5, rel=0.01)


def test_the_average_has_its_half_life_and_swaps_without_a_trace():
    engine = make_engine("torch", dtype="bfloat16", average_half_life=10)
    schedule = schedule_of("--average-half-life=10", samples=1)
    start = engine.state()
    engine.train_step(*random_batch(0), lr=5)
    for step in range(1, 11):
        engine.update_average(schedule.average_weight(step))
    trained, images = engine.state(), random_batch(1)[0]

    halfway = {name: (start[name] + trained[name]) / 2 for name in SHALLOW.parameters}
    plain = make_engine("torch", dtype="bfloat16")
    plain.load_state({name: trained[name] for name in SHALLOW.bn_stats} | halfway)
    engine.swap_average()
    assert relative_error(engine.logits(images), plain.logits(images)) < 1e-3
    engine.swap_average()
    np.testing.assert_equal(engine.state(), trained)


@pytest.mark.mpi
def test_the_published_recipe_resumes_exactly_and_saves_its_average(tiny, tmp_path):
    flags = [
        "--config=imagenet-fast",
        "--image-shape=64",
        "--num-classes=3",
        "--seed=3",
        "--resume",
    ]
    flags += ["--average-half-life=5", "--accuracy-threshold=none", "--eval-from=2", "--lr=0.05"]
    for name, faults, status in (("whole", "", 0), ("cut", "0:4:term", 75), ("cut", "", 0)):
        done = shallow_run(tiny, tmp_path / name, *flags, faults=faults, ranks=2)
        assert done.returncode == status, done.stdout + done.stderr
    assert "stay on the device" in done.stdout
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut"))
    np.testing.assert_equal(resumed, whole)

    saved = load_checkpoint(list_checkpoints(tmp_path / "whole/checkpoints")[-1]).state
    assert (whole["fc.weight"] == saved["average/fc.weight"]).all()
    assert (whole["fc.weight"] != saved["fc.weight"]).any()
