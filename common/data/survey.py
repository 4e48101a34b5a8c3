"""Reads just enough labels of two lazily opened sets for the checks of their classes.

A sample can show that the sets agree, but not that they differ. So it grows until it does show
that, and if it never does, the caller reads every label and gets the exact verdict.
"""

import numpy as np

from ..distributed.cluster import Cluster
from .dataset import UNREAD, Dataset
from .formats.records import RecordStore

_ROUND_SAMPLES = 2048
_MOST_ROUNDS = 16
# Where nothing declares the classes: if even the rarest was seen this often, a further one is
# unlikely to hide (Good, 1953).
_LEAST_SIGHTINGS = 3


class _Sample:
    """The same on any number of ranks, so that a checkpoint can recognise it."""

    def __init__(self, data: Dataset, cluster: Cluster) -> None:
        self._data = data
        self._cluster = cluster
        count = min(_MOST_ROUNDS * _ROUND_SAMPLES, len(data)) if data.has_unread_labels else 0
        self._left = np.random.default_rng(0).choice(len(data), count, replace=False)
        self.is_sound = True

    def grow(self) -> None:
        """Each rank reads its part. Collective."""
        samples, self._left = np.split(self._left, [_ROUND_SAMPLES])
        samples = samples[self._data.labels[samples] == UNREAD]
        if not len(samples):
            return

        store = self._data.store
        assert isinstance(store, RecordStore)
        own = slice(self._cluster.rank, None, self._cluster.size)
        labels = np.zeros(len(samples), np.int32)
        with self._cluster.sync_errors():
            labels[own] = store.read_labels(samples[own])
        labels = self._cluster.allreduce_sum(labels)

        self._data.labels[samples] = labels
        listed = len(self._data.class_names or ()) or np.inf
        self.is_sound = self.is_sound and bool(labels.min() >= 0 and labels.max() < listed)


def survey(train: Dataset, val: Dataset, outputs: int | None, cluster: Cluster) -> bool:
    """Fills in labels. Returns whether those suffice to accept the sets. Collective."""
    if not train.has_unread_labels and not val.has_unread_labels:
        return True
    if train.class_names and val.class_names not in (None, train.class_names):
        return False  # the labels need new numbers

    train_sample = _Sample(train, cluster)
    val_sample = _Sample(val, cluster)
    val_sample.grow()
    for _ in range(_MOST_ROUNDS):
        val_lags = val.seen_classes[-1] < train.seen_classes[-1]
        train_lags = not np.isin(val.seen_classes, train.seen_classes).all()
        train_lags = train_lags or not _has_shown_last_class(train, outputs)
        if not (val_lags or train_lags):
            return train_sample.is_sound and val_sample.is_sound and len(train.seen_classes) > 1
        if val_lags:
            val_sample.grow()
        if train_lags:
            train_sample.grow()
    return False


def _has_shown_last_class(train: Dataset, outputs: int | None) -> bool:
    sizes = train.class_sizes
    if not train.has_unread_labels or len(sizes) == (len(train.class_names or ()) or outputs):
        return True
    return bool(sizes[sizes > 0].min() >= _LEAST_SIGHTINGS)
