"""Whatever happens to a rank, the job ends, says why, and keeps its checkpoints."""

import json
import os
import resource
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.distributed.watchdog import Beat, Group
from tests.support import (
    checkpoint_steps,
    launch,
    metrics,
    rn50,
    shallow_run,
    small_run,
    summary,
    survivors,
    write,
)

pytestmark = pytest.mark.slow

HOST = socket.gethostname()


def broken_run(tiny, folder, engine, faults, *flags):
    done = shallow_run(
        tiny, folder, "--engine", engine, *flags, faults=f"0:2:due {faults}", ranks=2, timeout=90
    )
    deadline = time.monotonic() + 5
    while survivors(folder) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not survivors(folder)
    assert done.returncode != 0
    assert checkpoint_steps(folder) == [3]
    return done


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1:6:raise", f"rank 1 on {HOST}: ZeroDivisionError: planted"),
        ("1:6:freeze", f"rank 1 on {HOST} gave no sign of life for 4 s"),
        ("0:5:poison", "training diverged by step 6"),
    ],
)
def test_a_fault_ends_the_job_with_one_message(tiny, tmp_path, engine_name, fault, message):
    done = broken_run(tiny, tmp_path, engine_name, fault, "--timeout-seconds=4")
    assert (done.stderr.count("rn50: error:"), done.returncode) == (1, 1), done.stderr
    assert message in done.stderr
    assert message in summary(tmp_path)["error"]


@pytest.mark.mpi
def test_a_killed_rank_ends_the_job(tiny, tmp_path, engine_name):
    done = broken_run(tiny, tmp_path, engine_name, "1:6:kill")
    assert "signal 9" in done.stdout + done.stderr


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("engine", "fault", "message"),
    [
        ("mxnet", "0:6:freeze", f"rank 0 on {HOST} gave no sign of life"),
        ("torch", "1:6:hang", f"no rank made progress for 4 s; rank 0 on {HOST} last at step 6"),
        ("torch", "*:6:exhaust", "out of memory at batch 4; try --batch-size 2 --accumulate 2"),
    ],
)
def test_other_faults_are_named_once(tiny, tmp_path, engine, fault, message):
    done = broken_run(tiny, tmp_path, engine, fault, "--timeout-seconds=4")
    assert done.stderr.count("rn50: error:") == 1, done.stderr
    assert message in done.stderr


@pytest.mark.mpi
def test_a_dead_disk_is_a_stall_even_in_the_first_steps(tiny, tmp_path):
    done = shallow_run(tiny, tmp_path, "--timeout-seconds=3", faults="1:1:starve", ranks=2)
    assert done.returncode == 1
    assert f"rank 1 on {HOST} last at the input of step" in done.stderr


@pytest.mark.mpi
def test_a_long_first_step_is_not_a_stall_and_a_slow_rank_is_named(tiny, tmp_path, engine_name):
    flags = ["--engine", engine_name, "--timeout-seconds=3", "--num-epochs=5"]
    flags.append("--store-images=false")
    done = shallow_run(tiny, tmp_path, *flags, faults="1:2:dawdle 1:3:lag", ranks=2)
    assert done.returncode == 0, done.stderr
    last = metrics(tmp_path, "epoch")[-1]
    assert (last["straggler"]["rank"], len(last["rank_step_seconds"])) == (1, 2)
    assert f"Straggler: rank 1 on {HOST}" in done.stdout


def test_a_failed_write_ends_the_job_and_keeps_earlier_checkpoints(tiny, tmp_path, engine_name):
    def limit_file_size():  # binds root too, unlike permissions
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    flags = ["--engine", engine_name, "--resume"]
    assert shallow_run(tiny, tmp_path, *flags, faults="0:2:term").returncode == 75
    done = shallow_run(tiny, tmp_path, *flags, preexec_fn=limit_file_size)
    assert done.returncode == 1
    assert "cannot write" in done.stderr and "File too large" in done.stderr
    assert checkpoint_steps(tmp_path) == [2]


