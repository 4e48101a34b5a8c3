"""Finetuning and predicting: python -m benchmarks.own_data {finetune,scratch,predict} FOLDER

finetune, scratch   FOLDER holds train/ and val/; trains on the first images of each class
predict             FOLDER holds JPEGs; times `rn50 predict` beside a plain timm script
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.harness import interleave, python, report

MODEL = "resnet50.a1_in1k"
# With rn50's crop, batch and allocator setting.
TIMM_SCRIPT = f"""
import sys, pathlib, torch
from benchmarks.harness import torchvision_models
from common.distributed.hardware import keep_freed_memory
torchvision_models()
import timm
from PIL import Image
keep_freed_memory()
model = timm.create_model("{MODEL}", pretrained=True).eval()
transform = timm.data.create_transform(224, crop_pct=0.875, interpolation="bilinear")
files = sorted(pathlib.Path(sys.argv[1]).rglob("*.JPEG"))
form = {{}}
if len(sys.argv) > 2:
    has_bf16 = "bf16" in pathlib.Path("/proc/cpuinfo").read_text()
    form = dict(dtype=torch.bfloat16 if has_bf16 else None, memory_format=torch.channels_last)
model = model.to(**form)
for first in range(0, len(files), 32):
    images = [Image.open(file).convert("RGB") for file in files[first : first + 32]]
    batch = torch.stack(list(map(transform, images))).to(**form)
    with torch.inference_mode():
        print(*model(batch).softmax(1).argmax(1).tolist())
"""


def train(options, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (options.folder / "train").iterdir():
            Path(scratch, "train", folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[: options.images]:
                shutil.copy(image, Path(scratch, "train", folder.name))

        data = (f"--data-train={scratch}/train", f"--data-val={options.folder / 'val'}")
        started = time.perf_counter()
        words = ("train", *data, f"--output-dir={scratch}/run", "--seed=1", "--json")
        summary = json.loads(python("-m", "common", *words, *flags, *options.flags))
    seconds = time.perf_counter() - started
    print(f"{summary['top1']:.2%} from {summary['train_samples']:,} images in {seconds:.0f} s")


def finetune(options):
    train(options, "--config=finetune")


def scratch(options):
    train(options, "--recipe=fast", "--engine=torch")


def predict(options):
    files = sorted(options.folder.rglob("*.JPEG"))
    answers = {}

    def ours(path):
        words = ("predict", f"--weights=hf:timm/{MODEL}", "--json", *options.flags, path)
        found = json.loads(python("-m", "common", *words))["predictions"]
        return [each["top"][0]["label"] for each in found]

    def timed(name, call):
        def contender():
            started = time.perf_counter()
            answers[name] = list(map(int, call()))
            return {name: len(files) / (time.perf_counter() - started)}

        return contender

    contenders = [
        timed("timm", lambda: python("-c", TIMM_SCRIPT, options.folder).split()),
        timed("timm, tuned", lambda: python("-c", TIMM_SCRIPT, options.folder, "tuned").split()),
        timed("rn50 predict", lambda: ours(options.folder)),
    ]
    report(interleave(contenders, options.rounds), "images/s", "timm")
    same = sum(a == b for a, b in zip(answers["timm"], answers["rn50 predict"], strict=True))
    print(f"{same} of {len(files)} answers are timm's")

    started = time.perf_counter()
    ours(files[0])
    print(f"one image takes {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (finetune, scratch, predict)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--images", type=int, default=30, help="of each class")
    parser.add_argument("--rounds", type=int, default=1)
    arguments, flags_of_rn50 = parser.parse_known_args()
    arguments.flags = flags_of_rn50
    studies[arguments.study](arguments)
