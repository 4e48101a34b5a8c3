"""Checkpoints and --resume, with real processes."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.checkpoint import format
from common.checkpoint.format import Checkpoint, Damaged, list_checkpoints, load_checkpoint
from common.errors import InputError
from common.model.resnet import Network
from common.model.weights import Weights, to_safetensors
from common.run_dir import RunDir
from tests.support import (
    ROOT,
    SHALLOW,
    checkpoint_steps,
    events,
    launch,
    metrics,
    relative_error,
    shallow_run,
    summary,
    write,
)

STREAMING = "--store-images=false"  # MXNet stores none, and stored shares follow the rank count
SAVED = Checkpoint(1, 2.5, 1, 8, {"lr": 0.1}, {}, {"w": np.arange(999, dtype=np.float32)})


def model(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Gives copies of an unbroken run and of one that was stopped in its second epoch."""
    made = {}

    def get(engine, ranks, wide=False, streams=False):
        key = engine, ranks, wide, streams and engine == "torch"
        if key not in made:
            root = made[key] = tmp_path_factory.mktemp("runs")
            stop = "0:3:due 0:5:term" if ranks == 1 else "0:2:due 1:4:term"
            for name, faults, status in (("whole", "", 0), ("stopped", stop, 75)):
                flags = ["--engine", engine, "--seed=3", "--eval-period=2"]
                flags += [STREAMING] if key[-1] else []
                done = shallow_run(tiny, root / name, *flags, faults=faults, ranks=ranks, wide=wide)
                assert done.returncode == status, done.stdout + done.stderr
        copy = shutil.copytree(made[key], tmp_path_factory.mktemp("copy") / "runs")
        return copy / "whole", copy / "stopped"

    return get


def resumed(tiny, folder, engine, *flags, **options):
    return shallow_run(
        tiny, folder, "--resume", "--eval-period=2", "--engine", engine, *flags, **options
    )


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_mid_epoch_is_bit_identical(runs, tiny, cpu_path, ranks):
    whole, stopped = runs(cpu_path.engine, ranks, cpu_path.wide)
    assert (summary(stopped)["status"], checkpoint_steps(stopped)) == ("stopped", [3, 5])
    done = resumed(tiny, stopped, cpu_path.engine, ranks=ranks, wide=cpu_path.wide)
    assert done.returncode == 0, done.stderr
    assert ("fused" in done.stdout.partition("\n")[0]) == cpu_path.wide
    assert "Changed" not in done.stdout
    np.testing.assert_equal(model(stopped), model(whole))
    assert [row["step"] for row in metrics(stopped, "step")] == [3, 5, 6, 9]
    assert checkpoint_steps(stopped) == [5, 9]


@pytest.mark.mpi
def test_resuming_on_the_other_engine_and_rank_count(runs, tiny, engine_name):
    whole, stopped = runs(engine_name, 2, streams=True)
    other = {"mxnet": "torch", "torch": "mxnet"}[engine_name]
    before = load_checkpoint(list_checkpoints(stopped / "checkpoints")[-1]).state
    done = resumed(tiny, stopped, other, STREAMING, "--accumulate=2")  # BN still spans 4 images
    assert f"--engine from {engine_name} to {other}" in done.stdout, done.stderr
    assert "ranks from 2 to 1" in done.stdout
    for name in ("conv1.weight", "layer2.0.bn2.bias", "fc.weight"):
        steps = (model(folder)[name] - before[name] for folder in (stopped, whole))
        assert relative_error(*steps) < 0.01


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(runs, tiny):
    whole, stopped = runs("mxnet", 1)
    os.truncate(stopped / "checkpoints/step-000000005/state.safetensors", 1000)
    with (stopped / "metrics.jsonl").open("a") as torn:
        torn.write('{"event": "st')
    done = launch(
        "-m", "tests.shallow", "train", "--resume", "--output-dir", stopped
    )  # and no more
    assert "step-000000005 is damaged" in done.stdout
    assert [row["step"] for row in metrics(stopped, "resume")] == [3]
    np.testing.assert_equal(model(stopped), model(whole))


@pytest.mark.slow
def test_a_resumed_log_cannot_be_scored(runs, tiny):
    _, stopped = runs("mxnet", 1)
    done = resumed(tiny, stopped, "mxnet", "--accuracy-threshold=0", "--lr=0.25")
    assert "--lr from 0.5 to 0.25" in done.stdout
    assert (summary(stopped)["status"], summary(stopped)["resumed"]) == ("success", True)
    ends = [e["metadata"]["status"] for e in events(stopped) if e["key"] == "run_stop"]
    assert ends == ["aborted", "resumed"]
    words = ["--usage", "training", "--ruleset", "4.0.0", stopped / "result.txt"]
    assert launch("-m", "mlperf_logging.compliance_checker", *words, cwd=stopped).returncode == 1


