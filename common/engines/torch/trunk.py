"""The trunk takes pixels to pooled features, and their gradient back to its weights."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..protocol import Job
from .model import ResNet
from .optimizer import Gradients

_MOST_VARIANTS = 64


class Trunk(Protocol):
    description: str

    def forward(self, images: Tensor, training: bool) -> Tensor: ...

    def backward(self, gradient: Tensor, sums: Gradients, late_done: Callable[[], None]) -> None:
        """`late_done` is called once the late blocks' gradients are in `sums`."""


def choose_trunk(job: Job, model: ResNet) -> Trunk:
    if job.uses_kernels and job.placement.gpu is not None:
        from .gpu_kernels.trunk import GpuTrunk

        return GpuTrunk(model)
    if job.uses_kernels:
        from .kernel_trunk import KernelTrunk

        return KernelTrunk(model, job.placement.threads)
    if not job.placement.compile:
        return PlainTrunk(model)
    from .inductor_cache import guard_inductor_cache

    guard_inductor_cache()
    # Each image size, depth and mode is a variant, and passing the limit is fatal under fullgraph.
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    # The collectives of a BN group are left outside the compiled graphs.
    return PlainTrunk(
        model, partial(torch.compile, dynamic=False, fullgraph=model.norm_group is None)
    )


class PlainTrunk:
    """Autograd, in two halves: a compiled backward pass gives no gradient until it has them all."""

    def __init__(
        self, model: ResNet, compile: Callable[..., Callable[..., Tensor]] | None = None
    ) -> None:
        self.description = "compiled" if compile else "eager"
        self._model = model
        self._early, self._late = (compile(f) if compile else f for f in (model.early, model.late))
        late = model.network.late_parameters
        weights = {n: w for n, w in model.named_parameters() if not n.startswith("fc.")}
        self._late_weights = {name: w for name, w in weights.items() if name in late}
        self._early_weights = {name: w for name, w in weights.items() if name not in late}
        self._saved: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, images: Tensor, training: bool) -> Tensor:
        if self._model.training != training:
            self._model.train(training)
        with torch.set_grad_enabled(training):
            middle = self._early(images)
            cut = middle.detach().requires_grad_(training)
            features = self._late(cut)
        self._saved = [(middle, cut, features)] * training
        return features.detach()

    def backward(self, gradient: Tensor, sums: Gradients, late_done: Callable[[], None]) -> None:
        middle, cut, features = self._saved.pop()
        gradient = sums.differentiate(features, gradient, self._late_weights, cut)
        late_done()
        sums.differentiate(middle, gradient, self._early_weights)
