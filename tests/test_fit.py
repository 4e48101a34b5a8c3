"""`rn50 train` as users run it, with the real ResNet-50."""

import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn.functional import conv2d

from common import fit
from common.checkpoint.format import list_checkpoints, load_checkpoint
from common.cli import main
from common.data import imagenet
from common.data.pipeline import loader
from common.data.pipeline.batches import read_batch
from common.data.pipeline.pillow_decoder import PillowDecoder
from common.data.pipeline.sampler import Sampler
from common.mlperf import rules
from common.model.resnet import PIXEL_MEAN, PIXEL_STD
from common.training import datasets, loop
from common.training.recorder import Recorder
from tests.support import (
    CLASSES,
    ROOT,
    events,
    launch,
    load,
    metrics,
    parse,
    relative_error,
    rn50,
    scalars,
    small_run,
    values,
    write,
)


def assert_compliant(folder):
    words = ["--usage", "training", "--ruleset", "4.0.0", folder / "result.txt"]
    done = launch("-m", "mlperf_logging.compliance_checker", *words, cwd=folder.parent)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=["mxnet", "torch"])
def run(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "out"
    done = rn50(*small_run(tiny, folder), "--engine", request.param, "--json", ranks=2)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(engine=request.param, folder=folder, done=done)


@pytest.mark.mpi
def test_summary_and_metrics(run):
    summary = json.loads(run.done.stdout)
    assert summary == json.loads((run.folder / "summary.json").read_text())
    expected = {"status": "completed", "engine": run.engine, "epochs": 2, "eval_samples": 6}
    assert summary.items() >= (expected | {"seconds_to_target": None, "classes": 3}).items()
    assert [(row["step"], row["lr"]) for row in metrics(run.folder, "step")] == [
        (3, 0.5),
        (6, 1e-4),
    ]
    assert run.done.stderr.count("Engine ") == 1
    assert "\x1b" not in run.done.stderr


@pytest.mark.mpi
def test_tensorboard_holds_the_metrics(run):
    found = scalars(run.folder / "tensorboard")
    for kind, counter, name in (("step", "step", "loss"), ("eval", "epoch", "top1")):
        expected = [(row[counter], pytest.approx(row[name])) for row in metrics(run.folder, kind)]
        assert found[f"{kind}/{name}"] == expected


@pytest.mark.mpi
def test_log_is_open_and_passes_the_official_checker(run):
    logged = values(run.folder)
    assert (logged["submission_division"], logged["cache_clear"]) == ("open", False)
    assert (logged["train_samples"], logged["global_batch_size"]) == (21, 8)
    assert_compliant(run.folder)


@pytest.mark.mpi
def test_saved_weights_score_the_same_on_the_other_engine(run, tiny):
    other = {"mxnet": "torch", "torch": "mxnet"}[run.engine]
    words = ["--weights", run.folder / "model.safetensors", "--data-val", tiny / "val"]
    score = json.loads(rn50("eval", *words, "--engine", other, "--dtype=float32", "--json").stdout)
    assert (score["top1"], score["image_size"]) == (json.loads(run.done.stdout)["top1"], 32)


@pytest.mark.mpi
def test_saved_config_repeats_the_run(run, tmp_path):
    words = ["--config", run.folder / "config.toml"]
    assert launch(ROOT / "train.py", *words, ranks=2, cwd=tmp_path).returncode == 0
    (again,) = (tmp_path / "runs").iterdir()
    for kind, key in (("step", "loss"), ("eval", "top1")):
        assert [r[key] for r in metrics(again, kind)] == [r[key] for r in metrics(run.folder, kind)]


@pytest.mark.mpi
def test_a_run_never_overwrites_another(run, tiny):
    before = {path: path.stat().st_mtime_ns for path in run.folder.iterdir()}
    done = rn50(*small_run(tiny, run.folder))
    assert (done.returncode, "already holds a run" in done.stderr) == (2, True)
    assert {path: path.stat().st_mtime_ns for path in run.folder.iterdir()} == before


@pytest.mark.mpi
@pytest.mark.parametrize(
    "mistake", ["--num-epoch=3", "--data-val=nowhere", "--mom=1.5", "--global-batch-size=8"]
)
def test_a_mistake_is_one_message_before_any_framework_loads(tiny, tmp_path, mistake):
    for name in ("mxnet", "torch", "cv2"):
        write(tmp_path / f"{name}.py", "raise SystemExit(9)")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = rn50(*small_run(tiny, tmp_path / "out"), mistake, ranks=3, env=env)
    assert done.returncode == 2
    assert done.stderr.count("rn50: error:") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.mpi
def test_refused_data_leaves_the_folder_free(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "data")
    shutil.rmtree(tmp_path / "data/val" / CLASSES[1])
    done = rn50(*small_run(tmp_path / "data", tmp_path / "out"), ranks=2)
    assert (done.returncode, done.stderr.count("validation lacks green")) == (2, 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.mpi
@pytest.mark.parametrize(("split", "engine"), [("train", "mxnet"), ("val", "torch")])
def test_a_bad_image_stops_every_rank_with_its_name(tiny, tmp_path, split, engine):
    shutil.copytree(tiny, tmp_path / "data")
    bad = tmp_path / "data" / split / "red" / "red_1.jpg"
    bad.write_bytes(bad.read_bytes()[:-200])
    done = rn50(*small_run(tmp_path / "data", tmp_path / "out"), "--engine", engine, ranks=2)
    assert done.returncode == 2
    assert done.stderr.count(f"{bad}: it cannot be decoded") == 1
    assert json.loads((tmp_path / "out/summary.json").read_text())["status"] == "failed"


def test_it_learns_and_stops_at_the_target(in_process, capsys):
    status, folder = in_process("--num-epochs", 40, "--accuracy-threshold", 1)
    accuracies = [row["top1"] for row in metrics(folder, "eval")]
    assert (status, accuracies.index(1)) == (0, len(accuracies) - 1)
    assert len(accuracies) < 40
    times = {event["key"]: event["time_ms"] for event in events(folder)}
    seconds = json.loads((folder / "summary.json").read_text())["seconds_to_target"]
    assert seconds == pytest.approx((times["run_stop"] - times["run_start"]) / 1000, abs=1e-3)
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"Time to accuracy: {seconds:.1f} s")


def test_warm_up_precedes_the_clock_and_data_follows_it(in_process, monkeypatch):
    order = []
    for owner, name in (
        (fit.RunContext, "warm_up"),
        (Recorder, "start_clock"),
        (datasets, "open_dataset"),
    ):
        real = getattr(owner, name)

        def noted(*arguments, name=name, real=real, **keywords):
            order.append(name)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)
    assert in_process("--num-classes", 3)[0] == 0
    assert order == ["warm_up", "start_clock", "open_dataset", "open_dataset"]


