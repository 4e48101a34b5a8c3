"""Opens a run's two data sets, and checks them against each other and against the settings."""

from dataclasses import dataclass

from ..checkpoint import resume
from ..checkpoint.format import Checkpoint, DataIdentity
from ..data.classes import align_with_training
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..mlperf.rules import DataProfile
from ..settings.schema import TrainSettings
from ..terminal import Say


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    val: Dataset
    profile: DataProfile
    identity: DataIdentity

    @classmethod
    def open(cls, settings: TrainSettings, checkpoint: Checkpoint | None, say: Say) -> "Datasets":
        train = open_dataset(settings.training_data)
        val = open_dataset(settings.validation_data)
        profile = DataProfile.of(train, val, settings)
        val = align_with_training(val, train)

        identity = {"train": resume.identify(train), "val": resume.identify(val)}
        if checkpoint:
            resume.check_data(checkpoint, identity, profile.outputs, say)
        return cls(train, val, profile, identity)
