"""Copies of ImageNet that are wrong, and validation sets that are no test."""

import shutil

import numpy as np
import pytest
from PIL import Image

from common.data import imagenet
from common.data.overlap import overlap_note
from common.data.tools.pack import pack_dataset
from common.errors import InputError
from tests.support import encode, folders, load, picture, write, write_with_mxnet

SORTED_ORDER = [65, 970, 230, 809, 516, 57]
DEVKIT_ORDER = [489, 360, 170, 821, 296, 481]
IDS = ["n01751748", "n09193705", "n02105855", "n04263257", "n03125729", "n01735189"]


def validation_set(root, labels):
    rows = {f"ILSVRC2012_val_{n:08}.JPEG": label for n, label in enumerate(labels, start=1)}
    for name in rows:
        write(root / "val" / name, encode(picture()))
    write(root / "val.txt", "".join(f"{name} {label}\n" for name, label in rows.items()))
    return load(root / "val")


@pytest.mark.parametrize(
    "labels", [SORTED_ORDER, [*(n + 1 for n in SORTED_ORDER), 1000], [3, 1, 0, 2, 1]]
)
def test_the_usual_orders_and_a_renumbered_subset_pass(tmp_path, labels):
    assert imagenet.refuse_misordered_labels(validation_set(tmp_path, labels)) is None


def test_another_order_is_refused_even_once_packed(tmp_path):
    val = validation_set(tmp_path, DEVKIT_ORDER)
    pack_dataset(val, tmp_path / "val.rec")
    for data in (val, load(tmp_path / "val.rec")):
        with pytest.raises(InputError, match=r"00000001.*labelled 489, but ImageNet has 65"):
            imagenet.refuse_misordered_labels(data)


def test_another_order_passes_if_the_training_set_has_it_too(tmp_path):
    names = {f"{id}_1.JPEG": label for id, label in zip(IDS, DEVKIT_ORDER, strict=True)}
    write(tmp_path / "train.txt", "".join(f"{name} {label}\n" for name, label in names.items()))
    train = load(folders(tmp_path / "train", *names))
    imagenet.refuse_misordered_labels(validation_set(tmp_path, DEVKIT_ORDER), train)
    with pytest.raises(InputError, match="labelled n01735189, but ImageNet has n01751748"):
        imagenet.refuse_misordered_labels(validation_set(tmp_path, DEVKIT_ORDER[::-1]), train)


@pytest.mark.parametrize(
    ("scale", "resized"),
    [
        (lambda size: 1, False),
        (lambda size: 256 / min(size), True),
        (lambda size: 480 / min(size), True),
        (lambda size: 320 / max(size), True),
        (lambda size: 16 / max(size), True),
    ],
)
def test_shrunken_images_show_in_their_headers(tmp_path, scale, resized):
    sizes = [(500, 375), (500, 333), (375, 500), (500, 400), (300, 225), (1024, 768)]
    images = (
        Image.new("L", np.round(np.multiply(s, scale(s))).astype(int).tolist()) for s in sizes
    )
    data = load(write_with_mxnet(tmp_path / "set.rec", [(0, encode(image)) for image in images]))
    assert imagenet.looks_resized(data) == resized


def test_a_validation_set_of_training_images_is_noticed(tiny, tmp_path):
    train = load(tiny / "train")
    pack_dataset(train, tmp_path / "shuffled.rec")
    for image in (tiny / "train").glob("*/*_[25].jpg"):
        (tmp_path / "part" / image.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, tmp_path / "part" / image.parent.name)
    for val in (train, load(tmp_path / "shuffled.rec"), load(tmp_path / "part")):
        assert "made of training images" in overlap_note(val, train)
    assert overlap_note(load(tiny / "val"), train) is None
