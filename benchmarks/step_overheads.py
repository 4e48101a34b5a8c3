"""What real input and a second rank cost: python -m benchmarks.step_overheads JPEGS --engine E"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, class_folders, interleave, python, report

STEPS = 8


def bench(ranks, *flags):
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    words = ("-m", "common", "bench", "step", "--json", "--seconds=5", *flags)
    return json.loads(python(*words, launcher=launcher))["images_per_second"]


def train(data, *flags):
    with tempfile.TemporaryDirectory() as output:
        sets = (f"--data-train={data / 'train'}", f"--data-val={data / 'val'}")
        schedule = ("--num-epochs=1", "--warmup-epochs=1", "--lr=0.01", "--num-classes=1000")
        words = ("train", "--json", f"--output-dir={output}", "--keep-checkpoints=0")
        done = python("-m", "common", *words, *sets, *schedule, *flags)
    return json.loads(done)["images_per_second"]


def seconds_to_first_step(*flags):
    with tempfile.TemporaryDirectory() as output:
        command = [ROOT / "scripts/demo.sh", f"--output-dir={output}", "--disp-batches=1", *flags]
        started, metrics = time.perf_counter(), Path(output, "metrics.jsonl")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as demo:
            while not (metrics.exists() and metrics.stat().st_size) and demo.poll() is None:
                time.sleep(0.05)
            seconds = time.perf_counter() - started
            demo.terminate()
    return seconds


def compare(options):
    flags, rounds = (f"--engine={options.engine}", "--batch-size=32"), options.rounds
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        class_folders(options.jpegs, data / "train", 1, limit=32 * STEPS)
        class_folders(options.jpegs, data / "val", 1, limit=10)
        ways = [lambda: {"bench step": bench(1, *flags)}, lambda: {"train": train(data, *flags)}]
        report(interleave(ways, rounds), "images/s", "bench step")
    ways = [
        lambda: {"twice 1 rank of 1 core": 2 * bench(1, *flags, "--threads=1")},
        lambda: {"2 ranks of 1 core": bench(2, *flags, "--threads=1", "--bind")},
    ]
    report(interleave(ways, rounds), "images/s", "twice 1 rank of 1 core")
    print(f"start to the demo's first step: {seconds_to_first_step(flags[0]):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--engine", default="torch", choices=["torch", "mxnet"])
    parser.add_argument("--rounds", type=int, default=3)
    compare(parser.parse_args())
