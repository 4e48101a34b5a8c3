"""What happens when: the learning rate of each step, and the epochs that end in an evaluation."""

from .config import POLYNOMIAL, TrainSettings

POLYNOMIAL_POWER = 2


def learning_rate(settings: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """The rate for `step`, counted from 1 as in NVIDIA's submission."""
    warmup = settings.warmup_epochs * steps_per_epoch
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.lr_step_epochs == POLYNOMIAL:
        left = 1 - (step - warmup) / (settings.num_epochs * steps_per_epoch - warmup)
        return settings.end_lr + (settings.lr - settings.end_lr) * left**POLYNOMIAL_POWER
    drops = sum(step > epoch * steps_per_epoch for epoch in settings.lr_drop_epochs)
    return settings.lr * settings.lr_factor**drops


def evaluation_epochs(settings: TrainSettings) -> range:
    """Epochs count from 1 and the offset from 0, so offset 2 of period 4 gives 3, 7, 11..."""
    first = settings.eval_offset % settings.eval_period + 1
    return range(first, settings.num_epochs + 1, settings.eval_period)
