"""`rn50 prepare`, `rn50 verify` and `rn50 bench input`."""

import io
import json
import os
import signal
import subprocess
import sys
import time

import mxnet
import numpy as np
import pytest
from nvidia import dali
from PIL import Image
from scipy.io import savemat

from common.data.tools.verify import compare_with_imagenet
from common.errors import InputError
from tests.support import CLASSES, ROOT, contents, encode, load, picture, rn50, tar_of, write

WORDNET_IDS = ("n01440764", "n02119789", "n03000684")
VAL_CLASSES = (2, 0, 1, 1)
TRAIN = [(label, encode(picture(10 + 3 * i + label))) for label in range(3) for i in range(2)]
VAL = [(label, encode(picture(i))) for i, label in enumerate(VAL_CLASSES)]


def class_files(label):
    return {f"{WORDNET_IDS[label]}_{i}.JPEG": d for i, (n, d) in enumerate(TRAIN) if n == label}


def official_download(root):
    inner = {f"{WORDNET_IDS[label]}.tar": tar_of(class_files(label)) for label in (1, 2, 0)}
    write(root / "ILSVRC2012_img_train.tar", tar_of(inner))
    val = {f"ILSVRC2012_val_{i + 1:08}.JPEG": VAL[i][1] for i in (2, 0, 3, 1)}
    write(root / "ILSVRC2012_img_val.tar", tar_of(val))
    devkit_order = [WORDNET_IDS[i] for i in (1, 2, 0)]
    synsets = [(i + 1, name, "words") for i, name in enumerate([*devkit_order, "n00001740"])]
    meta = io.BytesIO()
    columns = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
    savemat(meta, {"synsets": np.array(synsets, columns)[:, None]})
    truth = "".join(f"{devkit_order.index(WORDNET_IDS[n]) + 1}\n" for n in VAL_CLASSES)
    devkit = {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth.encode(),
    }
    write(root / "ILSVRC2012_devkit_t12.tar.gz", tar_of(devkit, "w:gz"))


def kaggle_download(root):
    images = root / "ILSVRC/Data/CLS-LOC"
    for label, wordnet_id in enumerate(WORDNET_IDS):
        for name, content in class_files(label).items():
            write(images / "train" / wordnet_id / name, content)
    rows = ["ImageId,PredictionString"]
    for index in (3, 1, 0, 2):
        label, content = VAL[index]
        write(images / "val" / f"ILSVRC2012_val_{index + 1:08}.JPEG", content)
        rows.append(f"ILSVRC2012_val_{index + 1:08}," + f"{WORDNET_IDS[label]} 85 1 499 272 " * 2)
    write(root / "LOC_val_solution.csv", "\n".join(rows))


@pytest.mark.parametrize("download", [official_download, kaggle_download])
def test_downloads_pack_with_labels_in_sorted_wordnet_order(tmp_path, download):
    download(tmp_path / "in")
    done = rn50("prepare", tmp_path / "in", tmp_path / "out", "--json")
    assert json.loads(done.stdout)["samples"] == 10, done.stderr
    for split, expected in (("train", TRAIN), ("val", VAL)):
        packed = load(tmp_path / "out" / f"{split}.rec")
        assert (packed.class_names, packed.notes) == (WORDNET_IDS, ())
        assert sorted(contents(packed)) == sorted(expected)


def test_a_tar_of_class_folders_keeps_its_class_names(tmp_path):
    names = ("n02085620-Chihuahua", "n02085782 spaniel")
    write(tmp_path / "dogs.tar", tar_of({f"./all/dogs/{name}/1.jpg": VAL[0][1] for name in names}))
    assert rn50("prepare", tmp_path / "dogs.tar", tmp_path).returncode == 0
    packed = load(tmp_path / "dogs.rec")
    assert (packed.class_names, packed.resized) == (names, False)


def test_kaggles_csv_finds_its_images(tmp_path):
    kaggle_download(tmp_path)
    assert contents(load(tmp_path / "LOC_val_solution.csv")) == VAL


@pytest.mark.parametrize("keep", [100, 512, 5000, 10752, 10752 + 512, 21504])
def test_a_cut_tar_is_refused(tmp_path, keep):
    official_download(tmp_path)
    os.truncate(tmp_path / "ILSVRC2012_img_train.tar", keep)
    with pytest.raises(InputError, match=r"img_train\.tar is not a whole"):
        load(tmp_path / "ILSVRC2012_img_train.tar")


