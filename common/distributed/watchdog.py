"""Ends the whole job, with one message, when a rank fails, falls silent or stalls.

The main thread notes its progress with `heartbeat`. A second thread on each rank trades beats with
its neighbours in a tree, over a communicator of its own, so this works while the main threads are
stuck. A beat to a parent sums up the sender's whole subtree, so no rank hears more than nine.

    state     how it shows                                           who speaks
    running   some rank's count of moves keeps rising
    failed    the main thread raised on some ranks only              rank 0, which gets the error
    silent    no beat from a neighbour within the timeout            rank 0, or rank 1 about rank 0
    stalled   beats arrive, but no count rose within the timeout     rank 0
    done      the block ended, or raised on every rank               nobody: the threads stand down

Failed, silent and stalled end in MPI's abort, since the other ranks may be waiting in a collective.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from ..errors import InputError, RunError
from ..files import Progress
from ..terminal import complain
from .cluster import Cluster
from .failures import explain

FAN_OUT = 8
# Compiling gives no sign of progress. The rules allow half an hour for all of start-up.
COMPILE_TIMEOUT_SECONDS = 28 * 60.0
_POLL_SECONDS = 0.1
_MAX_BEAT_SECONDS = 2.0
_GRACE_SECONDS = 5.0
_PLACES_SHOWN = 6


class Group(NamedTuple):
    """The ranks that are at one place."""

    ranks: int
    first: int


@dataclass(frozen=True)
class Beat:
    moves: int = 0
    is_compiling: bool = False
    places: dict[str, Group] = field(default_factory=dict)

    def __add__(self, other: "Beat") -> "Beat":
        """It keeps the rarest places, which are the telling ones, and the commonest."""
        places = dict(self.places)
        for place, group in other.places.items():
            known = places.get(place, Group(0, group.first))
            places[place] = Group(known.ranks + group.ranks, min(known.first, group.first))
        ordered = sorted(places.items(), key=lambda item: item[1])
        del ordered[_PLACES_SHOWN - 1 : -1]
        return Beat(
            self.moves + other.moves, self.is_compiling and other.is_compiling, dict(ordered)
        )


@dataclass
class Peer:
    beat: Beat = Beat()
    heard_at: float = field(default_factory=time.monotonic)
    has_left: bool = False


class Watchdog:
    def __init__(self, cluster: Cluster) -> None:
        """Collective."""
        self._cluster = cluster
        self.timeout_seconds = cluster.timeout_seconds

        # A run replaces these once it knows its batch and has somewhere to write.
        self.explain: Callable[[BaseException], RunError] = explain
        self.record: Callable[[RunError], None] = lambda failure: None

        self._comm = cluster.duplicate().comm
        first_child = cluster.rank * FAN_OUT + 1
        self._children = range(first_child, min(first_child + FAN_OUT, cluster.size))
        parents = [] if cluster.is_root else [(cluster.rank - 1) // FAN_OUT]
        self._peers = {rank: Peer() for rank in (*parents, *self._children)}
        self._sending: list[Any] = []

        self._moves = 0
        self._place = ("start-up", False)
        self._advice = ""
        self._done = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._guard, daemon=True)

    def heartbeat(self, place: str, may_compile: bool = False) -> None:
        """Notes progress. While all ranks may be compiling, a longer timeout applies."""
        self._place = (place, may_compile)
        self._moves += 1

    @contextmanager
    def advising(self, advice: str) -> Iterator[None]:
        """Adds this to the message of any failure inside the block."""
        self._advice = advice
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = str(self.explain(error)).partition("\n")[0]
            raise RunError(f"{self._place[0]} failed: {cause.rstrip('.')}. {advice}") from None
        self._advice = ""

    def __enter__(self) -> "Watchdog":
        if self._cluster.may_end_the_process:
            self._thread.start()
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: TracebackType | None) -> None:
        if raised is None:
            self._stand_down()
            return
        error = self.explain(raised)
        if self._comm and not error.on_every_rank:
            self._report(type(error)(f"{self._cluster.name(self._cluster.rank)}: {error}"))
        self.record(error)
        self._stand_down()
        raise error from None

    def _report(self, error: RunError) -> NoReturn:
        """Through rank 0, so that a fault that strikes every rank is still printed once."""
        if not self._cluster.is_root:
            self._sending.append(self._comm.isend(error, 0))
            time.sleep(_GRACE_SECONDS)
        self._end_job(error)

    def _end_job(self, error: RunError) -> NoReturn:
        self._ending.acquire()  # never released: the first cause is the only one
        threading.Timer(_GRACE_SECONDS, os._exit, [error.status]).start()  # if a disk or MPI hangs
        complain(str(error))
        self.record(error)
        self._cluster.abort(error.status)

    def _stand_down(self) -> None:
        self._cluster.barrier()
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

        # MPI wants every message received before it ends.
        self._send(None)
        while self._sending or not all(peer.has_left for peer in self._peers.values()):
            self._receive()
            time.sleep(_POLL_SECONDS / 100)

    def _guard(self) -> None:
        try:
            self._watch()
        except Exception as error:  # MPI may raise when a link fails
            self._end_job(RunError(f"{self._cluster.name(self._cluster.rank)}: {explain(error)}"))

    def _watch(self) -> None:
        woke_at = moved_at = time.monotonic()
        sent = last = Beat()
        sent_at = 0.0
        while not self._done.wait(_POLL_SECONDS):
            now = time.monotonic()
            if now - woke_at > self.timeout_seconds / 2:  # this process was suspended, not others
                moved_at = now
                for peer in self._peers.values():
                    peer.heard_at = now
            woke_at = now

            self._receive()
            beat = self._subtree()
            if beat.moves != last.moves:
                moved_at = now
            last = beat
            if now - sent_at >= self._beat_seconds or beat.is_compiling != sent.is_compiling:
                self._send(beat)
                sent = beat
                sent_at = now

            self._check_silence(now)
            if self._cluster.is_root:
                self._check_stall(beat, now - moved_at)

    @property
    def _beat_seconds(self) -> float:
        return min(self.timeout_seconds / 10, _MAX_BEAT_SECONDS)

    def _subtree(self) -> Beat:
        place, may_compile = self._place
        own = Beat(self._moves + Progress.count, may_compile, {place: Group(1, self._cluster.rank)})
        return sum((self._peers[rank].beat for rank in self._children), own)

    def _send(self, beat: Beat | None) -> None:
        """None is a rank's last message."""
        message = (self._cluster.rank, beat)
        self._sending.extend(self._comm.isend(message, rank) for rank in self._peers)

    def _receive(self) -> None:
        """Also lets go of the sends that are complete."""
        for request in list(self._sending):
            if request.test()[0]:
                self._sending.remove(request)

        # A probe may only fetch a message from the network, for the next probe to find.
        while self._comm and (message := self._comm.improbe() or self._comm.improbe()):
            content = message.recv()
            if isinstance(content, RunError):
                self._end_job(content)
            rank, beat = content
            self._peers[rank] = Peer(beat or self._peers[rank].beat, has_left=beat is None)

    def _check_silence(self, now: float) -> None:
        """A silent rank is its parent's to report. Its children follow, in case that fails."""
        own_rank = self._cluster.rank
        for rank, peer in self._peers.items():
            delay = 0 if rank in self._children or own_rank == 1 else 2 * _GRACE_SECONDS
            if now - peer.heard_at > self.timeout_seconds + delay:
                error = self._fault(
                    f"{self._cluster.name(rank)} gave no sign of life for "
                    f"{self.timeout_seconds:g} s, so it is frozen or cut off"
                )
                if rank == 0:
                    self._end_job(error)
                self._report(error)

    def _check_stall(self, beat: Beat, still_seconds: float) -> None:
        limit = max(self.timeout_seconds, COMPILE_TIMEOUT_SECONDS if beat.is_compiling else 0)
        # Silence is the better diagnosis, so it gets the time to show first.
        if still_seconds > limit + 2 * self._beat_seconds:
            self._end_job(self._fault(f"no rank made progress for {limit:g} s"))

    def _fault(self, cause: str) -> RunError:
        whereabouts = ", ".join(
            f"{self._cluster.name(group.first, group.ranks)} last at {place}"
            for place, group in sorted(self._subtree().places.items(), key=lambda item: item[1])
        )
        return RunError(f"{cause}; {whereabouts}" + (f". {self._advice}" if self._advice else ""))
