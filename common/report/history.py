"""A run's course as the rows of metrics.jsonl: that file's own, or what an MLPerf log gives."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import read_text
from ..mlperf.reader import MAX_LOG_BYTES, Log, is_number
from ..mlperf.rules import IMAGENET_SAMPLES
from ..run_dir import CONFIG, METRICS, RESULT
from ..settings.presets import read_toml
from ..settings.saved import VERSION_KEY

Row = dict[str, Any]

_REQUIRED = {"step": ("epoch", "step"), "epoch": ("epoch",), "eval": ("epoch", "top1")}
_NOT_SETTINGS = ("_start", "_stop", "eval_accuracy", "tracked_stats", "weights_initialization")


@dataclass(frozen=True)
class History:
    log: Log
    rows: list[Row]
    settings: dict[str, Any]
    has_config: bool
    recipe: dict[str, Any]  # its config.toml, less the seed

    @classmethod
    def of(cls, log: Log) -> "History":
        metrics = log.path.with_name(METRICS)
        config = log.path.with_name(CONFIG)
        ours = log.path.name == RESULT
        rows = _read_metrics(metrics) if ours and metrics.exists() else _rows_of(log)
        settings = {k: e.value for k, e in log.first.items() if not k.endswith(_NOT_SETTINGS)}
        has_config = ours and config.exists()
        saved = _read_config(config) if has_config else {}
        recipe = {name: value for name, value in saved.items() if name != "seed"}
        return cls(log, rows, saved | settings, has_config, recipe)

    @property
    def is_imagenet(self) -> bool:
        return (self.log.value("train_samples"), self.log.value("eval_samples")) == IMAGENET_SAMPLES

    def column(self, event: str, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows if row["event"] == event]


def _rows_of(log: Log) -> list[Row]:
    """NVIDIA's v0.7 logs give no throughput, so it always comes from the epoch's length."""
    rows: list[Row] = [{"event": "eval", **evaluation._asdict()} for evaluation in log.evaluations]
    samples = log.value("train_samples")
    starts = {}
    for event in log.events:
        epoch = event.metadata.get("epoch_num")
        if event.key == "epoch_start":
            starts[epoch] = event.seconds
        elif (
            event.key == "epoch_stop"
            and samples
            and event.seconds > starts.get(epoch, event.seconds)
        ):
            rate = samples / (event.seconds - starts[epoch])
            seconds = event.seconds - log.started
            rows.append(
                {"event": "epoch", "seconds": seconds, "epoch": epoch, "images_per_second": rate}
            )
    return rows


def _read_metrics(path: Path) -> list[Row]:
    rows: list[Row] = []
    # What follows the last line end was cut off.
    for number, line in enumerate(read_text(path, MAX_LOG_BYTES).split("\n")[:-1], start=1):
        try:
            row: Row = json.loads(line) if line.strip() else {"event": ""}
            if row["event"] == "resume":
                _rewind(rows, row["step"])
            elif row["event"] in _REQUIRED:
                rows.append(_numbers_of(row))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{path}, line {number}: not a line that rn50 wrote") from None
    return rows


def _rewind(rows: list[Row], step: int) -> None:
    """A resumed run does again what came after its checkpoint."""
    lost = (i for i, row in enumerate(rows) if row["event"] == "step" and row["step"] > step)
    del rows[next(lost, len(rows)) :]


def _numbers_of(row: Row) -> Row:
    numbers = {name: value for name, value in row.items() if is_number(value)}
    if not {"seconds", *_REQUIRED[row["event"]]} <= numbers.keys():
        raise ValueError
    if (ranks := row.get("rank_step_seconds")) and min(ranks) > 0:
        numbers["rank_spread"] = max(ranks) / min(ranks)
    return numbers | {"event": row["event"]}


def _read_config(path: Path) -> dict[str, Any]:
    """As it was written, since another release may know other settings."""
    return {name: value for name, value in read_toml(path).items() if name != VERSION_KEY}
