"""The self-test: whole runs with planted faults, and its choices among made-up paths."""

import json
import os
import signal
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.distributed.cluster import Cluster
from common.distributed.gpus import Gpu
from common.engines.machine import Machine
from common.engines.protocol import EngineConfig
from common.engines.selection import place
from common.engines.selftest import ladder, step_ladder
from common.engines.selftest.ladder import Candidate, Rung, SelfTest
from common.errors import InputError, RunError
from common.model.resnet import Network, Stage
from common.settings.schema import StepSettings
from common.training.context import RunContext
from tests.support import launch, small_run


def planted_run(fault, data, folder, *flags, ranks=2):
    words = [*small_run(data, folder), "--engine=torch", "--decoder=pillow", "--seed=1", *flags]
    return launch("-m", "tests.planted", fault, *words, "--threads=1", ranks=ranks)


@pytest.fixture(scope="module")
def plain_weights(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert planted_run("none", tiny, folder, "--fused=false").returncode == 0
    return load_file(folder / "model.safetensors")


@pytest.mark.mpi
def test_sound_kernels_are_taken_and_named(tiny, tmp_path, plain_weights):
    done = planted_run("none", tiny, tmp_path)
    assert done.returncode == 0 and "dropped" not in done.stderr
    first_line = done.stdout.splitlines()[0]
    assert "fused" in first_line
    assert json.loads((tmp_path / "system.json").read_text())["sw_notes"] == first_line
    # They round differently, so the other tests can tell which path ran.
    weights = load_file(tmp_path / "model.safetensors")
    assert (weights["conv1.weight"] != plain_weights["conv1.weight"]).any()


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "gradient of layer1.0.bn2.weight in the backward pass at 32 px is 20% off"),
        ("nan", "gradient of conv1.weight"),
        ("exception", "ZeroDivisionError"),
        ("segfault", "Segmentation fault"),
        ("hang", "hung for 8 s"),
    ],
)
def test_a_fault_on_one_rank_sends_both_down_the_plain_path(
    tiny, tmp_path, plain_weights, fault, reason
):
    done = planted_run(fault, tiny, tmp_path)
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stderr.splitlines() if "dropped" in line)
    assert "the fused step on rank 1" in line and reason in line
    assert "eager" in done.stdout.splitlines()[0]
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), plain_weights)


@pytest.mark.mpi
def test_a_path_that_a_flag_asks_for_fails_the_run(tiny, tmp_path):
    done = planted_run("wrong", tiny, tmp_path / "run", "--fused")
    assert done.returncode == 1
    assert done.stderr.count("--fused failed the self-test of the fused step on rank 1") == 1
    assert not (tmp_path / "run/model.safetensors").exists()


@dataclass(frozen=True)
class Trial:
    """Leaves a mark each time that it runs."""

    marks: Path
    name: str
    outcome: object

    def __call__(self):
        with self.marks.open("a") as file:
            print(self.name, file=file)
        if self.outcome == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(self.outcome, Exception):
            raise self.outcome
        if isinstance(self.outcome, str):
            raise RuntimeError(self.outcome)
        return self.outcome


class Bench:
    def __init__(self, folder):
        self.marks, self.said = folder / "marks", []
        self.marks.touch()

    def rung(self, repaid_after=0, **outcomes):
        trials = (Trial(self.marks, *item) for item in outcomes.items())
        return Rung(
            [Candidate(each.name, each.name, each) for each in trials], None, None, repaid_after
        )

    def choose(self, *rungs, repeats=np.inf, machine="one"):
        return SelfTest(Cluster(), machine, self.said.append).fastest_that_agrees(rungs, repeats)

    @property
    def tried(self):
        return self.marks.read_text().split()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.slow
def test_the_fastest_wins_and_a_tie_goes_to_the_first(bench):
    assert bench.choose(bench.rung(a=1.02), bench.rung(b=1.0), bench.rung(c=1.0)) == "a"
    assert bench.choose(bench.rung(a=1.02), bench.rung(d=0.5), bench.rung(c=1.0)) == "d"
    assert bench.said[-1] == "Self-test: d is 2.04x as fast as a"


@pytest.mark.slow
def test_a_slow_compiler_is_tried_only_when_it_could_win(bench):
    compiled, eager = bench.rung(300, compiled=0.8), bench.rung(eager=1.0)
    assert bench.choose(bench.rung(graph="broken", fused=0.5), compiled, eager) == "fused"
    assert bench.tried == ["eager", "graph", "fused"]
    assert bench.choose(bench.rung(slow=1.5), compiled, eager) == "compiled"