@pytest.mark.slow
def test_one_line_starts_afresh_and_leaves_a_finished_run_alone(tiny, tmp_path):
    assert "starting afresh" in resumed(tiny, tmp_path, "mxnet").stdout
    assert not summary(tmp_path)["resumed"]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    again = resumed(tiny, tmp_path, "mxnet", "--json", "--wd=0")
    assert "--wd from 5e-05 to 0.0" in again.stderr
    assert (again.returncode, json.loads(again.stdout)) == (0, summary(tmp_path))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.slow
def test_a_finished_run_is_extended_only_from_its_checkpoint(runs, tiny):
    whole, _ = runs("mxnet", 1)
    assert resumed(tiny, whole, "mxnet", "--num-epochs=4").returncode == 0
    assert (summary(whole)["epochs"], checkpoint_steps(whole)) == (4, [9, 12])
    shutil.rmtree(whole / "checkpoints")
    done = resumed(tiny, whole, "mxnet", "--num-epochs=5")
    assert (done.returncode, "model.safetensors but no checkpoint" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/stored/checkpoint-1", tmp_path / "checkpoints")
    words = ["--config=demo", "--data-train=sample:val", "--num-epochs=1", "--image-shape=16"]
    done = launch("-m", "tests.shallow", "train", *words, "--output-dir", tmp_path, "--resume")
    assert "Resuming after step 5" in done.stdout, done.stderr
    assert [row["step"] for row in metrics(tmp_path, "step")] == [8]


@pytest.mark.slow
def test_changes_that_the_state_cannot_follow_are_refused(runs, tiny, tmp_path):
    _, stopped = runs("mxnet", 1)
    data = shutil.copytree(tiny, tmp_path / "data")
    (data / "train/red/red_0.jpg").unlink()
    before = (stopped / "result.txt").read_text()
    for done, cause in (
        (
            resumed(tiny, stopped, "mxnet", "--batch-size=3", "--global-batch-size=none"),
            "was 8 and is now 3",
        ),
        (resumed(tiny, stopped, "mxnet", "--optimizer=sgd"), "was lars and is now sgd"),
        (resumed(data, stopped, "mxnet"), "images was 21 and is now 20"),
    ):
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert (stopped / "result.txt").read_text() == before
    shutil.copy(tiny / "train/red/red_0.jpg", data / "train/red/renamed.jpg")
    assert "Changed: the training data" in resumed(data, stopped, "mxnet").stdout


def test_two_jobs_cannot_share_a_folder(tiny, tmp_path):
    first = RunDir.claim(tmp_path, resume=False)
    done = resumed(tiny, tmp_path, "mxnet")
    assert (done.returncode, "another job is running" in done.stderr) == (2, True)
    first.release()


@pytest.mark.parametrize("name", [format.METADATA, format.TENSORS])
def test_any_changed_byte_is_noticed(tmp_path, name):
    format.save_checkpoint(tmp_path, SAVED, keep=2)
    (path,) = list_checkpoints(tmp_path)
    np.testing.assert_equal(vars(load_checkpoint(path)), vars(SAVED))
    whole = (path / name).read_bytes()
    for position in range(0, len(whole), 7):
        write(path / name, whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(Damaged):
            load_checkpoint(path)


def test_a_newer_format_is_refused_and_not_given_up(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(format, "FORMAT_VERSION", 2)
        format.save_checkpoint(tmp_path, SAVED, keep=2)
    with pytest.raises(InputError, match="newer rn50"):
        format.newest_checkpoint(tmp_path, on_damage=pytest.fail)


def test_a_leftover_partial_checkpoint_is_reclaimed(tmp_path):
    write(tmp_path / ".partial" / format.TENSORS, "cut")
    for step in (1, 2, 10):
        format.save_checkpoint(tmp_path, dataclasses.replace(SAVED, step=step), keep=2)
    assert sorted(os.listdir(tmp_path)) == ["step-000000002", "step-000000010"]


@pytest.mark.slow
def test_finetuning_resumes_exactly_and_without_its_first_weights(tiny, tmp_path, engine_name):
    trained = Weights(Network(9, SHALLOW.stages).initial_state(5), 9)
    start = write(tmp_path / "start.safetensors", to_safetensors(trained))
    flags = ["--config=finetune", "--init-weights", start, "--lr=1e-3", "--seed=3", "--resume"]
    flags += ["--engine", engine_name, f"--dense-only={engine_name == 'mxnet'}"]
    for name, faults, status in (("whole", "", 0), ("cut", "0:2:term", 75), ("cut", "", 0)):
        done = shallow_run(tiny, tmp_path / name, *flags, faults=faults)
        assert done.returncode == status, done.stderr
        if faults:
            start.unlink()
    assert "Division" not in done.stdout and "top-5" not in done.stdout
    np.testing.assert_equal(model(tmp_path / "cut"), model(tmp_path / "whole"))
