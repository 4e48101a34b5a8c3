"""Packing shards, beside each format's own reader: python -m benchmarks.shard_speed JPEGS PYTHON

PYTHON has the libraries of shard_libraries.py. Their imports are not timed, and rn50's are.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, class_folders, interleave, report

PEER = "its reader, writing to disk"
MEMORY = "/dev/shm"  # takes the disk out, for the comparison with reading alone
VAL_IMAGES = 20


def library(python, *words):
    command = [python, ROOT / "benchmarks/shard_libraries.py", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read(python, kind, shards, images):
    copy = shards.with_name("copy")
    alone, writing = (float(library(python, "read", kind, shards, *to)) for to in ([], [copy]))
    copy.unlink()
    return {"its reader alone": images / alone, PEER: images / writing}


def pack(shards, place):
    """Seconds, and the peak memory in MB."""
    with tempfile.TemporaryDirectory(dir=place) as output:
        started = time.perf_counter()
        command = [sys.executable, "-m", "common", "prepare", shards, output]
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - started, usage.ru_maxrss >> 10


def ours(shards, images):
    places = {"rn50 prepare": shards.parent, "rn50 prepare, into memory": MEMORY}
    return {name: images / pack(shards, place)[0] for name, place in places.items()}


def compare(kind, options, scratch):
    for copies in (options.copies // 10, options.copies):
        source, shards = scratch / f"source-{copies}", scratch / "shards"
        if not source.exists():
            class_folders(options.jpegs, source / "train", copies)
            class_folders(options.jpegs, source / "val", 1, limit=VAL_IMAGES)
        images = len(list(source.glob("*/*/*")))
        shutil.rmtree(shards, ignore_errors=True)
        library(options.python, "write", kind, source, shards)
        os.sync()
        print(f"{kind}, {images:,} images: rn50 peaks at {pack(shards, scratch)[1]} MB")

    contenders = [
        partial(ours, shards, images),
        partial(read, options.python, kind, shards, images),
    ]
    report(interleave(contenders, options.rounds), "images/s", PEER)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("python")
    parser.add_argument("--formats", nargs="+", default=["parquet", "webdataset", "tfrecord"])
    parser.add_argument("--copies", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for each in arguments.formats:
            compare(each, arguments, Path(folder))
