"""NVIDIA's interface, as one table: each flag of their run_and_time.sh in v0.7 and v4.0, the
variable of a config_*.sh that fills it, and what rn50 does with it."""

import argparse
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..model.resnet import BN_DECAY, BN_EPSILON


@dataclass(frozen=True)
class Only:
    """A flag that changes the mathematics, of which rn50 has just these values."""

    accepts: Callable[[str], object]
    reason: str


@dataclass(frozen=True)
class Flag:
    name: str
    treatment: str | Only
    variable: str | None = None
    default: str | None = None  # what the script passes if the variable is unset
    takes_value: bool = True


SETTING, NO_EFFECT = "setting", "no effect"
OPTIMIZERS = dict.fromkeys(("sgdwlars", "sgdwfastlars", "sgdwfastlarsv2"), "lars")


def _equal(number: float, reason: str) -> Only:
    return Only(lambda text: float(text) == number, reason)


def _like(pattern: str, reason: str) -> Only:
    return Only(re.compile(pattern).fullmatch, reason)


_FIXED = "rn50 has only the value that the rules fix, "
_NETWORK = _like(r"resnet-v1b(-\w+)*", "rn50 has only ResNet-50 v1.5, NVIDIA's resnet-v1b-*")
_KV_STORE = _like("horovod", "rn50 runs one process a GPU, as horovod does, with a batch for each")
_PROFILE = _equal(0, "it skips evaluation; `rn50 bench step --profile FILE` writes a trace")
_SUSTAINED = _equal(0, "rn50 does not train past the target for power measurements")

