"""Augmented batches a second, beside ImageRecordIter: python -m benchmarks.input_speed JPEGS"""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import class_folders, im2rec, interleave, python, report

PEER = "ImageRecordIter"


def image_record_iter(rec, size, batch, threads, seconds):
    """At its fastest: uint8 output, and ctx="cpu", without which it uses half the cores."""
    import mxnet

    batches = mxnet.io.ImageRecordIter(
        ctx="cpu",
        dtype="uint8",
        path_imgrec=rec,
        path_imgidx=rec.replace(".rec", ".idx"),
        data_shape=(3, size, size),
        batch_size=batch,
        preprocess_threads=threads,
        shuffle=True,
        random_resized_crop=True,
        min_random_area=0.05,
        max_random_area=1,
        min_aspect_ratio=3 / 4,
        max_aspect_ratio=4 / 3,
        rand_mirror=True,
    )

    def take():
        try:
            next(batches).data[0].wait_to_read()
        except StopIteration:
            batches.reset()
            take()

    for _ in range(3):
        take()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        take()
        count += batch
    print(count / elapsed)


def peer(rec, options):
    arguments = (str(rec), options.size, options.batch, options.threads, options.seconds)
    code = f"from benchmarks.input_speed import image_record_iter as run; run{arguments!r}"
    env = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
    return {PEER: float(python("-c", code, env=env))}


def ours(name, data, decoder, options):
    words = ["--data-train", data, "--image-shape", options.size, "--batch-size", options.batch]
    words += ["--dali-threads", options.threads, "--seconds", options.seconds, "--device", "cpu"]
    rates = json.loads(
        python("-m", "common", "bench", "input", "--cached", *words, "--decoder", decoder, "--json")
    )
    host = {f"{name}, host's share": rates["host_images_per_second"]} if decoder == "dali" else {}
    return {name: rates["images_per_second"]} | host


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=int, default=8, help="so that no CPU cache holds the data")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rec = Path(scratch, "images"), Path(scratch, "data.rec")
        class_folders(options.jpegs, folder, options.copies)
        im2rec(rec.with_suffix(""), folder, 1)
        os.sync()
        contenders = [
            partial(peer, rec, options),
            partial(ours, "rn50 DALI, RecordIO", rec, "dali", options),
            partial(ours, "rn50 DALI, folders", folder, "dali", options),
            partial(ours, "rn50 Pillow, RecordIO", rec, "pillow", options),
        ]
        report(interleave(contenders, options.rounds), "images/s", PEER)


if __name__ == "__main__":
    main()