@pytest.mark.slow
def test_a_short_run_takes_only_what_is_already_proven(bench):
    rungs = bench.rung(80, compiled=0.5), bench.rung(eager=1.0)
    assert bench.choose(*rungs, repeats=70) == "eager" and "too short" in bench.said[-1]
    assert bench.choose(*rungs, repeats=90) == "compiled"
    assert bench.choose(*rungs, repeats=70) == "compiled"
    assert bench.tried == ["eager", "compiled"]


def test_with_nothing_to_choose_from_nothing_is_tried(bench):
    assert (bench.choose(bench.rung(only=1.0)), bench.tried) == ("only", [])


@pytest.mark.slow
def test_a_verdict_holds_for_its_machine_and_source_alone(bench, monkeypatch):
    rung = bench.rung(first=1.0, spare=1.0)
    for machine in ("one", "one", "other"):
        bench.choose(rung, machine=machine)
    monkeypatch.setattr(ladder, "source_digest", lambda _: "updated")
    bench.choose(rung)
    assert len(bench.tried) == 3


@pytest.mark.slow
def test_a_failure_is_kept_for_a_day_unless_its_cause_lay_outside(bench, monkeypatch):
    rungs = bench.rung(bug="bad", full="CUDA out of memory", shot="killed"), bench.rung(plain=1.0)
    assert [bench.choose(*rungs) for _ in range(2)] == ["plain"] * 2
    assert bench.tried == ["plain", "bug", "full", "shot", "full", "shot"]
    (reminder,) = (line for line in bench.said if "found earlier" in line)
    assert Path(reminder.rpartition("delete ")[2].rstrip(")")).exists()

    monkeypatch.setattr(ladder, "_FAILURE_KEPT_SECONDS", 0)
    bench.choose(*rungs)
    assert bench.tried.count("bug") == 2


@pytest.mark.slow
def test_a_broken_installation_gets_one_message_and_no_verdict(bench):
    broken = InputError("the engine does not load")
    for _ in range(2):
        with pytest.raises(InputError, match="does not load"):
            bench.choose(bench.rung(fast=broken), bench.rung(plain=broken))
    assert bench.tried == ["plain", "plain"]
    assert not any("dropped" in line for line in bench.said)


@pytest.mark.slow
def test_a_cached_verdict_starts_no_process(monkeypatch):
    settings = StepSettings(engine="torch", device="cpu", image_shape="16", dtype="float32")
    context, network = RunContext.check(settings, Cluster(), []), Network(2, (Stage(64, 1, 1),))
    assert context.with_proven_step(network, [16], print).placement.fused

    monkeypatch.setattr(ladder, "call_isolated", None)
    started = time.process_time()
    assert context.with_proven_step(network, [16], print).placement.fused
    assert time.process_time() - started < 1


def gpu_ladder(capability=(9, 0), **flags):
    settings = StepSettings(**flags)
    machine = Machine(0, Gpu("GPU", capability), {"torch"}, cores=4, cpu_bfloat16=False)
    config = EngineConfig(
        Network(2), 224, 400, place(settings, machine, Cluster()), Cluster(), settings
    )
    return step_ladder.step_ladder(settings, config, [224])


def names(rungs):
    return [
        [each.name.split()[1] + "+" * each.choice.cuda_graph for each in r.candidates]
        for r in rungs
    ]


def test_what_a_gpu_tries():
    fused, compiled, eager = ([f"{name}+", name] for name in ("fused", "compiled", "eager"))
    assert names(gpu_ladder()) == names(gpu_ladder((8, 0), dtype="float16"))
    assert names(gpu_ladder()) == [fused, compiled, eager]
    assert names(gpu_ladder((7, 0))) == names(gpu_ladder(dtype="float32")) == [compiled, eager]
    assert names(gpu_ladder(bn_group=2)) == names(gpu_ladder(compile=False)) == [fused, eager]
    assert names(gpu_ladder(fused=False, cuda_graph=False)) == [["compiled"], ["eager"]]
    assert names(gpu_ladder(fused=True, cuda_graph=True)) == [["fused+"]]
    assert names(gpu_ladder(fused=True, compile=True)) == [compiled]


def test_without_pythons_headers_nothing_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: tmp_path)
    with pytest.raises(RunError, match=r"--fused failed.*Python\.h.*python3-dev"):
        SelfTest(Cluster(), "", print).fastest_that_agrees(gpu_ladder(fused=True))
