"""The CPU kernels against PyTorch in float64, and the fused step against the plain one."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from common.engines.torch.cpu_kernels import pooling
from common.engines.torch.cpu_kernels.batch_norm import BatchNorm
from common.engines.torch.cpu_kernels.convolutions import Convolutions
from common.engines.torch.cpu_kernels.simd import use_threads
from common.engines.torch.cpu_kernels.trunk import OneDnnConvolutions, as_array, as_tensor
from common.model.resnet import BN_EPSILON, PIXEL_MEAN, PIXEL_STD, ConvNorm
from tests.support import WIDE, make_engine, random_batch, relative_error

pytestmark = pytest.mark.slow

# One rounding to bf16 is at most 2**-9, and oneDNN's results may have had two.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-3}
# Without AVX-512, PyTorch's own dgrad rounds to bf16 more often.
PYTORCH_DGRAD_TOLERANCE = 3 * 2**-9
DTYPES = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(autouse=True)
def seeded():
    use_threads(2)
    torch.manual_seed(0)


def exact(tensor):
    """As a float64 leaf in NCHW."""
    return tensor.double().permute(0, 3, 1, 2).requires_grad_()


def assert_near(found, expected, dtype, tolerance=None):
    if expected.dim() == 4:
        expected = expected.permute(0, 2, 3, 1)
    error = relative_error(as_tensor(found).double(), expected.detach().numpy())
    assert error < (tolerance or TOLERANCES[dtype])


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.float32, Convolutions),
        (torch.bfloat16, Convolutions),
        (torch.bfloat16, OneDnnConvolutions),
    ],
)
@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "stride", "batch", "side"),
    [
        (64, 256, 1, 1, 3, 19),
        (2048, 512, 1, 1, 1, 1),
        (256, 128, 1, 2, 3, 7),
        (64, 64, 3, 1, 5, 1),
        (512, 512, 3, 1, 3, 2),
        (64, 64, 3, 1, 9, 30),  # Winograd's, in chunks, with tiles that overhang
        (128, 128, 3, 2, 3, 9),
        (128, 128, 3, 2, 2, 8),
        (3, 64, 7, 2, 3, 17),
        (3, 64, 7, 2, 2, 32),
    ],
)
def test_convolution(inputs, outputs, kernel, stride, batch, side, dtype, kind, add):
    unit, shape = ConvNorm("", "", inputs, outputs, kernel, stride), (batch, side, side, inputs)
    x = torch.randn(shape).to(dtype)
    wide_x = exact(x)
    if is_stem := inputs == 3:
        x = torch.randint(256, shape, dtype=torch.uint8)
        wide_x = exact(((x - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).to(dtype))
    weight = torch.randn(outputs, kernel, kernel, inputs).to(dtype)
    wide_weight = exact(weight)
    expected = functional.conv2d(wide_x, wide_weight, None, stride, unit.padding)
    found = kind().forward(unit, as_array(x), as_array(weight))
    assert_near(found, expected, dtype)

    gradient, sums = torch.randn(found.shape).to(dtype), torch.randn(weight.shape)
    into = torch.randn(shape).to(dtype) if add else None
    if add:
        wide_x.grad, wide_weight.grad = exact(into).detach(), exact(sums).detach()
    expected.backward(exact(gradient))
    found = kind().backward(
        unit, *map(as_array, (x, weight, gradient, sums)), add, as_array(into) if add else None
    )
    assert_near(sums.numpy(), wide_weight.grad, dtype)
    if not is_stem:
        tolerance = PYTORCH_DGRAD_TOLERANCE if kind is OneDnnConvolutions else None
        assert_near(found, wide_x.grad, dtype, tolerance)


def normed_both_ways(dtype, side):
    z = (torch.randn(3, side, side, 128) * 2 + 5).to(dtype)
    parts = [part.numpy() for part in torch.rand(4, 128) + torch.tensor([[-0.2], [-0.5], [0], [1]])]
    gamma, beta, mean, variance = (torch.tensor(part).double() for part in parts)
    leaves = exact(z), gamma.requires_grad_(), beta.requires_grad_()
    expected = functional.batch_norm(leaves[0], mean, variance, *leaves[1:], True, 0.1, BN_EPSILON)
    normed = BatchNorm.of(as_array(z), parts, training=True)
    assert_near(np.stack(parts[2:]), torch.stack((mean, variance)), torch.float32)
    return normed, expected, leaves


def assert_gradients(normed, found, leaves, dtype):
    for mine, leaf in zip((normed.z, *found), leaves, strict=True):
        assert_near(mine, leaf.grad, dtype)


@DTYPES
@pytest.mark.parametrize("shortcut", ["none", "plain", "normed"])
def test_norm_with_its_add_and_relu(dtype, shortcut):
    (normed, expected, leaves), other = normed_both_ways(dtype, 9), None
    if shortcut == "plain":
        other = torch.randn(normed.z.shape).to(dtype)
        expected, other = expected + exact(other), as_array(other)
    elif shortcut == "normed":
        other, added, _ = normed_both_ways(dtype, 9)
        expected = expected + added
    found = normed.activate(np.empty_like(normed.z), other)
    assert_near(found, expected.relu(), dtype)
    gradient = torch.randn(found.shape).to(dtype)
    expected.relu().backward(exact(gradient))
    gate = None if other is None else found
    assert_gradients(
        normed, normed.backward(as_array(gradient), gate, own_relu=gate is None), leaves, dtype
    )


@DTYPES
@pytest.mark.parametrize("side", [8, 9])
def test_norm_with_its_relu_and_pool(dtype, side):
    normed, expected, leaves = normed_both_ways(dtype, side)
    expected = functional.max_pool2d(expected.relu(), 3, 2, 1)
    found, choices = pooling.pool(normed)
    assert_near(found, expected, dtype)
    gradient = torch.randn(found.shape).to(dtype)
    expected.backward(exact(gradient))
    unpooled = pooling.unpool(as_array(gradient), choices, normed.z)
    assert_gradients(normed, normed.backward(unpooled, None, own_relu=False), leaves, dtype)


def one_step(name, **options):
    """With the ReLUs held open, as rounding would flip a few of them."""
    engine = make_engine(name, WIDE, size=40, optimizer="sgd", mom=0, wd=0, accumulate=2, **options)
    biases = [f"{unit.norm}.bias" for unit in WIDE.units[1:]]
    engine.load_state({name: value + 6 for name, value in engine.state(biases).items()})
    engine.accumulate(*random_batch(0, size=40))
    engine.train_step(*random_batch(1, size=40), lr=1e-3)
    logits = engine.logits(random_batch(2, size=40)[0])
    return engine.description, engine.take_totals().loss, logits, engine.state()


def test_fused_step_is_the_plain_step():
    plain_way, plain_loss, plain_logits, plain = one_step("torch")
    way, loss, logits, state = one_step("torch", fused=True)
    assert "kernels" in way and "kernels" not in plain_way
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    assert relative_error(logits, plain_logits) < 1e-4
    for name, shape in WIDE.tensors.items():
        key = f"momentum/{name}" if len(shape) > 1 else name
        assert relative_error(state[key], plain[key]) < 1e-3, name


def test_fused_bfloat16_is_as_near_to_float32_as_pytorchs_own():
    def gradient(dtype, fused):
        engine = make_engine("torch", WIDE, dtype=dtype, fused=fused, optimizer="sgd", mom=0, wd=0)
        engine.train_step(*random_batch(0), lr=1)
        state = engine.state(f"momentum/{name}" for name in WIDE.parameters)
        return np.concatenate([value.ravel() for value in state.values()])

    expected = gradient("float32", False)
    ours, stock = (relative_error(gradient("bfloat16", fused), expected) for fused in (True, False))
    assert ours < 1.1 * stock
