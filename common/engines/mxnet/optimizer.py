"""LARS, SGD and AdamW on MXNet's multi-tensor kernels. update_rule.py has the formulas."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...model.resnet import is_matrix
from ...settings.schema import UpdateSettings
from .. import update_rule
from .arrays import Arrays, flat_views, keep_if

_TENSORS_A_KERNEL = 45  # the kernels' argument structs hold 50 to 60


class FiniteGradients:
    """Copies of the gradients, zeroed after an overflow, in two operations for each type.

    The gradients cannot share a buffer themselves, as MXNet would then reduce none before the last.
    """

    def __init__(self, grads: Arrays) -> None:
        self._copies: Arrays = {}
        self._buffers = []
        for dtype in (np.float16, np.float32):
            members = {name: each for name, each in grads.items() if each.dtype == dtype}
            shapes = {name: each.shape for name, each in members.items()}
            flat, views = flat_views(shapes, next(iter(members.values())).context, dtype)
            sources = [each.reshape(-1) for each in members.values()]
            self._buffers.append((sources, flat, flat.zeros_like()))
            self._copies |= views

    def gather(self, is_finite: NDArray) -> Arrays:
        for sources, flat, zeros in self._buffers:
            nd.concat(*sources, dim=0, out=flat)
            keep_if(is_finite, flat, zeros)
        return self._copies


class Optimizer:
    """Updates `weights` in place from `grads`. fp16 weights turn on loss scaling."""

    def __init__(self, settings: UpdateSettings, weights: Arrays, grads: Arrays) -> None:
        self._settings = settings
        self._weights = weights
        self._grads = grads
        self._context = next(iter(weights.values())).context
        self.scales_loss = any(weight.dtype == np.float16 for weight in weights.values())
        if self.scales_loss:
            self._finite = FiniteGradients(grads)

        # Every array with an entry for each tensor is in this order.
        self._names = sorted(weights, key=self._kernel_kind)
        self._spans = list(self._kernel_spans())
        shapes = {name: weights[name].shape for name in self._names}

        self.masters = {name: w.astype("float32", copy=False) for name, w in weights.items()}
        self._flat_slots: Arrays = {}
        self.slots: dict[str, Arrays] = {}
        for slot in update_rule.slot_names(settings):
            self._flat_slots[slot], self.slots[slot] = flat_views(shapes, self._context)
        counters = update_rule.initial_counters(self.scales_loss)
        self.counters = {name: self._array([value]) for name, value in counters.items()}

        self._decays = [update_rule.weight_decay(settings, n, shape) for n, shape in shapes.items()]
        self._device_decays = self._array(self._decays)
        self._trusted = self._array([is_matrix(shape) for shape in shapes.values()])
        self._one = self._array([1])
        self._ones = self._array([1] * len(shapes))

    @property
    def state(self) -> Arrays:
        return update_rule.named_state(self.masters, self.slots, self.counters)

    def step(self, lr: float) -> NDArray:
        """Queues an update. Returns a flag on the device: 1, or 0 if the step overflowed."""
        squares = self._sums_of_squares(self._grads)
        is_finite = self._one
        if self.scales_loss:
            is_finite = squares.sum() < math.inf
            keep_if(is_finite, squares, self._ones)
        loss_scale = self.counters["loss_scale"]
        factor = update_rule.gradient_factor(self._settings, squares.sum().sqrt(), loss_scale)

        if self._settings.optimizer == "adamw":
            self._adamw(lr, factor * is_finite)
        else:
            self._momentum_step(lr, squares, factor, is_finite)

        update_rule.count_step(self.counters, is_finite, lr)
        if self.scales_loss:
            update_rule.update_loss_scale(self.counters, is_finite)
        return is_finite

    def _momentum_step(
        self, lr: float, squares: NDArray, factor: NDArray, is_finite: NDArray
    ) -> None:
        lrs = self._ones * lr
        if self._settings.optimizer == "lars":
            # A norm of zero makes multi_lars leave the rate alone.
            weight_squares = self._sums_of_squares(self.masters) * self._trusted
            lrs = nd.multi_lars(
                lrs,
                weight_squares,
                squares * factor * factor,
                self._device_decays,
                eta=self._settings.lars_eta,
                eps=0,
            )

        # The kernels compute lr * (G + decay * w), so the gradient's factor folds into both.
        lrs = lrs * factor * is_finite
        decays = self._device_decays / factor

        # They take the momentum from the host, which does not know if a step was skipped. So it
        # is applied here, and a skipped step runs with zero momentum, rate and gradient.
        velocity = self._flat_slots["momentum"]
        before = velocity.copy() if self.scales_loss else None
        velocity *= is_finite * update_rule.momentum(
            self._settings, lr, self.counters["previous_lr"]
        )
        grads = self._finite.gather(is_finite) if self.scales_loss else self._grads

        for span, is_fp16 in self._spans:
            names = self._names[span]
            columns = [self._weights, grads, self.slots["momentum"]]
            kernel = nd.preloaded_multi_sgd_mom_update
            if is_fp16:
                columns.append(self.masters)
                kernel = nd.preloaded_multi_mp_sgd_mom_update
            kernel(
                *(column[name] for name in names for column in columns),
                lrs[span],
                decays[span],
                momentum=1,
                num_weights=len(names),
                out=[self._weights[name] for name in names],
            )
        if self.scales_loss:
            keep_if(is_finite, velocity, before)

    def _adamw(self, lr: float, factor: NDArray) -> None:
        """These kernels do nothing when the factor is 0. They read it on the host in any case."""
        settings = self._settings
        step = float(self.counters["applied_steps"].asscalar()) + 1
        # They leave out Adam's bias corrections, which fold into the rate and into epsilon.
        root = math.sqrt(1 - settings.adam_beta2**step)

        for span, is_fp16 in self._spans:
            names = self._names[span]
            columns = [self._weights, self._grads, self.slots["mean"], self.slots["variance"]]
            kernel = nd.contrib.multi_adamw_update
            if is_fp16:
                columns.append(self.masters)
                kernel = nd.contrib.multi_mp_adamw_update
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
        size = weight.size if weight.context.device_type == "cpu" else 0
        return weight.dtype == np.float16, size

    def _kernel_spans(self) -> Iterator[tuple[slice, bool]]:
        start = 0
        for (is_fp16, _), members in itertools.groupby(self._names, self._kernel_kind):
            end = start + len(list(members))
            for first in range(start, end, _TENSORS_A_KERNEL):
                yield slice(first, min(first + _TENSORS_A_KERNEL, end)), is_fp16
            start = end

    def _array(self, values: list[float]) -> NDArray:
        return nd.array(values, self._context)
