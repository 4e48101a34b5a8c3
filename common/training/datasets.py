"""Opens a run's two data sets, and checks them against each other and against the settings."""

from dataclasses import dataclass, replace
from functools import partial

from ..checkpoint import resume
from ..checkpoint.format import Checkpoint, DataIdentity
from ..data.classes import align_with_training
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.holdout import hold_out
from ..data.imagenet import refuse_misordered_labels
from ..data.overlap import overlap_note
from ..data.survey import survey
from ..distributed.cluster import Cluster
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
    def open(
        cls, settings: TrainSettings, cluster: Cluster, checkpoint: Checkpoint | None, say: Say
    ) -> "Datasets":
        """Collective."""
        train, val = cluster.from_root(partial(_open_both, settings, lazily=True))
        if not survey(train, val, settings.num_classes, cluster):
            train, val = cluster.from_root(partial(_open_both, settings, lazily=False))

        val, profile, identity = cluster.from_root(
            partial(_check, settings, train, val, checkpoint, say)
        )
        classes = min(len(train.class_names or ()) or profile.outputs, profile.outputs)
        limit = classes, f"the run has {classes:,} classes; see --num-classes and the class list"
        return cls(
            replace(train, label_limit=limit), replace(val, label_limit=limit), profile, identity
        )

    def describe(self) -> list[str]:
        return [*self.train.describe(), *self.val.describe()]


def _open_both(settings: TrainSettings, lazily: bool) -> tuple[Dataset, Dataset]:
    if settings.val_split:
        return hold_out(open_dataset(settings.training_data), settings.val_split)
    train = open_dataset(settings.training_data, lazily=lazily)
    return train, open_dataset(settings.validation_data, lazily=lazily)


def _check(
    settings: TrainSettings, train: Dataset, val: Dataset, checkpoint: Checkpoint | None, say: Say
) -> tuple[Dataset, DataProfile, DataIdentity]:
    """Returns the validation set with the training set's label numbers."""
    profile = DataProfile.of(train, val, settings)
    if not settings.val_split:
        val = align_with_training(val, train)
    identity = {"train": resume.identify(train), "val": resume.identify(val)}

    refuse_misordered_labels(val, train)
    # ImageNet's counts show that its sets are two, and this search would be on its clock.
    if not profile.is_imagenet and (note := overlap_note(val, train)):
        val = replace(val, notes=(*val.notes, note))
    if checkpoint:
        resume.check_data(checkpoint, identity, profile.outputs, say)
    return val, profile, identity
