"""Check that this machine, or under mpirun this job, can train. Faults come with remedies."""

from argparse import Namespace
from collections import defaultdict
from typing import Any

from .. import diagnosis
from ..cluster import Cluster
from ..errors import Exit
from ..flags import Parser
from ..terminal import Terminal
from ..watchdog import Watchdog

_TIMEOUT_SECONDS = 120


def add_arguments(parser: Parser) -> None:
    """It has only the arguments that every command has."""


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with Watchdog(cluster, _TIMEOUT_SECONDS) as watchdog:
        ranks = cluster.gather(diagnosis.examine_rank(cluster))
        watchdog.at("the allreduce")
        allreduce = diagnosis.time_allreduce(cluster) if cluster.size > 1 else None
    said: dict[str, list[int]] = defaultdict(list)
    faulty: dict[str, list[int]] = defaultdict(list)
    for rank, found in enumerate(ranks):
        for name, value in found.facts.items():
            said[f"{name.replace('_mb', ' (MB)').replace('_', ' ')}: {_in_words(value)}"].append(
                rank
            )
        for fault in found.faults:
            faulty[fault].append(rank)

    def located(line: str, where: list[int]) -> str:
        return line if len(where) == cluster.size else f"{line} [{cluster.names(where)}]"

    for line, where in said.items():
        terminal.say(located(line, where))
    if allreduce:
        terminal.say(
            f"allreduce of one gradient over {cluster.size} ranks through MPI: "
            f"{1000 * allreduce['seconds']:.0f} ms, {allreduce['gigabytes_per_second']:.2f} GB/s"
        )
    faults = [located(*item) for item in faulty.items()] + list(diagnosis.compare_ranks(ranks))
    terminal.result(
        {"ranks": [found.facts for found in ranks], "allreduce": allreduce, "faults": faults},
        "\n".join(f"Fault: {fault}" for fault in faults) or "No faults found.",
    )
    return Exit.FAILED if faults else Exit.DONE


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "".join(f"\n  {name}: {each}" for name, each in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
