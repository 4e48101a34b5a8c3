"""Reads the variables of a sourced config_*.sh, and refuses one that has arrived only in part."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..errors import InputError
from .variables import count

# Submitters put their system's name in place of DGX. PAIEFLOPSNNODES is no count of the run's.
_GPUS = re.compile(r"[A-Z0-9]*NGPU")
_NODES = re.compile(r"(?!PAIEFLOPS)[A-Z0-9]*NNODES")
# Every real config exports some of these, even one that keeps its recipe to the shell. Only
# NVIDIA's container reads them, so nobody else sets them.
TELLTALES = (
    "MXNET_HOROVOD_NUM_GROUPS",
    "NHWC_BATCHNORM_LAUNCH_MARGIN",
    "MXNET_CUDNN_SUPPLY_NORMCONV_CONSTANTS",
    "MXNET_EXTENDED_NORMCONV_SUPPORT",
)
_RECIPE = ("OPTIMIZER", "LR", "LRSCHED", "WARMUP_EPOCHS", "WD", "NUMEPOCHS", "EVAL_OFFSET")
EXPORT_REMEDY = "set -a; source config_NAME.sh; set +a"


def gpus_per_node(environment: Mapping[str, str]) -> int:
    return _agreed_count(environment, _GPUS)


def nodes(environment: Mapping[str, str]) -> int:
    return _agreed_count(environment, _NODES)


def refuse_partial(environment: Mapping[str, str], batch_is_given: bool) -> None:
    """With a part of it missing, another recipe or batch would run under the config's name."""
    if not count(environment, "BATCHSIZE"):
        if telltale := next((name for name in TELLTALES if name in environment), None):
            raise InputError(
                f"{telltale} shows that a config was sourced, but it does not export BATCHSIZE; "
                f"load it with: {EXPORT_REMEDY}. To run a preset, give --config"
            )
        return

    missing = [name for name in _RECIPE if name not in environment]
    counts = [gpus_per_node(environment), nodes(environment)]
    if environment["BATCHSIZE"].endswith("\r") and (missing or not all(counts)):
        raise InputError(
            "the sourced config has Windows line ends, so the file that it sources was not found; "
            "run sed -i 's/\\r$//' config_*.sh, and source it again in a new shell"
        )

    has_foreign_name = "DGXNGPU" not in environment
    if not batch_is_given and "LR" in environment and has_foreign_name and not all(counts):
        raise InputError(
            "the sourced config gives BATCHSIZE and LR, but not both its GPUs and its nodes, so "
            "the global batch for that rate is unknown; export DGXNGPU and DGXNNODES as the "
            "config was submitted, or give --global-batch-size"
        )


def _agreed_count(environment: Mapping[str, str], pattern: re.Pattern[str]) -> int:
    counts = {name: count(environment, name) for name in environment if pattern.fullmatch(name)}
    counts = {name: value for name, value in counts.items() if value}
    if len(set(counts.values())) > 1:
        found = " and ".join(f"{name} is {value}" for name, value in sorted(counts.items()))
        raise InputError(f"{found}; unset the one that an earlier config left")
    return next(iter(counts.values()), 0)
