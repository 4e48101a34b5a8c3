"""bulk_read.py beside preadv in threads: python -m benchmarks.read_speed JPEGS

Each reads the batches of `rn50 bench input`, whose figure for the host alone is compared.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import class_folders, interleave, python, report
from common.cli import main as rn50
from common.data import dataset

THREADS = (1, 2, 4)


def use_preadv(threads):
    """With 1, each of the loader's own two readers makes the calls."""
    pool = ThreadPoolExecutor(threads)

    def read_ranges(ranges):
        ends = np.cumsum([length for _, _, length in ranges]).tolist()
        buffer = np.empty(ends[-1], np.uint8).data
        parts = [buffer[start:end] for start, end in zip([0, *ends], ends, strict=False)]

        def read_stripe(first):
            for index in range(first, len(ranges), threads):
                descriptor, offset, _ = ranges[index]
                os.preadv(descriptor, [parts[index]], offset)

        list((pool.map if threads > 1 else map)(read_stripe, range(threads)))
        return parts

    dataset.read_ranges = read_ranges


def bench_input(rec, threads):
    if threads:
        use_preadv(threads)
    rn50(["bench", "input", "--data-train", rec, "--batch-size=400", "--seconds=5", "--json"])


def contender(rec, threads):
    code = f"from benchmarks.read_speed import bench_input; bench_input({str(rec)!r}, {threads})"
    name = f"preadv, {threads} thread(s)" if threads else "bulk_read"
    return {name: json.loads(python("-c", code))["host_images_per_second"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rec = Path(scratch, "data.rec")
        class_folders(options.jpegs, Path(scratch, "images"), copies=8)
        python("-m", "common", "prepare", Path(scratch, "images"), rec)
        rec.read_bytes()  # into the page cache
        contenders = [partial(contender, rec, threads) for threads in (0, *THREADS)]
        report(interleave(contenders, options.rounds), "images/s", "preadv, 1 thread(s)")
