"""A run's first weights, from a trained model whose classes may be others."""

import numpy as np

from ..data.class_names import canonical
from ..data.dataset import Dataset
from ..model.resnet import DENSE, Network, State
from ..model.weights import Weights


def transferred_state(weights: Weights, train: Dataset, network: Network) -> tuple[State, str]:
    """With a line that says what became of the dense layer."""
    state = {name: weights.state[name] for name in network.tensors if name not in DENSE}
    # From zero, the new layer's first steps are not fought by random logits.
    state |= {name: np.zeros(network.tensors[name], np.float32) for name in DENSE}

    rows = _rows_of_classes(weights, train)
    if rows is None:
        return state, f"with a new dense layer for {train.class_count:,} classes"
    for name in DENSE:
        state[name][: len(rows)] = weights.state[name][rows]
    return state, "whose dense layer has these classes, and is kept"


def _rows_of_classes(weights: Weights, train: Dataset) -> list[int] | None:
    """Where the model has each of the data's classes. Without names, only the count can tell."""
    if weights.class_names and train.class_names:
        numbers = {canonical(name): row for row, name in enumerate(weights.class_names)}
        names = list(map(canonical, train.class_names))
        if numbers.keys() >= set(names):
            return [numbers[name] for name in names]
        if not weights.has_foreign_names:
            return None
    return list(range(weights.classes)) if weights.classes == train.class_count else None
