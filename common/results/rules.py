"""Whether a run keeps to MLPerf's closed division."""

import math

from ..config import POLYNOMIAL, TrainSettings
from ..data.classes import IMAGENET_CLASSES, IMAGENET_TRAIN_SAMPLES, IMAGENET_VAL_SAMPLES
from ..data.dataset import Dataset

TARGET_TOP1 = 0.759
_FREE_MOMENTUM_BATCH = 32768


def broken_rules(
    settings: TrainSettings, global_batch: int, classes: int, train: Dataset, val: Dataset
) -> list[str]:
    """What the closed division asks for and this run does not do."""
    s, lars, sgd = settings, settings.optimizer == "lars", settings.optimizer == "sgd"
    is_imagenet = (len(train), len(val)) == (IMAGENET_TRAIN_SAMPLES, IMAGENET_VAL_SAMPLES)
    free_momentum = lars and global_batch >= _FREE_MOMENTUM_BATCH
    kept = {
        "all of ImageNet": is_imagenet and classes in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1),
        "the original image files": not train.resized and not val.resized,
        "224-pixel images": s.image_size == 224,
        "crop areas from 0.05 to 1": (s.min_random_area, s.max_random_area) == (0.05, 1),
        "LARS or SGD": lars or sgd,
        "a LARS coefficient of 0.001": not lars or s.lars_eta == 0.001,
        "momentum 0.9": s.mom == 0.9 or free_momentum,
        "a weight decay of 1e-4 times a power of 2": s.wd > 0 and _is_whole(math.log2(s.wd / 1e-4)),
        "no gradient clipping": s.clip_global_norm is None,
        "label smoothing 0 or 0.1": s.label_smoothing in (0, 0.1),
        "polynomial decay to 1e-4": s.lr_step_epochs == POLYNOMIAL and s.end_lr == 1e-4,
        "an SGD rate in steps of 0.001": not sgd or _is_whole(s.lr / 0.001),
        "whole warmup epochs for SGD": not sgd or _is_whole(s.warmup_epochs),
        "an evaluation every 4 epochs": s.eval_period == 4,
        f"a target of {TARGET_TOP1}": s.accuracy_threshold == TARGET_TOP1,
    }
    return [rule for rule, holds in kept.items() if not holds]


def _is_whole(value: float) -> bool:
    return abs(value - round(value)) < 1e-6
