"""TensorBoard events, from the rows of metrics.jsonl."""

import os
import time
from pathlib import Path
from typing import Any

from ..files import writing

# For each kind of row: what counts its steps, and the tag of each field.
_SCALARS = {
    "step": ("step", ("loss", "lr", "images_per_second")),
    "epoch": ("epoch", ("loss", "images_per_second", "idle_share", "input_wait_share")),
    "eval": ("epoch", ("top1", "top5")),
}


class Board:
    """Writes in the caller's thread, so that a full disk is one message as with any other file."""

    def __init__(self, folder: Path) -> None:
        # A third of a second, which only the rank that writes should pay.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def add(self, row: dict[str, Any], wall_time: float | None = None) -> None:
        counter, names = _SCALARS[row["event"]]
        event = self._event(wall_time=wall_time or time.time(), step=int(row[counter]))
        for name in names:
            if row.get(name) is not None:
                event.summary.value.add(tag=f"{row['event']}/{name}", simple_value=row[name])
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                self._writer(file).write(event.SerializeToString())
