"""`rn50 accept` on real ranks. Fine timings are for benchmarks/acceptance.py."""

import json
import os
import socket

import pytest

from tests.report.test_report import Page
from tests.support import launch, rn50, write

HOST = socket.gethostname()


def accept(folder, fault, *flags, ranks=2):
    words = ["--device=cpu", "--dtype=float32", "--image-shape=32", "--batch-size=8", "--threads=1"]
    words += ["--num-classes=3", "--minutes=0.05", "--decoder=pillow", "--json", *flags]
    env = os.environ | {"SLOWDOWN": "0.8"}
    words = ["-m", "tests.faulty_cluster", fault, "accept", "--output-dir", folder, *words]
    done = launch(*words, ranks=ranks, env=env)
    assert done.returncode in (0, 3), done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads((folder / "accept.json").read_text())
    assert (done.returncode == 0) == (report["verdict"] == "pass")
    return report


def named(report, check):
    return [(f["rank"], f["host"]) for f in report["findings"] if f["check"] == check]


@pytest.mark.mpi
def test_every_check_runs_and_names_its_fault(engine_name, tiny, tmp_path):
    flags = ["--engine", engine_name, "--data-train", tiny / "train"]
    report = accept(tmp_path, "slow,flaky-bit,storage", *flags)
    assert report["verdict"] == "fail"
    assert "not run" not in [check["outcome"] for check in report["checks"].values()]
    assert (1, HOST) in named(report, "devices")
    assert named(report, "same answer") == [(1, HOST)]
    assert report["checks"]["scaling"]["figures"]["ranks"] == [1, 2]
    assert report["checks"]["links"]["figures"]["within_hosts"] > 0
    assert report["checks"]["storage"]["figures"]["megabytes_per_second"][0] > 0
    assert report["estimate"]["five_runs_minutes"] > 5 * report["estimate"]["minutes"] > 0
    assert "Verdict: fail" in Page(tmp_path / "accept.html").texts


@pytest.mark.mpi
def test_the_odd_answer_among_three_is_named(tmp_path):
    report = accept(tmp_path, "wrong-bit", "--checks=same-answer", "--engine=mxnet", ranks=3)
    assert named(report, "same answer") == [(2, HOST)]


@pytest.mark.slow
def test_one_rank_is_judged_by_its_baseline_and_its_storage(tiny, tmp_path):
    first = accept(tmp_path / "first", "none", "--checks=devices,links", ranks=1)
    assert (first["verdict"], first["checks"]["links"]["outcome"]) == ("pass", "not run")

    baseline = tmp_path / "first/accept.json"
    second = accept(
        tmp_path / "second", "slow", "--checks=devices", "--baseline", baseline, ranks=1
    )
    assert "below its baseline" in second["findings"][0]["message"]

    # By itself, as a slowed device may eat no more than the slowed storage gives.
    flags = ["--checks=storage", "--data-train", tiny / "train"]
    starved = accept(tmp_path / "starved", "storage", *flags, ranks=1)
    assert named(starved, "storage") == [(None, HOST)]

    for flags, cause in (
        (["--baseline", baseline, "--checks=devices"], "cannot be the baseline"),
        (["--baseline", write(tmp_path / "a.json", "[]"), "--checks=soak"], "not an accept.json"),
        (["--checks=link"], "did you mean links?"),
        (["--output-dir", tmp_path / "first"], "accept.json exists"),
    ):
        done = rn50("accept", "--output-dir", tmp_path / "third", *flags)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
