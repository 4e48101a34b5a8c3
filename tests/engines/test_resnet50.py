"""The real ResNet-50: its losses against stored ones, and that it learns.

After a change that is meant to alter them: python -m tests.engines.test_resnet50
"""

import json

import numpy as np
import pytest

from common.engines.selftest.step_trial import calm_state, tinted_noise
from common.model.resnet import Network
from tests.support import ROOT, make_engine, metrics, rn50

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored/losses.json"
NETWORK = Network(10)


def ten_losses(engine_name):
    """With LARS on the default path. From the usual start, rounding would grow tenfold a step."""
    engine = make_engine(engine_name, NETWORK, batch=16, size=64, fused=engine_name == "torch")
    engine.load_state(calm_state(NETWORK))
    losses = []
    for step in range(1, 11):
        images, labels = tinted_noise(np.arange(16) + step, 64)
        engine.train_step(images, labels, lr=0.002 * step)
        totals = engine.take_totals()
        losses.append(totals.loss / totals.samples)
    return losses


def test_ten_losses_are_the_stored_ones(engine_name):
    stored = json.loads(STORED.read_text())
    assert ten_losses(engine_name) == pytest.approx(stored[engine_name], rel=1e-3)
    assert stored["mxnet"] == pytest.approx(stored["torch"], rel=1e-3)


def test_it_learns(tmp_path):
    words = ["--config=demo", "--engine=torch", "--seed=1", "--output-dir", tmp_path]
    done = rn50(
        "train", *words, "--num-epochs=1", "--accuracy-threshold=0.5", "--keep-checkpoints=0"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert metrics(tmp_path, "eval")[-1]["top1"] >= 0.5


if __name__ == "__main__":
    losses = {name: np.round(ten_losses(name), 6).tolist() for name in ("mxnet", "torch")}
    STORED.write_text(json.dumps(losses, indent=1) + "\n")