def test_output_is_shuffled_and_opens_in_mxnet_and_dali(tiny, tmp_path):
    rec, idx = tmp_path / "train.rec", tmp_path / "train.idx"
    assert rn50("prepare", tiny / "train", tmp_path).returncode == 0
    reader = mxnet.recordio.MXIndexedRecordIO(str(idx), str(rec), "r")
    records = [mxnet.recordio.unpack(reader.read_idx(key)) for key in reader.keys]
    found = [(header.label, content) for header, content in records]
    assert found != sorted(found, key=lambda record: record[0])
    assert sorted(found) == sorted(contents(load(tiny / "train")))
    pipeline = dali.Pipeline(len(found), 1, None)
    with pipeline:
        pipeline.set_outputs(*dali.fn.readers.mxnet(path=str(rec), index_path=str(idx)))
    encoded, labels = pipeline.run()
    assert [(labels.at(i).item(), encoded.at(i).tobytes()) for i in range(len(found))] == found
    again = rn50("prepare", tiny / "val", rec)
    assert (again.returncode, contents(load(rec))) == (2, found)


def test_max_side_shrinks_only_larger_images(tmp_path):
    small = encode(picture(0, 30, 40))
    write(tmp_path / "in/a/small.jpg", small)
    write(tmp_path / "in/b/tall.png", encode(picture(1, 200, 100), "PNG"))
    assert rn50("prepare", tmp_path / "in", tmp_path / "x.rec", "--max-side", 40).returncode == 0
    packed = dict(contents(load(tmp_path / "x.rec")))
    assert load(tmp_path / "x.rec").resized
    assert packed[0] == small
    assert Image.open(io.BytesIO(packed[1])).size == (20, 40)


def test_a_bad_image_stops_packing_and_leaves_nothing(tmp_path):
    write(tmp_path / "in/a/good.jpg", VAL[0][1])
    write(tmp_path / "in/b/bad.jpg", b"not found")
    done = rn50("prepare", tmp_path / "in", tmp_path / "out")
    assert (done.returncode, list((tmp_path / "out").iterdir())) == (2, [])
    assert "b/bad.jpg: it is not an image" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_finished(tmp_path, ending):
    source = write(tmp_path / "large.jpg", encode(picture(0, 1000, 1000)))
    (tmp_path / "in/a").mkdir(parents=True)
    for index in range(200):
        os.link(source, tmp_path / f"in/a/{index}.jpg")
    out = tmp_path / "out"
    words = ["prepare", str(tmp_path / "in"), str(out / "x.rec")]
    with subprocess.Popen(
        [sys.executable, "-m", "common", *words, "--max-side=99"], cwd=ROOT
    ) as job:
        while not any(out.glob("*/_rec")) and job.poll() is None:
            time.sleep(0.01)
        job.send_signal(ending)
    assert job.returncode != 0
    assert os.listdir(out) == (["x.rec.partial"] if ending == signal.SIGKILL else [])
    assert rn50(*words).returncode == 0
    assert not (out / "x.rec.partial").exists()


@pytest.mark.slow
def test_verify_counts_classes_and_names_every_bad_record(tiny, tmp_path):
    rec = tmp_path / "train.rec"
    rn50("prepare", tiny / "train", rec)
    clean = rn50("verify", rec, "--json")
    report = json.loads(clean.stdout)
    assert (clean.returncode, report["samples"], report["classes"], report["bad"]) == (0, 21, 3, [])
    assert report["class_counts"] == dict.fromkeys(CLASSES, 7)
    offsets = [int(n) for n in rec.with_suffix(".idx").read_text().split()[1::2]]
    names = rec.with_suffix(".sources.lst").read_text().split()[2::3]
    content = bytearray(rec.read_bytes()[:-10])
    content[offsets[4] + 32 : offsets[4] + 36] = b"oops"
    rec.write_bytes(content)
    done = rn50("verify", rec, "--json")
    assert done.returncode == 2
    assert json.loads(done.stdout)["bad"] == [
        f"{rec} record 4 at offset {offsets[4]} ({names[4]}): it is not an image",
        f"{rec} record 20 at offset {offsets[20]} ({names[20]}): the record is cut off",
    ]


def test_counts_are_compared_with_imagenets():
    val = {f"n{i:08}": 50 for i in range(1000)}
    assert compare_with_imagenet(val) == ("validation", [])
    assert compare_with_imagenet(val | {"n00000007": 49})[1] == [
        "49,999 images, not 50,000",
        "1 class(es) without 50 images, such as n00000007",
    ]
    assert "1 classes, not 1,000" in compare_with_imagenet({"0": 50_000})[1]
    assert compare_with_imagenet(dict.fromkeys(val, 1281)) == (
        "training",
        ["1,281,000 images, not 1,281,167"],
    )
    assert compare_with_imagenet(dict.fromkeys("abcdefghij", 946)) is None


@pytest.mark.mpi
@pytest.mark.parametrize(("decoder", "ranks"), [("dali", 2), ("pillow", 1)])
def test_bench_input_reports_rates(decoder, ranks):
    words = ["--config", "demo", "--seconds", 0.2, "--decoder", decoder, "--json"]
    report = json.loads(rn50("bench", "input", *words, ranks=ranks).stdout)
    assert report["images_per_second"] > 0 < report["host_images_per_second"]
    assert (report["ranks"], report["decoder"].lower().split()[0]) == (ranks, decoder)