@pytest.mark.parametrize(
    "only_its_last_step",
    [[], ["--num-epochs=1", "--global-batch-size=21", "--keep-checkpoints=0", "--lr=1e38"]],
)
def test_divergence_fails_and_saves_no_model(in_process, capsys, only_its_last_step):
    status, folder = in_process("--optimizer", "sgd", "--lr", 1e30, *only_its_last_step)
    assert (status, (folder / "model.safetensors").exists()) == (1, False)
    assert "diverged" in capsys.readouterr().err
    assert events(folder)[-1]["metadata"]["status"] == "aborted"


@pytest.fixture
def as_imagenet(in_process, monkeypatch):
    """The closed recipe, with the tiny set standing in for ImageNet."""
    monkeypatch.setattr(rules, "IMAGENET_SAMPLES", (21, 6))
    monkeypatch.setattr(imagenet, "CLASSES", 3)
    monkeypatch.setattr(imagenet, "looks_resized", lambda data: False)
    recipe = ["--config=imagenet-8xh100", "--image-shape=224", "--num-classes=3", "--num-epochs=8"]
    return lambda *flags, **options: in_process(
        *recipe, "--global-batch-size=21", *flags, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lars", "sgd"])
def test_a_closed_run_passes_the_official_checker(as_imagenet, optimizer):
    status, folder = as_imagenet("--optimizer", optimizer, accuracies=[0.5, 0.759])
    assert (status, values(folder)["submission_division"]) == (0, "closed")
    evaluated = [e["metadata"]["epoch_num"] for e in events(folder) if e["key"] == "eval_accuracy"]
    assert evaluated == [3, 7]
    assert_compliant(folder)


@pytest.mark.slow
def test_a_closed_run_cannot_succeed_between_its_evaluations(as_imagenet):
    status, folder = as_imagenet(accuracies=[0.5, 0.7, 0.8])
    assert (status, values(folder)["eval_accuracy"]) == (3, 0.7)
    assert events(folder)[-1]["metadata"]["status"] == "aborted"
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["status"], summary["top1"]) == ("target_missed", 0.8)


@pytest.mark.slow
def test_a_closed_run_keeps_its_running_statistics(as_imagenet, monkeypatch):
    monkeypatch.setattr(loop, "refit_bn_stats", lambda *_: pytest.fail("refitted"))
    assert as_imagenet(accuracies=[0.759])[0] == 0


