"""Makes sure that a label means the same class in the model and in each data set."""

import dataclasses
from collections.abc import Collection

import numpy as np

from ..errors import InputError
from .class_names import canonical, is_repeated_in
from .dataset import Dataset


def model_outputs(train: Dataset, requested: int | None) -> int:
    if len(train.seen_classes) == 1:
        raise InputError(f"every image in {train.path} has the same class")
    if requested is None:
        return train.class_count
    refuse_labels_from(requested, train, f"--num-classes is {requested}")
    return requested


def align_with_training(val: Dataset, train: Dataset) -> Dataset:
    """`val` with the training set's label numbers. Refuses sets whose classes disagree."""
    trained = train.seen_classes
    could_cover = len(val) >= len(trained)
    disagree = f"the classes of {val.path} and {train.path} disagree"
    _refuse_two_readings(val.class_names, train.class_names, val)
    if val.class_names and train.class_names:
        absent = {canonical(train.class_names[label]) for label in trained}
        absent -= set(map(canonical, val.class_names))
        val = relabel(val, train.class_names, disagree, "training")
        if absent and could_cover:
            raise InputError(f"{disagree}: validation lacks {_some(absent)}")
    elif (could_cover or val.class_names) and val.class_count < trained[-1] + 1:
        # Numbers follow the sorted folders, so one absent class shifts all those after it.
        raise InputError(
            f"{disagree}: validation has {val.class_count} and training has {train.class_count}"
        )
    refuse_labels_from(train.class_count, val, f"{train.path} has {train.class_count} classes")
    untrained = np.setdiff1d(val.seen_classes, trained)
    if len(untrained):
        names = train.class_names or range(train.class_count)
        raise InputError(
            f"{disagree}: training has no images of {_some([str(names[i]) for i in untrained])}"
        )
    return val


def align_with_model(val: Dataset, classes: int, names: tuple[str, ...] | None) -> Dataset:
    """`val` with a trained model's label numbers. It may hold just some of the classes."""
    _refuse_two_readings(val.class_names, names, val)
    if val.class_names and names:
        return relabel(val, names, f"the classes of {val.path} are not the model's", "the model")
    refuse_labels_from(classes, val, f"the model has {classes} classes")
    # Labels that run from 0 without a gap were numbered for this set, and not for the model.
    self_numbered = val.class_names or (len(val) >= classes and np.bincount(val.labels).all())
    if self_numbered and val.class_count != classes:
        unnamed = "with --classes" if val.class_names else "in a .classes.txt file and --classes"
        raise InputError(
            f"{val.path} has {val.class_count} classes and the model has {classes}; "
            f"name them {unnamed}"
        )
    return val


def relabel(data: Dataset, names: tuple[str, ...], complaint: str, owner: str) -> Dataset:
    assert data.class_names
    if data.class_names == names:
        return data
    numbers = {canonical(name): number for number, name in enumerate(names)}
    numbers |= {name: number for number, name in enumerate(names)}  # a list may hold two forms
    renumbered = np.array(
        [numbers.get(name, numbers.get(canonical(name), -1)) for name in data.class_names], np.int32
    )
    if unknown := [data.class_names[label] for label in np.flatnonzero(renumbered < 0)]:
        if is_repeated_in(unknown[0], names):
            raise InputError(f"{complaint}: {owner} has several classes named {unknown[0]}")
        raise InputError(f"{complaint}: {owner} lacks {_some(unknown)}")
    return dataclasses.replace(data, labels=renumbered[data.labels], class_names=names)


def refuse_labels_from(limit: int, data: Dataset, reason: str) -> None:
    sample = int(data.labels.argmax())
    if data.labels[sample] >= limit:
        raise data.refusal(sample, f"its label {data.labels[sample]} is out of range, as {reason}")


def _refuse_two_readings(
    names: tuple[str, ...] | None, others: tuple[str, ...] | None, val: Dataset
) -> None:
    """Folder `10` sorts third, so a bare label 10 could mean it or the eleventh folder."""
    named = (names or others) if bool(names) != bool(others) else None
    if named and all(name.isdecimal() for name in named):
        for place, name in enumerate(named):
            if int(name) != place:
                raise InputError(
                    f"cannot match the classes of {val.path}: the class named {name} is number "
                    f"{place} in sorted order, and the other side has only numbers; use one form "
                    "for both, or name the folders 00, 01, 02..."
                )


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
