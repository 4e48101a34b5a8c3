"""The launchers, and where ranks are bound."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import launch
from common.distributed import affinity
from common.distributed.gpus import Gpu
from common.mlperf.log import caches_dropped
from common.settings import nvidia
from tests.mlperf.made_up_logs import HOSTILE
from tests.report.test_report import Page
from tests.support import ROOT, rn50, scalars, small_run, values, write


def script(name, *flags, cwd, **variables):
    command = [ROOT / "scripts" / name, *map(str, flags)]
    env = os.environ | {"DATESTAMP": "set", "CLEAR_CACHES": "0"} | variables
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)


def program(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return str(path)


@pytest.mark.mpi
def test_a_series_under_mpirun_gives_each_run_a_seed_a_folder_and_a_log(tiny, tmp_path):
    flags = [*small_run(tiny, "")[1:-2], "--num-epochs=1", "--keep-checkpoints=0", "--config=demo"]
    flags += ["--accuracy-threshold=0", "--engine=mxnet", "--decoder=pillow", "--image-shape=16"]
    variables = {"NEXP": "2", "RANKS": "2", "MLPERF_SUBMISSION_PLATFORM": HOSTILE}
    # A claim that is left over from elsewhere must not reach the log.
    variables["RN50_CACHES_DROPPED"] = os.uname().nodename
    done = script("run_with_mpirun.sh", *flags, cwd=tmp_path, LOGDIR="my logs", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    series = tmp_path / "my logs/set"
    first, second = (values(series / f"run_{run}") for run in (1, 2))
    assert first["seed"] != second["seed"]
    assert (first["cache_clear"], first["submission_platform"]) == (False, HOSTILE)
    assert "2 rank(s)" in (series / "run_2.log").read_text()
    assert os.listdir(tmp_path) == ["my logs"]
    assert scalars(series / "run_1/tensorboard")["eval/top1"][0][1] == pytest.approx(
        first["eval_accuracy"]
    )
    assert json.loads((series / "run_1/system.json").read_text())["accelerators_per_node"] == "0"
    assert rn50("report", series, "--output", tmp_path / "r.html").returncode == 0
    assert Page(tmp_path / "r.html").tags.count("svg") == 7
    other = script("run_with_mpirun.sh", *flags, "--lr=3", cwd=tmp_path, LOGDIR="my logs")
    assert (other.returncode, "runs with other settings" in other.stderr) == (2, True)


def test_docker_gets_the_gpus_and_every_variable_of_a_config_but_no_other(tmp_path):
    docker = program(tmp_path / "docker", 'printf "%s\\n" "$@" "seed=$SEED"; exit 3')
    config = {flag.variable: "7" for flag in nvidia.FLAGS if flag.variable}
    (tmp_path / "a,b").mkdir()
    own = {"DOCKER": docker, "CONT": HOSTILE, "NEXP": "2", "DATADIR": "a,b", "API_KEY": "secret"}
    done = script("run_with_docker.sh", "--lr", HOSTILE, cwd=tmp_path, **config, **own)
    words = (tmp_path / "results/set/run_2.log").read_text().splitlines()
    assert done.returncode == 3
    assert {f"--env={name}" for name in config} | {"--gpus", "all", "seed=8"} <= set(words)
    assert {"--network=host", "--env=XDG_CACHE_HOME=/results/.cache"} <= set(words)
    assert f'--mount=type=bind,"source={tmp_path}/a,b",target=/data,readonly' in words
    assert (words.count(HOSTILE), "API_KEY" in done.stdout) == (2, False)
    assert (
        script("run_with_docker.sh", cwd=tmp_path, **own | {"NEXP": "a[$(touch x)]"}).returncode
        == 2
    )
    assert not (tmp_path / "x").exists()


def test_a_series_stops_at_a_signal_and_later_keeps_the_runs_that_ended(tmp_path):
    # Run 2 fails by itself, and run 3 is killed the first time, as during start-up.
    docker = program(
        tmp_path / "docker",
        "echo $SEED >>started; [ $SEED = 2 ] && exit 3\n"
        "[ $SEED = 3 ] && mkdir once 2>/dev/null && exit 143; exit 0",
    )
    own = {"DOCKER": docker, "CONT": "image", "NEXP": "4", "SEED": "1"}
    statuses = [script("run_with_docker.sh", cwd=tmp_path, **own).returncode for _ in range(3)]
    assert statuses == [75, 3, 3]
    assert (tmp_path / "started").read_text().split() == ["1", "2", "3", "3", "4"]
    assert (tmp_path / "results/set/.interrupted/1/run_3.log").exists()


def test_near_its_time_limit_a_job_requeues_itself_and_imports_its_image_once(tmp_path):
    program(tmp_path / "bin/scancel", "touch cancelled")
    program(tmp_path / "bin/scontrol", 'echo "$@" >>calls')
    program(
        tmp_path / "bin/srun",
        'echo "$@" >>calls; [ "$SEED" = 2 ] || exit 0\n'
        "kill -USR1 $PPID; until [ -e cancelled ]; do sleep 0.05; kill -USR1 $PPID; done; exit 75",
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_SUBMIT_DIR": str(ROOT)}
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    done = script("run.sub", cwd=tmp_path, PATH=path, CONT="image", DGXNGPU="8", SEED="1", **job)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert (done.returncode, calls[-1]) == (75, "requeue 7"), done.stderr
    assert ["--container-image" in call for call in calls] == [True, False, False, False]
    assert all("--ntasks=16" in call and "--container-name=rn50-7" in call for call in calls[1:3])


def test_the_launchers_need_only_the_standard_library():
    assert (
        subprocess.run(
            [sys.executable, "-Sc", "import common.launchers.series"], cwd=ROOT
        ).returncode
        == 0
    )


def test_caches_count_as_dropped_only_on_every_host(monkeypatch):
    monkeypatch.setenv("RN50_CACHES_DROPPED", "a\nb")
    assert (caches_dropped(["a", "b", "b"]), caches_dropped(["a", "c"])) == (True, False)


def test_mpirun_spreads_ranks_over_hosts_and_passes_on_their_tuning():
    environment = {"HOSTS": "a, b", "DGXNGPU": "8", "NCCL_ALGO": "Ring", "API_KEY": "secret"}
    command = launch.mpirun_command(environment, *launch.layout(environment), [])
    assert " ".join(command[:8]) == "mpirun -n 16 --bind-to none --host a:8,b:8 env"
    assert "NCCL_ALGO=Ring" in command
    assert "secret" not in " ".join(command)


@given(st.integers(1, 8), st.integers(1, 64))
def test_ranks_split_the_cores_of_their_gpus_numa_node(ranks, cores):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(affinity, "core_of", lambda cpu: cpu % 1000)  # two threads a core
        sockets = [{s * 100 + c + t for c in range(cores) for t in (0, 1000)} for s in (0, 1)]
        pools = [sockets[rank % 2] for rank in range(2 * ranks)]
        shares = [affinity.cpus_of_rank(rank, pools) for rank in range(2 * ranks)]
    for socket, mine in zip(sockets, (shares[::2], shares[1::2]), strict=True):
        assert set().union(*mine) == socket
        assert sum(map(len, mine)) == len(socket) * (1 if cores >= ranks else ranks)
        assert all(cpu + 1000 in share for share in mine for cpu in share if cpu < 1000)
        assert max(map(len, mine)) - min(map(len, mine)) <= 2


def test_a_gpus_cores_come_from_its_pci_device(tmp_path, monkeypatch):
    monkeypatch.setattr(affinity, "_SYSTEM", tmp_path)
    write(tmp_path / "bus/pci/devices/0000:3b:00.0/local_cpus", "00000001,0000000c\n")
    assert affinity._cpus_near(Gpu("A100", (8, 0), "0000:3B:00.0")) == {2, 3, 32}
