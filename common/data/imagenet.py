"""What is known of ImageNet, by which a damaged copy of it shows."""

from collections import Counter

import numpy as np

from ..errors import InputError
from . import images
from .class_names import WORDNET_ID, WORDNET_ID_IN_NAME, without_description
from .dataset import UNREAD, Dataset

CLASSES = 1000
TRAIN_SAMPLES = 1_281_167
VAL_SAMPLES = 50_000

# The first validation images: each one's class, and its number in sorted WordNet order.
_FIRST_VAL_CLASSES = (
    ("n01751748", 65),
    ("n09193705", 970),
    ("n02105855", 230),
    ("n04263257", 809),
    ("n03125729", 516),
    ("n01735189", 57),
)
_MOST_SUBSET_CLASSES = 200  # as in ImageNet-100, whose classes are numbered anew
_LEAST_KNOWN_IMAGES = 3

# Of 1,000 original images, 83% have a longer side of 500 px or more, and 27% the commonest shorter.
_LEAST_MEDIAN_SIDE = 450
_MOST_ALIKE = 0.8


def refuse_misordered_labels(val: Dataset, train: Dataset | None = None) -> None:
    """Labels in another class order pass every other check, and a good model then scores 0%."""
    if len(val) > VAL_SAMPLES or val.class_count <= _MOST_SUBSET_CLASSES:
        return
    known = {}
    for number, known_class in enumerate(_FIRST_VAL_CLASSES, start=1):
        sample = val.store.find(f"ILSVRC2012_val_{number:08}")
        if sample is not None and val.labels[sample] == UNREAD:
            val.read(np.array([sample]))
        if sample is not None and val.labels[sample] >= 0:
            known[sample] = known_class
    # Listing the training images takes a second, so it is spared where the labels are the usual.
    is_usual = all(val.labels[sample] == number for sample, (_, number) in known.items())
    names_wordnet_ids = bool(val.class_names and WORDNET_ID.match(val.class_names[0]))
    if len(known) < _LEAST_KNOWN_IMAGES or (is_usual and not names_wordnet_ids):
        return

    for sample, (wordnet_id, number) in known.items():
        label = int(val.labels[sample])
        if meaning := _wordnet_id_of(label, val, train):
            found, expected = meaning, wordnet_id
        elif val.class_names:  # they are matched with the training set's by name
            return
        else:
            # A model of 1,001 outputs may count from 1, and the training set must then do so too.
            first = int(val.labels.min() > 0 and val.class_count > CLASSES)
            found, expected = str(label), str(number + first)
        if found != expected:
            numbers = ", ".join(str(number) for _, number in _FIRST_VAL_CLASSES)
            raise InputError(
                f"{val.store.describe(sample)} is labelled {found}, but ImageNet has {expected}: "
                f"the labels are in another class order, such as the devkit's. In sorted WordNet "
                f"order the first ones are {numbers}. Label the images with the devkit itself, "
                "LOC_val_solution.csv or WordNet ids"
            )


def looks_resized(data: Dataset) -> bool:
    """From a sample of its headers. `im2rec --resize` gives every image one shorter side."""
    sizes = images.sample_sizes(data)
    ((_, alike),) = Counter(map(min, sizes)).most_common(1)
    is_small = np.median(list(map(max, sizes))) < _LEAST_MEDIAN_SIDE
    return bool(is_small) or alike > _MOST_ALIKE * len(sizes)


def _wordnet_id_of(label: int, val: Dataset, train: Dataset | None) -> str | None:
    """What a label stands for, by the class list or by the name of a training image."""
    if val.class_names and WORDNET_ID.match(val.class_names[label]):
        return without_description(val.class_names[label])
    if train is not None and len(samples := np.flatnonzero(train.labels == label)):
        match = WORDNET_ID_IN_NAME.search(train.store.source_name(int(samples[0])))
        return match[0] if match else None
    return None
