"""The class names that come with a sharded set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...model.resnet import MAX_CLASSES
from ..class_names import note_lookalikes, refuse_unusable, told_apart
from ..dataset import Dataset


def with_declared_names(data: Dataset, names: Sequence[str] | None, source: Path) -> Dataset:
    """Refuses a label that is no class."""
    limit = len(names) if names else MAX_CLASSES
    if len(bad := np.flatnonzero((data.labels < 0) | (data.labels >= limit))):
        label = data.labels[bad[0]]
        if label < 0:
            raise data.refusal(bad[0], f"it has no label ({label}), as in a test split")
        raise data.refusal(bad[0], f"its label {label} is not one of the {limit:,} classes")

    data = replace(data, labels=data.labels.astype(np.int32))
    if not names:
        return data
    refuse_unusable(names, source)
    unique = told_apart([name.strip() for name in names])
    return replace(data, class_names=unique, notes=data.notes + note_lookalikes(unique, source))
