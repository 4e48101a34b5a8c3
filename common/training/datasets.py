"""Opens a run's two data sets, and checks them against each other and against the settings."""

from dataclasses import dataclass, replace

from ..checkpoint import resume
from ..checkpoint.format import Checkpoint, DataIdentity
from ..data.classes import align_with_training
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.imagenet import refuse_misordered_labels
from ..data.overlap import overlap_note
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
        refuse_misordered_labels(val, train)
        # ImageNet's counts show that its sets are two, and this search would be on its clock.
        if not profile.is_imagenet and (note := overlap_note(val, train)):
            val = replace(val, notes=(*val.notes, note))

        identity = {"train": resume.identify(train), "val": resume.identify(val)}
        if checkpoint:
            resume.check_data(checkpoint, identity, profile.outputs, say)
        return cls(train, val, profile, identity)

    def describe(self) -> list[str]:
        return [*self.train.describe(), *self.val.describe()]
