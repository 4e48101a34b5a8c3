"""Takes a model's weights from wherever a user points: a file, a checkpoint or a run."""

from pathlib import Path

from ..engines.update_rule import AVERAGE
from ..errors import InputError
from ..model.resnet import Network
from ..model.weights import Weights, read_safetensors
from ..run_dir import CHECKPOINTS, MODEL, read_finished_summary
from ..settings.schema import InputSettings
from ..terminal import Say
from .format import METADATA, Checkpoint, load_checkpoint, newest_checkpoint


def load_weights(path: Path, say: Say = print) -> Weights:
    """A run gives its model, or its newest checkpoint if it has not finished."""
    if not path.is_dir():
        return read_safetensors(path)
    if read_finished_summary(path):
        return read_safetensors(path / MODEL)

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
        raise InputError(f"{path} holds no sound checkpoint")
    return checkpoint
