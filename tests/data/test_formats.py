"""Folders, label files and tars, and whether two sets' classes agree."""

import numpy as np
import pytest

from common.data.classes import align_with_model, align_with_training, model_outputs
from common.errors import InputError
from tests.support import contents, load, write, write_with_mxnet

FLAT = {"a 1.JPEG": 1, "b,2.JPEG": 0, "c.JPEG": 1}


def folders(root, *names):
    for name in names:
        write(root / name, name)
    return root


@pytest.fixture
def flat(tmp_path):
    return folders(tmp_path / "val", *FLAT)


def test_class_folders_with_nesting_case_and_strays(tmp_path):
    images = ["B/x.JPG", "a-1/deep/er/y.Png", "a/z.jpeg"]
    strays = ["a/Thumbs.db", "a/._z.jpeg", ".cache/q.jpg", "__MACOSX/a/z.jpeg", "notes/read.me"]
    data = load(folders(tmp_path, *images, *strays, "README.txt", "cover.jpg", "old.rec"))
    assert data.class_names == ("B", "a", "a-1")
    assert sorted(contents(data)) == [(0, b"B/x.JPG"), (1, b"a/z.jpeg"), (2, images[1].encode())]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["1.jpg", "2.jpg", "README.txt"], "is flat"),
        (["a/1.jpg", "b/2.jpg", "c/3.jpg", "4.jpg", "5.jpg"], "2 images lie outside"),
        (["train/a/1.jpg", "val/a/2.jpg"], "a training and a validation folder"),
        (["a/notes.txt"], "holds no images"),
    ],
)
def test_folders_that_would_mislabel_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        load(folders(tmp_path, *names))


def test_a_link_loop_is_refused(tmp_path):
    (folders(tmp_path, "a/1.jpg") / "a" / "again").symlink_to(tmp_path)
    with pytest.raises(InputError, match="link to a folder that holds it"):
        load(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "7\t1.000000\ta 1.JPEG\n3\t0.000000\tb,2.JPEG\n1\t1.000000\tc.JPEG\n",
        "c.JPEG 1\nb,2.JPEG   0\na 1.JPEG 1",
        "\ufeffMy labels\r\n\r\nfile;class\r\na 1.JPEG;1\r\n;\r\nb,2.JPEG; 0\r\n./c.JPEG;1,0;\r\n",
        'name,label\n"a 1.JPEG",1\n"b,2.JPEG","0"\nc.JPEG,1\n',
        "label\tname\n1\tA 1.jpeg\n0\tB,2.jpg\n1\tc.JPEG\n",
        ',file,label\n0,a 1.JPEG,1\n1,"b,2.JPEG",0\n2,c.JPEG,1\n',
        "file;width;Label;note\na 1.JPEG;500;1\nb,2.JPEG;375;0;blurred\nc.JPEG;64;1\n",
        "PredictionString;ImageId\nn00000002 1 2 3 4;a 1\nn00000001 1 2 3 4;b,2\nn00000002;c\n",
        "a 1.JPEG\tn00000002\t0\t9\nb,2.JPEG\tn00000001\t3\t9\nc.JPEG\tn00000002\t1\t9\n",
        'id,breed\na 1,pug\n"b,2",beagle\nc,pug\n',
        "val/a 1.JPEG 1\nval/b,2.JPEG 0\nval\\c.JPEG 1\n",
        "# exported\na 1\t1\nb,2\t0\nc\t1\n",
        "a 1.JPEG tabby cat\nb,2.JPEG beagle\nc.JPEG tabby cat\n",
    ],
)
def test_label_files_as_people_save_them(flat, text):
    labels = write(flat.parent / "labels.txt", text)
    assert contents(load(flat, labels=labels)) == [(n, name.encode()) for name, n in FLAT.items()]


