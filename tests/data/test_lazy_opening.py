"""Large RecordIO is opened by its index and a sample, and each record is checked as it is read."""

import numpy as np
import pytest

from common.data import survey
from common.data.dataset import UNREAD
from common.data.formats import record_index
from common.data.pipeline.batches import read_batch
from common.data.pipeline.sampler import Sampler
from common.data.tools.pack import pack_dataset
from common.distributed.cluster import Cluster
from common.errors import InputError
from common.training.datasets import Datasets
from tests.support import encode, load, parse, picture, write_with_mxnet

IMAGES = [encode(picture(seed, 8, 8), "PNG") for seed in range(2)]
LABELS = np.random.default_rng(0).integers(10, size=3000)
UNSAMPLED = 1234


@pytest.fixture(autouse=True)
def small_sets_count_as_large(monkeypatch):
    monkeypatch.setattr(record_index, "LEAST_LAZY_RECORDS", 100)
    monkeypatch.setattr(record_index, "_PROBES", 4)
    monkeypatch.setattr(survey, "_ROUND_SAMPLES", 20)


def records(path, labels):
    image = IMAGES[path.stem == "val"]
    return write_with_mxnet(path, [(float(label), image) for label in labels])


def opened(folder, *flags):
    paths = [f"--data-{split}={folder / split}.rec" for split in ("train", "val")]
    return Datasets.open(parse(*paths, *flags), Cluster(), None, print)


def labels_as_read(data):
    plans = Sampler(len(data), 100).evaluation()
    return np.concatenate([read_batch(data, plan, (1, 1)).labels for plan in plans])


@pytest.fixture
def folder(tmp_path):
    records(tmp_path / "train.rec", LABELS)
    records(tmp_path / "val.rec", LABELS[:500])
    return tmp_path


@pytest.mark.parametrize("flags", [[], ["--num-classes=10"]])
def test_few_records_are_opened_and_all_get_their_labels(folder, flags):
    data = opened(folder, *flags)
    assert np.mean(data.train.labels == UNREAD) > 0.9
    assert data.profile.outputs == 10
    assert (labels_as_read(data.train) == LABELS).all()


def test_prepare_stores_the_labels_and_a_stale_copy_is_not_believed(folder):
    pack_dataset(load(folder / "train.rec"), folder / "packed/train.rec")
    records(folder / "packed/val.rec", LABELS[:500])
    train = opened(folder / "packed").train
    assert (train.labels == load(folder / "packed/train.rec").labels).all()

    records(folder / "packed/train.rec", LABELS)
    assert (labels_as_read(opened(folder / "packed").train) == LABELS).all()


@pytest.mark.parametrize(
    ("train", "val", "cause"),
    [
        (LABELS, LABELS[:500] % 9, "validation has 9 and training has 10"),
        (np.where(LABELS == 4, 5, LABELS), LABELS[:500], "training has no images of 4"),
        (LABELS * 0, LABELS[:500] * 0, "the same class"),
    ],
)
def test_the_class_checks_still_come_first(tmp_path, train, val, cause):
    records(tmp_path / "train.rec", train)
    records(tmp_path / "val.rec", val)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path)


@pytest.mark.parametrize(("label", "cause"), [(10, "out of range"), (0.5, "not a class number")])
def test_a_bad_label_that_the_sample_missed_is_refused_as_it_is_read(folder, label, cause):
    records(folder / "train.rec", np.where(np.arange(3000) == UNSAMPLED, label, LABELS))
    data = opened(folder, "--num-classes=10")
    with pytest.raises(InputError, match=f"record {UNSAMPLED} .*{cause}"):
        labels_as_read(data.train)


def test_an_index_that_lacks_a_line_is_refused_as_that_record_is_read(folder):
    lines = (folder / "train.idx").read_text().splitlines(keepends=True)
    (folder / "train.idx").write_text("".join(lines[: UNSAMPLED + 1] + lines[UNSAMPLED + 2 :]))
    with pytest.raises(InputError, match=r"delete the \.idx"):
        labels_as_read(opened(folder).train)


def test_class_lists_in_another_order_are_matched_by_name(folder):
    (folder / "train.classes.txt").write_text("\n".join("abcdefghij"))
    (folder / "val.classes.txt").write_text("\n".join("jihgfedcba"))
    assert (labels_as_read(opened(folder).val) == 9 - LABELS[:500]).all()
