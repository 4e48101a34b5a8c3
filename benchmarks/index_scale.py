"""Time and memory to open and shuffle many tiny records: python -m benchmarks.index_scale"""

import argparse
import os
import re
import tempfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import python
from common.data.formats import recordio
from common.data.formats.sources import open_dataset
from common.data.pipeline.sampler import Sampler
from common.distributed.hardware import keep_freed_memory
from common.settings.locations import Location


def write_records(rec, count):
    image = BytesIO()
    Image.new("L", (1, 1)).save(image, "PNG")
    block = [b"".join(recordio.pack(image.getvalue(), label, 0)) for label in range(1000)]
    with rec.open("wb") as records, rec.with_suffix(".idx").open("w") as index:
        for first in range(0, count, len(block)):
            numbers = range(first, min(first + len(block), count))
            records.writelines(block[: len(numbers)])
            index.writelines(f"{n}\t{n * len(block[0])}\n" for n in numbers)


def open_and_shuffle(rec):
    """Runs in a process of its own, whose peak includes the interpreter and the imports."""
    keep_freed_memory()  # as every rn50 command does
    started = time.perf_counter()
    data = open_dataset(Location(Path(rec)))
    next(Sampler(len(data), 400).training(0, 1, [0]))
    seconds = time.perf_counter() - started
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    assert (data.labels == np.arange(len(data)) % 1000).all()
    print(f"{seconds:6.2f} s {peak:6.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1_281_167, 12_811_670])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            rec = Path(scratch, "data.rec")
            write_records(rec, count)
            os.sync()
            code = f"from benchmarks.index_scale import open_and_shuffle as run; run({str(rec)!r})"
            for case in ("with its .idx", "rebuilding the index", "with the rebuilt index"):
                figures = python("-c", code, env=os.environ | {"XDG_CACHE_HOME": scratch})
                print(f"{count:>12,} records, {case:<24}{figures}", end="")
                rec.with_suffix(".idx").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