FLAGS = (
    Flag("--gpus", SETTING),
    Flag("--batch-size", SETTING, "BATCHSIZE"),
    Flag("--lr", SETTING, "LR", "0.6"),
    Flag("--mom", SETTING, "MOM", "0.9"),
    Flag("--wd", SETTING, "WD", "0.0001"),
    Flag("--lr-step-epochs", SETTING, "LRSCHED", "30,60,80"),
    Flag("--lars-eta", SETTING, "LARSETA", "0.001"),
    Flag("--label-smoothing", SETTING, "LABELSMOOTHING", "0.0"),
    Flag("--warmup-epochs", SETTING, "WARMUP_EPOCHS", "5"),
    Flag("--eval-period", SETTING, "EVAL_PERIOD", "4"),
    Flag("--eval-offset", SETTING, "EVAL_OFFSET", "2"),
    Flag("--optimizer", SETTING, "OPTIMIZER", "sgd"),
    Flag("--num-epochs", SETTING, "NUMEPOCHS", "90"),
    Flag("--accuracy-threshold", SETTING, default="0.759"),
    Flag("--seed", SETTING, "SEED"),
    Flag("--dtype", SETTING, default="float16"),
    Flag("--disp-batches", SETTING, default="20"),
    Flag("--image-shape", SETTING, default="4,224,224"),
    Flag("--bn-group", SETTING, "BN_GROUP", "1"),
    Flag("--min-random-area", SETTING, default="0.05"),
    Flag("--max-random-area", SETTING, default="1.0"),
    Flag("--num-classes", SETTING, default="1000"),
    Flag("--num-examples", SETTING, "NUMEXAMPLES"),
    Flag("--num-val-examples", SETTING, "NUMVALEXAMPLES"),
    *(Flag(f"--data-{part}", SETTING) for part in ("train", "train-idx", "val", "val-idx")),
    Flag("--dali-threads", SETTING, "DALI_THREADS", "3"),
    Flag("--dali-prefetch-queue", SETTING, "DALI_PREFETCH_QUEUE", "2"),
    Flag("--dali-hw-decoder-load", SETTING, "DALI_HW_DECODER_LOAD", "0.0"),
    Flag("--submission-org", SETTING, "MLPERF_SUBMISSION_ORG"),
    Flag("--submission-platform", SETTING, "MLPERF_SUBMISSION_PLATFORM"),
    Flag("--network", _NETWORK, "NETWORK", "resnet-v1b-fl"),
    Flag("--kv-store", _KV_STORE, "KVSTORE"),
    Flag("--num-layers", _equal(50, "rn50 has only ResNet-50")),
    Flag("--batchnorm-mom", _equal(BN_DECAY, f"{_FIXED}{BN_DECAY}")),
    Flag("--batchnorm-eps", _equal(BN_EPSILON, f"{_FIXED}{BN_EPSILON}")),
    Flag("--lars-eps", _equal(0, f"{_FIXED}0")),
    Flag("--warmup-strategy", _like("linear", f"{_FIXED}linear")),
    Flag("--profile", _PROFILE, "PROFILE"),
    Flag("--sustained_training_time", _SUSTAINED, "SUSTAINED_TRAINING_TIME"),
    Flag("--use-dali", NO_EFFECT, takes_value=False),
    *(Flag(f"--{name}", NO_EFFECT) for name in ("fuse-bn-relu", "fuse-bn-add-relu")),
    *(Flag(f"--{name}", NO_EFFECT) for name in ("conv-algo", "force-tensor-core")),
    *(Flag(f"--{part}-layout", NO_EFFECT) for part in ("input", "conv", "batchnorm", "pooling")),
    Flag("--dali-nvjpeg-memory-padding", NO_EFFECT, "DALI_NVJPEG_MEMPADDING"),
    *(
        Flag(f"--{name}", NO_EFFECT, name.upper().replace("-", "_"))
        for name in (
            *("dali-dont-use-mmap", "dali-cache-size", "dali-roi-decode"),
            *("dali-preallocate-width", "dali-preallocate-height"),
            *(f"dali-{part}-buffer-hint" for part in ("tmp", "decoder", "crop", "normalize")),
            *("input-batch-multiplier", "e2e-cuda-graphs", "use-nvshmem"),
        )
    ),
)
_FOREIGN = [flag for flag in FLAGS if flag.treatment != SETTING]
_SYNTHETIC_INPUT = ("NODALI", "SYNTH_DATA")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those that are not settings of ours already."""
    for flag in _FOREIGN:
        kind: dict[str, Any] = {} if flag.takes_value else {"action": "store_const", "const": "1"}
        parser.add_argument(flag.name, dest=flag.name, help=argparse.SUPPRESS, **kind)


def check_flags(arguments: argparse.Namespace) -> list[str]:
    """Refuses what rn50 cannot honour, and returns the flags that were given to no effect."""
    given = {flag: text for flag in _FOREIGN if (text := vars(arguments)[flag.name]) is not None}
    for flag, text in given.items():
        if isinstance(flag.treatment, Only) and not _accepted(flag.treatment, text):
            raise InputError(f"{flag.name} {text} is refused: {flag.treatment.reason}")
    return [flag.name for flag in given if flag.treatment == NO_EFFECT]


def implied_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """In NVIDIA's code, the names in the network's symbol decide which tensors decay."""
    return {"wd_form": "nvidia"} if vars(arguments)["--network"] else {}


def flags_from(environment: Mapping[str, str], with_defaults: bool) -> dict[str, str]:
    """What the variables of a sourced config_*.sh stand for."""
    for name in _SYNTHETIC_INPUT:
        if environment.get(name, "").strip() not in ("", "0"):
            raise InputError(f"{name} is refused: `rn50 bench step` trains on made-up images")

    # A config that was saved with CRLF leaves a carriage return in every value.
    values = {}
    for flag in FLAGS:
        if flag.variable and (value := environment.get(flag.variable, "").strip()):
            values[flag.name] = value
        elif with_defaults and flag.default:
            values[flag.name] = flag.default
    return values


def _accepted(only: Only, text: str) -> bool:
    try:
        return bool(only.accepts(text.strip().lower()))
    except ValueError:
        return False