@pytest.mark.mpi
def test_random_kills_all_resume(tmp_path, engine_name):
    words = ["--engine", engine_name, "--kills=3", "--shallow", "--folder", tmp_path]
    done = launch("-m", "benchmarks.kills", *words, env=os.environ | {"WIDE": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("fused" in done.stdout) == (engine_name == "torch")


# The size of /dev/shm is the test machine's affair, and not rn50's.
DOCTOR = """
import sys
from common.acceptance import diagnosis
from common.cli import main
diagnosis._LEAST_SHARED_MEMORY = 1
sys.exit(main(["doctor", *sys.argv[1:]]))
"""


@pytest.mark.mpi
def test_doctor_passes_a_sound_job():
    done = launch("-c", DOCTOR, "--json", ranks=2)
    report = json.loads(done.stdout)
    assert report["ranks"][1]["engines"] == {"mxnet": "usable", "torch": "usable"}
    assert report["allreduce"]["gigabytes_per_second"] > 0
    assert report["allreduce"]["library"] == "Horovod"
    assert (done.returncode, report["faults"]) == (0, [])


@pytest.mark.mpi
def test_doctor_fails_more_ranks_than_cpus():
    one_cpu = {min(os.sched_getaffinity(0))}
    done = launch("-c", DOCTOR, ranks=2, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    assert done.returncode == 1
    assert done.stdout.count("Fault: 2 ranks share 1 CPU(s)") == 1


def test_doctor_names_a_broken_engine_and_a_foreign_launcher(tmp_path):
    write(tmp_path / "mxnet.py", "raise OSError('libcudnn.so.8: cannot open shared object file')")
    write(tmp_path / "torch.py", "import os; os.abort()")
    done = rn50("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1
    assert "libcudnn.so.8" in done.stdout and "scripts/setup.sh" in done.stdout
    assert "crashed" in done.stdout
    launched = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "8"}
    done = rn50("doctor", env=os.environ | launched)
    assert "use the mpirun that belongs to the MPI library" in done.stderr


LATE = """
import os, sys, time
from common.cli import main
if os.environ["PMI_RANK" if "PMI_RANK" in os.environ else "PMIX_RANK"] == "1":
    time.sleep(600)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.mpi
def test_a_rank_that_never_starts_mpi_ends_the_job():
    done = launch("-c", LATE, "doctor", "--timeout-seconds=1", ranks=2, timeout=60)
    assert done.returncode != 0
    assert f"rank 0 is waiting on {HOST}" in done.stderr
    assert done.stderr.count("the 2 ranks did not start MPI within 1 s") == 1


@pytest.mark.mpi
def test_a_wrong_interface_is_named_before_the_self_test(tiny, tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "ib7"}
    done = rn50(*small_run(tiny, tmp_path), "--engine=torch", env=env, ranks=2)
    assert (done.returncode, done.stderr.count("rn50: error:")) == (1, 1)
    assert "joining Gloo failed" in done.stderr and "(now GLOO_SOCKET_IFNAME=ib7)" in done.stderr
    assert f"The hosts are {HOST} (" in done.stderr and "Self-test" not in done.stderr


def test_srun_without_mpi_is_refused():
    done = rn50("train", env=os.environ | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0"})
    assert (done.returncode, "--mpi=pmi2" in done.stderr) == (2, True)


@given(st.lists(st.sampled_from("abcdefghij"), min_size=1, max_size=300))
def test_a_beat_sums_up_any_number_of_ranks_in_bounded_size(places):
    beats = [Beat(1, True, {place: Group(1, rank)}) for rank, place in enumerate(places)]
    whole = sum(beats[1:], beats[0])
    assert (whole.moves, len(whole.places)) == (len(places), min(len(set(places)), 6))
    if len(set(places)) <= 6:
        assert whole.places == {p: (places.count(p), places.index(p)) for p in places}


TREE = """
import os, signal, sys, time
from common.distributed import watchdog
from common.distributed.joining import join
watchdog.FAN_OUT = 1
cluster = join(60)
cluster.timeout_seconds = 2
with watchdog.Watchdog(cluster) as guard:
    while True:
        guard.heartbeat("work")
        if cluster.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.1)
"""


@pytest.mark.mpi
def test_a_frozen_rank_deep_in_the_tree_is_named_once():
    done = launch("-c", TREE, ranks=4, timeout=60)
    assert done.stderr.count("rn50: error:") == 1
    assert f"rank 2 on {HOST} gave no sign of life for 2 s" in done.stderr
