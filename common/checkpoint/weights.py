"""Takes a model's weights from wherever a user points: a file, a folder, a run or the Hub."""

import json
import re
from dataclasses import replace
from pathlib import Path

from ..data.class_names import read_names, told_apart
from ..engines.update_rule import AVERAGE
from ..errors import InputError
from ..files import read_text
from ..model.resnet import Network
from ..model.weights import Weights, read_safetensors
from ..run_dir import CHECKPOINTS, MODEL, SUMMARY, read_finished_summary
from ..settings.locations import HUB, is_on_the_hub
from ..settings.schema import InputSettings
from ..terminal import Say
from .format import METADATA, Checkpoint, load_checkpoint, newest_checkpoint

_MODEL_CONFIG = "config.json"
_MAX_CONFIG_BYTES = 64 << 20


def load_weights(path: Path, say: Say = print, class_list: Path | None = None) -> Weights:
    """A run gives its model, or else its newest checkpoint. `class_list` names the outputs."""
    weights = _load(_download(path, say) if is_on_the_hub(path) else path, say)
    if class_list is None:
        return weights

    names = told_apart(read_names(class_list))
    if len(names) != weights.classes:
        raise InputError(
            f"{class_list} names {len(names)} classes, but the model has {weights.classes}"
        )
    return replace(weights, class_names=names, has_foreign_names=False)


def _load(path: Path, say: Say) -> Weights:
    if (
        not path.exists()
        and re.fullmatch(r"[\w-]+/[\w.-]+", str(path))
        and not path.parent.exists()
    ):
        raise InputError(f"{path} does not exist; for the Hugging Face model, give {HUB}{path}")
    if not path.is_dir():
        return _with_model_config(read_safetensors(path), path)

    # An unfinished run's model is that of an earlier end, from which it was extended.
    is_run = (path / SUMMARY).exists() or (path / CHECKPOINTS).is_dir()
    if (path / MODEL).exists() and (not is_run or read_finished_summary(path)):
        return _load(path / MODEL, say)
    if (path / _MODEL_CONFIG).exists():
        raise InputError(f"{path} has no {MODEL}; rn50 never unpickles, so download that file")
    return _from_checkpoint(path, say)


def _download(path: Path, say: Say) -> Path:
    import huggingface_hub

    name = str(path).removeprefix(HUB)
    say(f"Taking {name} from Hugging Face, or from its cache")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[MODEL, _MODEL_CONFIG]))
    except Exception as error:  # its errors have no common type
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot download {name}: {cause}; give a downloaded folder") from None


def _with_model_config(weights: Weights, path: Path) -> Weights:
    """transformers keeps the class names beside the weights, and the place of the stride."""
    file = path.with_name(_MODEL_CONFIG)
    if weights.image_size or path.name != MODEL or not file.is_file():
        return weights
    try:
        config = dict(json.loads(read_text(file, _MAX_CONFIG_BYTES)))
        labels = config.get("id2label") or {}
        names = [str(labels[str(label)]) for label in range(weights.classes if labels else 0)]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{file} does not describe the {weights.classes} classes of {path}"
        ) from None

    if config.get("downsample_in_bottleneck") or config.get("downsample_in_first_stage"):
        raise InputError(f"{file} describes a ResNet with other strides than v1.5's")
    return replace(weights, class_names=told_apart(names) or None, has_foreign_names=True)


def _from_checkpoint(path: Path, say: Say) -> Weights:
    checkpoint = _find_checkpoint(path, say)
    say(f"Weights of step {checkpoint.step} in {path}")
    network = Network(len(checkpoint.state["fc.bias"]))
    state = checkpoint.state
    train = checkpoint.data["train"]
    return Weights(
        state={name: state.get(f"{AVERAGE}/{name}", state[name]) for name in network.tensors},
        classes=train["classes"],
        image_size=InputSettings(image_shape=checkpoint.settings["image_shape"]).image_size,
        class_names=tuple(train["class_names"]) or None,
    )


def _find_checkpoint(path: Path, say: Say) -> Checkpoint:
    if (path / METADATA).exists():
        return load_checkpoint(path)
    folder = path / CHECKPOINTS if (path / CHECKPOINTS).is_dir() else path
    checkpoint = newest_checkpoint(folder, lambda _, error: say(f"{error}; skipping it"))
    if checkpoint is None:
        raise InputError(f"{path} holds no {MODEL} and no sound checkpoint")
    return checkpoint
