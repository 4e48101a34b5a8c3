"""The MLPerf log, `result.txt`, for rule set 4.0.0."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

from ..settings.schema import DECAY_POWERS, Batching, TrainSettings


class MlperfLog:
    """Holds events back until `publish`.

    The division must come first in the file, yet it depends on the data, which nothing may open
    before the clock starts.
    """

    def __init__(self, write_line: Callable[[str], None]) -> None:
        self._write_line = write_line
        self._held: list[str] | None = []
        self._created_ms = _now_ms()
        self._logger = MLLogger(_LineLogger(self._emit), root_dir=str(Path(__file__).parents[2]))

    def start(self, key: str, **metadata: Any) -> float:
        """Returns the logged time, in seconds."""
        return self._log(self._logger.start, key, None, metadata)

    def end(self, key: str, **metadata: Any) -> float:
        return self._log(self._logger.end, key, None, metadata)

    def event(self, key: str, value: Any, **metadata: Any) -> float:
        return self._log(self._logger.event, key, value, metadata)

    def publish(self, settings: TrainSettings, division: str, caches_dropped: bool) -> None:
        held = self._held or []
        self._held = None
        for key, value in {
            "submission_benchmark": "resnet",
            "submission_org": settings.submission_org,
            "submission_division": division,
            "submission_status": settings.submission_status,
            "submission_platform": settings.submission_platform,
            "cache_clear": caches_dropped,
        }.items():
            self._logger.event(key, value, time_ms=self._created_ms)
        for line in held:
            self._write_line(line)

    def _log(
        self, method: Callable[..., None], key: str, value: Any, metadata: dict[str, Any]
    ) -> float:
        now = _now_ms()
        method(key, value, metadata, time_ms=now, stack_offset=3)
        return now / 1000

    def _emit(self, line: str) -> None:
        if self._held is None:
            self._write_line(line)
        else:
            self._held.append(line)


def caches_dropped(hosts: list[str]) -> bool:
    """A launcher lists the hosts on which it saw the kernel drop them, just before this run."""
    return set(hosts) <= set(os.environ.get("RN50_CACHES_DROPPED", "").split())


def hyperparameters(
    settings: TrainSettings, batching: Batching, total_steps: int
) -> dict[str, Any]:
    name = settings.optimizer
    values: dict[str, Any] = {
        "seed": settings.seed,
        "global_batch_size": batching.global_batch_size,
        "gradient_accumulation_steps": batching.micro_batches,
        "model_bn_span": batching.batch_size * settings.bn_group,
        "opt_name": name,
        f"{name}_opt_base_learning_rate": settings.lr,
        f"{name}_opt_momentum": settings.mom,
        f"{name}_opt_weight_decay": settings.wd,
    }

    if name == "lars":
        values["lars_epsilon"] = 0
        values["lars_opt_learning_rate_warmup_epochs"] = settings.warmup_epochs
    else:
        values["opt_learning_rate_warmup_epochs"] = settings.warmup_epochs

    if power := DECAY_POWERS.get(settings.lr_step_epochs):
        values[f"{name}_opt_end_learning_rate"] = settings.end_lr
        values[f"{name}_opt_learning_rate_decay_poly_power"] = power
        values[f"{name}_opt_learning_rate_decay_steps"] = total_steps
    elif not settings.lr_drop_epochs:
        values["opt_learning_rate_decay_schedule"] = settings.lr_step_epochs
    else:
        values["opt_learning_rate_decay_boundary_epochs"] = settings.lr_drop_epochs
        values["opt_learning_rate_decay_factor"] = settings.lr_factor
    return values


class _LineLogger(logging.Logger):
    def __init__(self, emit: Callable[[str], None]) -> None:
        super().__init__("mllog")
        self._emit = emit

    def handle(self, record: logging.LogRecord) -> None:
        self._emit(record.getMessage())


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
