"""The one list of the variables that travel with a job. All others stay behind."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..errors import InputError

MAX_COUNT = 1 << 20

# What a config_*.sh exports.
_RECIPE = (
    *(
        "BATCHSIZE",
        "BN_GROUP",
        "KVSTORE",
        "LABELSMOOTHING",
        "LARSETA",
        "LR",
        "LRSCHED",
        "MOM",
        "WD",
    ),
    *("NETWORK", "NODALI", "OPTIMIZER", "PROFILE", "SYNTH_DATA", "WARMUP_EPOCHS", "EVAL_.*"),
    *("NUMEPOCHS", "NUMEXAMPLES", "NUMVALEXAMPLES", "INPUT_BATCH_MULTIPLIER", "E2E_CUDA_GRAPHS"),
    *("USE_NVSHMEM", "SUSTAINED_TRAINING_TIME", "[A-Z0-9]*NGPU", "[A-Z0-9]*NNODES", "SEED"),
)
_OURS = ("RANKS", "RN50_CACHES_DROPPED", "MLPERF_.*", "DGX.*")
_LIBRARIES = (
    *("DALI_.*", "MXNET_.*", "NHWC_.*", "HOROVOD_.*", "TORCH.*", "PYTORCH_.*", "CUDNN_.*"),
    *("NCCL_.*", "GLOO_.*", "UCX_.*", "FI_.*", "SHARP_.*", "OMPI_MCA_.*", "MPIR_CVAR_.*"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MODULE_LOADING"),
)
# They name folders, which mean the same on another host and nothing in a container.
_FOLDERS = (
    *("LD_LIBRARY_PATH", "PYTHONPATH", "XDG_CACHE_HOME", "RN50_(?!CACHES_DROPPED).*"),
    *("TRITON_HOME", "TRITON_CACHE_DIR", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"),
)


def for_hosts(environment: Mapping[str, str]) -> dict[str, str]:
    return _matching(environment, (*_RECIPE, *_OURS, *_LIBRARIES, *_FOLDERS))


def for_containers(environment: Mapping[str, str]) -> dict[str, str]:
    folders = _matching(environment, _FOLDERS)
    return {name: value for name, value in for_hosts(environment).items() if name not in folders}


def of_the_recipe(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that must not change within a series."""
    return _matching(environment, _RECIPE)


def count(environment: Mapping[str, str], name: str) -> int:
    """0 if unset."""
    text = environment.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= MAX_COUNT):
        raise InputError(f"{name} must be a whole number from 1 to {MAX_COUNT:,}, not {text!r}")
    return int(text or 0)


def hosts(environment: Mapping[str, str]) -> list[str]:
    """None means this one."""
    return environment.get("HOSTS", "").replace(",", " ").split()


def _matching(environment: Mapping[str, str], patterns: tuple[str, ...]) -> dict[str, str]:
    pattern = re.compile("|".join(patterns))
    return {name: value for name, value in environment.items() if pattern.fullmatch(name)}
