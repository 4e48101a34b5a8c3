"""Parquet, WebDataset and TFRecord, on files that their own libraries wrote."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from common.cli import main
from common.data.formats.sources import open_dataset
from common.data.formats.splits import find_splits
from common.data.tools import scan
from common.data.tools.verify import find_faults
from common.errors import InputError
from common.settings.locations import Location
from tests.support import CLASSES, ROOT, contents, encode, folders, load, picture, tar_of, write

STORED = ROOT / "tests/stored/shards"
FIRST_SHARDS = {
    "parquet": "data/train-00000-of-00002.parquet",
    "webdataset": "set-train-00000.tar",
    "tfrecord": "train/train-00000-of-00002",
    "tfds": "pictures/1.0.0/pictures-train.tfrecord-00000-of-00001",
}
JPEG = encode(picture())


def prepare(*words):
    return main(["prepare", *map(str, words)])


def original_images():
    """Read from Parquet by Arrow, as every format was written from the same files."""
    rows = parquet.read_table(sorted(STORED.glob("parquet/data/train-*"))).to_pylist()
    return sorted((row["label"], row["image"]["bytes"]) for row in rows)


@pytest.mark.parametrize("kind", FIRST_SHARDS)
def test_both_splits_pack_with_their_bytes_labels_and_names(kind, tmp_path):
    assert prepare(STORED / kind, tmp_path) == 0
    for split in ("train", "val"):
        packed = load(tmp_path / f"{split}.rec")
        assert sorted(contents(packed)) == original_images()
        assert packed.class_names == (None if kind == "webdataset" else CLASSES)
        for sample, label in enumerate(packed.labels):
            assert packed.store.source_name(sample).startswith(CLASSES[label])


@pytest.mark.parametrize(
    ("kind", "name"), [("parquet", "Parquet"), ("webdataset", "WebDataset"), ("tfds", "TFRecord")]
)
def test_training_names_the_format_and_the_line_that_packs_it(kind, name):
    shard = STORED / kind / FIRST_SHARDS[kind]
    with pytest.raises(InputError, match=rf"is {name}, .*: rn50 prepare \S+ data/train\.rec$"):
        load(shard)
    with pytest.raises(InputError, match=rf"holds {name} files of several splits.*rn50 prepare"):
        load(shard.parent)


@pytest.mark.parametrize("kind", ["parquet", "tfrecord"])
def test_a_missing_shard_is_refused(kind, tmp_path, capsys):
    source = shutil.copytree(STORED / kind, tmp_path / "in")
    (source / FIRST_SHARDS[kind]).unlink()
    assert prepare(source, tmp_path / "out") == 2
    assert "has 1 of the 2 shards train-*" in capsys.readouterr().err


@pytest.mark.parametrize("kind", FIRST_SHARDS)
@given(data=st.data())
def test_a_damaged_shard_is_named_or_read_and_never_a_crash(kind, tmp_path_factory, data):
    whole = (STORED / kind / FIRST_SHARDS[kind]).read_bytes()
    place = data.draw(st.integers(0, len(whole) - 1))
    flipped = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
    content = data.draw(st.sampled_from([flipped, whole[:place]]))
    shard = write(
        tmp_path_factory.getbasetemp() / "damaged" / Path(FIRST_SHARDS[kind]).name, content
    )
    try:
        opened = open_dataset(Location(shard), takes_shards=True)
        faults = [fault for group in find_faults(opened, 1) for fault in group if fault]
    except InputError as error:
        faults = [str(error)]
    assert all(shard.name in fault for fault in faults)
    if kind.startswith("tf") and content is flipped:  # it has checksums
        assert faults


def test_reference_records_without_names_count_from_1(tmp_path, monkeypatch):
    from common.data.formats import tfrecord

    monkeypatch.setattr(tfrecord, "_REFERENCE", replace(tfrecord._REFERENCE, class_names=()))
    assert prepare(STORED / "tfrecord", tmp_path) == 0
    assert sorted(contents(load(tmp_path / "train.rec"))) == original_images()


def packed_parquet(folder, *flags, names=None, **columns):
    table = pyarrow.table({"img": [JPEG] * 3, **columns})
    features = {title: {"_type": "ClassLabel", "names": names} for title in columns if names}
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(table, folder / "set.parquet")
    status = prepare(folder / "set.parquet", folder / "set.rec", *flags)
    return None if status else load(folder / "set.rec")


def test_parquet_labels_may_be_text(tmp_path):
    data = packed_parquet(tmp_path, label=["dog", "cat", "dog"], source=["a", "b", "c"])
    assert (data.class_names, sorted(data.labels)) == (("cat", "dog"), [0, 1, 1])


def test_two_label_columns_need_a_choice_and_a_repeated_name_stays_two_classes(tmp_path, capsys):
    columns = {"fine_label": [0, 1, 2], "coarse_label": [0, 0, 1], "names": ["crane", "a", "crane"]}
    assert packed_parquet(tmp_path, **columns) is None
    assert "(fine_label, coarse_label)" in capsys.readouterr().err
    data = packed_parquet(tmp_path, "--label-column=fine_label", **columns)
    assert (data.class_names, sorted(data.labels)) == (("crane (0)", "a", "crane (2)"), [0, 1, 2])


def test_a_test_split_without_labels_is_refused(tmp_path, capsys):
    assert packed_parquet(tmp_path, label=[-1] * 3) is None
    assert "set.parquet row 0: it has no label" in capsys.readouterr().err


def test_sorted_parquet_comes_out_mixed(tmp_path):
    labels = [n // 100 for n in range(1000)]
    parquet.write_table(
        pyarrow.table({"image": [JPEG] * 1000, "label": labels}), tmp_path / "set.parquet", 50
    )
    assert prepare(tmp_path / "set.parquet", tmp_path) == 0
    packed = load(tmp_path / "set.rec").labels
    assert sorted(packed) == labels and len(set(packed[:50])) > 6


def test_large_parquet_images_come_in_smaller_groups_and_pack_alike(tmp_path, monkeypatch):
    shard = tmp_path / "set.parquet"
    parquet.write_table(pyarrow.table({"image": [JPEG] * 100, "label": range(100)}), shard)
    assert prepare(shard, tmp_path / "usual.rec") == 0

    monkeypatch.setattr(scan, "_STREAMED_GROUP_BYTES", 3 * len(JPEG))
    data = open_dataset(Location(shard), takes_shards=True)
    assert list(scan.scan(data, lambda group: len(group.read()), 1)) == [3] * 33 + [1]
    assert prepare(shard, tmp_path / "small.rec") == 0
    assert (tmp_path / "small.rec").read_bytes() == (tmp_path / "usual.rec").read_bytes()


def test_parquet_that_gives_fewer_images_than_labels_is_refused(tmp_path):
    shard = tmp_path / "set.parquet"
    parquet.write_table(pyarrow.table({"image": [JPEG] * 3, "label": range(3)}), shard)
    data = open_dataset(Location(shard), takes_shards=True)
    parquet.write_table(parquet.read_table(shard)[:2], shard)
    with pytest.raises(InputError, match=r"set\.parquet is damaged: it has 2 images for 3 labels"):
        list(find_faults(data, 1))


def test_webdataset_labels_may_be_json_and_its_classes_named(tmp_path):
    members = {"d/1.jpg": JPEG, "d/1.json": b'{"label": 1}', "d/2.JPG": JPEG, "d/2.cls": b"0\n"}
    write(tmp_path / "classnames.txt", "cat\r\ndog\r\n")
    data = open_dataset(Location(write(tmp_path / "0.tar", tar_of(members))), takes_shards=True)
    assert (data.labels.tolist(), data.class_names) == ([1, 0], ("cat", "dog"))
    with pytest.raises(InputError, match=r"d/3\.jpg has no class number"):
        open_dataset(Location(write(tmp_path / "0.tar", tar_of(members | {"d/3.jpg": JPEG}))), True)


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        ("train", "test", []),
        ("train", "valid", ["test"]),
        ("Training", "Validation", ["extra"]),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val", []),
        ("set/seg_train", "set/seg_test", ["set/seg_pred"]),
        ("ILSVRC/Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/val", ["ILSVRC/ImageSets"]),
    ],
)
def test_split_folders_are_found(tmp_path, train, val, others):
    splits = find_splits(folders(tmp_path, *(f"{s}/a/1.jpg" for s in (train, val, *others))))
    assert (splits.train.given, splits.val.given) == (tmp_path / train, tmp_path / val)


def test_classes_are_no_splits_and_two_training_sets_are_ambiguous(tmp_path):
    classes = ("bullet_train", "cat", "dog", "fox", "test_tube")
    assert find_splits(folders(tmp_path / "a", *(f"{name}/1.jpg" for name in classes))) is None
    with pytest.raises(InputError, match="could be that split"):
        find_splits(folders(tmp_path / "b", "train/a/1.jpg", "train_aug/a/1.jpg", "val/a/1.jpg"))


def test_packing_two_splits_goes_on_after_the_first_but_replaces_nothing(tiny, tmp_path):
    assert prepare(tiny, tmp_path) == 0
    whole = (tmp_path / "train.rec").read_bytes()
    assert prepare(tiny, tmp_path) == 2

    (tmp_path / "train.rec").unlink()
    assert prepare(tiny, tmp_path, "--seed=1") == 2  # that would be another val.rec
    assert prepare(tiny, tmp_path) == 0
    assert (tmp_path / "train.rec").read_bytes() == whole


@given(st.binary(max_size=80), st.binary(max_size=80), st.integers(0, 80))
def test_an_image_is_found_in_its_record_behind_a_copy_of_its_start(image, other, copied):
    from common.data.formats.tfrecord import _place_of

    message = image[:copied] + other + image
    assert _place_of(image, message) == message.index(image)
