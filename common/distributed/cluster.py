"""The ranks of one job, and their collectives on the host.

The rule that collectives obey: every rank calls the same ones in the same order, or the job hangs.
So a function that calls one says "Collective", and is never called under a condition that differs
between ranks. Raising is such a condition. Code that may fail on some ranks only goes inside
`sync_errors` or `from_root`, which raise on all, and must itself call no collective. An error from
anywhere else aborts the whole job.

What a rank does must not grow with the rank count. So ranks reduce, or gather to rank 0, and only
those of one host trade objects with each other.
"""

import copy
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import InputError, RunError
from ..settings.schema import TimeoutSettings

_LONGEST_NAP_SECONDS = 0.002
_HOST_NAME = np.dtype("S64")  # Linux's limit


class Finding(NamedTuple):
    rank: int  # the first that has one
    ranks: int  # how many have
    value: Any


class Cluster:
    """An MPI communicator. Gradients do not pass through it: each engine reduces its own."""

    def __init__(
        self, comm: Any = None, timeout_seconds: float = TimeoutSettings.timeout_seconds
    ) -> None:
        """Collective."""
        self.comm = comm
        self.timeout_seconds = timeout_seconds
        self.may_end_the_process = True  # as is the only way out of a stall
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.host = socket.gethostname()

        names = np.full(self.size, self.host.encode(), _HOST_NAME)
        if comm:
            comm.Allgather(names[:1].tobytes(), names.view(np.uint8))
        distinct, self.host_indices = np.unique(names, return_inverse=True)
        self.hosts: list[str] = [name.decode() for name in distinct]
        self.is_job_on_one_host = len(self.hosts) == 1

        host_index = int(self.host_indices[self.rank])
        self._host_comm = comm and comm.Split(host_index, self.rank)
        self.local_rank: int = self._host_comm.rank if comm else 0
        self.local_size: int = self._host_comm.size if comm else 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def host_of(self, rank: int) -> str:
        return self.hosts[self.host_indices[rank]]

    def name(self, rank: int, count: int = 1) -> str:
        """Of this rank, or of `count` ranks of which it is the first."""
        more = f" and {count - 1} more" if count > 1 else ""
        return f"rank {rank} on {self.host_of(rank)}{more}"

    def duplicate(self) -> "Cluster":
        """The same ranks, for the collectives of another thread. Collective."""
        twin = copy.copy(self)
        twin.comm = self.comm and self.comm.Dup()
        return twin

    def split(self, group: int) -> "Cluster":
        """The ranks that give the same number. Collective."""
        comm = self.comm and self.comm.Split(group, self.rank)
        part = Cluster(comm if comm and comm.size > 1 else None, self.timeout_seconds)
        part.is_job_on_one_host = self.is_job_on_one_host
        return part

    def local_allgather[T](self, value: T) -> list[T]:
        """The values of this host's ranks."""
        return self._host_comm.allgather(value) if self.comm else [value]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        self.barrier()
        return (self.comm.gather(value) or []) if self.comm else [value]

    def gather_array(self, values: np.ndarray) -> np.ndarray:
        """A row for each rank on rank 0, and no rows elsewhere."""
        if not self.comm:
            return values[None]
        rows = np.empty((self.size if self.is_root else 0, *values.shape), values.dtype)
        _wait(self.comm.Igather(values, rows if self.is_root else None))
        return rows

    def allreduce_sum(self, values: np.ndarray) -> np.ndarray:
        return self._allreduce(values, "SUM")

    def allreduce_mean(self, values: np.ndarray) -> np.ndarray:
        return (self.allreduce_sum(values.astype(np.float64)) / self.size).astype(values.dtype)

    def allreduce_max(self, *values: float) -> list[float]:
        return self._allreduce(np.array(values, np.float64), "MAX").tolist()

    def allreduce_min(self, *values: float) -> list[float]:
        return self._allreduce(np.array(values, np.float64), "MIN").tolist()

    def allreduce_any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank set it."""
        return list(map(bool, self.allreduce_max(*flags)))

    def barrier(self) -> None:
        if self.comm:
            _wait(self.comm.Ibarrier())

    def first_finding(self, value: Any) -> Finding | None:
        """Among the ranks whose value is not None."""
        (count,) = self.allreduce_sum(np.array([value is not None], np.int64)).tolist()
        if not count:
            return None
        (first,) = map(int, self.allreduce_min(self.size if value is None else self.rank))
        return Finding(first, count, self.broadcast(value, first))

    def broadcast[T](self, value: T, rank: int = 0) -> T:
        return self.comm.bcast(value, rank) if self.comm else value

    def from_root[T](self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone. Every rank gets its result, or its error."""
        with self.sync_errors():
            value = produce() if self.is_root else None
        return self.broadcast(value)  # type: ignore[return-value]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. The block must hold no collective."""
        failure: RunError | None = None
        try:
            yield
        except RunError as error:
            failure = error

        if found := self.first_finding(failure):
            failure = found.value
            assert failure
            if found.rank:
                failure = type(failure)(f"{self.name(found.rank)}: {failure}")
            failure.on_every_rank = True
            raise failure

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

    def _allreduce(self, values: np.ndarray, operation: str) -> np.ndarray:
        if not self.comm:
            return values
        from mpi4py import MPI

        total = np.empty_like(values)
        _wait(self.comm.Iallreduce(values, total, getattr(MPI, operation)))
        return total


def _wait(request: Any) -> None:
    """MPI's own wait spins, on a core that an engine or a slower rank could use."""
    started = time.monotonic()
    while not request.Test():
        time.sleep(min((time.monotonic() - started) / 8, _LONGEST_NAP_SECONDS))
