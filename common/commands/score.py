"""Give the benchmark's score for five or more ResNet runs, and each run's figures."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..distributed.cluster import Cluster
from ..mlperf.reader import Log, read_logs
from ..mlperf.scoring import Score, score
from ..mlperf.system import nearest_published
from ..settings.parser import Parser, resolve
from ..settings.schema import RuleSettings
from ..terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="logs, or folders of logs or runs")
    parser.add_settings(RuleSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("score")
    settings = resolve(RuleSettings, arguments)
    logs = read_logs(arguments.runs)
    result = score(logs, settings.ruleset)
    values, table = describe(logs, result)
    terminal.result(values, table)
    return result.status


def describe(logs: list[Log], result: Score) -> tuple[dict[str, Any], str]:
    runs = []
    lines = ["  minutes  epochs    top-1  log"]
    for log in logs:
        outcome = log.outcome()
        counted = any(log is member for member in result.window)
        runs.append(outcome | {"counted": counted})
        cells = (
            f"{'-' if outcome[name] is None else format(outcome[name], style):>{width}}"
            for name, style, width in (
                ("minutes", ".3f", 9),
                ("epochs", "g", 8),
                ("top1", ".2%", 9),
            )
        )
        remark = log.failure or ("is outside the window" if result.window and not counted else "")
        lines.append(f"{''.join(cells)}  {log.path} {remark}".rstrip())

    nearest = nearest_published(result.window[0], result.minutes) if result.minutes else None
    if nearest:
        lines.append(nearest.describe())

    values = {
        "nearest_published": nearest and asdict(nearest),
        "minutes": result.minutes,
        "unscaled_minutes": result.unscaled_minutes,
        "scaling_factor": result.scaling,
        "verdict": result.verdict,
        "runs": runs,
    }
    return values, "\n".join([*lines, result.verdict])
