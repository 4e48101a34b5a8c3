"""Whether a run keeps to MLPerf's closed division."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..data import classes, imagenet
from ..data.dataset import Dataset
from ..errors import InputError
from ..settings.schema import POLYNOMIAL, TrainSettings

TARGET_TOP1 = 0.759
MOST_INIT_MINUTES = 30
_UNBROKEN = "an unbroken run"
_NO_STEP_LIMIT = "no --max-steps"
_ALL_OF_IMAGENET = "all of ImageNet"
_ORIGINAL_FILES = "the original image files"
IMAGENET_SAMPLES = (imagenet.TRAIN_SAMPLES, imagenet.VAL_SAMPLES)
_FREE_MOMENTUM_BATCH = 32_000  # the rules say "32k", and a run at 32,256 was accepted


@dataclass(frozen=True)
class DataProfile:
    """What the rules ask of the data."""

    train_samples: int
    val_samples: int
    outputs: int
    resized: bool = False
    synthetic: bool = False

    @classmethod
    def of(cls, train: Dataset, val: Dataset, settings: TrainSettings) -> "DataProfile":
        """Refuses data that the settings do not describe."""
        for data, name, count in (
            (train, "--num-examples", settings.num_examples),
            (val, "--num-val-examples", settings.num_val_examples),
        ):
            if count not in (None, len(data)):
                raise InputError(
                    f"{data.path} holds {len(data):,} images, not the {count:,} of {name}; "
                    "rn50 always takes a whole set"
                )
        outputs = classes.model_outputs(train, settings.num_classes)
        synthetic = train.synthetic or val.synthetic
        profile = cls(len(train), len(val), outputs, train.resized or val.resized, synthetic)
        if profile.is_imagenet and any(map(imagenet.looks_resized, (train, val))):
            return replace(profile, resized=True)
        return profile

    @property
    def is_imagenet(self) -> bool:
        spare_outputs = self.outputs - imagenet.CLASSES
        samples = self.train_samples, self.val_samples
        return samples == IMAGENET_SAMPLES and 0 <= spare_outputs <= 1


@dataclass(frozen=True)
class Division:
    broken_rules: tuple[str, ...]  # what the closed division asks for and this run does not do
    # Resuming or rehearsing makes a run open, but it trains just as a closed one does.
    keeps_the_method: bool
    concerns_the_user: bool = True  # the rules mean nothing to a run on other data

    @classmethod
    def decide(
        cls,
        settings: TrainSettings,
        global_batch_size: int,
        data: DataProfile,
        resumed: bool = False,
    ) -> "Division":
        rules = _closed_rules(settings, global_batch_size, data) | {_UNBROKEN: not resumed}
        broken = tuple(rule for rule, is_kept in rules.items() if not is_kept)
        excused = {_UNBROKEN, _NO_STEP_LIMIT}
        if data.synthetic:
            excused |= {_ALL_OF_IMAGENET, _ORIGINAL_FILES}
        aims_at_them = settings.accuracy_threshold == TARGET_TOP1 or data.synthetic
        return cls(broken, excused.issuperset(broken), data.is_imagenet or aims_at_them)

    @property
    def is_closed(self) -> bool:
        return not self.broken_rules

    @property
    def name(self) -> str:
        return "closed" if self.is_closed else "open"

    def describe(self) -> list[str]:
        if self.is_closed:
            return ["Division: closed"]
        line = f"Division: open, as closed needs {', '.join(self.broken_rules)}"
        return [line] if self.concerns_the_user else []


def submission_faults(caches_dropped: bool, init_seconds: float) -> Iterator[str]:
    """What keeps a closed run out of a submission, though its method is sound."""
    if not caches_dropped:
        yield (
            "the page cache was not dropped before this run, so it may be too fast to submit; "
            "`rn50 series` drops it"
        )
    if init_seconds > 60 * MOST_INIT_MINUTES:
        yield (
            f"start-up took {init_seconds / 60:.0f} minutes, and the rules allow "
            f"{MOST_INIT_MINUTES}, so the official checker will reject this run"
        )


def _closed_rules(
    settings: TrainSettings, global_batch_size: int, data: DataProfile
) -> dict[str, bool]:
    lars = settings.optimizer == "lars"
    sgd = settings.optimizer == "sgd"
    free_momentum = lars and global_batch_size >= _FREE_MOMENTUM_BATCH
    allowed_decay = settings.wd > 0 and _is_whole(math.log2(settings.wd / 1e-4))
    polynomial = settings.lr_step_epochs == POLYNOMIAL and settings.end_lr == 1e-4
    polynomial = polynomial and not settings.hold_share
    return {
        "the closed recipe": settings.recipe == "closed",
        _ALL_OF_IMAGENET: data.is_imagenet,
        _ORIGINAL_FILES: not data.resized and not data.synthetic,
        _NO_STEP_LIMIT: not settings.max_steps,
        "224-pixel images": settings.image_size == 224 and settings.first_size == 1,
        "BN scales that start at 1": not settings.zero_gamma and settings.init == "mlperf",
        "crop areas from 0.05 to 1": settings.crop_areas == (0.05, 1),
        "LARS or SGD": lars or sgd,
        "a LARS coefficient of 0.001": not lars or settings.lars_eta == 0.001,
        "momentum 0.9": settings.mom == 0.9 or free_momentum,
        "a weight decay of 1e-4 times a power of 2": allowed_decay,
        "training from scratch": not settings.init_weights,
        "ImageNet's own validation set": not settings.val_split,
        "no weight average": not settings.average_half_life,
        "images decoded anew for each crop": not settings.store_images,
        "no gradient clipping": settings.clip_global_norm is None,
        "a softmax loss": settings.loss == "softmax",
        "label smoothing 0 or 0.1": settings.label_smoothing in (0, 0.1),
        "polynomial decay to 1e-4": polynomial,
        "an SGD rate in steps of 0.001": not sgd or _is_whole(settings.lr / 0.001),
        "whole warmup epochs for SGD": not sgd or _is_whole(settings.warmup_epochs),
        "an evaluation every 4 epochs": settings.eval_period == 4 and settings.eval_from == 1,
        f"a target of {TARGET_TOP1}": settings.accuracy_threshold == TARGET_TOP1,
    }


def _is_whole(value: float) -> bool:
    return abs(value - round(value)) < 1e-6
