"""score and submit, against MLCommons' own summarizer and checkers."""

import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.mlperf import published, scoring
from common.mlperf.reader import read_log, read_logs
from common.mlperf.submission import folder_name
from tests.mlperf.made_up_logs import HOSTILE, closed_log, write_set
from tests.support import launch, parse, rn50, write


def score(folder):
    return scoring.score(read_logs([folder]), "4.0.0")


@pytest.mark.slow
def test_a_package_passes_the_checkers_and_scores_as_the_summarizer_does(tmp_path):
    runs = write_set(tmp_path / "runs", [13, 11, 12, 15, 10], missed=[4], platform=HOSTILE)
    before = {path: path.read_bytes() for path in runs.iterdir()}
    out = tmp_path / "out [1]"
    done = rn50("submit", runs, "--output-dir", out, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [check["outcome"] for check in found["checks"]] == [
        *["passed"] * 4,
        "excused",
        "passed",
        "passed",
    ]
    assert found["minutes"] == pytest.approx((12 + 13 + 15) / 3 * 35.1478 / 35, rel=1e-5)
    assert {path: path.read_bytes() for path in runs.iterdir()} == before
    (system,) = (out / "Org/systems").iterdir()
    assert json.loads(system.read_text())["system_name"] == HOSTILE
    words = ["-m", "mlperf_logging.result_summarizer", "Org", "training", "4.0.0", "--csv", "s.csv"]
    launch(*words, cwd=out)
    assert pd.read_csv(out / "s.csv")["resnet"][0] == pytest.approx(found["minutes"])
    again = rn50("submit", runs, "--output-dir", out)
    assert (again.returncode, "exists already" in again.stderr) == (2, True)


@pytest.mark.slow
def test_an_error_that_only_the_package_checker_finds_fails_the_package(tmp_path):
    runs = write_set(tmp_path / "runs", [13, 11, 12, 15, 10])
    system = write(tmp_path / "system.json", '\ufeff{"status": "in my shed"}')
    done = rn50("submit", runs, "--output-dir", tmp_path, "--system-file", system, "--json")
    outcomes = {check["name"]: check["outcome"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, outcomes["rcp"], outcomes["package"]) == (1, "passed", "failed")


@pytest.mark.parametrize(
    ("day", "ruleset", "is_scaled"),
    [
        ("2021-05-10", None, False),
        ("2022-05-10", None, False),
        ("2022-10-01", None, True),
        ("2022-05-10", "2.1.0", True),
        ("2024-05-01", "2.0.0", False),
    ],
)
def test_scaling_begins_in_september_2022(tmp_path, day, ruleset, is_scaled):
    logs = read_logs([write_set(tmp_path, [1, 2, 3, 4, 5], day=day)])
    assert (scoring.score(logs, ruleset).minutes > 3 + 1e-9) == is_scaled


def test_what_macos_leaves_beside_logs_is_ignored(tmp_path):
    write(tmp_path / "run.log", closed_log(0, 1))
    write(tmp_path / "._run.log", b"\0\5\26\7")
    assert [log.path.name for log in read_logs([tmp_path])] == ["run.log"]


def test_sets_that_have_no_score(tmp_path):
    assert score(write_set(tmp_path / "a", [1, 2, 3, 4, 5], missed=[0, 1])).status == 3
    too_quick = score(write_set(tmp_path / "b", [1, 2, 3, 4, 5], epochs=31))
    assert (too_quick.minutes, too_quick.status, too_quick.unscaled_minutes) == (None, 1, 3)
    assert score(write_set(tmp_path / "c", [1, 2])).minutes is None


def test_slow_convergence_is_not_scaled_and_a_cut_off_run_is_the_slowest(tmp_path):
    write_set(tmp_path, [1, 2, 3, 4, 5], epochs=39)
    write(tmp_path / "result_0.txt", closed_log(0, 1)[:-50])
    assert score(tmp_path).minutes == pytest.approx(4)


def test_more_runs_give_the_median_window_not_the_best(tmp_path):
    write_set(tmp_path, [9, 9, 9, 1, 1, 1, 1], epochs=39)
    assert score(tmp_path).minutes == pytest.approx((9 + 1 + 1) / 3)


def test_runs_of_two_sets_or_copies_of_one_are_refused(tmp_path):
    write_set(tmp_path, [1, 2, 3, 4, 5])
    write(tmp_path / "result_4.txt", closed_log(4, 5, platform="Other"))
    with pytest.raises(InputError, match="not runs of one set: submission_platform"):
        score(tmp_path)
    write(tmp_path / "result_4.txt", closed_log(3, 4))
    with pytest.raises(InputError, match="the same run"):
        score(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (random.Random(0).randbytes(999), "is not an MLPerf log"),
        (closed_log(0, 1, benchmark="bert"), "a log of bert, not of resnet"),
        (closed_log(0, 1)[:3000], "is cut off"),
        (closed_log(0, 1) + closed_log(1, 1), "more than one run"),
        (closed_log(0, 1).replace("0.76", '"high"'), "line 1\\d\\d|line \\d\\d: a damaged"),
    ],
    ids=range(6),
)
def test_a_bad_log_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=f"result_0.txt.*({message})"):
        score(write(tmp_path / "result_0.txt", content))


def test_a_log_as_launchers_and_editors_leave_it(tmp_path):
    clean = closed_log(0, 7)
    noisy = "\ufeff" + "".join(f" 0: {line}\r\n\r\nnoise\r\n" for line in clean.splitlines())
    found, expected = (read_log(write(tmp_path / "x", text)).outcome() for text in (noisy, clean))
    assert found == expected
    assert found["minutes"] == 7


@given(st.integers(0, 20_000))
def test_no_cut_makes_a_log_converge_or_crash(tmp_path_factory, length):
    whole = closed_log(0, 1)
    path = write(tmp_path_factory.getbasetemp() / "cut.txt", whole[: length % (len(whole) - 2)])
    try:
        assert not read_log(path).outcome()["converged"]
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.slow
@given(st.text())
def test_any_name_makes_one_plain_folder(name):
    folder = folder_name(name)
    assert folder.replace("_", "").replace(".", "").replace("-", "").isalnum()
    assert folder[0].isalnum() and folder.isascii()


def test_only_a_run_well_behind_the_curve_is_warned():
    def warnings(preset, first, curve):
        settings = parse("--config", preset, "--data-train=t", "--data-val=v")
        return [
            first + 4 * i for i, x in enumerate(curve) if published.lag(settings, first + 4 * i, x)
        ]

    # NVIDIA's v0.7 run, and the lowest of its five v4.0 runs at each evaluation.
    v07 = (0.044, 0.337, 0.439, 0.541, 0.547, 0.591, 0.633, 0.684, 0.725, 0.749, 0.761)
    v40 = (0.279, 0.410, 0.478, 0.544, 0.616, 0.680, 0.723, 0.749, 0.759)
    assert warnings("imagenet-8xa100-sgd", 1, v07) == warnings("imagenet-8xh100", 3, v40) == []
    assert warnings("imagenet-8xh100", 3, [x / 3 for x in v40])[0] == 3
    assert warnings("imagenet-8xh100", 3, [x - 0.05 for x in v40])
