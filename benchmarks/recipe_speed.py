"""Recipes side by side: python -m benchmarks.recipe_speed STUDY DATA RUNS

DATA holds train/ and val/: mini-ImageNet for `trials` and `mini`, and else Imagenette. Each run has
one core, and as many go at once as there are cores. RUNS keeps their output, and a run that has
finished there is not repeated. With --gpu they take turns, three seeds each, timed by their own
clocks, and mini-ImageNet is at 84 px.
"""

import argparse
import os
import queue
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.harness import ROOT
from common.cli import main as rn50
from common.run_dir import read_finished_summary

COMMON = "--engine=torch --keep-checkpoints=0 --tensorboard=false --accuracy-threshold=none"
AT_96 = "--image-shape=96"
FULL_SIZE = "--first-size=1"
SOFTMAX = "--loss=softmax"
MINI = "--num-classes=100 --image-shape=48"
MINI_ON_A_GPU = "--num-classes=100 --image-shape=84"
SEEDS_ON_A_GPU = [1, 2, 3]
TRIAL_IMAGES_A_CLASS = 100
# imagenet-fast, with its rate and warmup scaled to this batch and length.
PUBLISHED = (
    "--config=imagenet-fast --global-batch-size=128 --lr=0.128 --warmup-epochs=2 "
    "--first-size=0.5 --last-size=1 --min-random-area=0.35 --bind=false --eval-from=1"
)


def run_of(epochs, *flags):
    scoring = f"--eval-period={epochs} --eval-offset={epochs - 1}"
    return " ".join([f"--num-epochs={epochs}", scoring, *flags])


def fast(epochs, *flags):
    return run_of(epochs, "--recipe=fast", *flags)


def lars(epochs, lr, area, *flags):
    tuning = f"--lr={lr} --min-random-area={area} --warmup-epochs={epochs / 10}"
    return run_of(epochs, MINI, "--zero-gamma", tuning, *flags)


# For each study, every contender's flags and seeds.
STUDIES = {
    "trials": {
        f"lr {lr}, crops from {area}": (lars(5, lr, area, "--image-shape=32"), [1])
        for lr, area in ((1, 0.35), (2, 0.35), (4, 0.35), (2, 0.08), (2, 0.7))
    },
    "mini": {
        "tuned LARS": (lars(20, 2, 0.35), [1]),
        **{f"fast, {epochs} epochs": (fast(epochs, MINI), [1]) for epochs in (12, 24)},
        "fast, earlier growth": (fast(10, MINI, "--shallow-share=0.6 --hold-share=0.7"), [1]),
        "published": (run_of(9, PUBLISHED, MINI), [1]),
    },
    "stored": {
        "stored": (fast(4), [1, 2]),
        "streamed": (fast(4, "--store-images=false"), [1, 2]),
    },
    "loss": {"sigmoid": (fast(3), [1, 2, 3]), "softmax": (fast(3, SOFTMAX), [1, 2, 3])},
    "ablation": {
        name: (f"{flags} {SOFTMAX}", [1, 2])
        for name, flags in {
            "all": fast(3),
            "LARS": fast(4, "--optimizer=lars --lr=1 --lars-eta=0.004"),
            "no shallow phase": fast(2, "--shallow-share=0"),
            "squared decay": fast(3, "--lr-step-epochs=pow2"),
            "closed crops": fast(3, "--min-random-area=0.05"),
            "ending at 48 px": fast(3, "--last-size=0.75"),
            "no resizing": fast(2, FULL_SIZE),
            "all, at 96 px": fast(3, AT_96),
            "no resizing, at 96 px": fast(2, AT_96, FULL_SIZE),
        }.items()
    },
}


def first_of_each_class(data, runs):
    """Class folders of links to a part of the training set."""
    part = runs / "part"
    if not part.exists():
        for folder in (data / "train").iterdir():
            (part / folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[:TRIAL_IMAGES_A_CLASS]:
                (part / folder.name / image.name).symlink_to(image)
    return part


def train(flags, seed, paths, runs, launch):
    """Returns the final top-1, and the seconds that `launch` counts."""
    name = re.sub(r"[^a-z0-9.]+", "-", flags).strip("-")[-200:]
    folder = runs / f"{name}-seed-{seed}"
    timing = folder / "seconds.txt"
    if not timing.exists():
        shutil.rmtree(folder, ignore_errors=True)
        config = "" if "--num-classes" in flags else "--config=imagenette --num-classes=10"
        words = f"train {config} {COMMON} --seed={seed} {flags}".split()
        timing.write_text(str(launch([*words, *paths, f"--output-dir={folder}"], folder)))
    return read_finished_summary(folder).top1, float(timing.read_text())


def run_on_cores(study, paths, runs):
    """Counts each process's CPU seconds."""
    free_cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def launch(words, _):
        core = free_cores.get()
        command = ["taskset", "-c", str(core), sys.executable, "-m", "common", *words]
        try:
            job = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(job.pid, 0)
        finally:
            free_cores.put(core)
        assert status == 0, words
        return usage.ru_utime + usage.ru_stime

    def run(name, seed):
        return name, seed, *train(f"{study[name][0]} --device=cpu", seed, paths, runs, launch)

    jobs = [(name, seed) for name, (_, seeds) in study.items() for seed in seeds]
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        yield from pool.map(lambda job: run(*job), jobs)


def run_on_a_gpu(study, paths, runs):
    """In this process, as starting another would take longer than a short run."""

    def launch(words, folder):
        with redirect_stdout(sys.stderr):
            assert rn50(words) == 0, words
        return read_finished_summary(folder).seconds

    for seed in SEEDS_ON_A_GPU:
        for name, (flags, _) in study.items():
            on_a_gpu = f"{flags.replace(MINI, MINI_ON_A_GPU)} --device=gpu"
            yield name, seed, *train(on_a_gpu, seed, paths, runs, launch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", default="", help="the contenders that this pattern matches")
    options = parser.parse_args()

    data = options.data.resolve()
    runs = options.runs.resolve()
    training = first_of_each_class(data, runs) if options.study == "trials" else data / "train"
    paths = (f"--data-train={training}", f"--data-val={data / 'val'}")

    contenders = STUDIES[options.study].items()
    study = {name: job for name, job in contenders if re.search(options.only, name)}
    run_study, unit = (run_on_a_gpu, "s") if options.gpu else (run_on_cores, "CPU seconds")
    for name, seed, top1, seconds in run_study(study, paths, runs):
        print(f"{name:<36}seed {seed}  {top1:.2%} in {seconds:,.1f} {unit}", flush=True)
