"""TensorBoard events, from the rows of metrics.jsonl."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from ..files import writing

_TELEMETRY = ("gpu_clock_mhz", "gpu_celsius", "gpu_watts")
# For each kind of row: what counts its steps, and the tag of each field.
_SCALARS = {
    "step": ("step", ("loss", "lr", "images_per_second")),
    "epoch": (
        "epoch",
        ("loss", "images_per_second", "idle_share", "input_wait_share", *_TELEMETRY),
    ),
    "eval": ("epoch", ("top1", "top5")),
}
_FLUSH_SECONDS = 1


class Board:
    """Creates nothing until it has a row, as a run that is refused leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        # A third of a second, which only the rank that writes should pay, and before the clock.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._folder = folder
        self._new_event = Event
        self._open = partial(EventFileWriter, str(folder), flush_secs=_FLUSH_SECONDS)
        self._writer: Any = None

    def add(self, row: dict[str, Any], wall_time: float | None = None) -> None:
        counter, names = _SCALARS[row["event"]]
        event = self._new_event(wall_time=wall_time or time.time(), step=int(row[counter]))
        for name in names:
            if row.get(name) is not None:
                event.summary.value.add(tag=f"{row['event']}/{name}", simple_value=row[name])

        with writing(self._folder):
            self._writer = self._writer or self._open()
            self._writer.add_event(event)

    def close(self) -> None:
        if self._writer:
            with writing(self._folder):
                self._writer.close()
