"""Builders that several test files share."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import torchvision_models
from common.checkpoint.format import list_checkpoints, load_checkpoint
from common.data.formats.sources import open_dataset
from common.distributed.cluster import Cluster
from common.engines.protocol import EngineConfig, Placement
from common.engines.selection import import_engine
from common.model.resnet import Network, Stage
from common.settings.locations import Location
from common.settings.parser import Parser, resolve
from common.settings.schema import TrainSettings, UpdateSettings
from common.training import dry_run
from common.training.schedule import Schedule

ROOT = Path(__file__).parent.parent
CLASSES = ("blue", "green", "red")
# Every kind of block, but too shallow for its gradient to be chaotic.
SHALLOW = Network(5, (Stage(8, 2, 1), Stage(16, 1, 2)))
# The same, but wide enough for the fused kernels, which are the default path of `torch` on a CPU.
WIDE = Network(5, (Stage(64, 2, 1), Stage(128, 1, 2)))


class CpuPath(NamedTuple):
    engine: str
    wide: bool


def launch(*words, ranks=1, cwd=ROOT, timeout=240, **options):
    mpirun = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    command = [*mpirun, sys.executable, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, timeout=timeout, **options
    )


def rn50(*words, **options):
    return launch("-m", "common", *words, **options)


def parse(*words):
    parser = Parser("train", "")
    parser.add_settings(TrainSettings, presets=True)
    return resolve(TrainSettings, parser.parse(list(map(str, words))))


def schedule_of(*words, samples, ranks=1):
    settings = parse("--data-train=t", "--data-val=v", "--seed=7", *words)
    return Schedule(settings, settings.batching(ranks), samples)


def plan(preset, ranks, *flags):
    settings = parse(
        "--config",
        preset,
        f"--data-train={dry_run.NO_DATA}",
        f"--data-val={dry_run.NO_DATA}",
        *flags,
    )
    return dry_run.plan(settings.fitted(ranks), ranks)[0]


def make_engine(name, network=SHALLOW, batch=8, size=32, dtype="float32", cluster=None, **update):
    cluster = cluster or Cluster()
    paths = {path: update.pop(path, False) for path in ("fused", "compile")}
    placement = Placement(name, None, "test", dtype, 2 if cluster.size == 1 else 1, **paths)
    job = EngineConfig(network, size, batch, placement, cluster, UpdateSettings(**update))
    engine = import_engine(placement)(job)
    engine.load_state(network.initial_state(0))
    return engine


def torchvision_resnet50(tensors):
    model = torchvision_models().resnet50(num_classes=len(tensors["fc.bias"]))
    model.load_state_dict(tensors)
    return model.eval()


def random_batch(seed, batch=8, size=32, classes=SHALLOW.classes):
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (batch, size, size, 3), np.uint8), random.integers(
        classes, size=batch
    )


def relative_error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


def picture(seed=0, height=48, width=64):
    """Smooth, colourful and with no symmetry, so that a flip or a shift shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_class_folders(root, count, classes=CLASSES, first_seed=0):
    for label, name in enumerate(classes):
        for index in range(count):
            tint = Image.new("RGB", (64, 48), tuple(255 * (2 - c == label % 3) for c in range(3)))
            image = Image.blend(picture(first_seed + label * count + index), tint, 0.7)
            write(root / name / f"{name}_{index}.jpg", encode(image))
    return root


def write_with_mxnet(path, records):
    """`records` are (label, bytes) pairs. MXNet's own writer packs them."""
    from mxnet import recordio

    writer = recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
    for number, (label, content) in enumerate(records):
        writer.write_idx(number, recordio.pack(recordio.IRHeader(0, label, number, 0), content))
    writer.close()
    return path


def tar_of(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def folders(root, *names):
    """Files that hold their own names, which is enough for all but decoding."""
    for name in names:
        write(root / name, name)
    return root


def load(path, **companions):
    return open_dataset(Location(path, **companions))


def contents(data):
    """Each sample's (label, bytes), in order."""
    images = map(bytes, data.read(np.arange(len(data))))
    return list(zip(data.labels.tolist(), images, strict=True))


def small_run(data, output):
    return [
        *("train", "--data-train", data / "train", "--data-val", data / "val", "--device", "cpu"),
        *("--image-shape", 32, "--global-batch-size", 8, "--num-epochs", 2, "--warmup-epochs", 1),
        *("--dtype", "float32", "--lr", 0.5, "--output-dir", output),
    ]


def events(folder):
    lines = (folder / "result.txt").read_text().splitlines()
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in lines]


def values(folder):
    return {event["key"]: event["value"] for event in events(folder)}


def metrics(folder, kind):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == kind]


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def shallow_run(data, output, *flags, faults="", wide=False, **options):
    """Nine steps in three epochs; see tests/shallow.py."""
    words = [*small_run(data, output), "--num-epochs=3", "--threads=1", "--decoder=pillow", *flags]
    env = os.environ | {"FAULTS": faults, "WIDE": "1" if wide else ""}
    return launch("-m", "tests.shallow", *words, env=env, **options)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def checkpoint_steps(folder):
    return [load_checkpoint(path).step for path in list_checkpoints(folder / "checkpoints")]


def survivors(folder):
    """The processes that still train into this folder."""
    return [p for p in psutil.process_iter(["cmdline"]) if str(folder) in (p.info["cmdline"] or ())]
