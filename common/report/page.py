"""One HTML page about one or more runs, which needs no other file and no script."""

import os
import statistics
from pathlib import Path
from typing import Any

import jinja2

from ..errors import InputError
from ..mlperf.published import CURVE_NAME
from ..mlperf.scoring import RUNS, score
from ..run_dir import RESULT
from . import charts
from .history import History

GENERATOR = '<meta name="generator" content="rn50">'
_TEMPLATE = Path(__file__).with_name("page.html")
_LONGEST_VALUE = 200


def run_names(runs: list[History]) -> list[str]:
    """As much of each path as tells the runs apart."""
    paths = [Path(os.path.abspath(run.log.path)) for run in runs]
    parts = [(path.parent if path.name == RESULT else path).parts for path in paths]
    shared = set(parts[0]).intersection(*parts)
    return [os.path.join(*(p for p in path[:-1] if p not in shared), path[-1]) for path in parts]


def render(runs: list[History], ruleset: str | None) -> str:
    keys = sorted({key for run in runs for key in run.settings})
    settings = {key: [_shown(run.settings.get(key)) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if _differ(values, runs)}
    template = jinja2.Template(_TEMPLATE.read_text(), autoescape=True, trim_blocks=True)
    return template.render(
        runs=[_row(index, name, runs[index]) for index, name in enumerate(run_names(runs))],
        verdict=_verdict(runs, ruleset),
        published=CURVE_NAME if any(run.is_imagenet for run in runs) else None,
        charts=list(charts.draw_all(runs)),
        differing=differing,
        shared={key: max(values) for key, values in settings.items() if key not in differing},
    )


def _differ(values: list[str], runs: list[History]) -> bool:
    """Others' logs lack most of our settings, and ours theirs, which is no difference."""
    kinds = [run.has_config for run in runs]
    differs_within_a_kind = len(set(zip(kinds, values, strict=True))) > len(set(kinds))
    return differs_within_a_kind or len(set(values) - {""}) > 1


def _row(index: int, name: str, run: History) -> dict[str, Any]:
    rates = list(filter(None, run.column("epoch", "images_per_second")))
    return run.log.outcome() | {
        "number": index + 1,
        "name": name,
        "colour": charts.colour(index),
        "system": _shown(run.log.value("submission_platform")),
        "division": _shown(run.log.value("submission_division")),
        "rate": statistics.median(rates) if rates else None,
    }


def _verdict(runs: list[History], ruleset: str | None) -> str | None:
    """Runs that are no set are here to be compared."""
    try:
        return score([run.log for run in runs], ruleset).verdict if len(runs) >= RUNS else None
    except InputError:
        return None


def _shown(value: Any) -> str:
    return "" if value is None else str(value)[:_LONGEST_VALUE]
