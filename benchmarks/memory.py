"""The job's memory over a long run: python -m benchmarks.memory"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import ROOT
from tests.support import summary

STEPS_AN_EPOCH = 250


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="mxnet")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--shallow", action="store_true", help="the tests' small network")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, megabytes = Path(scratch), {}
        words = [
            *("mpirun", "-n", options.ranks, sys.executable, "-m"),
            *("tests.shallow" if options.shallow else "common", "train", "--config=demo"),
            *("--engine", options.engine, "--device=cpu", "--threads=1", "--output-dir", folder),
            *("--data-train=sample:val", "--global-batch-size", 1000 // STEPS_AN_EPOCH),
            *("--num-epochs", options.steps // STEPS_AN_EPOCH, "--accuracy-threshold=none"),
            *("--image-shape=32", "--lr=0.05", "--eval-period=4"),
        ]
        with subprocess.Popen(list(map(str, words)), cwd=ROOT, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                time.sleep(0.5)
                with suppress(OSError, psutil.Error):
                    family = psutil.Process(job.pid).children(recursive=True)
                    used = sum(process.memory_info().rss for process in family) >> 20
                    step = summary(folder)["step"]
                    megabytes[step] = max(used, megabytes.get(step, 0))
    for step, used in megabytes.items():
        if step < options.steps:
            print(f"steps {step:>6,} to {step + STEPS_AN_EPOCH:>6,}: at most {used:,} MB in all")
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()
