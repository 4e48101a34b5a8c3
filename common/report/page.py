"""One HTML page about one or more runs, which needs no other file and no script."""

import os
import statistics
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ..mlperf import system
from ..mlperf.published import CURVE_NAME
from ..mlperf.scoring import day_of
from ..run_dir import RESULT
from . import charts
from .history import History
from .layout import fill, shown, system_facts
from .sets import RunSet, find_sets

_MOST_SYSTEMS_SHOWN = 4


def run_names(runs: list[History]) -> list[str]:
    """As much of each path as tells the runs apart."""
    paths = [Path(os.path.abspath(run.log.path)) for run in runs]
    parts = [(path.parent if path.name == RESULT else path).parts for path in paths]
    shared = set(parts[0]).intersection(*parts)
    return [os.path.join(*(p for p in path[:-1] if p not in shared), path[-1]) for path in parts]


def render(runs: list[History], ruleset: str | None) -> str:
    sets = find_sets(runs, ruleset)
    runs = [run for each in sets for run in each.runs]
    # A comparison has a colour for each set, and a single set one for each run.
    set_numbers = [number for number, each in enumerate(sets) for _ in each.runs]
    colours = list(map(charts.colour, set_numbers if len(sets) > 1 else range(len(runs))))

    keys = sorted({key for run in runs for key in run.settings})
    settings = {key: [shown(run.settings.get(key)) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if _differ(values, runs)}
    names = run_names(runs)
    return fill(
        "page.html",
        title=f"ResNet-50: {len(runs)} run{'s' if len(runs) > 1 else ''}",
        sets=[_set_row(number, each, sets[0]) for number, each in enumerate(sets)],
        systems=_systems(sets),
        runs=[_row(i, names[i], colours[i], run) for i, run in enumerate(runs)],
        published=CURVE_NAME if any(run.is_imagenet for run in runs) else None,
        charts=list(charts.draw_all(runs, colours)),
        differing=differing,
        shared={key: max(values) for key, values in settings.items() if key not in differing},
    )


def _letter(number: int) -> str:
    rounds, place = divmod(number, len(ascii_uppercase))
    return f"{ascii_uppercase[place]}{rounds or ''}"


def _set_row(number: int, runs: RunSet, first: RunSet) -> dict[str, Any]:
    return vars(runs) | {
        "letter": _letter(number),
        "name": runs.folder.name if len(runs.runs) > 1 else run_names(runs.runs)[0],
        "colour": charts.colour(number),
        "ratio": first.minutes / runs.minutes if first.minutes and runs.minutes else None,
    }


def _systems(sets: list[RunSet]) -> dict[str, dict[str, str]]:
    systems = {}
    for number, each in enumerate(sets[:_MOST_SYSTEMS_SHOWN]):
        log = each.runs[0].log
        title = "System" if len(sets) == 1 else f"System of set {_letter(number)}"
        date = day_of([log]).isoformat()
        systems[title] = system_facts(system.of_run(log), date, log.value("submission_platform"))
    return systems


def _differ(values: list[str], runs: list[History]) -> bool:
    """Others' logs lack most of our settings, and ours theirs, which is no difference."""
    kinds = [run.has_config for run in runs]
    differs_within_a_kind = len(set(zip(kinds, values, strict=True))) > len(set(kinds))
    return differs_within_a_kind or len(set(values) - {""}) > 1


def _row(index: int, name: str, colour: str, run: History) -> dict[str, Any]:
    rates = list(filter(None, run.column("epoch", "images_per_second")))
    return run.log.outcome() | {
        "number": index + 1,
        "name": name,
        "colour": colour,
        "system": shown(run.log.value("submission_platform")),
        "division": shown(run.log.value("submission_division")),
        "rate": statistics.median(rates) if rates else None,
    }
