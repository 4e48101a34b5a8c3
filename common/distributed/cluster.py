"""The ranks of one job, and their collectives on the host.

The rule that collectives obey: every rank calls the same ones in the same order, or the job hangs.
So a function that calls one says "Collective", and is never called under a condition that differs
between ranks. Raising is such a condition. Code that may fail on some ranks only goes inside
`sync_errors` or `from_root`, which raise on all, and must itself call no collective. An error from
anywhere else aborts the whole job.

A process that no launcher started never loads MPI.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np

from ..errors import InputError, RunError

T = TypeVar("T")

# Set by Open MPI, by MPICH and its kin, and by PMIx launchers such as srun.
_LAUNCHER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_MPICH_FAMILY = ("MPICH", "MVAPICH", "Intel MPI")
_LONGEST_NAP_SECONDS = 0.002


class Cluster:
    """An MPI communicator. Gradients do not pass through it: each engine reduces its own."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.hosts = self.allgather(socket.gethostname())
        self.local_ranks = [r for r, host in enumerate(self.hosts) if host == self.hosts[self.rank]]
        self.local_rank = self.local_ranks.index(self.rank)

    @classmethod
    def join(cls) -> "Cluster":
        """Meet the other ranks, if a launcher started this process."""
        rank = launched_rank()
        size = launched_size()
        if rank is None or size == 1:
            return cls()

        try:
            return cls(_start_mpi(rank, size))
        except InputError:
            # One rank speaks for all. With no size to go by, rank 0 notices nothing.
            if rank == 0 or (rank == 1 and not size):
                raise
        time.sleep(2)  # the launcher may kill the speaker once another rank exits
        sys.exit(InputError.status)

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"

    def names(self, ranks: list[int]) -> str:
        return self.name(ranks[0]) + (f" and {len(ranks) - 1} more" if len(ranks) > 1 else "")

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.comm.allgather(value) if self.comm else [value]

    def allreduce_sum(self, values: np.ndarray) -> np.ndarray:
        if not self.comm:
            return values
        total = np.empty_like(values)
        self.comm.Allreduce(values, total)
        return total

    def allreduce_mean(self, values: np.ndarray) -> np.ndarray:
        return (self.allreduce_sum(values.astype(np.float64)) / self.size).astype(values.dtype)

    def allreduce_any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank set it."""
        mine = np.array(flags, np.int32)
        total = mine.copy()
        if self.comm:
            started = time.monotonic()
            request = self.comm.Iallreduce(mine, total)
            while not request.Test():  # MPI's own wait spins, on a core that the engine is using
                time.sleep(min((time.monotonic() - started) / 8, _LONGEST_NAP_SECONDS))
        return [bool(count) for count in total]

    def barrier(self) -> None:
        if self.comm:
            self.comm.Barrier()

    def from_root(self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone. Every rank gets its result, or its error."""
        with self.sync_errors():
            value = produce() if self.is_root else None
        return self.comm.bcast(value) if self.comm else value  # type: ignore[return-value]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. The block must hold no collective."""
        failure: RunError | None = None
        try:
            yield
        except RunError as error:
            failure = error

        for rank, found in enumerate(self.allgather(failure)):
            if found is not None:
                if rank:
                    found = type(found)(f"{self.name(rank)}: {found}")
                found.on_every_rank = True
                raise found

    def refuse_ranks(self, command: str) -> None:
        with self.sync_errors():
            if self.size > 1:
                raise InputError(f"rn50 {command} is one process; run it without mpirun")

    def abort(self, status: int) -> NoReturn:
        """End every rank now, since the others may be waiting for this one."""
        sys.stdout.flush()
        sys.stderr.flush()
        if self.comm:
            time.sleep(0.2)  # the launcher drops output that it has not passed on yet
            self.comm.Abort(status)
        os._exit(status)


def launched_rank() -> int | None:
    return _launcher_value(_LAUNCHER_RANKS)


def launched_size() -> int | None:
    return _launcher_value(_LAUNCHER_SIZES)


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

    MPI.Init_thread(MPI.THREAD_MULTIPLE)
    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (rank, size or world.size):
        raise refusal(f"{size or 'several'} ranks were launched, but each finds itself alone")
    return Intracomm(world)


def _launcher_value(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)
