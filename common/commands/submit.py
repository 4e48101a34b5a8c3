"""Build a submission package from five or more runs, and run the official checkers on it."""

import dataclasses
from argparse import Namespace
from pathlib import Path

from ..distributed.cluster import Cluster
from ..errors import Exit, InputError
from ..mlperf import checkers, submission
from ..mlperf.reader import read_logs
from ..mlperf.scoring import RUNS, ruleset_of, score
from ..settings.parser import Parser, resolve
from ..settings.schema import SubmitSettings
from ..terminal import Terminal
from .score import describe


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="logs, or folders of logs or runs")
    parser.add_settings(SubmitSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("submit")
    settings = resolve(SubmitSettings, arguments)
    logs = read_logs(arguments.runs)
    result = score(logs, settings.ruleset)
    if not result.window:
        raise InputError(
            f"a submission takes {RUNS} runs, and {arguments.runs[0]} gives {len(logs)}"
        )

    package = submission.build(result.window, settings.output_dir, settings)
    values, table = describe(logs, result)
    terminal.say(table)

    ruleset = settings.ruleset or ruleset_of(result.window)
    checks = []
    for check in checkers.run_all(package, result.window, ruleset):
        checks.append(check)
        terminal.say(
            f"Checker {check.name}: {': '.join(filter(None, (check.outcome, check.detail)))}"
        )
    for note in package.notes:
        terminal.say(f"Note: {note}")

    accepted = not result.status and all(check.outcome != "failed" for check in checks)
    folder = package.root / package.org
    terminal.result(
        values
        | {"package": str(folder), "passed": accepted, "notes": package.notes}
        | {"checks": list(map(dataclasses.asdict, checks))},
        f"{folder} {'passes' if accepted else 'is not a valid submission'}; "
        "MLCommons has not verified it",
    )
    return Exit.DONE if accepted else Exit.FAILED
