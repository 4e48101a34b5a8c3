"""What the benchmarks share: interleaved rounds, and a data set made from a folder of JPEGs."""

import importlib.util
import shutil
import statistics
import subprocess
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*words, launcher=(), **options):
    command = [*launcher, sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def torchvision_models():
    """Its compiled operators, which fit only a CUDA build of torch and which ResNet does not use,
    are kept out."""
    for module in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
        sys.modules.setdefault(module, types.ModuleType(module))
    return importlib.import_module("torchvision.models")


def interleave(contenders, rounds):
    """Each contender returns a dict of figures. Taking turns spreads the machine's drift."""
    figures = {}
    for _ in range(rounds):
        for contender in contenders:
            for name, value in contender().items():
                figures.setdefault(name, []).append(value)
    return figures


def report(figures, unit, peer):
    for name, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(values, figures[peer], strict=True)]
        print(
            f"{name:<36}{statistics.median(values):>9,.1f} {unit} "
            f"({min(values):,.1f} to {max(values):,.1f})  {statistics.median(ratios):.2f}x"
        )


def class_folders(images, root, copies, limit=None):
    """`copies` of every JPEG below `images`, spread over ten classes. Returns how many."""
    files = [f for f in sorted(images.rglob("*")) if f.suffix.lower() in (".jpeg", ".jpg")] * copies
    for index, file in enumerate(files[:limit]):
        target = root / f"class{index % 10}" / f"{index}.JPEG"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    return len(files[:limit])


def im2rec(prefix, folder, threads):
    """MXNet's tool, as NVIDIA's script runs it: a listing, then packing."""
    tool = Path(importlib.util.find_spec("mxnet").origin).parent / "tools" / "im2rec.py"
    python(tool, "--list", "--recursive", prefix, folder)
    python(tool, "--pass-through", "--num-thread", threads, prefix, folder)
