"""The trunk takes pixels to pooled features, and their gradient back to its weights.

Every trunk runs its backward pass in two parts, so that the allreduce overlaps with it:

    part    blocks                    weights   work
    late    stages 4 and 3            94%       half    then `late_done` starts their allreduce,
    early   stages 2 and 1, the stem  6%        half    which travels meanwhile

This is the bucketing of PyTorch's DDP (Li et al., 2020, arXiv 2006.15704), with one cut in place of
hooks, since neither a compiled nor a hand-written backward pass calls any.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..protocol import EngineConfig
from .buffers import Gradients
from .model import ResNet

_MOST_VARIANTS = 64


class Trunk(Protocol):
    description: str

    def forward(self, images: Tensor, training: bool) -> Tensor: ...

    def backward(self, gradient: Tensor, grads: Gradients, late_done: Callable[[], None]) -> None:
        """From the features' gradient. Calls `late_done` once the late blocks' are in `grads`."""

    def discard(self) -> None:
        """Frees what the forward pass kept, when no backward pass follows."""


def choose_trunk(config: EngineConfig, model: ResNet) -> Trunk:
    if config.uses_kernels and config.placement.gpu is not None:
        from .gpu_kernels.trunk import GpuTrunk

        return GpuTrunk(model)
    if config.uses_kernels:
        from .cpu_kernels.trunk import CpuTrunk

        return CpuTrunk(model, config.placement.threads)
    if not config.placement.compile:
        return PlainTrunk(model)

    from .inductor_cache import guard_inductor_cache

    guard_inductor_cache()
    # Each image size, depth and mode is a variant, and passing the limit is fatal under fullgraph.
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    # The collectives of a BN group are left outside the compiled graphs.
    return PlainTrunk(
        model, partial(torch.compile, dynamic=False, fullgraph=model.bn_group is None)
    )


class _Saved(NamedTuple):
    early_output: Tensor
    late_input: Tensor  # the same values, as a leaf of the late part's own graph
    features: Tensor


class PlainTrunk:
    """Autograd, with a graph for each part."""

    def __init__(
        self, model: ResNet, compile: Callable[..., Callable[..., Tensor]] | None = None
    ) -> None:
        self.description = "compiled" if compile else "eager"
        self._model = model
        self._early = compile(model.early) if compile else model.early
        self._late = compile(model.late) if compile else model.late

        late = model.network.late_parameters
        weights = {n: w for n, w in model.named_parameters() if not n.startswith("fc.")}
        self._late_weights = {name: w for name, w in weights.items() if name in late}
        self._early_weights = {name: w for name, w in weights.items() if name not in late}
        self._saved: _Saved | None = None

    def forward(self, images: Tensor, training: bool) -> Tensor:
        if self._model.training != training:
            self._model.train(training)
        with torch.set_grad_enabled(training):
            early_output = self._early(images)
            late_input = early_output.detach().requires_grad_(training)
            features = self._late(late_input)
        self._saved = _Saved(early_output, late_input, features) if training else None
        return features.detach()

    def backward(self, gradient: Tensor, grads: Gradients, late_done: Callable[[], None]) -> None:
        assert self._saved
        early_output, late_input, features = self._saved
        self._saved = None

        (gradient,) = grads.backpropagate(features, gradient, self._late_weights, late_input)
        late_done()
        grads.backpropagate(early_output, gradient, self._early_weights)

    def discard(self) -> None:
        self._saved = None
