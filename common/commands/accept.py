"""Check a cluster with the real workload, and give a verdict. It needs no data."""

import json
import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from ..acceptance.results import NOT_RUN, PASS
from ..acceptance.suite import Suite, chosen_checks
from ..acceptance.timing import STEP_DEFAULTS
from ..distributed.cluster import Cluster
from ..distributed.failures import explain
from ..distributed.gpus import claim_gpu
from ..distributed.watchdog import Watchdog
from ..errors import Exit, InputError
from ..files import write_whole
from ..mlperf.rules import TARGET_TOP1
from ..report import accept_page
from ..settings.fields import flag
from ..settings.parser import Parser, resolve
from ..settings.presets import BY_GPU_COUNT
from ..settings.proven import take_nearest_preset
from ..settings.schema import MAX_BATCH, AcceptSettings, MachineSettings, TrainSettings
from ..terminal import Terminal
from ..training.context import device_capacity
from ..training.dry_run import NO_DATA

_JSON, _PAGE = "accept.json", "accept.html"
_FINDINGS_SHOWN = 30
_BENCH_ONLY = ("seconds", "evaluate", "profile")
# A CPU takes `bench step`'s batch, with the closed schedule.
_CPU_DEFAULTS = {
    **STEP_DEFAULTS,
    "eval_period": 4,
    "eval_offset": 2,
    "accuracy_threshold": TARGET_TOP1,
}


def add_arguments(parser: Parser) -> None:
    parser.add_settings(AcceptSettings, presets=True)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with Watchdog(cluster) as watchdog:
        settings, run_settings = _resolve(arguments, cluster, terminal)
        watchdog.explain = partial(explain, batching=settings.batching(cluster.size))
        folder = settings.output_dir
        assert folder
        cluster.from_root(partial(_claim, folder))
        report = Suite(settings, cluster, terminal, watchdog).run(run_settings)

    if cluster.is_root:
        terminal.say("\n".join(_closing_lines(report)))
    cluster.from_root(partial(_write, folder, report))
    terminal.result(report, f"Verdict: {report['verdict']}. The page is {folder / _PAGE}")
    return Exit.DONE if cluster.broadcast(report["verdict"]) == PASS else Exit.TARGET_MISSED


def _resolve(
    arguments: Namespace, cluster: Cluster, terminal: Terminal
) -> tuple[AcceptSettings, TrainSettings]:
    """Its own settings, and those of the run whose time it estimates. Collective."""
    with cluster.sync_errors():
        machine = resolve(MachineSettings, arguments)
    try:
        _, gpu = claim_gpu(machine.device, cluster, machine.gpu_list)
    except InputError:  # on every rank; the health check reports it
        gpu = None
    (on_gpus,) = cluster.allreduce_any(gpu is not None)

    with cluster.sync_errors():
        if idle := [flag(name) for name in _BENCH_ONLY if vars(arguments).pop(name, None)]:
            terminal.say(f"No effect, as they are for `rn50 bench` alone: {' '.join(idle)}")
        if arguments.config == BY_GPU_COUNT or (arguments.config is None and on_gpus):
            terminal.say(take_nearest_preset(arguments, cluster.size))
        defaults = {} if arguments.config else _CPU_DEFAULTS
        settings = resolve(AcceptSettings, arguments, **defaults)
        run_settings = resolve(
            TrainSettings, arguments, **defaults, data_train=NO_DATA, data_val=NO_DATA
        )
        chosen_checks(settings)

    capacity = device_capacity(settings, cluster) if on_gpus else MAX_BATCH
    with cluster.sync_errors():
        return settings.fitted(cluster.size, capacity), run_settings


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write into {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write into {folder}")
    for name in (_JSON, _PAGE):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists; give another --output-dir")


def _write(folder: Path, report: dict[str, Any]) -> None:
    write_whole(folder / _JSON, json.dumps(report, indent=1).encode())
    write_whole(folder / _PAGE, accept_page.render(report).encode(errors="replace"))


def _closing_lines(report: dict[str, Any]) -> list[str]:
    findings = report["findings"]
    lines = [
        f"Finding in {finding['check']}, {accept_page.place_of(finding)}: {finding['message']}"
        for finding in findings[:_FINDINGS_SHOWN]
    ]
    if len(findings) > _FINDINGS_SHOWN:
        lines.append(f"{len(findings) - _FINDINGS_SHOWN:,} more findings are in {_JSON}")

    checks = report["checks"]
    lines += [f"Too noisy: {doubt}" for check in checks.values() for doubt in check["doubts"]]
    if skipped := [name for name, check in checks.items() if check["outcome"] == NOT_RUN]:
        lines.append(f"Not run: {', '.join(skipped)}")
    return [*lines, *accept_page.outlook(report)]
