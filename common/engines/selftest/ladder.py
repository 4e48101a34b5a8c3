"""Chooses among ways of doing one job, by trying them on this machine before the clock starts.

It knows nothing of what the ways are. Each has a trial, which checks it against the plain way and
times it, in a process of its own.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

from ...distributed.cluster import Cluster, Finding
from ...errors import InputError, RunError
from ...terminal import Say
from ..caches import entry_path, recall, remember, source_digest
from .isolation import CallFailed, call_isolated

_PACKAGE = Path(__file__).parents[2]
_TIE = 0.03  # times closer than this share are noise
_FAILURE_KEPT_SECONDS = 24 * 3600  # its cause may have been mended
_FIRST_WORD_SECONDS = 2.0
_NEXT_WORD_SECONDS = 30.0


@dataclass(frozen=True)
class Candidate[T]:
    name: str
    choice: T
    trial: Callable[[], float]  # returns seconds, or raises; its repr is part of the cache's key


@dataclass(frozen=True)
class Rung[T]:
    """A step of the ladder from the fastest way to the plainest."""

    candidates: Sequence[Candidate[T]]  # each is tried only if those before it fail
    required_by: str | None = None  # the flag that asks for it
    obstacle: str | None = None  # why it cannot work on this rank, if that needs no trial
    # For a way that takes minutes to compile: how long the plain way's run must be, to repay them.
    repaid_after_seconds: float = 0.0


@dataclass(frozen=True)
class Verdict:
    seconds: float = inf
    fault: str | None = None
    is_bad_setup: bool = False  # which no other way gets round, such as a library that is broken
    reached_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class SelfTest:
    cluster: Cluster
    machine: Any  # all that a verdict depends on, beside the trial and rn50's source
    say: Say

    def first_that_agrees[T](self, ladder: Sequence[Rung[T]]) -> T:
        """Where a seed must repeat, times cannot decide. The last rung is trusted. Collective."""
        for rung in ladder[:-1]:
            if passed := self._climb(rung):
                return passed[0].choice
        return self._last_resort(ladder[-1])

    def fastest_that_agrees[T](self, ladder: Sequence[Rung[T]], repeats: float = inf) -> T:
        """`repeats` is how often the run does what a trial times. Collective."""
        *faster_rungs, plain_rung = ladder
        if not faster_rungs and len(plain_rung.candidates) == 1:
            return self._last_resort(plain_rung)
        plain = self._climb(plain_rung)
        plain_seconds = plain[1] if plain else inf

        sound: list[tuple[Candidate[T], float]] = []
        for rung in faster_rungs:
            leads = any(seconds <= plain_seconds * (1 + _TIE) for _, seconds in sound)
            if rung.repaid_after_seconds and (
                leads or not self._repays(rung, plain_seconds * repeats)
            ):
                continue
            if passed := self._climb(rung):
                sound.append(passed)
        if plain:
            sound.append(plain)
        if not sound:
            return plain_rung.candidates[-1].choice  # the run will meet the fault, and report it

        best = min(seconds for _, seconds in sound)
        winner = next(candidate for candidate, seconds in sound if seconds <= best * (1 + _TIE))
        if winner is not sound[0][0]:
            first, seconds = sound[0]
            self.say(f"Self-test: {winner.name} is {seconds / best:.2f}x as fast as {first.name}")
        return winner.choice

    def _last_resort[T](self, rung: Rung[T]) -> T:
        if rung.required_by:
            self._climb(rung)
        return rung.candidates[-1].choice

    def _repays[T](self, rung: Rung[T], plain_run_seconds: float) -> bool:
        if plain_run_seconds > rung.repaid_after_seconds:
            return True
        (uncompiled,) = self.cluster.allreduce_any(self._recall(rung.candidates[0]) is None)
        if uncompiled:
            name = rung.candidates[-1].name
            self.say(f"Self-test: skipped {name}, as this run is too short to repay compiling it")
        return not uncompiled

    def _climb[T](self, rung: Rung[T]) -> tuple[Candidate[T], float] | None:
        """The first candidate that passes on every rank, with the slowest rank's time."""
        if obstacle := self.cluster.first_finding(rung.obstacle):
            self._drop(rung, rung.candidates[-1], obstacle)
            return None

        for candidate in rung.candidates:
            with self._announcing(candidate.name):
                mine = self._verdict(candidate, retries_failure=bool(rung.required_by))
                self.cluster.barrier()
            with self.cluster.sync_errors():
                if mine.is_bad_setup:
                    raise InputError(mine.fault)
            fault = self.cluster.first_finding(mine.fault)
            if fault is None:
                (slowest,) = self.cluster.allreduce_max(mine.seconds)
                return candidate, slowest
            self._drop(rung, candidate, fault)
        return None

    def _drop[T](self, rung: Rung[T], candidate: Candidate[T], fault: Finding) -> None:
        where = f" on {self.cluster.name(fault.rank, fault.ranks)}" if self.cluster.size > 1 else ""
        why = f"{candidate.name}{where}: {fault.value}"
        if rung.required_by and candidate is rung.candidates[-1]:
            error = RunError(f"{rung.required_by} failed the self-test of {why}")
            error.on_every_rank = True
            raise error
        self.say(f"Self-test: dropped {why}")

    def _verdict[T](self, candidate: Candidate[T], retries_failure: bool) -> Verdict:
        key = self._key(candidate)
        known = self._recall(candidate)
        if known and not known.fault:
            return known
        if known and not retries_failure:
            path = entry_path("verdicts", key)
            return replace(known, fault=f"{known.fault} (found earlier; to retry, delete {path})")

        try:
            verdict = Verdict(call_isolated(candidate.trial))
        except CallFailed as failure:
            verdict = Verdict(fault=str(failure), is_bad_setup=failure.bad_input)
            if failure.transient or failure.bad_input:
                return verdict
        remember("verdicts", key, asdict(verdict))
        return verdict

    def _recall[T](self, candidate: Candidate[T]) -> Verdict | None:
        stored = recall("verdicts", self._key(candidate))
        verdict = Verdict(**stored) if stored else None
        if verdict and verdict.fault and time.time() - verdict.reached_at > _FAILURE_KEPT_SECONDS:
            return None
        return verdict

    def _key[T](self, candidate: Candidate[T]) -> list[Any]:
        return [self.machine, source_digest(_PACKAGE), repr(candidate.trial)]

    @contextmanager
    def _announcing(self, name: str) -> Iterator[None]:
        """From a thread, as this rank may only be waiting for another's trial."""
        started = time.monotonic()
        done = threading.Event()

        def speak() -> None:
            if done.wait(_FIRST_WORD_SECONDS):
                return
            self.say(f"Self-test: checking {name}, once for this machine and these shapes")
            while not done.wait(_NEXT_WORD_SECONDS):
                seconds = time.monotonic() - started
                self.say(f"Self-test: still compiling and checking {name}, after {seconds:.0f} s")

        threading.Thread(target=speak, daemon=True).start()
        try:
            yield
        finally:
            done.set()
