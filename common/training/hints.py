"""Signs in a run's figures that something is wrong, each with what to do about it."""

import math

from ..settings.schema import TrainSettings

_INPUT_BOUND_FRACTION = 0.1
_LOW_LOSS_FRACTION = 0.6  # of the loss of a blind guess
_NEAR_CHANCE = 1.2
_FEW_LUCKY_IMAGES = 0.002


def slow_input(input_wait_fraction: float) -> str | None:
    if input_wait_fraction <= _INPUT_BOUND_FRACTION:
        return None
    return (
        f"Input is the bottleneck: a device waited for images for {input_wait_fraction:.0%} of "
        "that epoch. Give each rank more cores or --dali-threads, or pack the data on a faster "
        "disk with `rn50 prepare` (outside the closed division, with --max-side). "
        "`rn50 bench input` times the input alone."
    )


def mismatched_labels(
    settings: TrainSettings, classes: int, loss: float, top1: float
) -> str | None:
    """The model has learnt the training set, and that is of no use on the validation set."""
    guess_loss = math.log(classes)
    if settings.loss == "sigmoid":  # the other classes add theirs
        guess_loss += (classes - 1) * math.log(classes / (classes - 1))
    if loss > _LOW_LOSS_FRACTION * guess_loss or top1 > _NEAR_CHANCE / classes + _FEW_LUCKY_IMAGES:
        return None
    return (
        f"Warning: the training loss is down to {loss:.2f}, yet top-1 is {top1:.1%}, where chance "
        f"is {1 / classes:.1%}. The validation labels are probably in another class order; "
        "compare the two sets with `rn50 verify`."
    )
