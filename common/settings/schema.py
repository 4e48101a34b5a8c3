"""Every setting. Flags, help and TOML keys derive from these fields; each class is a help group."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from ..errors import InputError
from ..model.resnet import MAX_CLASSES, TOTAL_STRIDE
from .fields import flag, option
from .locations import Location
from .nvidia import OPTIMIZERS

EngineName = Literal["mxnet", "torch"]

POLYNOMIAL = "pow2"
COSINE = "cosine"
DECAY_POWERS = {POLYNOMIAL: 2, "linear": 1}
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 2048
MAX_BATCH = 1 << 20
NO_VALIDATION_SET = "--data-val is required; or hold out some images with --val-split 0.2"
_LEAST_MICRO_BATCH = 8
_WEIGHTS = "a safetensors file, a run, a checkpoint, a model's folder, or hf:ORG/NAME"
MOST_BATCH_ROUNDING = 0.04  # of a global batch: a rate and a schedule still suit one that close


@dataclass(frozen=True)
class Batching:
    """How the images of one step are divided."""

    batch_size: int  # of one rank's forward pass
    micro_batches: int  # whose gradients a rank accumulates
    ranks: int

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.micro_batches * self.ranks


def micro_batch_size(images: int, largest: int) -> int | None:
    """The largest that divides them. None if that is tiny, and far below what was allowed."""
    largest = min(largest, images)
    size = next(size for size in range(largest, 0, -1) if images % size == 0)
    return size if size >= min(_LEAST_MICRO_BATCH, (largest + 2) // 2) else None


def dividing_batch(wanted: int, ranks: int, largest: int) -> int:
    """The nearest global batch that makes equal batches of at most `largest` on these ranks."""
    if wanted % ranks == 0 and micro_batch_size(wanted // ranks, largest):
        return wanted
    batches = ranks * math.ceil(wanted / ranks / largest)
    return batches * round(wanted / batches)


class Settings:
    def __post_init__(self) -> None:
        """Refuse values that are impossible together. Groups extend this."""

    def require(self, name: str) -> None:
        if getattr(self, name) is None:
            raise InputError(f"{flag(name)} is required")


@dataclass(frozen=True, kw_only=True)
class TimeoutSettings(Settings):
    """Failures"""

    timeout_seconds: float = option(600.0, "end a job that is stalled for this long", least=1)


@dataclass(frozen=True, kw_only=True)
class MachineSettings(TimeoutSettings):
    """Engine and device"""

    engine: EngineName | None = option(
        None, "default: mxnet where it is installed and has code for the device, else torch"
    )
    device: Literal["cpu", "gpu"] | None = option(None, "default: gpu if there is one")
    dtype: Literal["float32", "float16", "bfloat16"] | None = option(
        None, "type of weights and activations; default: the fastest that the device has"
    )
    threads: int | None = option(
        None, "compute threads a rank; default: its share of the cores", least=1, most=1024
    )
    fused: bool | None = option(
        None, "run the torch engine on rn50's own kernels; default: as the self-test finds"
    )
    compile: bool | None = option(
        None, "use torch.compile in their place; default: on a GPU, if they are not used"
    )
    cuda_graph: bool | None = option(
        None, "replay the torch engine's step as one CUDA graph; default: as the self-test finds"
    )
    gpus: str | None = option(None, "each host's GPUs, as in 0,1,2,3; default: all, in order")
    bind: bool = option(False, "give each rank cores of its own, on its GPU's NUMA node")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.gpu_list)) < len(self.gpu_list):
            raise InputError(f"--gpus names a GPU twice: {self.gpus}")

    @property
    def gpu_list(self) -> list[int]:
        return _whole_numbers(self.gpus, "--gpus must be like 0,1,2,3") if self.gpus else []


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """Input pipeline"""

    image_shape: str = option("3,224,224", "channels,height,width, or one side in pixels")
    batch_size: int | None = option(None, "images a batch on each rank", least=1, most=MAX_BATCH)
    global_batch_size: int | None = option(
        128, "images a step over all ranks, in place of --batch-size", least=1, most=MAX_BATCH
    )
    decoder: Literal["dali", "pillow"] | None = option(None, "default: dali if it is installed")
    dali_threads: int | None = option(
        None, "decoding threads a rank; default: its share of the cores", least=1, most=1024
    )
    dali_prefetch_queue: int = option(2, "decoded batches kept ready", least=1, most=64)
    dali_hw_decoder_load: float = option(
        0.65, "share of images for the GPU's hardware JPEG decoder", least=0, most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.batch_size is None) == (self.global_batch_size is None):
            raise InputError("give either --batch-size or --global-batch-size")
        if not MIN_IMAGE_SIZE <= self.image_size <= MAX_IMAGE_SIZE:
            raise InputError(
                f"--image-shape must have a side of {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE} pixels, "
                f"not {self.image_size}"
            )

    @property
    def image_size(self) -> int:
        # NVIDIA's 4 channels are RGB and one of padding.
        match = re.fullmatch(r"[34],(\d{1,9}),\1|(\d{1,9})", self.image_shape.replace(" ", ""))
        if not match:
            raise InputError(
                f"--image-shape must be square, as in 3,224,224 or 224, not {self.image_shape!r}"
            )
        return int(match[1] or match[2])

    @property
    def micro_batches(self) -> int:
        return 1

    def batching(self, ranks: int) -> Batching:
        micro_batches = self.micro_batches
        if self.batch_size is not None:
            return Batching(self.batch_size, micro_batches, ranks)

        assert self.global_batch_size is not None
        batch_size, remainder = divmod(self.global_batch_size, ranks * micro_batches)
        if remainder:
            each = f" of {micro_batches} batches" if micro_batches > 1 else ""
            raise InputError(
                f"a global batch of {self.global_batch_size} does not divide among {ranks} "
                f"ranks{each}; give --batch-size or another --global-batch-size"
            )
        return Batching(batch_size, micro_batches, ranks)


@dataclass(frozen=True, kw_only=True)
class TrainingDataSettings(Settings):
    """Training data"""

    data_train: Path | None = option(None, "RecordIO, class folders, a label file, or sample:train")
    data_train_idx: Path | None = option(None, "its .idx file, if not beside the .rec")
    data_train_labels: Path | None = option(None, "its label file, if it is a flat folder")
    min_random_area: float = option(0.05, "smallest crop, as a share of the image", above=0, most=1)
    max_random_area: float = option(1.0, "largest crop", above=0, most=1)
    host_shares: bool = option(True, "on several hosts, keep each to a random share of a large set")
    seed: int | None = option(
        None, "fixes weights, order and crops; default: a random one", least=0, below=2**63
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("data_train")
        if self.min_random_area > self.max_random_area:
            raise InputError("--min-random-area is larger than --max-random-area")

    @property
    def training_data(self) -> Location:
        assert self.data_train
        return Location(self.data_train, self.data_train_idx, self.data_train_labels)

    @property
    def crop_areas(self) -> tuple[float, float]:
        return self.min_random_area, self.max_random_area


@dataclass(frozen=True, kw_only=True)
class ValidationDataSettings(Settings):
    """Validation data"""

    data_val: Path | None = option(None, "RecordIO, class folders, a label file, or sample:val")
    data_val_idx: Path | None = option(None, "its .idx file, if not beside the .rec")
    data_val_labels: Path | None = option(None, "its label file, if it is a flat folder")
    val_split: float | None = option(
        None, "with no validation set, hold out this share of each class", above=0, below=1
    )

    @property
    def validation_data(self) -> Location:
        assert self.data_val
        return Location(self.data_val, self.data_val_idx, self.data_val_labels)


@dataclass(frozen=True, kw_only=True)
class UpdateSettings(Settings):
    """Loss and optimizer"""

    optimizer: Literal["lars", "sgd", "sgdw", "adamw", "muon"] = option(
        "lars", "sgdw is SGD with decoupled decay", aliases=OPTIMIZERS
    )
    accumulate: int = option(1, "batches whose gradients make one step", least=1, most=MAX_BATCH)
    mom: float = option(0.9, "momentum, or AdamW's beta1", least=0, below=1)
    wd: float = option(5e-5, "weight decay, of convolution and dense weights", least=0)
    wd_form: Literal["reference", "nvidia"] = option(
        "reference", "nvidia also decays the dense bias under LARS, and BN scales under SGD"
    )
    bn_group: int = option(1, "neighbouring ranks that share BN statistics", least=1, most=1024)
    dense_only: bool = option(False, "train only the dense layer on top of --init-weights")
    lars_eta: float = option(0.001, "trust coefficient of LARS and Muon", least=0)
    lars_form: Literal["nvidia", "reference"] = option(
        "nvidia", "nvidia rescales the momentum as the learning rate changes"
    )
    adam_beta2: float = option(0.999, "AdamW's decay of squared gradients", least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's denominator floor", above=0)
    clip_global_norm: float | None = option(None, "largest norm of all gradients together", above=0)
    loss: Literal["softmax", "sigmoid"] = option(
        "softmax", "cross-entropy over the classes, or a binary one for each class"
    )
    average_half_life: int | None = option(
        None,
        "score and save an average of the weights, with a half-life of this many steps",
        least=1,
    )
    label_smoothing: float = option(0.1, "share of the target spread evenly", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer in ("lars", "muon") and self.lars_eta == 0:
            raise InputError(
                "--lars-eta must be above 0 for LARS and Muon, or no weight would move"
            )


@dataclass(frozen=True, kw_only=True)
class StepSettings(UpdateSettings, InputSettings, MachineSettings):
    """Step"""

    max_batch_size: int | None = option(
        None, "accumulate as needed to keep --global-batch-size in batches this large", least=1
    )
    round_batch: bool = option(False, "move the global batch by up to 4% if it does not divide")

    @property
    def micro_batches(self) -> int:
        return self.accumulate

    def fitted(self, ranks: int, device_capacity: int = MAX_BATCH) -> Self:
        """With the accumulation that these ranks need, on devices that hold that many images."""
        if ranks % self.bn_group:
            raise InputError(f"{ranks} rank(s) do not divide into a --bn-group of {self.bn_group}")
        if self.batch_size or self.accumulate > 1 or not self.max_batch_size:
            return self

        largest = min(self.max_batch_size, device_capacity)
        if self.round_batch and (wanted := self.global_batch_size):
            rounded = dividing_batch(wanted, ranks, largest)
            if 0 < abs(rounded / wanted - 1) <= MOST_BATCH_ROUNDING:
                return replace(self, global_batch_size=rounded).fitted(ranks, device_capacity)

        per_rank = self.batching(ranks).batch_size
        batch_size = micro_batch_size(per_rank, largest)
        if batch_size is None:
            raise InputError(
                f"a rank's {per_rank} images a step divide into batches of at most {largest} only "
                "if those are too small for batch norm; give another --global-batch-size or "
                "--max-batch-size, or use another number of ranks"
            )
        return replace(self, accumulate=per_rank // batch_size)


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Settings):
    """Schedule"""

    num_epochs: int = option(37, "epoch limit and schedule length", least=1, most=1_000_000)
    max_steps: int | None = option(None, "end after this many steps, as a rehearsal", least=1)
    lr: float = option(2.0, "peak learning rate; another --optimizer brings its own", above=0)
    warmup_epochs: float = option(2.0, "epochs of linear warmup", least=0)
    lr_step_epochs: str = option(
        POLYNOMIAL, "pow2, linear, cosine, or the epochs after which to drop, as in 30,60,80"
    )
    hold_share: float = option(0.0, "share of the run before the rate decays", least=0, below=1)
    end_lr: float = option(1e-4, "where polynomial decay ends", least=0)
    lr_factor: float = option(0.1, "what each drop multiplies the rate by", above=0, most=1)
    eval_period: int = option(1, "epochs between evaluations", least=1)
    eval_offset: int = option(0, "first evaluation is after epoch offset % period + 1", least=0)
    eval_from: int = option(1, "skip the evaluations before this epoch", least=1)
    accuracy_threshold: float | None = option(
        None, "stop at this top-1, from 0 to 1; none runs every epoch", least=0, most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_epochs > self.num_epochs:
            raise InputError(
                f"--warmup-epochs {self.warmup_epochs:g} exceeds --num-epochs {self.num_epochs}"
            )
        if not self.lr_drop_epochs and self.end_lr > self.lr:
            raise InputError(f"--end-lr {self.end_lr:g} is above --lr {self.lr:g}")

    @property
    def lr_drop_epochs(self) -> list[int]:
        if self.lr_step_epochs in (*DECAY_POWERS, COSINE):
            return []
        return _whole_numbers(
            self.lr_step_epochs, "--lr-step-epochs must be pow2, linear, cosine or like 30,60,80"
        )


@dataclass(frozen=True, kw_only=True)
class RecipeSettings(Settings):
    """Open division"""

    recipe: Literal["closed", "fast"] = option(
        "closed", "fast replaces the optimizer, schedule and crops of a config; flags go on top"
    )
    zero_gamma: bool = option(False, "start the last BN scale of each block at 0")
    init_weights: Path | None = option(None, f"start from {_WEIGHTS}")
    init: Literal["mlperf", "mosaic"] = option(
        "mlperf", "mosaic starts BN scales uniform from 0 to 1, and the dense layer He normal"
    )
    store_images: bool | None = option(
        None, "keep decoded images on the device; default: in an open run in which they fit"
    )
    first_size: float = option(1.0, "share of --image-shape to start training at", above=0, most=1)
    last_size: float = option(1.0, "share of it to finish training at", above=0, most=1)
    size_multiple: int = option(16, "pixels that those sizes are rounded to", least=1, most=256)
    shallow_share: float = option(
        0.0, "share of the run in which only each stage's first block trains", least=0, below=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_size > self.last_size:
            raise InputError("--first-size is larger than --last-size")
        if self.shallow_share and not self.zero_gamma:
            raise InputError("--shallow-share needs --zero-gamma, which makes a block do nothing")


@dataclass(frozen=True, kw_only=True)
class ResilienceSettings(Settings):
    """Checkpoints"""

    resume: bool = option(False, "carry on from the newest checkpoint in --output-dir, if any")
    keep_checkpoints: int = option(2, "how many to keep; 0 writes none", least=0)
    checkpoint_minutes: float = option(15.0, "time between checkpoints, as in 0.5", above=0)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    ResilienceSettings,
    RecipeSettings,
    ScheduleSettings,
    StepSettings,
    ValidationDataSettings,
    TrainingDataSettings,
):
    """Run"""

    num_classes: int | None = option(
        None,
        "outputs of the model; default: the data's classes, which puts start-up on the clock",
        least=2,
        most=MAX_CLASSES,
    )
    num_examples: int | None = option(None, "refuse any other number of training images", least=1)
    num_val_examples: int | None = option(None, "the same for validation images", least=1)
    tensorboard: bool = option(True, "write TensorBoard events into the output folder")
    output_dir: Path | None = option(None, "default: a new folder under runs/")
    disp_batches: int = option(20, "steps between progress reports", least=1)
    submission_org: str = option("unspecified", "organisation named in the MLPerf log")
    submission_platform: str | None = option(None, "system named there; default: the devices")
    submission_status: Literal["onprem", "cloud", "preview", "research"] = option(
        "onprem", "availability of that system"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.output_dir is None:
            raise InputError("--resume needs the run's --output-dir")
        if self.data_val and self.val_split:
            raise InputError("give either --data-val or --val-split")
        if not self.data_val and not self.val_split:
            raise InputError(NO_VALIDATION_SET)
        if self.dense_only and not self.init_weights:
            raise InputError("--dense-only needs --init-weights for the other layers")
        if self.dense_only and self.wd:
            raise InputError("--dense-only needs --wd 0, as decay would move the other layers")
        if self.init_weights and self.zero_gamma:
            raise InputError(
                "--zero-gamma and --recipe fast start from scratch, so they cannot go with "
                "--init-weights; try --config finetune"
            )

    @property
    def data_locations(self) -> list[Location]:
        return [self.training_data, *([self.validation_data] if self.data_val else [])]

    def training_size(self, fraction: float) -> int:
        """That fraction of the image size, rounded as progressive resizing takes it."""
        if math.isclose(fraction, 1):
            return self.image_size
        rounded = round(self.image_size * fraction / self.size_multiple) * self.size_multiple
        return min(max(rounded, TOTAL_STRIDE), self.image_size)

    def batching(self, ranks: int) -> Batching:
        batching = super().batching(ranks)
        smallest_image = self.training_size(self.first_size)
        if batching.batch_size * self.bn_group == 1 and smallest_image <= TOTAL_STRIDE:
            raise InputError(
                f"a batch of 1 at {smallest_image} px cannot train, as the last stage's batch "
                "norm would see a single value; give a larger batch or --image-shape"
            )
        return batching


@dataclass(frozen=True, kw_only=True)
class ModelSettings(InputSettings, MachineSettings):
    """Model"""

    weights: Path | None = option(None, _WEIGHTS)
    classes: Path | None = option(None, "text file that names the model's outputs, one a line")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weights")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(ModelSettings, ValidationDataSettings):
    """Mistakes"""

    missed: Path | None = option(None, "list the images that it got wrong in this new CSV file")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("data_val")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ModelSettings):
    """Predictions"""

    top: int = option(5, "how many classes to give for each image", least=1, most=1000)
    csv: Path | None = option(None, "also write them into this new CSV file")


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    """Measurement"""

    seconds: float = option(10.0, "how long to time it", above=0, most=86_400)


@dataclass(frozen=True, kw_only=True)
class BenchStepSettings(BenchSettings, StepSettings):
    """Step and allreduce"""

    num_classes: int = option(1000, "outputs of the model", least=2, most=MAX_CLASSES)
    evaluate: bool = option(False, "time evaluation in place of training")
    profile: Path | None = option(None, "also write a trace of two steps into this new file")


@dataclass(frozen=True, kw_only=True)
class BenchInputSettings(BenchSettings, InputSettings, TrainingDataSettings, TimeoutSettings):
    """Input"""

    device: Literal["cpu", "gpu"] | None = option(None, "where to decode; default: gpu if any")
    cached: bool = option(False, "let the page cache serve the data, which times the rest alone")


@dataclass(frozen=True, kw_only=True)
class AcceptSettings(ScheduleSettings, BenchStepSettings):
    """Acceptance"""

    output_dir: Path | None = option(None, "where accept.json and accept.html go")
    minutes: float = option(
        10.0, "how long to take; the soak gets what is left", above=0, most=10_080
    )
    data_train: Path | None = option(None, "data for the storage check and the estimate")
    data_val: Path | None = option(None, "data for the estimate")
    baseline: Path | None = option(None, "an earlier accept.json to compare each device with")
    checks: str | None = option(None, "only these, as in devices,links; default: all")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("output_dir")


@dataclass(frozen=True, kw_only=True)
class VerifySettings(Settings):
    """Source"""

    labels: Path | None = option(None, "label file or devkit of a flat folder or tar")
    label_column: str | None = option(None, "the title of a table's or Parquet's column of labels")
    threads: int | None = option(None, "default: one a core", least=1, most=1024)


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(VerifySettings):
    """Packing"""

    max_side: int | None = option(
        None, "shrink images with a longer side than this; default: keep every byte", least=16
    )
    seed: int = option(0, "fixes the order of the records", least=0)
    fraction: float | None = option(None, "of synthetic:imagenet; default: all", above=0, most=1)


@dataclass(frozen=True, kw_only=True)
class DryRunSettings(Settings):
    """Dry run"""

    dry_run: bool = option(False, "print the settings, steps and broken rules; train nothing")
    target_seconds: float = option(300.0, "give the images/s that this time needs", above=0)
    ranks: int | None = option(
        None, "ranks to plan for; default: mpirun's, else those of --gpus", least=1, most=MAX_BATCH
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranks and not self.dry_run:
            raise InputError("--ranks is for --dry-run; start real ranks with mpirun -n")


@dataclass(frozen=True, kw_only=True)
class RuleSettings(Settings):
    """Rules"""

    ruleset: Literal["1.0.0", "1.1.0", "2.0.0", "2.1.0", "3.0.0", "3.1.0", "4.0.0"] | None = option(
        None, "the round whose rules apply; default: 4.0.0, or the logs' own before September 2022"
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings(RuleSettings):
    """Output"""

    output: Path = option(Path("report.html"), "the page to write")
    tensorboard: Path | None = option(None, "also write TensorBoard events into this new folder")


@dataclass(frozen=True, kw_only=True)
class SubmitSettings(RuleSettings):
    """Package"""

    output_dir: Path = option(Path("submission"), "where the organisation's folder goes")
    org: str | None = option(None, "the submitter; default: the logs'")
    system: str | None = option(None, "the system's name; default: the logs'")
    system_file: Path | None = option(None, "JSON whose fields replace those found")


def _whole_numbers(text: str, demand: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(, *\d{1,9})*", text):
        raise InputError(f"{demand}, not {text!r}")
    return [int(number) for number in text.split(",")]
