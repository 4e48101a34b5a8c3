"""Binds the symbol and runs it. Calls only queue work, so the host stays a step ahead."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...errors import InputError
from ...resnet import PIXEL_MEAN, PIXEL_STD, State, is_matrix
from ..protocol import Images, Job, Placement, Totals, shape_of
from .allreduce import GradientAverager
from .busy_clock import BusyClock
from .inlet import Inlet
from .optimizer import Arrays, Optimizer, flat_views, keep_if
from .symbol import Builder


def check_device(placement: Placement) -> None:
    if placement.gpu is not None and not mx.runtime.Features().is_enabled("CUDNN"):
        raise InputError("this MXNet was built without cuDNN; use --engine torch or --device cpu")


def start(job: Job) -> "MxnetEngine":
    return MxnetEngine(job)


class MxnetEngine:
    def __init__(self, job: Job) -> None:
        placement, network = job.placement, job.network
        on_gpu = placement.gpu is not None
        context = mx.gpu(placement.gpu) if on_gpu else mx.cpu()
        if on_gpu:  # NVIDIA's settings: fewer and larger pushes to MXNet's scheduler
            os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_FWD", "999")
            os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_BWD", "25")
        builder = Builder(network, placement.dtype, on_gpu)
        self._weights = {
            name: nd.zeros(shape, context, placement.dtype if is_matrix(shape) else "float32")
            for name, shape in network.parameters.items()
        }
        self._context, self._labels = context, nd.zeros(job.batch_size, context)
        self._inlet = cache(partial(Inlet, labels=self._labels))
        self._all_statistics, statistics = flat_views(network.statistics, self._labels)
        self._totals, self._step_sums = nd.zeros(3, context), nd.zeros(2, context)
        self._statistics_before: NDArray | None = None
        self._forward_seconds = 0.0
        self._busy, self._first_weight = BusyClock(), f"{network.stem.conv}.weight"
        self._state = self._weights | statistics
        arguments = self._weights | {
            "pixel_mean": nd.array([[[PIXEL_MEAN]]], context),
            "pixel_std": nd.array([[[PIXEL_STD]]], context),
        }
        self._averager = None
        self._trainers: dict[tuple[int, ...], mx.executor.Executor] = {}
        if job.update:
            self._gradients = gradients = {n: w.zeros_like() for n, w in self._weights.items()}
            self._optimizer = Optimizer(job.update, self._weights, gradients)
            self._state |= self._optimizer_state()
            extra = {"labels": self._labels, "loss_scale": self._optimizer.counters["loss_scale"]}
            loss = builder.loss(job.update, job.batch_size)
            self._accumulates = job.update.accumulate > 1
            request = "add" if self._accumulates else "write"
            self._bind_trainer = lambda images, shared: loss.bind(
                context,
                arguments | extra | {"images": images},
                gradients,
                request,
                statistics,
                None,
                shared,
            )
            if job.cluster.size > 1:
                self._averager = GradientAverager(list(gradients.values()), job.cluster, on_gpu)
        self._bind_predictor = lambda images: builder.logits().bind(
            context, arguments | {"images": images}, aux_states=statistics
        )
        self._predictor: mx.executor.Executor | None = None
        precision = placement.dtype
        if builder.compute_dtype != precision:
            precision += f" weights with {builder.compute_dtype} arithmetic"
        self.description = f"MXNet {mx.__version__}, {precision}, the ResNet-50 symbol"
        if self._averager:
            self.description += ", Horovod"

    def train_step(self, images: Images, labels: np.ndarray, lr: float | None) -> None:
        self._state_changed()
        started = time.perf_counter()
        trainer = self._trainer(self._feed(images, labels))
        if self._optimizer.scaled and self._statistics_before is None:
            self._statistics_before = self._all_statistics.copy()
        _, loss = trainer.forward(is_train=True)
        if not self._forward_seconds:
            loss.wait_to_read()
            self._forward_seconds = time.perf_counter() - started
        trainer.backward()
        self._step_sums += nd.concat(loss, (self._labels >= 0).sum(), dim=0)
        if lr is not None:
            self._update(lr)
        # The first layer's gradient, and then its weight, are the last to be written.
        last = self._gradients if lr is None else self._weights
        self._busy.watch(started, last[self._first_weight].sum())

    def _feed(self, images: Images, labels: np.ndarray | None = None) -> NDArray:
        return self._inlet(shape_of(images)).feed(images, labels)

    def _trainer(self, images: NDArray) -> mx.executor.Executor:
        """One for each image size. They share the memory of the first."""
        if images.shape not in self._trainers:
            first = next(iter(self._trainers.values()), None)
            self._trainers[images.shape] = self._bind_trainer(images, first)
        return self._trainers[images.shape]

    def _update(self, lr: float) -> None:
        if self._averager:
            self._averager.queue()
        applied = self._optimizer.step(lr)
        if self._statistics_before is not None:
            keep_if(applied, self._all_statistics, self._statistics_before)
            keep_if(applied, self._step_sums, self._step_sums.zeros_like())
            self._statistics_before = None
        self._totals += nd.concat(self._step_sums, 1 - applied, dim=0)
        self._step_sums[:] = 0
        if self._accumulates:
            nd.reset_arrays(*self._gradients.values(), num_arrays=len(self._gradients))

    def take_totals(self) -> Totals:
        busy = self._busy.take_seconds()
        nd.waitall()
        loss, samples, skipped = self._totals.asnumpy()
        totals = Totals(float(loss), int(samples), int(skipped), self._forward_seconds, busy)
        self._totals[:], self._forward_seconds = 0, 0.0
        return totals

    def logits(self, images: Images) -> np.ndarray:
        pixels = self._feed(images)
        self._predictor = self._predictor or self._bind_predictor(pixels)
        logits: np.ndarray = self._predictor.forward(is_train=False)[0].asnumpy()
        return logits

    def state(self, names: Collection[str] | None = None) -> State:
        return {
            name: self._state[name].asnumpy().astype(np.float32, copy=False)
            for name in (self._state if names is None else names)
        }

    def load_state(self, state: State) -> None:
        for name, value in state.items():
            self._state[name][:] = value
            if self._weights.get(name, self._state[name]) is not self._state[name]:
                self._weights[name][:] = value
        self._state_changed()

    def reduce_gradients(self) -> int:
        assert self._averager
        self._averager.queue()
        return self._averager.bytes

    @contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        mx.profiler.set_config(
            filename=str(path), profile_all=True, profile_api=False, profile_memory=False
        )
        mx.profiler.set_state("run")
        yield
        mx.profiler.dump()

    def _state_changed(self) -> None:
        """MKL-DNN's predictor keeps folded copies of the weights, and misses changes to them."""
        if self._context.device_type == "cpu":
            self._predictor = None

    def _optimizer_state(self) -> Arrays:
        slots = self._optimizer.slots.items()
        buffers = {f"{slot}/{name}": view for slot, views in slots for name, view in views.items()}
        return self._optimizer.masters | buffers | self._optimizer.counters
