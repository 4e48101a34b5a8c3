"""The whole ResNet-50 with timm's trained weights, against torchvision's."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from common.checkpoint.weights import load_weights
from common.errors import InputError
from tests.support import (
    encode,
    make_engine,
    picture,
    relative_error,
    rn50,
    torchvision_resnet50,
    write,
)

pytestmark = pytest.mark.slow

LOGIT_TOLERANCE = 1e-3  # fp32 against fp64, on logits of about 10


@pytest.fixture(scope="module")
def timm_file():
    return hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")


@pytest.fixture
def independent(timm_file):
    model = torchvision_resnet50(safetensors.torch.load_file(timm_file))
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

    def forward(images):
        pixels = (torch.tensor(images).double() / 255 - mean) / std
        return model(pixels.permute(0, 3, 1, 2))

    return model.double().eval(), forward


def pretrained_engine(name, path, batch, size, **update):
    weights = load_weights(Path(path))
    engine = make_engine(name, weights.network, batch, size, **update)
    engine.load_state(weights.state)
    return engine, weights.network


def test_logits_match(engine_name, timm_file, independent):
    images = np.stack([picture(seed, 224, 224) for seed in range(2)])
    engine, _ = pretrained_engine(engine_name, timm_file, 2, 224)
    expected = independent[1](images).detach().numpy()
    np.testing.assert_allclose(engine.logits(images), expected, atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize("relus", ["as trained", "open"])
def test_loss_and_gradient_match(engine_name, timm_file, independent, relus):
    """Rounding flips a few ReLUs, which moves all gradients below them by about 1% in any fp32
    implementation. So those are compared with every ReLU held open."""
    model, forward = independent
    images, labels = np.stack([picture(seed, 64, 64) for seed in range(8)]), np.arange(8) * 100
    engine, network = pretrained_engine(engine_name, timm_file, 8, 64, optimizer="sgd", wd=0)
    names = list(network.parameters) if relus == "open" else ["fc.weight"]
    for unit in network.units if relus == "open" else ():
        norm = model.get_submodule(unit.norm)
        norm.bias.data = 12 * norm.weight.data.abs()
        engine.load_state({f"{unit.norm}.bias": norm.bias.data.float().numpy()})
    engine.train_step(images, labels, lr=1)
    model.train()
    loss = torch.nn.functional.cross_entropy(
        forward(images), torch.tensor(labels), label_smoothing=0.1
    )
    loss.backward()
    assert engine.take_totals().loss / 8 == pytest.approx(loss.item(), abs=LOGIT_TOLERANCE)
    state = engine.state()
    found = np.concatenate([-state[f"momentum/{name}"].ravel() for name in names])
    expected = np.concatenate([model.get_parameter(name).grad.ravel() for name in names])
    assert relative_error(found, expected) < 1e-3


def test_eval_command_scores_a_timm_file(tmp_path, timm_file, independent):
    # On 256-pixel images, the rules' resize does nothing and the crop is exact.
    images = [picture(seed, 256, 256) for seed in range(4)]
    logits = independent[1](np.stack(images)[:, 16:240, 16:240])
    ranked = logits.argsort(dim=1, descending=True)
    for index, place in enumerate([0, 0, 3, 500]):
        label = ranked[index, place]
        write(tmp_path / "val" / f"c{label:03}" / f"{index}.png", encode(images[index], "PNG"))
    words = ["eval", "--weights", timm_file, "--data-val", tmp_path / "val", "--batch-size", 3]
    refused = rn50(*words)
    assert refused.returncode == 2
    assert "--classes" in refused.stderr
    names = write(tmp_path / "names.txt", "".join(f"c{label:03}\n" for label in range(1000)))
    score = json.loads(rn50(*words, "--classes", names, "--json").stdout)
    assert (score["top1"], score["top5"], score["eval_samples"]) == (0.5, 0.75, 4)


def test_weights_load_from_wrapped_bfloat16_files(tmp_path, timm_file):
    tensors = {n: t.bfloat16() for n, t in safetensors.torch.load_file(timm_file).items()}
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({f"module.{name}": t for name, t in tensors.items()}, path)
    assert (load_weights(path).state["fc.weight"] == tensors["fc.weight"].float().numpy()).all()
    safetensors.torch.save_file(tensors | {"layer3.6.conv1.weight": torch.zeros(1)}, path)
    with pytest.raises(InputError, match=r"not a ResNet-50.*layer3\.6"):
        load_weights(path)


def test_pickles_are_refused(tmp_path):
    torch.save({"fc.bias": torch.zeros(3)}, tmp_path / "model.pth")
    with pytest.raises(InputError, match=r"model\.pth is not a safetensors file.*never unpickles"):
        load_weights(tmp_path / "model.pth")