@pytest.mark.parametrize("place", ["val.txt", "val.lst", "val/anything.csv"])
def test_a_label_file_is_found_or_finds_its_images(flat, place):
    write(flat / "README.txt", "Some photos, 2012\n")
    labels = write(flat.parent / place, "".join(f"{name}\t{n}\n" for name, n in FLAT.items()))
    assert load(flat).labels.tolist() == load(labels).labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 1.JPEG 1\nb,2.JPEG 0\n", r"no label for 1 of the images.*c\.JPEG"),
        ("c.JPEG 1\nd.JPEG 0\n", r"line 2: d\.JPEG is not among"),
        ("c.JPEG 1\n\nc.JPEG 0\n", r"line 3: c\.JPEG is listed twice"),
        ("a 1.JPEG 1\nb,2.JPEG -1\nc.JPEG 1", "line 2: the label '-1' is not a class number"),
        ("a 1.JPEG 1\nb,2.JPEG N/A\nc.JPEG 1", "line 2: the label 'N/A' is not a class number"),
        ("a 1.JPEG 1\nc.JPEG\n", "line 2 needs a name and a label"),
        ("0\t1\t2\tc.JPEG\n", "line 1 has several columns that could be the label"),
        ("c.JPEG 1 640\n", "line 1 has several columns that could be the label"),
        ("c.JPEG,500,375\n", "line 1 has several columns that could be the label"),
        ("0\t\tc.JPEG\n", "line 1 needs a name and a label"),
        ("0,c.JPEG,\n1,a 1.JPEG,1\n", "line 2 has more columns than the first row"),
        ("490\n361\n171\n", "no rows of an image's name"),
        ("c.JPEG 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_label_files_name_the_cause(flat, text, cause):
    with pytest.raises(InputError, match=rf"labels\.txt.*{cause}"):
        load(flat, labels=write(flat.parent / "labels.txt", text))


def test_a_listing_given_as_the_data_may_be_a_subset(flat):
    data = load(write(flat.parent / "val.lst", "0\t4\tc.JPEG\n"))
    assert contents(data) == [(4, b"c.JPEG")]
    assert "left out" in data.notes[0]


def test_two_label_files_are_ambiguous(flat):
    for name in ("val.txt", "val.csv"):
        write(flat.parent / name, "c.JPEG 1\n")
    with pytest.raises(InputError, match=r"both .*val\.csv and .*val\.txt"):
        load(flat)


def dataset(root, classes):
    """A string makes class folders; a list of numbers makes RecordIO."""
    if isinstance(classes, str):
        return load(folders(root, *(f"{name}/{i}.jpg" for i, name in enumerate(classes))))
    return load(write_with_mxnet(root.with_suffix(".rec"), [(n, b"image") for n in classes]))


@pytest.mark.parametrize(
    ("train", "val", "cause"),
    [
        ("123", [0, 1, 2], "the class named 1 is number 0"),
        ("abc", "abd", "training lacks d"),
        ("abc", "aacc", "validation lacks b"),
        ("abc", [0, 0, 0, 0], "validation has 1 and training has 3"),
        ([0, 1, 2], "aabb", "validation has 2 and training has 3"),
        ([0, 1, 2], [1, 2, 3], r"record 2 .*label 3 is out of range"),
        ([1, 2, 3], [0, 1, 3], "training has no images of 0"),
        ([0, 1, 2], "b", "validation has 1 and training has 3"),
    ],
)
def test_sets_whose_classes_disagree_are_refused(tmp_path, train, val, cause):
    with pytest.raises(InputError, match=cause):
        align_with_training(dataset(tmp_path / "val", val), dataset(tmp_path / "train", train))


def test_names_decide_the_numbers(tmp_path):
    train, val = dataset(tmp_path / "train", "abc"), dataset(tmp_path / "val", "c")
    assert align_with_training(val, train).labels.tolist() == [2]
    assert align_with_model(val, 4, ("x", "y", "z", "c")).labels.tolist() == [3]


def test_a_model_takes_a_subset_only_in_its_own_numbers(tmp_path):
    assert len(align_with_model(dataset(tmp_path / "kept", [0, 2, 2, 0]), 4, None)) == 4
    with pytest.raises(InputError, match="has 2 classes and the model has 4"):
        align_with_model(dataset(tmp_path / "renumbered", [0, 1, 1, 0]), 4, None)


def test_model_outputs_cover_the_labels(tmp_path):
    train = dataset(tmp_path / "train", np.arange(4).tolist())
    assert (model_outputs(train, None), model_outputs(train, 10)) == (4, 10)
    with pytest.raises(InputError, match="label 3 is out of range, as --num-classes is 3"):
        model_outputs(train, 3)
    with pytest.raises(InputError, match="same class"):
        model_outputs(dataset(tmp_path / "flat", [0, 0]), None)
