"""NVIDIA's accuracy curve on ImageNet, and whether a run has fallen well behind it."""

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
_SCHEDULE_EPOCHS = 37
# Runs scatter widely while the rate is high, and little at the end.
_FIRST_MARGIN = 0.15
_LAST_MARGIN = 0.03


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
