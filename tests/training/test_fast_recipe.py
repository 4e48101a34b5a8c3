"""The open division's fast recipe, and each of its parts."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.settings.presets import FAST_RECIPE
from common.settings.saved import to_toml
from common.training.growth import GrowingEngine, can_stay_shallow
from tests.support import (
    SHALLOW,
    make_engine,
    parse,
    random_batch,
    relative_error,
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
