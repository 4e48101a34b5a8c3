"""Ends the whole job, with one message, when a rank fails, falls silent or stalls.

The main thread notes its progress with `heartbeat`. A second thread on each rank trades the latest
beat with rank 0, over a communicator of its own, so this works while the main threads are stuck.

    state     how it shows                                           who speaks
    running   some rank's count of moves keeps rising
    failed    the main thread raised on some ranks only              rank 0, which gets the error
    silent    no beat from a rank within the timeout                 rank 0, or rank 1 about rank 0
    stalled   beats arrive, but no count rose within the timeout     rank 0
    done      the block ended, or raised on every rank               nobody: the threads stand down

Failed, silent and stalled end in MPI's abort, since the other ranks may be waiting in a collective.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from ..errors import RunError
from ..terminal import complain
from .cluster import Cluster
from .failures import explain

_POLL_SECONDS = 0.1
_MAX_BEAT_SECONDS = 5.0
_GRACE_SECONDS = 5.0
# Compiling and indexing give no sign of progress. The rules allow an open run this long to start.
_LONG_TIMEOUT_SECONDS = 4 * 3600.0
_PLACES_SHOWN = 6


class Beat(NamedTuple):
    moves: int = 0
    place: str = "start-up"
    long_timeout: bool = True


@dataclass
class Peer:
    beat: Beat = field(default_factory=Beat)
    heard_at: float = field(default_factory=time.monotonic)
    received: int = 0


class Watchdog:
    def __init__(self, cluster: Cluster, timeout_seconds: float) -> None:
        """Collective."""
        self._cluster = cluster
        self._timeout = timeout_seconds
        self._beat_seconds = min(timeout_seconds / 5, _MAX_BEAT_SECONDS)

        # A run replaces these once it knows its batch and has somewhere to write.
        self.explain: Callable[[BaseException], RunError] = explain
        self.record: Callable[[RunError], None] = lambda failure: None

        self._comm = cluster.comm.Dup() if cluster.comm else None
        partners = range(1, cluster.size) if cluster.is_root else [0]
        self._peers = {rank: Peer() for rank in partners}
        self._sending: list[Any] = []
        self._beats_sent = 0

        self._beat = Beat()
        self._moved_at = time.monotonic()
        self._done = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._guard, daemon=True)

    def heartbeat(self, place: str, long_timeout: bool = False) -> None:
        """Notes progress. The long timeout is for work in which all ranks may rightly be slow."""
        self._beat = Beat(self._beat.moves + 1, place, long_timeout)
        self._moved_at = time.monotonic()

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: TracebackType | None) -> None:
        if raised is None:
            self._stand_down()
            return
        error = self.explain(raised)
        if self._comm and not error.on_every_rank:
            self._report(error)
        self.record(error)
        self._stand_down()
        raise error from None

    def _report(self, error: RunError) -> NoReturn:
        """Through rank 0, so that a fault that strikes every rank is still printed once."""
        assert self._comm
        error = type(error)(f"{self._cluster.name(self._cluster.rank)}: {error}")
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
        self._thread.join()
        if self._comm:  # MPI wants every message received before it ends
            sent = self._cluster.allgather(self._beats_sent)
            while self._sending or any(p.received < sent[r] for r, p in self._peers.items()):
                self._receive()

    def _guard(self) -> None:
        try:
            self._watch()
        except Exception as error:  # MPI may raise when a link fails
            self._end_job(RunError(f"{self._cluster.name(self._cluster.rank)}: {explain(error)}"))

    def _watch(self) -> None:
        woke_at = sent_at = time.monotonic()
        while not self._done.wait(_POLL_SECONDS):
            now = time.monotonic()
            if now - woke_at > self._timeout / 2:  # this process was suspended, not the others
                self._moved_at = now
                for peer in self._peers.values():
                    peer.heard_at = now
            woke_at = now

            if self._comm:
                if now - sent_at >= self._beat_seconds:
                    self._send_beat()
                    sent_at = now
                self._receive()
            if fault := self._silence(now) or self._stall(now):
                self._end_job(RunError(fault))

    def _send_beat(self) -> None:
        assert self._comm
        message = (self._cluster.rank, self._beat)
        self._sending.extend(self._comm.isend(message, rank) for rank in self._peers)
        self._beats_sent += 1

    def _receive(self) -> None:
        """Also lets go of the sends that are complete."""
        assert self._comm
        for request in list(self._sending):
            if request.test()[0]:
                self._sending.remove(request)

        # A probe may only fetch a message from the network, for the next probe to find.
        while message := self._comm.improbe() or self._comm.improbe():
            content = message.recv()
            if isinstance(content, RunError):
                self._end_job(content)
            rank, beat = content
            peer = self._peers[rank]
            now = time.monotonic()
            if beat.moves != peer.beat.moves:
                self._moved_at = now
            self._peers[rank] = Peer(beat, now, peer.received + 1)

    def _silence(self, now: float) -> str | None:
        # If rank 0 is the silent one, rank 1 says so, and the rest only follow.
        limit = self._timeout + (_GRACE_SECONDS if self._cluster.rank > 1 else 0)
        silent = [rank for rank, peer in self._peers.items() if now - peer.heard_at > limit]
        if not silent:
            return None
        return (
            f"{self._cluster.names(silent)} gave no sign of life for {limit:g} s, so it "
            f"is frozen or cut off; {self._whereabouts()}"
        )

    def _stall(self, now: float) -> str | None:
        beats = [self._beat, *(peer.beat for peer in self._peers.values())]
        limit = self._timeout
        if all(beat.long_timeout for beat in beats):
            limit = max(limit, _LONG_TIMEOUT_SECONDS)

        # Silence is the better diagnosis, so it gets the time to show first.
        waited = now - self._moved_at - 2 * self._beat_seconds
        if not self._cluster.is_root or waited <= limit:
            return None
        return f"no rank made progress for {limit:g} s; {self._whereabouts()}"

    def _whereabouts(self) -> str:
        """Ranks grouped by place, the odd ones out first."""
        beats = {self._cluster.rank: self._beat} | {r: p.beat for r, p in self._peers.items()}
        groups = defaultdict(list)
        for rank in sorted(beats):
            groups[beats[rank].place].append(rank)
        shown = sorted(groups.items(), key=lambda group: len(group[1]))[:_PLACES_SHOWN]
        return ", ".join(f"{self._cluster.names(ranks)} last at {place}" for place, ranks in shown)
