"""Sorts runs into sets, such as two systems' five runs each, and gives each set its figure."""

import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..mlperf.scoring import RUNS, SAME_IN_A_SET, score
from ..mlperf.system import nearest_published
from ..run_dir import RESULT
from .history import History


@dataclass(frozen=True)
class RunSet:
    folder: Path
    runs: list[History]
    minutes: float | None
    verdict: str
    nearest: str | None = None


def find_sets(runs: list[History], ruleset: str | None) -> list[RunSet]:
    """Runs are one set if they lie side by side and differ in nothing but their seeds."""
    groups = defaultdict(list)
    for run in runs:
        path = Path(os.path.abspath(run.log.path))
        folder = path.parents[1] if path.name == RESULT else path.parent
        setup = [run.log.value(key) for key in SAME_IN_A_SET if key != "submission_division"]
        groups[folder, repr(setup), repr(run.recipe)].append(run)
    return [_scored(folder, members, ruleset) for (folder, *_), members in groups.items()]


def _scored(folder: Path, runs: list[History], ruleset: str | None) -> RunSet:
    logs = [run.log for run in runs]
    if len(logs) >= RUNS:
        try:
            result = score(logs, ruleset)
        except InputError as error:
            return RunSet(folder, runs, None, f"No score: {error}")
        nearest = nearest_published(result.window[0], result.minutes).describe()
        return RunSet(
            folder, runs, result.minutes, result.verdict, nearest if result.minutes else None
        )

    times = [log.outcome()["minutes"] for log in logs if not log.failure]
    if not times:
        return RunSet(folder, runs, None, "No run reached a target")
    minutes = statistics.fmean(times)
    verdict = (
        f"{minutes:.3f} minutes to target, the mean of {len(times)} run(s); a score takes {RUNS}"
    )
    return RunSet(folder, runs, minutes, verdict, nearest_published(logs[0], minutes).describe())
