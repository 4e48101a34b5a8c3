"""Flags and config files."""

import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.settings.fields import flag
from common.settings.saved import to_toml
from common.settings.schema import TrainSettings
from tests.support import parse, rn50, write


def test_flags_go_on_top_of_the_preset():
    settings = parse("--config", "demo", "--batch-size=5", "--accuracy-threshold", "none")
    assert (settings.image_size, settings.batching(3).batch_size) == (32, 5)
    assert settings.accuracy_threshold is None
    assert parse("--config", "demo").batching(2).batch_size == 64


def test_each_optimizer_brings_its_own_rate(tmp_path):
    def rate(*words):
        return parse("--data-train=t", "--data-val=v", *words).lr

    assert rate("--optimizer=adamw") == rate("--config=imagenette", "--optimizer=adamw") == 1e-3
    assert rate("--config", write(tmp_path / "a.toml", 'base = "demo"\noptimizer = "sgd"')) == 0.05
    assert rate("--optimizer=adamw", "--lr=0.5") == 0.5
    assert rate("--config=imagenet-8xh100", "--optimizer=sgdwfastlars") == 11


def test_a_warmup_that_nobody_typed_fits_a_short_run():
    for below in (
        ["--data-train=t", "--data-val=v"],
        ["--config=imagenette", "--data-train=t", "--data-val=v"],
    ):
        assert parse(*below, "--num-epochs=1").warmup_epochs == 0.25
        assert parse(*below, "--num-epochs=2").warmup_epochs == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch-size=1", "a batch of 1 at 32 px cannot train"),
        ("--batch-size=1 --image-shape=64 --first-size=0.5", "a batch of 1 at 32 px"),
        (
            "--global-batch-size=127 --max-batch-size=64 --image-shape=224",
            "too small for batch norm",
        ),
        ("--global-batch-size=106 --max-batch-size=50", "too small for batch norm"),
    ],
)
def test_batches_that_cannot_train_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        parse("--config=demo", *words.split()).fitted(ranks=1).batching(ranks=1)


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
        ("--lr-step-epochs sine", "must be pow2"),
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


def test_a_terminal_that_knows_only_ascii_gets_escapes():
    flags = "--config=demo", "--submission-org=Zoë", "--dry-run"
    done = rn50("train", *flags, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"Zo\xeb" in done.stdout
