"""Folders, label files and tars, and whether two sets' classes agree."""

import csv
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.classes import align_with_model, align_with_training, model_outputs
from common.errors import InputError
from tests.support import contents, folders, load, tar_of, write, write_with_mxnet

FLAT = {"a 1.JPEG": 1, "b,2.JPEG": 0, "c.JPEG": 1}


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
        (["Train/1.jpg", "Test/2.jpg"], "other splits"),
        (["seg_train/a/1.jpg", "seg_test/a/2.jpg", "seg_pred/3.jpg"], "other splits"),
        (["val2017/a/1.jpg", "test2017/a/2.jpg"], "other splits"),
        (["train/a/1.jpg", "holdout/2.jpg"], "other splits"),
        (["set/train/a/1.jpg", "set/test/a/2.jpg"], "other splits"),
        (["a/train/1.jpg", "a/test/2.jpg", "b/train/3.jpg"], "a holds splits"),
        (["cat/1.jpg", "Cat/2.jpg"], "differ only in case"),
        (["sea lion/1.jpg", "sea  lion /2.jpg"], "differ only in case, spaces"),
        (["caf\u00e9/1.jpg", "cafe\u0301/2.jpg"], "or Unicode form"),
        (["a\nb/1.jpg", "c/2.jpg"], "line break"),
        (["n01440764/1.jpg", "n01443537.tar"], "n01443537.tar is not unpacked"),
        (["a/notes.txt"], "holds no images"),
    ],
)
def test_folders_that_would_mislabel_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        load(folders(tmp_path, *names))


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "car", "train"),
        ("bullet_train", "cat", "dog", "fox", "test_tube"),
        ("A", "B", "a"),
    ],
)
def test_classes_that_only_look_like_splits_or_like_each_other(tmp_path, classes):
    assert load(folders(tmp_path, *(f"{name}/1.jpg" for name in classes))).class_names == classes


def test_a_folder_around_the_classes_is_no_class(tmp_path):
    data = load(folders(tmp_path, "seg_train/a/1.jpg", "seg_train/b/2.jpg"))
    assert (data.class_names, data.form) == (("a", "b"), "class folders in seg_train")


def test_folders_that_a_table_contradicts_are_no_classes(tmp_path):
    folders(tmp_path, "part1/a.jpg", "part1/b.jpg", "part2/c.jpg")
    table = write(tmp_path / "labels.csv", "part1/a.jpg,cat\npart1/b.jpg,dog\npart2/c.jpg,cat\n")
    with pytest.raises(InputError, match="different classes"):
        load(tmp_path)
    assert load(tmp_path, labels=table).labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("tars", "expected"),
    [
        ({"n00000002": ["x.jpg"], "n00000009": ["y.jpg"]}, ("n00000002", "n00000009")),
        ({"cat": ["cat/x.jpg"], "dog": ["dog/y.jpg"]}, ("cat", "dog")),
        ({"part0": ["cat/x.jpg"], "part1": ["dog/y.jpg"]}, ("cat", "dog")),
        ({"im_0": ["1_n00000002.jpg"], "im_1": ["2_n00000009.jpg"]}, ("n00000002", "n00000009")),
    ],
)
def test_a_folder_of_tars(tmp_path, tars, expected):
    for stem, names in tars.items():
        write(tmp_path / f"{stem}.tar", tar_of({name: stem.encode() for name in names}))
    data = load(tmp_path)
    assert data.class_names == expected
    assert contents(data) == list(enumerate(stem.encode() for stem in tars))


