"""What the driver adds to the clock: python -m benchmarks.clock {open,steps,ranks} FOLDER

The driver, the readers and MPI are real, and the engine and the decoder only wait (stand_in.py).
FOLDER keeps the data between calls: ImageNet's counts in records of 8 kB, which take 22 GB.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import tempfile
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import python
from benchmarks.stand_in import EVALUATION_FRACTION, MOST_STEPS
from common.data import imagenet
from common.mlperf import rules
from tests.support import events

RECORD_BYTES = 8 << 10
LARGEST_PRESET = {"step_seconds": 0.006, "batch": 16, "steps_per_epoch": 23, "epochs": 77}


def jpeg(shade):
    """Of ImageNet's usual shape, and padded with a comment."""
    encoded = BytesIO()
    image = Image.new("RGB", (500 + shade, 375 + shade), (shade,) * 3)
    image.save(encoded, "JPEG", comment=bytes(RECORD_BYTES - 3000))
    return encoded.getvalue()


def write_like_im2rec(folder, train, val, classes=imagenet.CLASSES):
    """With the writer that im2rec calls, and without the listing that it would leave."""
    from mxnet import recordio

    if (folder / "done").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    for split, count, shades in (("train", train, range(64)), ("val", val, range(64, 128))):
        images = list(map(jpeg, shades))
        labels = np.random.default_rng(count).permutation(count) % classes
        writer = recordio.MXIndexedRecordIO(f"{folder}/{split}.idx", f"{folder}/{split}.rec", "w")
        for number, label in enumerate(labels.tolist()):
            header = recordio.IRHeader(0, label, number, 0)
            writer.write_idx(number, recordio.pack(header, images[number % len(images)]))
        writer.close()
    (folder / "done").touch()
    return folder


def imagenet_sized(root):
    return write_like_im2rec(root / "im2rec", *rules.IMAGENET_SAMPLES)


def evict(folder):
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def train(data, ranks, step_seconds, *flags, **variables):
    """Returns the MLPerf log's events, and each rank's costs."""
    with tempfile.TemporaryDirectory() as scratch:
        timeline = Path(scratch, "timeline")
        timeline.touch()
        os.truncate(timeline, 8 * MOST_STEPS * ranks)
        variables |= {"TIMELINE": str(timeline), "STEP_SECONDS": str(step_seconds)}
        python(
            *("-m", "benchmarks.stand_in", "train", "--config=imagenet-8xh100", "--device=cpu"),
            *(f"--data-train={data}/train.rec", f"--data-val={data}/val.rec", "--bind=false"),
            *("--engine=torch", "--fused=false", "--accuracy-threshold=none"),
            *(f"--output-dir={scratch}/run", *flags),
            launcher=("mpirun", "-n", str(ranks)),
            env=os.environ | variables,
        )
        costs = [json.loads(Path(f"{timeline}.{r}.json").read_text()) for r in range(ranks)]
        return events(Path(scratch, "run")), costs


def seconds_between(log, first, last):
    times = {event["key"]: event["time_ms"] for event in reversed(log)}
    return (times[last] - times[first]) / 1000


def opening(root, options):
    """From the clock's start to the end of the first step, which takes no time itself."""
    folders = {"im2rec": imagenet_sized(root), "prepare": root / "prepare"}
    if not (folders["prepare"] / "train.rec").exists():
        shutil.rmtree(folders["prepare"], ignore_errors=True)
        python("-m", "common", "prepare", folders["im2rec"], folders["prepare"])

    for name, folder in folders.items():
        seconds = []
        for _ in range(options.rounds):
            evict(folder)
            log, _ = train(folder, options.ranks, 1e-4, "--batch-size=400", "--max-steps=1")
            seconds.append(seconds_between(log, "run_start", "epoch_stop"))
        print(f"{name:<8} first step after {spread(seconds, '.2f')} s, cold")


def steps(root, options):
    """The clock of a whole run, over the steps and evaluations alone."""
    ranks = options.ranks
    cases = {
        "8 H100": {"step_seconds": 0.056, "batch": 400, "steps_per_epoch": 401, "epochs": 35},
        "3,584 H100": LARGEST_PRESET,
    }
    for name, case in cases.items():
        step_seconds, batch, steps_per_epoch, epochs = case.values()
        evaluation_batches = 16 if batch == 400 else 1
        sizes = (ranks * batch * count for count in (steps_per_epoch, evaluation_batches))
        data = write_like_im2rec(root / f"steps-{batch}-{ranks}", *sizes, classes=16)
        flags = (f"--batch-size={batch}", f"--num-epochs={epochs}", "--warmup-epochs=1")
        log, _ = train(data, ranks, step_seconds, *flags, f"--eval-offset={(epochs - 1) % 4}")

        evaluations = math.ceil(epochs / 4) * evaluation_batches * EVALUATION_FRACTION
        alone = step_seconds * (epochs * steps_per_epoch + evaluations)
        clock = seconds_between(log, "run_start", "run_stop")
        print(f"as on {name:<11}{clock:8.3f} s, against {alone:.3f} s: {clock / alone:.4f}x")


def scaling(root, options):
    """With slow steps, so that many ranks fit on few cores."""
    epochs = 4
    batch = LARGEST_PRESET["batch"]
    steps_per_epoch = LARGEST_PRESET["steps_per_epoch"]
    for ranks in (2, 8, 32, 64):
        sizes = (ranks * batch * steps_per_epoch, ranks * batch)
        data = write_like_im2rec(root / f"steps-{batch}-{ranks}", *sizes, classes=16)
        flags = (f"--batch-size={batch}", f"--num-epochs={epochs}", "--eval-offset=3")
        _, costs = train(data, ranks, 0.2, *flags, SMALL_STATE="1")

        per_step = [1000 * cost["cpu_seconds"] / (epochs * steps_per_epoch) for cost in costs]
        megabytes = [cost["peak_mb"] for cost in costs]
        print(
            f"{ranks:>3} ranks: CPU ms a step {per_step[0]:.2f} on rank 0, "
            f"{spread(per_step[1:], '.2f')} on the others; peak MB {megabytes[0]} and "
            f"{spread(megabytes[1:], '.0f')}"
        )


def spread(values, style):
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


if __name__ == "__main__":
    studies = {"open": opening, "steps": steps, "ranks": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    studies[arguments.study](arguments.folder.resolve(), arguments)
