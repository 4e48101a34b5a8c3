"""Flags, config files and the choice of engine."""

import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cluster import Cluster
from common.config import MachineSettings, TrainSettings
from common.engines.choice import Machine, place
from common.errors import InputError
from common.flags import Parser, resolve, to_toml
from common.gpus import Gpu
from common.options import flag
from tests.support import rn50, write

A100, H100, V100 = Gpu("A100", (8, 0)), Gpu("H100", (9, 0)), Gpu("V100", (7, 0))
EVERYTHING = {"mxnet", "mxnet-cuda", "horovod", "torch"}


def parse(*words):
    parser = Parser("train", "")
    parser.add_settings(TrainSettings, presets=True)
    return resolve(TrainSettings, parser.parse(list(map(str, words))))


def test_flags_go_on_top_of_the_preset():
    settings = parse("--config", "demo", "--batch-size=5", "--accuracy-threshold", "none")
    assert (settings.image_size, settings.rank_batch_size(3)) == (32, 5)
    assert settings.accuracy_threshold is None
    assert parse("--config", "demo").rank_batch_size(2) == 64


def test_a_config_file_as_people_save_it(tmp_path):
    text = (
        '\ufeffData-Train = "t"\r\n\r\ndata_val = "/v"\r\nimage_shape = [4, 64, 64]\r\nLR = 3\r\n'
    )
    settings = parse("--config", write(tmp_path / "run.toml", text + 'optimizer = "SGD"'))
    assert (settings.data_train, str(settings.data_val)) == (tmp_path / "t", "/v")
    assert (settings.image_size, settings.lr, settings.optimizer) == (64, 3.0, "sgd")


def test_saved_settings_come_back_the_same(tmp_path):
    words = [
        "--batch-size",
        7,
        "--lr-step-epochs",
        "2,3",
        "--compile",
        "--submission-org",
        'a "b"\n',
    ]
    settings = parse("--config", "demo", *words)
    assert parse("--config", write(tmp_path / "run.toml", to_toml(settings))) == settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num-epoch 3", "unknown setting --num-epoch; did you mean --num-epochs"),
        ("--lr nan", "--lr must be a finite number"),
        ("--lr 0", "--lr must be above 0"),
        ("--batch-size 1.5", "--batch-size must be a whole number"),
        ("--accuracy-threshold 75.9", "must be at most 1"),
        ("--engine jax", "must be one of mxnet, torch"),
        ("--image-shape 3,32,64", "must be square"),
        ("--warmup-epochs 9", "exceeds --num-epochs"),
        ("--batch-size 4 --global-batch-size 8", "either"),
        ("--lr-step-epochs cosine", "must be pow2"),
        ("--config dmeo", "neither a file nor a preset"),
    ],
)
def test_bad_flags_are_named(words, message):
    with pytest.raises(InputError, match=message):
        parse("--config", "demo", *words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("warmup_epoch = 1", "unknown setting warmup_epoch; did you mean warmup_epochs"),
        ("num_epochs = true", "num_epochs must be a whole number"),
        ("[train]\nlr = 1", "top level"),
        ("lr = ", "not valid TOML"),
        ("lr = 1\nLR = 2", "given twice"),
    ],
)
def test_bad_config_files_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"run\.toml.*{message}"):
        parse("--config", write(tmp_path / "run.toml", text))


@given(st.sampled_from(dataclasses.fields(TrainSettings)), st.text() | st.floats().map(str))
def test_any_value_is_taken_or_refused_in_one_line(field, text):
    try:
        assert isinstance(parse("--config", "demo", f"{flag(field.name)}={text}"), TrainSettings)
    except InputError as error:
        assert "\n" not in str(error)


def placed(gpu, packages=EVERYTHING, **settings):
    machine = Machine(0 if gpu else None, gpu, packages, cores=4, cpu_bfloat16=True)
    placement = place(MachineSettings(**settings), machine, Cluster())
    return placement.engine, placement.device, placement.dtype, placement.fused


def test_the_engine_suits_the_device():
    assert placed(None) == ("mxnet", "cpu", "float32", False)
    assert placed(A100) == placed(Gpu("L40S", (8, 9))) == ("mxnet", "gpu", "float16", False)
    assert placed(H100) == ("torch", "gpu", "bfloat16", True)
    assert placed(V100, {"mxnet", "torch"}) == ("torch", "gpu", "float16", False)
    assert placed(None, {"torch"}) == ("torch", "cpu", "bfloat16", False)


def test_an_impossible_choice_names_the_way_out():
    with pytest.raises(InputError, match=r"no code for the H100 \(sm_90\).*--engine torch"):
        placed(H100, engine="mxnet")
    with pytest.raises(InputError, match=r"\[mxnet\] extra.*\[torch\] extra"):
        placed(None, set())
    with pytest.raises(InputError, match="shows no GPU"):
        Machine.probe(MachineSettings(device="gpu"), Cluster())


def test_a_terminal_that_knows_only_ascii_gets_escapes():
    flags = "--config=demo", "--submission-org=Zoë", "--dry-run"
    done = rn50("train", *flags, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"Zo\xeb" in done.stdout
