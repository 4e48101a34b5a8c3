"""Kills a job at random moments and resumes it each time: python -m benchmarks.kills

It ends by checking that the weights are bit-identical to those of an unbroken run.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from benchmarks.harness import ROOT
from common.checkpoint.format import list_checkpoints
from tests.support import metrics, small_run, survivors, write_class_folders


def command(options, root, name, *flags):
    module = "tests.shallow" if options.shallow else "common"
    words = [*small_run(root, root / name), "--engine", options.engine, "--seed=1", "--resume"]
    # A step decay, unlike the polynomial one, lets the last run choose where to end.
    words += ["--lr-step-epochs=1000", "--eval-period=2", "--decoder=pillow", "--threads=1", *flags]
    return list(map(str, ["mpirun", "-n", options.ranks, sys.executable, "-m", module, *words]))


def kill_once(words, folder, chance, spread_seconds):
    """Returns whether a save was under way."""
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        said = []
        for line in job.stdout:
            said.append(line.decode())
            if line.startswith(b"Data:"):
                break
        time.sleep(chance.uniform(0, spread_seconds))
        if job.poll() is not None or "damaged" in "".join(said):
            sys.exit(
                "The job did not resume cleanly:\n" + "".join(said) + job.stdout.read().decode()
            )
        ranks = [
            p for p in psutil.Process(job.pid).children(recursive=True) if p in survivors(folder)
        ]
        for rank in chance.sample(ranks, chance.randint(1, len(ranks))):
            rank.kill()
        job.communicate(timeout=30)
    assert not psutil.wait_procs(survivors(folder), timeout=30)[1]
    return (folder / "checkpoints/.partial").exists()


def newest_step(folder):
    saved = list_checkpoints(folder / "checkpoints")
    return int(saved[-1].name.partition("-")[2]) if saved else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="mxnet")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shallow", action="store_true", help="a small network, for the tests")
    parser.add_argument("--folder", help="where to work")
    options = parser.parse_args()
    chance, during_saves = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        root, killed = Path(scratch), Path(scratch, "killed")
        write_class_folders(root / "train", 7)
        write_class_folders(root / "val", 2)
        endless = command(options, root, "killed", "--num-epochs=1000", "--checkpoint-minutes=1e-6")
        for kill in range(options.kills):
            expected = newest_step(killed)
            during_saves += kill_once(endless, killed, chance, 0.4 if options.shallow else 2.5)
            assert not kill or metrics(killed, "resume")[-1]["step"] == expected
        ending = f"--num-epochs={newest_step(killed) // 3 + 1}"
        for name, *flags in (("killed",), ("whole", "--keep-checkpoints=0")):
            words = command(options, root, name, ending, *flags)
            subprocess.run(words, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        ours, theirs = (
            load_file(root / name / "model.safetensors") for name in ("killed", "whole")
        )
        identical = all((ours[name] == theirs[name]).all() for name in theirs)
        print(
            f"{json.loads((killed / 'system.json').read_text())['sw_notes']}\n"
            f"{options.kills} kills of {options.ranks} {options.engine} rank(s), {during_saves} "
            f"during a save, over {newest_step(killed)} steps; bit-identical weights: {identical}"
        )
    sys.exit(not identical)


if __name__ == "__main__":
    main()
