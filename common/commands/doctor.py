"""Check that this machine, or under mpirun this job, can train. Faults come with remedies."""

from argparse import Namespace
from collections import defaultdict
from typing import Any

from ..acceptance import diagnosis
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import Exit
from ..settings.parser import Parser, resolve
from ..settings.schema import MachineSettings
from ..terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_settings(MachineSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with cluster.sync_errors():
        settings = resolve(MachineSettings, arguments)
    with Watchdog(cluster) as watchdog:
        watchdog.heartbeat("loading the engines", may_compile=True)
        own, machine = diagnosis.examine_rank(settings, cluster)
        ranks = cluster.gather(own)
        allreduce = diagnosis.time_allreduce(settings, machine, own, cluster, watchdog)

    # What several ranks found alike is said once.
    said: dict[str, list[int]] = defaultdict(list)
    for rank, found in enumerate(ranks):
        for name, value in found.properties.items():
            title = name.replace("_mb", " (MB)").replace("_", " ")
            said[f"{title}: {_in_words(value)}"].append(rank)

    def located(line: str, where: list[int]) -> str:
        return (
            line if len(where) == cluster.size else f"{line} [{cluster.name(where[0], len(where))}]"
        )

    for line, where in said.items():
        terminal.say(located(line, where))
    if allreduce:
        terminal.say(
            f"allreduce of one gradient over {cluster.size} ranks through {allreduce['library']}: "
            f"{1000 * allreduce['seconds']:.0f} ms, {allreduce['gigabytes_per_second']:.2f} GB/s"
        )

    faults = [located(fault, where) for where, fault in diagnosis.all_faults(ranks)]
    terminal.result(
        {"ranks": [found.properties for found in ranks], "allreduce": allreduce, "faults": faults},
        "\n".join(f"Fault: {fault}" for fault in faults) or "No faults found.",
    )
    return Exit.FAILED if cluster.broadcast(bool(faults)) else Exit.DONE


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "".join(f"\n  {name}: {each}" for name, each in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
