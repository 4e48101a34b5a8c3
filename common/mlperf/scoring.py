"""The benchmark's score: an olympic mean of five runs, scaled by the reference convergence."""

import json
import logging
import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from mlperf_logging.rcp_checker.rcp_checker import check_directory

from ..errors import Exit, InputError
from .reader import TOKEN, Log

RUNS = 5
LAST_RULESET = "4.0.0"
# Scaling came into the rules in September 2022. Each earlier round, and a day after its deadline.
_UNSCALED_ROUNDS = {"1.0.0": date(2021, 7, 1), "1.1.0": date(2022, 1, 1), "2.0.0": date(2022, 9, 1)}
_FIRST_RCPS = date(2021, 1, 1)
SAME_IN_A_SET = (
    *("submission_division", "submission_platform", "global_batch_size"),
    *("train_samples", "eval_samples", "opt_name"),
    *("lars_opt_base_learning_rate", "sgd_opt_base_learning_rate"),
)


@dataclass(frozen=True)
class Score:
    verdict: str
    status: Exit = Exit.DONE
    window: tuple[Log, ...] = ()  # the five that it rests on
    unscaled_minutes: float | None = None
    scaling: float | None = None  # None if the result is invalid

    @property
    def minutes(self) -> float | None:
        return self.unscaled_minutes and self.scaling and self.unscaled_minutes * self.scaling


def day_of(logs: Sequence[Log]) -> date:
    """On which the last of them started."""
    return datetime.fromtimestamp(min(max(0, *(log.started for log in logs)), 2**32), UTC).date()


def ruleset_of(logs: Sequence[Log]) -> str:
    """A log does not name its round. Its date shows those whose scoring was not today's."""
    day = day_of(logs)
    if day < _FIRST_RCPS:  # by a clock that was never set, or else it has no RCPs in any case
        return LAST_RULESET
    return next((name for name, end in _UNSCALED_ROUNDS.items() if day < end), LAST_RULESET)


def score(logs: list[Log], ruleset: str | None = None) -> Score:
    if all(log.cut_off for log in logs):
        raise InputError(f"{logs[0].path} {logs[0].failure}")
    _refuse_mixture(logs)
    if len(logs) < RUNS:
        return Score(f"No score: that takes {RUNS} runs, and there are {len(logs)}")

    window = _median_window(logs)
    mean = olympic_minutes(window)
    if math.isinf(mean):
        failed = sum(bool(log.failure) for log in window)
        verdict = f"No score: {failed} of {RUNS} runs failed, and the rules allow one"
        return Score(verdict, Exit.TARGET_MISSED, window)
    if reason := why_no_rcp(window):
        return Score(
            f"Score: {mean:.3f} minutes (no RCP scaling: {reason})", Exit.DONE, window, mean, 1.0
        )

    ruleset = ruleset or ruleset_of(window)
    passed, scaling = _rcp_test(window, ruleset)
    if not passed:
        verdict = (
            f"No score: the runs fail the RCP test, as no reference at their batch size converges "
            f"in so few epochs (olympic mean {mean:.3f} minutes)"
        )
        return Score(verdict, Exit.FAILED, window, mean)
    if ruleset in _UNSCALED_ROUNDS:
        verdict = f"Score: {mean:.3f} minutes (no RCP scaling: rule set {ruleset} has none)"
        return Score(verdict, Exit.DONE, window, mean, 1.0)
    verdict = f"Score: {mean * scaling:.3f} minutes ({mean:.3f} x RCP scaling {scaling:.4f})"
    return Score(verdict, Exit.DONE, window, mean, scaling)


def olympic_minutes(window: tuple[Log, ...]) -> float:
    """A failed run is the slowest, so that two make the mean infinite."""
    times = sorted(math.inf if log.failure else log.outcome()["minutes"] for log in window)
    return statistics.fmean(times[1:-1])


def why_no_rcp(window: tuple[Log, ...]) -> str | None:
    whole = next((log for log in window if not log.cut_off), window[0])
    if not whole.closed:
        return "they apply only to the closed division"
    if "gradient_accumulation_steps" not in whole.first:  # required since the round that has RCPs
        return "logs from before v1.0 have none"
    return None


def _median_window(logs: list[Log]) -> tuple[Log, ...]:
    """Of more than five runs, the rules take the five in a row whose score is the median."""
    ordered = sorted(logs, key=lambda log: log.started)
    windows = [tuple(ordered[i : i + RUNS]) for i in range(len(ordered) - RUNS + 1)]
    return sorted(windows, key=olympic_minutes)[len(windows) // 2]


def _refuse_mixture(logs: list[Log]) -> None:
    # A resumed run logs itself as open, and is a failed run of its set all the same.
    unbroken = [log for log in logs if "run_resumed" not in log.first]
    for key in SAME_IN_A_SET:
        having = [log for log in unbroken if key in log.first]
        for log in having:
            if log.value(key) != having[0].value(key):
                raise InputError(
                    f"{having[0].path} and {log.path} are not runs of one set: {key} is "
                    f"{having[0].value(key)!s:.60} and {log.value(key)!s:.60}"
                )

    starts: dict[float, Log] = {}
    for log in logs:
        if (twin := starts.setdefault(log.started, log)) is not log:
            raise InputError(f"{twin.path} and {log.path} are the same run")


def _rcp_test(window: tuple[Log, ...], ruleset: str) -> tuple[bool, float]:
    """The official test. It writes beside the logs, so it gets just their outcomes, elsewhere."""
    whole = next(log for log in window if not log.failure)
    if not (batch := whole.value("global_batch_size")):
        raise InputError(f"{whole.path} does not log its global_batch_size")
    with tempfile.TemporaryDirectory() as folder:
        for index, log in enumerate(window):
            entries: tuple[tuple[str, object, dict[str, object]], ...] = (
                ("submission_benchmark", "resnet", {}),
                ("global_batch_size", batch, {}),
                ("eval_accuracy", 0, {"epoch_num": log.outcome()["epochs"] or 0}),
                ("run_stop", None, {"status": "aborted" if log.failure else "success"}),
            )
            lines = (json.dumps({"key": k, "value": v, "metadata": m}) for k, v, m in entries)
            Path(folder, f"result_{index}.txt").write_text("".join(f"{TOKEN}{x}\n" for x in lines))

        logging.disable()
        try:
            passed, _, scaling = check_directory(
                folder,
                "training",
                ruleset,
                verbose=False,
                bert_train_samples=False,
                rcp_pass="full_rcps" if ruleset in _UNSCALED_ROUNDS else "pruned_rcps",
                set_scaling=True,
            )
        finally:
            logging.disable(logging.NOTSET)
    return bool(passed), float(scaling)
