"""How long `imagenet-fast` would take on 8 of this GPU: python -m benchmarks.imagenet_time

It runs one rank's work on made-up JPEGs, for two epochs in each fifth of the schedule, and scales
the rate of each second epoch up to the whole run. The allreduce is not in that figure.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import api
from common.cli import main as rn50
from common.data.imagenet import TRAIN_SAMPLES
from common.settings.presets import read_config
from common.settings.schema import TrainSettings
from common.training.schedule import training_sizes

PRESET = "imagenet-fast"
GPUS = 8


def epoch_rates(folder, fraction, batch_size, epochs):
    data = folder / "data"
    assert rn50(["prepare", "synthetic:imagenet", str(data), f"--fraction={fraction}"]) == 0
    api.train(
        config=PRESET,
        data_train=data / "train.rec",
        data_val=data / "val.rec",
        output_dir=folder / "run",
        batch_size=batch_size,
        num_epochs=epochs,
        lr=0.01,  # so that a warmup this short cannot diverge
        accuracy_threshold="none",
        keep_checkpoints=0,
    )
    events = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [event["images_per_second"] for event in events if event["event"] == "epoch"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=0.02, help="of ImageNet's count")
    parser.add_argument("--batch-size", type=int, help="default: that of a rank among 8")
    options = parser.parse_args()

    preset = TrainSettings(data_train=Path(), data_val=Path(), **read_config(PRESET))
    sizes = training_sizes(preset)
    batch_size = options.batch_size or preset.batching(GPUS).batch_size
    with tempfile.TemporaryDirectory() as folder:
        rates = epoch_rates(Path(folder), options.fraction, batch_size, epochs=2 * len(sizes))

    share = TRAIN_SAMPLES / GPUS
    steady = rates[1::2]
    seconds = [share * preset.num_epochs / len(sizes) / rate for rate in steady]
    for size, rate, part in zip(sizes, steady, seconds, strict=True):
        print(f"{size:>4} px {rate:>8,.0f} images/s {part:>6,.0f} s")
    decoding = share / rates[0] - share / steady[0]
    print(f"decoding, at {rates[0]:,.0f} images/s, adds {decoding:,.0f} s to the first epoch")
    print(f"{preset.num_epochs} epochs on {GPUS} such GPUs: {sum(seconds) + decoding:,.0f} s")
