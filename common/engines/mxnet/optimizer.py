"""LARS, SGD and AdamW on MXNet's multi-tensor kernels, with fp32 masters."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...config import UpdateSettings
from ...resnet import Shapes, is_matrix
from .. import update_rule

_TENSORS_A_KERNEL = 45  # the kernels' argument structs hold 50 to 60

Arrays = dict[str, NDArray]


def flat_views(shapes: Shapes, like: NDArray, dtype: Any = np.float32) -> tuple[NDArray, Arrays]:
    """One zeroed buffer, and a view into it for each shape."""
    ends = list(itertools.accumulate(math.prod(shape) for shape in shapes.values()))
    flat = nd.zeros(ends[-1], like.context, dtype)
    spans = zip(shapes.items(), [0, *ends], ends, strict=False)
    return flat, {name: flat[start:end].reshape(shape) for (name, shape), start, end in spans}


def keep_if(flag: NDArray, target: NDArray, otherwise: NDArray) -> None:
    """Overwrite `target` unless the device-side flag is set. Multiplying would keep a NaN."""
    row = target.reshape(1, -1)
    nd.where(flag, row, otherwise.reshape(1, -1), out=row)


class FiniteGradients:
    """Copies of the gradients, zeroed after an overflow, in two operations for each type.

    The gradients cannot share a buffer themselves, as MXNet would then reduce none before the last.
    """

    def __init__(self, gradients: Arrays) -> None:
        self._copies: Arrays = {}
        self._buffers = []
        for dtype in (np.float16, np.float32):
            members = {name: each for name, each in gradients.items() if each.dtype == dtype}
            shapes = {name: each.shape for name, each in members.items()}
            flat, views = flat_views(shapes, next(iter(members.values())), dtype)
            sources = [each.reshape(-1) for each in members.values()]
            self._buffers.append((sources, flat, flat.zeros_like()))
            self._copies |= views

    def gather(self, is_finite: NDArray) -> Arrays:
        for sources, flat, zeros in self._buffers:
            nd.concat(*sources, dim=0, out=flat)
            keep_if(is_finite, flat, zeros)
        return self._copies


class Optimizer:
    """Updates `weights` in place from `gradients`. fp16 weights turn on loss scaling."""

    def __init__(self, settings: UpdateSettings, weights: Arrays, gradients: Arrays) -> None:
        self._settings, self._weights, self._gradients = settings, weights, gradients
        self._names = sorted(weights, key=self._kernel_kind)
        like = weights[self._names[0]]
        self._context = like.context
        self.scaled = any(weight.dtype == np.float16 for weight in weights.values())
        self.masters = {name: w.astype("float32", copy=False) for name, w in weights.items()}
        shapes = {name: weights[name].shape for name in self._names}
        self._flat, self.slots = {}, {}
        for slot in update_rule.slot_names(settings):
            self._flat[slot], self.slots[slot] = flat_views(shapes, like)
        counters = update_rule.initial_counters(self.scaled)
        self.counters = {name: self._array([value]) for name, value in counters.items()}
        self._decays = [update_rule.weight_decay(settings, *item) for item in shapes.items()]
        self._device_decays = self._array(self._decays)
        self._trusted = self._array([is_matrix(shape) for shape in shapes.values()])
        self._zero, self._one = self._array([0]), self._array([1])
        self._ones = self._array([1] * len(shapes))
        if self.scaled:
            self._finite = FiniteGradients(gradients)
        self._spans = list(self._kernel_spans())

    def step(self, lr: float) -> NDArray:
        """Queue an update. Returns a device-side flag: 1 if applied, 0 if it overflowed."""
        squares = self._sums_of_squares(self._gradients)
        applied = self._one
        if self.scaled:
            applied = squares.sum() < math.inf
            keep_if(applied, squares, self._ones)
        scale = self.counters["loss_scale"]
        factor = update_rule.gradient_factor(self._settings, squares.sum().sqrt(), scale)
        if self._settings.optimizer == "adamw":
            self._adamw(lr, factor * applied)
        else:
            self._momentum_step(lr, squares, factor, applied)
        update_rule.count_step(self.counters, applied, lr, self.scaled)
        return applied

    def _momentum_step(
        self, lr: float, squares: NDArray, factor: NDArray, applied: NDArray
    ) -> None:
        rates = self._ones * lr
        if self._settings.optimizer == "lars":
            # A norm of zero makes multi_lars leave the rate alone.
            weight_squares = self._sums_of_squares(self.masters) * self._trusted
            rates = nd.multi_lars(
                rates,
                weight_squares,
                squares * factor * factor,
                self._device_decays,
                eta=self._settings.lars_eta,
                eps=0,
            )
        # The kernels compute rate * (g + decay * w), so the gradient's factor folds into both.
        rates, decays = rates * factor * applied, self._device_decays / factor
        # They take the momentum from the host, which does not know if a step was skipped. So it
        # is applied here, and a skipped step runs with zero momentum, rate and gradient.
        history = self._flat["momentum"]
        before = history.copy() if self.scaled else None
        history *= applied * update_rule.momentum(self._settings, lr, self.counters["previous_lr"])
        gradients = self._finite.gather(applied) if self.scaled else self._gradients
        for span, half in self._spans:
            names = self._names[span]
            columns = [self._weights, gradients, self.slots["momentum"]]
            kernel = nd.preloaded_multi_sgd_mom_update
            if half:
                columns, kernel = [*columns, self.masters], nd.preloaded_multi_mp_sgd_mom_update
            kernel(
                *(column[name] for name in names for column in columns),
                rates[span],
                decays[span],
                momentum=1,
                num_weights=len(names),
                out=[self._weights[name] for name in names],
            )
        if self.scaled:
            keep_if(applied, history, before)

    def _adamw(self, lr: float, factor: NDArray) -> None:
        """These kernels do nothing when the factor is 0. They read it on the host in any case."""
        settings = self._settings
        step = float(self.counters["applied_steps"].asscalar()) + 1
        root = math.sqrt(1 - settings.adam_beta2**step)
        for span, half in self._spans:
            names = self._names[span]
            columns = [self._weights, self._gradients, self.slots["mean"], self.slots["variance"]]
            kernel = nd.contrib.multi_adamw_update
            if half:
                columns, kernel = [*columns, self.masters], nd.contrib.multi_mp_adamw_update
            kernel(
                *([column[name] for name in names] for column in columns),
                factor,
                lrs=[root / (1 - settings.mom**step)] * len(names),
                wds=self._decays[span],
                etas=[lr] * len(names),
                beta1=settings.mom,
                beta2=settings.adam_beta2,
                epsilon=settings.adam_epsilon * root,
                out=[self._weights[name] for name in names],
            )

    def _sums_of_squares(self, arrays: Arrays) -> NDArray:
        if self._context.device_type == "cpu":
            # The CPU's multi_sum_sq adds one by one: 0.2% off and 6 times slower than BLAS.
            rows = (arrays[name].astype("float32", copy=False).reshape(-1) for name in self._names)
            sums = [nd.dot(row, row) for row in rows]
        else:
            groups = ([arrays[n] for n in self._names[span]] for span, _ in self._spans)
            sums = [nd.multi_sum_sq(*group, num_arrays=len(group)) for group in groups]
        return nd.concat(*sums, dim=0)

    def _kernel_kind(self, name: str) -> tuple[bool, int]:
        """A kernel takes one type. On the CPU each tensor costs as much as the largest."""
        weight = self._weights[name]
        return weight.dtype == np.float16, weight.size if weight.context.device_type == "cpu" else 0

    def _kernel_spans(self) -> Iterator[tuple[slice, bool]]:
        start = 0
        for (half, _), members in itertools.groupby(self._names, self._kernel_kind):
            end = start + len(list(members))
            for first in range(start, end, _TENSORS_A_KERNEL):
                yield slice(first, min(first + _TENSORS_A_KERNEL, end)), half
            start = end

    def _array(self, values: list[float]) -> NDArray:
        return nd.array(values, self._context)
