"""Each export, loaded in its own runtime, against torchvision with the checkpoint's weights."""

import mxnet
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

from common.checkpoint.format import Checkpoint, save_checkpoint
from common.model.resnet import Network
from tests.support import relative_error, rn50, torchvision_resnet50

pytestmark = pytest.mark.slow

PIXELS = np.random.default_rng(0).standard_normal((2, 3, 64, 48), np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("run"), np.random.default_rng(1)
    state = {
        name: value + random.uniform(0, 0.2, value.shape).astype("f4") if value.ndim == 1 else value
        for name, value in Network(3).initial_state(0).items()
    }
    data = {"train": {"classes": 3, "class_names": ["a", "b", "c"]}}
    extra = {"momentum/fc.bias": np.ones(3, "f4")}
    checkpoint = Checkpoint(7, 1.0, 1, 8, {"image_shape": "64"}, data, state | extra)
    save_checkpoint(folder / "checkpoints", checkpoint, keep=1)
    model = torchvision_resnet50({name: torch.tensor(value) for name, value in state.items()})
    return folder, model(torch.tensor(PIXELS)).detach().numpy()


def test_torchvision(saved, tmp_path):
    target = tmp_path / "model.safetensors"
    assert rn50("export", saved[0], target).returncode == 0
    model = torchvision_resnet50(safetensors.torch.load_file(target))
    assert (model(torch.tensor(PIXELS)).detach().numpy() == saved[1]).all()
    assert "exists" in rn50("export", saved[0], target).stderr


def test_mxnet(saved, tmp_path):
    assert (
        rn50("export", saved[0] / "checkpoints", tmp_path / "net", "--format=mxnet").returncode == 0
    )
    symbol, weights, statistics = mxnet.model.load_checkpoint(str(tmp_path / "net"), 0)
    module = mxnet.mod.Module(symbol, label_names=None)
    module.bind([("data", PIXELS.shape)], for_training=False)
    module.set_params(weights, statistics)
    assert relative_error(module.predict(PIXELS).asnumpy(), saved[1]) < 1e-4


def test_onnx(saved, tmp_path):
    target = tmp_path / "model.onnx"
    assert rn50("export", saved[0] / "checkpoints/step-000000007", target).returncode == 0
    (logits,) = onnxruntime.InferenceSession(target).run(["logits"], {"data": PIXELS})
    assert relative_error(logits, saved[1]) < 1e-4
