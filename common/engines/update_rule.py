"""The mathematics of an update that both engines share.

LARS (You, Gitman and Ginsburg, 2017, arXiv 1708.03888), for a tensor w with the gradient g:

    trust = eta |w| / (|g| + wd |w|)        1 for a vector, or if either norm is 0; always 1 in SGD
    v     = momentum v - lr trust (g + wd w)
    w     = w + v

NVIDIA keeps lr outside its buffer. Rescaling v by lr / previous_lr each step gives the same w.

SGDW (Loshchilov and Hutter, 2019, arXiv 1711.05101) is SGD in that form too, with the decay taken
out of v: w = (1 - lr wd) w + v. As in MosaicML's Composer, it decays every tensor.

What is stored is not g but G = loss_scale g. With `factor` = clip / loss_scale, g = factor G, so
unscaling and clipping need no pass over G: they fold into two numbers for each tensor,

    v = momentum v - (lr trust factor) G - (lr trust wd) w

A step that overflowed is skipped in the same way. `is_finite` is 0 or 1 on the device, as an `if`
would make the host wait. It multiplies lr and the last line's v, and turns the momentum into 1.

The code here uses only operators that both engines' tensors have.
"""

import math
from typing import Any

from ..model.resnet import is_matrix
from ..settings.schema import UpdateSettings

Scalar = Any  # a one-element tensor of either engine, or a number

INITIAL_LOSS_SCALE = 2.0**10
MIN_LOSS_SCALE = 2.0**-10
MAX_LOSS_SCALE = 2.0**24
GROWTH_INTERVAL = 1000
AVERAGE = "average"  # the slot of the weights' moving average
_FLOAT_MAX = 3e38
_SLOTS = {
    "lars": ("momentum",),
    "sgd": ("momentum",),
    "sgdw": ("momentum",),
    "adamw": ("mean", "variance"),
    "muon": ("mean",),
}


def initial_counters(scales_loss: bool) -> dict[str, float]:
    """The optimizer's scalar state, under the names it has in `Engine.state`."""
    return {
        "loss_scale": INITIAL_LOSS_SCALE if scales_loss else 1.0,
        "steps_since_overflow": 0.0,
        "applied_steps": 0.0,
        "previous_lr": 1.0,
    }


def named_state(
    masters: dict[str, Any], slots: dict[str, dict[str, Any]], counters: dict[str, Scalar]
) -> dict[str, Any]:
    """An optimizer's tensors under the names that checkpoints store."""
    state = dict(masters)
    for slot, buffers in slots.items():
        state |= {f"{slot}/{name}": buffer for name, buffer in buffers.items()}
    return state | counters


def prior_log_odds(classes: int) -> float:
    """Added to the logits under a sigmoid loss, so that an untrained model predicts 1 / classes."""
    return -math.log(classes - 1)


def slot_names(settings: UpdateSettings) -> tuple[str, ...]:
    """The buffers kept for each weight. `momentum` is v, what the last step added to it."""
    return _SLOTS[settings.optimizer]


def weight_decay(settings: UpdateSettings, name: str, shape: tuple[int, ...]) -> float:
    if is_matrix(shape) or settings.optimizer == "sgdw":
        return settings.wd
    if settings.wd_form == "nvidia":
        if settings.optimizer == "lars" and name == "fc.bias":
            return settings.wd
        if settings.optimizer == "sgd" and name.endswith(".weight"):  # a BN scale
            return settings.wd
    return 0.0


def momentum(settings: UpdateSettings, lr: Scalar, previous_lr: Scalar) -> Scalar:
    """What v is multiplied by."""
    is_nvidias_lars = settings.optimizer == "lars" and settings.lars_form == "nvidia"
    if is_nvidias_lars or settings.optimizer == "sgdw":
        return settings.mom * lr / previous_lr
    return settings.mom


def gradient_factor(settings: UpdateSettings, scaled_norm: Scalar, loss_scale: Scalar) -> Scalar:
    """min(1, limit / |g|) / loss_scale, from the norm of all stored gradients together."""
    limit = settings.clip_global_norm
    if limit is None:
        return 1 / loss_scale
    return limit / (scaled_norm / loss_scale).clip(limit, _FLOAT_MAX) / loss_scale


def count_step(counters: dict[str, Scalar], is_finite: Scalar, lr: Scalar) -> None:
    """In place. A step that overflowed does not count."""
    counters["applied_steps"][:] = counters["applied_steps"] + is_finite
    # A schedule may end at 0, and a run that is then extended would divide by that.
    counters["previous_lr"][:] = select(is_finite * (lr > 0), lr, counters["previous_lr"])


def update_loss_scale(counters: dict[str, Scalar], is_finite: Scalar) -> None:
    """Dynamic loss scaling: halve on an overflow, double after GROWTH_INTERVAL clean steps.

    Small gradients underflow in fp16, so the loss is multiplied by as much as does not overflow
    (Micikevicius et al., 2018, arXiv 1710.03740).
    """
    streak = is_finite * (counters["steps_since_overflow"] + 1)
    growth = 1 + (streak >= GROWTH_INTERVAL)  # 2 at the end of a streak, else 1
    change = select(is_finite, growth, 0.5)

    scale = counters["loss_scale"] * change
    counters["loss_scale"][:] = scale.clip(MIN_LOSS_SCALE, MAX_LOSS_SCALE)
    counters["steps_since_overflow"][:] = streak % GROWTH_INTERVAL


def select(flag: Scalar, if_set: Scalar, otherwise: Scalar) -> Scalar:
    """A choice between finite values, by a flag that is 0 or 1 on the device."""
    return flag * if_set + (1 - flag) * otherwise
