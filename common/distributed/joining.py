"""Meets the other ranks through MPI, or says in good time why it could not.

A process that no launcher started never loads MPI.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError
from ..terminal import complain, warn
from . import network
from .cluster import Cluster

# Set by Open MPI, by MPICH and its kin, and by PMIx launchers such as srun.
_LAUNCHER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LAUNCHER_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_MPICH_FAMILY = ("MPICH", "MVAPICH", "Intel MPI")
_MOST_RANKS_IN_A_ROLL_CALL = 64  # beyond that, one answers for each host
_TURN_SECONDS = 2.0  # in which a launcher ends the job, once a rank has spoken and gone


def join(timeout_seconds: float) -> Cluster:
    rank = launched_rank()
    size = launched_size()
    if (size or 2) == 1 or (rank is None and not size):
        return Cluster(timeout_seconds=timeout_seconds)

    try:
        if rank is None:
            raise InputError(
                f"srun started {size} tasks without MPI, so each would train alone on the first "
                "GPU; give it --mpi=pmi2, or --mpi=pmix for Open MPI. For one rank inside such a "
                "step, use mpirun -n 1"
            )
        with _deadline(timeout_seconds, "start MPI", "a rank is frozen, missing or cut off"):
            world = _start_mpi(rank, size)
        with _deadline(
            timeout_seconds, "pass a first message", "the hosts cannot reach each other"
        ):
            return Cluster(world, timeout_seconds)
    except InputError:
        # One rank speaks for all. With no size to go by, rank 0 notices nothing.
        rank = _launcher_value((*_LAUNCHER_RANKS, "SLURM_PROCID"))
        if not rank or (rank == 1 and not size):
            raise
    time.sleep(_TURN_SECONDS)  # the launcher may kill the speaker once another rank exits
    sys.exit(InputError.status)


def launched_rank() -> int | None:
    return _launcher_value(_LAUNCHER_RANKS)


def launched_size() -> int | None:
    return _launcher_value(_LAUNCHER_SIZES)


@contextmanager
def _deadline(seconds: float, goal: str, cause: str) -> Iterator[None]:
    """No rank can ask the others yet. So those that wait say who they are, and the first fails."""
    rank = launched_rank() or 0
    size = launched_size() or 0
    done = threading.Event()

    def give_up() -> None:
        if done.wait(seconds):
            return
        if size <= _MOST_RANKS_IN_A_ROLL_CALL or not _launcher_value(_LAUNCHER_LOCAL_RANKS):
            warn(f"rn50: rank {rank} is waiting on {network.describe_host()}")
        if done.wait(_TURN_SECONDS * (min(rank, 2) + 0.25)):
            return
        complain(
            f"{f'the {size}' if size else 'the'} ranks did not {goal} within {seconds:g} s, so "
            f"{cause}. Those that are waiting are listed above. {network.remedy('MPI')}"
        )
        # Before MPI is up, MPICH's launcher ends the other hosts' ranks only for a signal.
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=give_up, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _start_mpi(rank: int, size: int | None) -> Any:
    def refusal(problem: str) -> InputError:
        return InputError(f"{problem}; use the mpirun that belongs to the MPI library mpi4py loads")

    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
        from mpi4py.util.pkl5 import Intracomm
    except (ImportError, RuntimeError) as error:
        raise refusal(f"mpi4py cannot load an MPI library ({str(error).splitlines()[0]})") from None

    vendor = MPI.get_vendor()[0]
    if "OMPI_COMM_WORLD_RANK" in os.environ and vendor in _MPICH_FAMILY:  # it would crash
        raise refusal(f"Open MPI launched this job, but mpi4py loads {vendor}")

    # mpi4py's own call keeps the GIL, and the deadline's thread could then never run.
    provided = ctypes.c_int()
    start = ctypes.CDLL(MPI.__file__).MPI_Init_thread
    start(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(provided))
    world = MPI.COMM_WORLD
    world.Set_errhandler(MPI.ERRORS_RETURN)

    if (world.rank, world.size) != (rank, size or world.size):
        raise refusal(f"{size or 'several'} ranks were launched, but each finds itself alone")
    if provided.value < MPI.THREAD_MULTIPLE:
        raise InputError("MPI lacks MPI_THREAD_MULTIPLE; use a build of it with threads")
    return Intracomm(world)


def _launcher_value(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)
