"""Packing, beside im2rec and a plain copy: python -m benchmarks.prepare_speed JPEGS"""

import argparse
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import class_folders, im2rec, interleave, python, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--copies", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        count = class_folders(options.jpegs, folder, options.copies)

        def timed(name, tool):
            """Until the output is on disk, start-up included."""
            with tempfile.TemporaryDirectory(dir=scratch) as out:
                os.sync()
                started = time.perf_counter()
                tool(Path(out, "data"))
                os.sync()
                return {name: count / (time.perf_counter() - started)}

        tools = {
            "im2rec, 1 thread": lambda out: im2rec(out, folder, 1),
            f"im2rec, {cores} threads": lambda out: im2rec(out, folder, cores),
            "cp -r": lambda out: subprocess.run(["cp", "-r", folder, out], check=True),
            "rn50 prepare": lambda out: python("-m", "common", "prepare", folder, out),
        }
        figures = interleave([partial(timed, *item) for item in tools.items()], options.rounds)
    best_peer = max((name for name in figures if "im2rec" in name), key=lambda n: sum(figures[n]))
    report(figures, "images/s", best_peer)


if __name__ == "__main__":
    main()
