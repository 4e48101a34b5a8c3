"""Writes and reads shards with each format's own library, for shard_speed.py and for the tests.

It needs a Python with datasets, webdataset, tensorflow and tensorflow-datasets, and not rn50:

    python benchmarks/shard_libraries.py write FORMAT SOURCE TARGET    # from train/ and val/
    python benchmarks/shard_libraries.py read FORMAT TARGET [COPY]     # prints the seconds

tests/stored/shards holds what it wrote from tests.support.write_class_folders(SPLIT, 2).
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

IMAGES_A_SHARD = 2000


def listing(source):
    """The class names, and for each split its shards of (file, label)."""
    names = sorted(os.listdir(source / "train"))
    splits = {}
    for split, folder in (("train", "train"), ("validation", "val")):
        files = sorted((source / folder).glob("*/*"))
        samples = [(file, names.index(file.parent.name)) for file in files]
        size = min(IMAGES_A_SHARD, len(samples) // 2)
        splits[split] = [samples[start : start + size] for start in range(0, len(samples), size)]
    return names, splits


def each_shard(splits):
    for split, shards in splits.items():
        for number, samples in enumerate(shards):
            yield f"{split}-{number:05}-of-{len(shards):05}", samples


def write_parquet(names, splits, target):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    for stem, samples in each_shard(splits):
        images = [{"bytes": file.read_bytes(), "path": file.name} for file, _ in samples]
        columns = {"image": images, "label": [label for _, label in samples]}
        shard = datasets.Dataset.from_dict(columns, features)
        # The Hub's row groups of images have 100 rows.
        shard.to_parquet(target / "data" / f"{stem}.parquet", batch_size=100)


def write_webdataset(names, splits, target):
    import webdataset

    for stem, samples in each_shard(splits):
        path = target / f"set-{stem.partition('-of-')[0]}.tar"
        with webdataset.TarWriter(str(path), user="user", group="user", mtime=0) as shard:
            for file, label in samples:
                shard.write({"__key__": file.stem, "jpg": file.read_bytes(), "cls": label})


def write_tfrecord(names, splits, target):
    """With the features and the folders that the MLPerf reference reads."""
    import tensorflow as tf

    for stem, samples in each_shard(splits):
        path = target / stem.partition("-")[0] / stem
        path.parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(path)) as shard:
            for file, label in samples:
                example = tf.train.Example()
                feature = example.features.feature
                feature["image/encoded"].bytes_list.value.append(file.read_bytes())
                feature["image/filename"].bytes_list.value.append(file.name.encode())
                feature["image/class/label"].int64_list.value.append(label + 1)
                feature["image/class/synset"].bytes_list.value.append(names[label].encode())
                feature["image/object/bbox/xmin"].float_list.value.append(0.5)
                shard.write(example.SerializeToString())


def write_tfds(names, splits, target):
    import tensorflow_datasets as tfds

    class Pictures(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(encoding_format="jpeg"),
                "label": tfds.features.ClassLabel(names=names),
                "file_name": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(shards) for split, shards in splits.items()}

        def _generate_examples(self, shards):
            for file, label in (sample for shard in shards for sample in shard):
                yield file.name, {"image": str(file), "label": label, "file_name": file.name}

    with tempfile.TemporaryDirectory() as scratch:
        Pictures(data_dir=scratch).download_and_prepare()
        shutil.copytree(Path(scratch, "pictures"), target / "pictures")


def parquet_reader(folder):
    import datasets

    files = sorted(map(str, folder.rglob("*.parquet")))
    rows = datasets.IterableDataset.from_parquet(files)
    rows = rows.cast_column("image", datasets.Image(decode=False))
    return (image["bytes"] for batch in rows.iter(100) for image in batch["image"])


def webdataset_reader(folder):
    import webdataset

    samples = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False)
    return (sample["jpg"] for sample in samples)


def tfrecord_reader(folder):
    import tensorflow as tf

    wanted = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*/*"))), num_parallel_reads=2)
    batches = records.batch(64).map(lambda batch: tf.io.parse_example(batch, wanted)).prefetch(2)
    return (image for batch in batches.as_numpy_iterator() for image in batch["image/encoded"])


def time_reader(images, copy):
    """With a copy, it also writes the images' bytes to disk, as any packer must."""
    started = time.perf_counter()
    if copy is None:
        sum(map(len, images))
    else:
        with copy.open("wb") as file:
            file.writelines(images)
            file.flush()
            os.fsync(file.fileno())
    return time.perf_counter() - started


if __name__ == "__main__":
    action, kind, *paths = sys.argv[1:]
    first, second = [*map(Path, paths), None][:2]
    if action == "write":
        second.mkdir(parents=True)
        globals()[f"write_{kind}"](*listing(first), second)
    else:
        print(time_reader(globals()[f"{kind}_reader"](first), second))
