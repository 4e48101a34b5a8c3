"""The published results to compare with: each system's score, and NVIDIA's accuracy curve."""

import csv
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..settings.schema import TrainSettings

CURVE_NAME = "NVIDIA's v4.0 run on 8 H100"
# Top-1 after each evaluation of result_0.txt of eos_ngc24.04_mxnet.
CURVE = {
    3: 0.293,
    7: 0.427,
    11: 0.478,
    15: 0.544,
    19: 0.642,
    23: 0.699,
    27: 0.727,
    31: 0.749,
    35: 0.759,
}
_RESULTS = Path(__file__).with_name("results_v4.0.csv")
_SCHEDULE_EPOCHS = 37
# Runs scatter widely while the rate is high, and little at the end.
_FIRST_MARGIN = 0.15
_LAST_MARGIN = 0.03


@dataclass(frozen=True)
class Comparison:
    submitter: str
    system: str
    accelerator: str
    accelerators: int
    minutes: float
    share: float | None  # our speed as a share of theirs; None if our job is not the benchmark

    def describe(self) -> str:
        line = (
            f"Nearest published system: {self.submitter}'s {self.system} in v4.0, "
            f"{self.accelerators:,} x {self.accelerator}, {self.minutes:.3f} minutes"
        )
        if self.share is None:
            return f"{line}; this job is not the benchmark, so it has no share of that"
        return f"{line}; this one has {100 * self.share:.3g}% of its speed, software included"


def compare(accelerator: str, accelerators: int, minutes: float | None) -> Comparison:
    """With the same GPU if any has it, in the nearest number. Then NVIDIA's own, or the fastest."""
    with _RESULTS.open(newline="") as file:
        rows = list(csv.DictReader(line for line in file if not line.startswith("#")))

    def distance(row: dict[str, str]) -> tuple[bool, float, bool, float]:
        return (
            _model_of(row["accelerator"]) != _model_of(accelerator),
            round(abs(math.log(int(row["accelerators"]) / max(accelerators, 1))), 6),
            row["submitter"] != "NVIDIA",
            float(row["minutes"]),
        )

    row = min(rows, key=distance)
    theirs = float(row["minutes"])
    return Comparison(
        submitter=row["submitter"],
        system=row["system"],
        accelerator=row["accelerator"],
        accelerators=int(row["accelerators"]),
        minutes=theirs,
        share=theirs / minutes if minutes else None,
    )


def _model_of(name: str) -> str:
    """Any other GPU is taken for an H100 SXM, the commonest."""
    found = re.search(r"H100.PCIE|H200|L40S|4090|7900", name.upper())
    return re.sub(r"\W", "", found[0]) if found else "H100"


def lag(settings: TrainSettings, epoch: int, top1: float) -> str | None:
    """A longer schedule is compared at the same fraction of its length."""
    place = min(epoch, epoch * _SCHEDULE_EPOCHS / settings.num_epochs)
    if epoch <= settings.warmup_epochs or place < min(CURVE):
        return None
    expected = np.interp(place, list(CURVE), list(CURVE.values()))
    if top1 >= expected - np.interp(place, (0, _SCHEDULE_EPOCHS), (_FIRST_MARGIN, _LAST_MARGIN)):
        return None
    return (
        f"Warning: top-1 is {top1:.1%} after epoch {epoch}, where {CURVE_NAME} had "
        f"{expected:.1%}. This run will probably miss 75.9%. Check the labels with `rn50 verify`, "
        "and that --lr suits the global batch."
    )