def test_a_tar_that_is_replaced_is_noticed(tmp_path):
    path = write(tmp_path / "set.tar", tar_of({"a/1.jpg": b"one", "b/2.jpg": b"two"}))
    data = load(path)
    write(path, tar_of({"b/2.jpg": b"two", "a/1.jpg": b"one"}))
    with pytest.raises(InputError, match=r"set\.tar.*has changed since it was opened"):
        contents(data)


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
        "class_id;file;split\n1;a 1.JPEG;x\n0;b,2.JPEG;y\n1;c.JPEG;y\n",
        "file;breed;split\na 1.JPEG;pug;x\nb,2.JPEG;beagle;y\nc.JPEG;pug;y\n",
        "a 1.JPEG;train;pug\nb,2.JPEG;val;beagle\nc.JPEG;val;pug\n",
        "filename label split\na 1.JPEG pug x\nb,2.JPEG beagle y\nc.JPEG pug y\n",
        "sep=;\nfile;label;category\na 1.JPEG;1;x\nb,2.JPEG;0;x\nc.JPEG;1;x\n",
        'file;label;note\na 1.JPEG;1;"seen\nc.JPEG;0"\nb,2.JPEG;0\nc.JPEG;1\n',
        "a 1;pug\nb,2;beagle\nc;pug\n",
        "1 c.JPEG\n0 b,2.JPEG\n1 a 1.JPEG\n",
        "a 1.JPEG\t1\rb,2.JPEG\t0\rc.JPEG\t1\r",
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
        ("490\n361\n171\n", "only numbers.*the devkit's own order"),
        ("n00000001\nn00000002\nn00000003\n", "a list of classes"),
        ("file;class_id;class_name\nc.JPEG;1;pug\n", r"label \(class_id, class_name\)"),
        ("file;breed;owner\nc.JPEG;pug;Kim\n", r"label \(breed, owner\)"),
        ("file;split\nc.JPEG;a\n", "needs a name and a label"),
        ("1;a 1.JPEG;x\n0;b,2.JPEG;y\n1;c.JPEG;y\n", "several columns"),
        ("a 1.JPEG cat x\nb,2.JPEG cat y\nc.JPEG dog x\n", "several columns"),
        ("a 1.JPEG;cat\nb,2.JPEG;Cat\nc.JPEG;dog\n", "differ only in case"),
        ('a 1.JPEG;1\nb,2.JPEG;"0\nc.JPEG;1\n', "not a whole table"),
        ("gone.JPEG;0\na 1.JPEG;1\nb,2.JPEG;0\nc.JPEG;1\n", "line 1: gone.JPEG is not among"),
        ("c.JPEG 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_label_files_name_the_cause(flat, text, cause):
    with pytest.raises(InputError, match=rf"labels\.txt.*{cause}"):
        load(flat, labels=write(flat.parent / "labels.txt", text))


NAMES = st.text("abcXYZ019 ,;'é_-", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(
    st.lists(
        st.tuples(NAMES, st.sampled_from(["cat", "sea lion", 'a "b", c'])), min_size=1, max_size=4
    ),
    st.permutations(["filename", "label", "note"]),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.text(' ,;"\nab', max_size=5),
)
def test_any_table_that_the_csv_module_writes(rows, titles, delimiter, quoting, note):
    labels = {f"{index}{name}.jpg": label for index, (name, label) in enumerate(rows)}
    text = io.StringIO()
    writer = csv.DictWriter(text, titles, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows({"filename": n, "label": label, "note": note} for n, label in labels.items())
    with tempfile.TemporaryDirectory() as scratch:
        root = folders(Path(scratch, "val"), *labels)
        data = load(root, labels=write(Path(scratch, "t.csv"), text.getvalue().encode("utf-8-sig")))
        assert {name.decode(): data.class_names[n] for n, name in contents(data)} == labels


@given(
    st.lists(st.sampled_from([*FLAT, *'01,; \t\n"#', "label", "n00000001", "\0", "é"])).map("".join)
)
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, text):
    root = folders(tmp_path_factory.getbasetemp() / "any/val", *FLAT)
    try:
        assert len(load(root, labels=write(root.parent / "any.txt", text))) == len(FLAT)
    except InputError as error:
        assert "any.txt" in str(error)


def test_a_column_that_counts_the_rows_is_a_label_only_if_headed_so(tmp_path):
    root = folders(tmp_path / "val", *(f"im{n}.jpg" for n in range(8)))
    rows = "".join(f"im{n}.jpg,{7 - n}\n" for n in range(8))
    with pytest.raises(InputError, match=r"column 2 .* counts the rows"):
        load(root, labels=write(tmp_path / "a.csv", "file,number\n" + rows))
    assert load(root, labels=write(tmp_path / "b.csv", "file,label\n" + rows)).class_count == 8


def test_a_column_may_be_named(flat):
    table = write(flat.parent / "t.csv", "file;a;b\na 1.JPEG;0;1\nb,2.JPEG;0;0\nc.JPEG;1;1\n")
    data = load(flat, labels=table, label_column="b")
    assert (data.labels.tolist(), data.form) == (
        [1, 0, 1],
        f"images labelled by column 3 (b) of {table}",
    )


XML = "<annotation><object><name>{}</name></object></annotation>"
IDS = "n00000002\r\nn00000001\r\nn00000002\r\n"
TABLE = "1.jpg,1\n2.jpg,0\n3.jpg,1\n"
OTHER = "1.jpg,0\n2.jpg,0\n3.jpg,1\n"


@pytest.mark.parametrize(
    ("named", "images", "files"),
    [
        ("val.v2", "val.v2", {"val.v2.csv": TABLE, "val.csv": OTHER}),
        ("val", "val/pictures", {"val/answers.txt": TABLE}),
        ("images", "images", {"answers.csv": TABLE, "sample_submission.csv": OTHER}),
        ("val", "val", {"val_labels.csv": TABLE, "train_labels.csv": OTHER}),
        ("validation", "validation", {"synset_labels.txt": IDS}),
        (
            "Data/CLS-LOC/val",
            "Data/CLS-LOC/val",
            {
                f"Annotations/CLS-LOC/val/{n}.xml": XML.format(id)
                for n, id in enumerate(IDS.split(), 1)
            },
        ),
    ],
)
def test_the_right_label_file_is_found(tmp_path, named, images, files):
    folders(tmp_path / images, "1.jpg", "2.jpg", "3.jpg")
    for name, text in files.items():
        write(tmp_path / name, text)
    assert load(tmp_path / named).labels.tolist() == [1, 0, 1]


def test_another_splits_label_file_is_never_taken(tmp_path):
    write(tmp_path / "train.csv", TABLE)
    with pytest.raises(InputError, match="is flat"):
        load(folders(tmp_path / "val", "1.jpg", "2.jpg", "3.jpg"))


def test_a_label_file_that_is_not_utf_8_is_named_though_nobody_gave_it(flat):
    write(flat / "labels.csv", "c.JPEG,café".encode("cp1252"))
    with pytest.raises(InputError, match=r"labels\.csv is not UTF-8"):
        load(flat)


def test_ids_in_order_need_one_order_of_the_images(tmp_path):
    root = folders(tmp_path / "val", "1.jpg", "2.jpg", "10.jpg")
    with pytest.raises(InputError, match="sort differently"):
        load(root, labels=write(tmp_path / "ids.txt", IDS))


@pytest.mark.parametrize(
    "text", ['\ufeffa\r\n"b, c"\r\n\r\nd\r\n', '"a"\n"b, c"\n"d"\n,\n', " a\rb, c \rd"]
)
def test_class_lists_as_people_save_them(tmp_path, text):
    path = write_with_mxnet(tmp_path / "set.rec", [(n, b"image") for n in range(3)])
    write(tmp_path / "set.classes.txt", text)
    assert load(path).class_names == ("a", "b, c", "d")
    write(tmp_path / "set.classes.txt", "class\na\nb\nc\n")
    with pytest.raises(InputError, match="may be a header"):
        load(path)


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


def test_names_are_compared_in_one_unicode_form(tmp_path):
    train = load(folders(tmp_path / "train", "caf\u00e9/1.jpg", "cafz/2.jpg"))
    val = load(folders(tmp_path / "val", "cafe\u0301/1.jpg", "cafz/2.jpg"))
    assert (val.labels.tolist(), align_with_training(val, train).labels.tolist()) == (
        [0, 1],
        [1, 0],
    )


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
