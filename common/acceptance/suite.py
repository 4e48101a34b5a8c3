"""Runs the checks of `rn50 accept` in turn, and puts together what accept.json holds."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import InputError
from ..mlperf import published, system
from ..model.resnet import Network
from ..settings.fields import suggest
from ..settings.locations import Location
from ..settings.schema import AcceptSettings, TrainSettings
from ..terminal import Terminal
from ..training.context import RunContext
from . import results
from .baseline import FORMAT_VERSION, Baseline
from .devices import check_devices
from .diagnosis import examine_rank
from .estimate import estimate_run
from .health import judge_health
from .links import check_links
from .results import Result
from .same_answer import check_same_answer
from .scaling import check_scaling
from .session import Session
from .soak import check_soak
from .storage import check_storage

HEALTH, SOAK = "health", "soak"
_TIMED_CHECKS: dict[str, Callable[[Session], Result]] = {
    "devices": check_devices,
    "same answer": check_same_answer,
    "links": check_links,
    "scaling": check_scaling,
    "storage": check_storage,
}
CHECKS = (HEALTH, *_TIMED_CHECKS, SOAK)


def chosen_checks(settings: AcceptSettings) -> list[str]:
    words = (settings.checks or ",".join(CHECKS)).lower().split(",")
    names = [word.strip().replace("-", " ").replace("_", " ") for word in words]
    if unknown := next((name for name in names if name not in CHECKS), None):
        raise InputError(f"--checks has no {unknown!r}{suggest(unknown, CHECKS)}")
    return names


class Suite:
    """Its results mean something on rank 0 alone."""

    def __init__(
        self, settings: AcceptSettings, cluster: Cluster, terminal: Terminal, watchdog: Watchdog
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._terminal = terminal
        self._watchdog = watchdog
        self._started_at = time.monotonic()
        self._chosen = chosen_checks(settings)
        self._results: dict[str, Result] = {}

    def run(self, run_settings: TrainSettings) -> dict[str, Any]:
        """Collective."""
        cluster = self._cluster
        settings = self._settings
        data = [Location(path) for path in (settings.data_train, settings.data_val) if path]
        if not self._can_compute():
            return self._report({}, {}, None)

        context = RunContext.check(settings, cluster, data)
        context = replace(context, placement=replace(context.placement, rejoins=True))
        workload = _workload(context, settings)
        baseline = cluster.from_root(lambda: Baseline.read(settings.baseline, workload))
        session = self._start_session(context, baseline)
        for name, check in _TIMED_CHECKS.items():
            self._run_check(name, check, session)

        val = self._open(settings.data_val)
        estimate = estimate_run(session, run_settings, len(val) if val else None)
        self._run_check(SOAK, check_soak, session)
        return self._report(system.describe(cluster, session.context.placement), workload, estimate)

    def _can_compute(self) -> bool:
        """Runs the health check. A driver or an engine that does not start leaves no other."""
        if HEALTH not in self._chosen:
            return True
        self._watchdog.heartbeat("the health check", may_compile=True)
        own, _ = examine_rank(self._settings, self._cluster)
        ranks = self._cluster.gather(own)
        if self._cluster.is_root:
            self._add(judge_health(ranks, self._cluster))
        (is_blocked,) = self._cluster.allreduce_any(own.is_blocked)
        return not is_blocked

    def _start_session(self, context: RunContext, baseline: Baseline) -> Session:
        settings = self._settings
        say = self._terminal.note
        data = self._open(settings.data_train)
        network = Network(settings.num_classes)

        if device := context.connect_early(self._watchdog):
            device.disconnect()
        self._watchdog.heartbeat("the self-test", may_compile=True)
        context = context.with_proven_step(network, [settings.image_size], say)
        context = context.with_proven_decoder(say)
        context.import_framework()
        return Session(settings, context, self._watchdog, network, baseline, data, self._started_at)

    def _open(self, path: Path | None) -> Dataset | None:
        self._watchdog.heartbeat("opening the data")
        return self._cluster.from_root(
            lambda: open_dataset(Location(path), lazily=True) if path else None
        )

    def _run_check(self, name: str, check: Callable[[Session], Result], session: Session) -> None:
        if name in self._chosen:
            self._watchdog.heartbeat(f"the check of {name}")
            self._add(check(session))

    def _add(self, result: Result) -> None:
        self._results[result.name] = result
        self._terminal.say(f"{result.name:<12}{result.outcome:<14}{result.summary}")

    def _report(
        self, machine: dict[str, Any], workload: dict[str, Any], estimate: dict[str, Any] | None
    ) -> dict[str, Any]:
        cluster = self._cluster
        reason = "--checks leaves it out" if estimate else "the devices cannot compute"
        found = [self._results.get(name) or Result.not_run(name, reason) for name in CHECKS]
        nearest = None
        if estimate:
            minutes = estimate["minutes"] if estimate["is_the_benchmark"] else None
            nearest = asdict(published.compare(workload["device"], cluster.size, minutes))
        return {
            "version": FORMAT_VERSION,
            "verdict": results.verdict(found),
            "findings": results.all_findings(found),
            "estimate": estimate,
            "nearest_published": nearest,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "minutes": (time.monotonic() - self._started_at) / 60,
            "system": machine,
            "workload": workload,
            "checks": {result.name: result.as_dict() for result in found},
            "rank_hosts": list(map(cluster.host_of, range(cluster.size if cluster.is_root else 0))),
        }


def _workload(context: RunContext, settings: AcceptSettings) -> dict[str, Any]:
    """What a baseline must share with this run."""
    placement = context.placement
    return {
        "device": placement.device_name,
        "engine": placement.engine,
        "dtype": placement.dtype,
        "threads": placement.threads if placement.gpu is None else None,
        "image_size": settings.image_size,
        "batch_size": context.batching.batch_size,
        "accumulate": context.batching.micro_batches,
        "optimizer": settings.optimizer,
    }