def test_a_short_run_saves_statistics_that_fit_its_weights(in_process, tiny):
    """The stem's, for one batch that holds every image whole, are known from its convolution."""
    whole_images = ["--global-batch-size=21", "--min-random-area=1", "--num-epochs=1"]
    _, folder = in_process(*whole_images, "--decoder=pillow", "--seed=1")
    model = load_file(folder / "model.safetensors")
    saved = load_checkpoint(list_checkpoints(folder / "checkpoints")[-1]).state

    data = load(tiny / "train")
    batch = read_batch(data, next(Sampler(21, 21).training(1, 0, [0])), (1, 1))
    pixels = (PillowDecoder(32, 1).submit(batch)() - np.float32(PIXEL_MEAN)) / np.float32(PIXEL_STD)
    z = conv2d(
        torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(model["conv1.weight"]), None, 2, 3
    )
    for state in (model, saved):
        assert relative_error(state["bn1.running_mean"], z.mean((0, 2, 3)).numpy()) < 1e-4
        assert relative_error(state["bn1.running_var"], z.var((0, 2, 3)).numpy()) < 1e-4


def test_validation_labels_in_another_order_get_a_warning(in_process, tiny, tmp_path, capsys):
    for name, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True):
        shutil.copytree(tiny / "val" / name, tmp_path / "val" / other)
    in_process("--data-val", tmp_path / "val", "--num-epochs=20", "--lr=2", "--seed=1")
    said = capsys.readouterr().out
    assert said.count("probably in another class order") == 1
    assert f"Read {tmp_path / 'val'} as class folders: 6 images in 3 classes" in said


@pytest.mark.slow
def test_a_reader_that_leaves_does_not_fail_the_run(tiny, tmp_path):
    words = [sys.executable, "-m", "tests.shallow", *map(str, small_run(tiny, tmp_path))]
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        job.stdout.close()
    assert job.returncode == 0 and (tmp_path / "model.safetensors").exists()


def test_a_slow_input_gets_a_hint(in_process, monkeypatch, capsys):
    read = loader.read_batch
    monkeypatch.setattr(loader, "read_batch", lambda *a: (time.sleep(0.3), read(*a))[1])
    _, folder = in_process("--store-images=false")
    assert metrics(folder, "epoch")[-1]["input_wait_share"] > 0.1
    assert capsys.readouterr().out.count("Input is the bottleneck") == 1


@pytest.mark.slow
def test_a_slow_step_is_not_blamed_on_the_input(in_process, monkeypatch, capsys):
    from common.engines.torch.step import Step

    train = Step.train
    monkeypatch.setattr(Step, "train", lambda *a: (time.sleep(0.3), train(*a))[1])
    _, folder = in_process()
    assert metrics(folder, "epoch")[-1]["input_wait_share"] < 0.05
    assert "Input is the bottleneck" not in capsys.readouterr().out


@pytest.mark.mpi
def test_a_terminal_gets_a_progress_bar_even_through_mpirun(tiny, tmp_path):
    command = ["mpirun", "-n", "2", sys.executable, "-m", "common", *small_run(tiny, tmp_path)]
    script = "import pty, sys; pty.spawn(sys.argv[1:])"
    shown = launch("-c", script, *command, input="", env=os.environ | {"TERM": "xterm"}).stdout
    assert "━" in shown and "6/6" in shown and "images/s" in shown


@pytest.mark.slow
def test_a_rehearsal_on_made_up_imagenet_trains_as_a_closed_run_but_is_open(in_process, tmp_path):
    assert main(["prepare", "synthetic:imagenet", str(tmp_path / "data"), "--fraction=0.002"]) == 0
    train = load(tmp_path / "data/train.rec")
    assert (len(train), train.class_count, train.synthetic) == (2562, 1000, True)
    assert (tmp_path / "data/train.rec").stat().st_size / 2562 == pytest.approx(110e3, rel=0.2)

    data = [f"--data-{split}={tmp_path}/data/{split}.rec" for split in ("train", "val")]
    status, folder = in_process("--config=imagenet-8xh100", *data, "--max-steps=3")
    assert (status, values(folder)["submission_division"]) == (0, "open")
    assert [row["step"] for row in metrics(folder, "step")] == [3]

    settings = parse("--config=imagenet-8xh100", *data)
    division = rules.Division.decide(
        settings, 3200, rules.DataProfile(1281167, 50000, 1000, synthetic=True)
    )
    assert (division.is_closed, division.keeps_the_method) == (False, True)
