"""Binds the symbol and runs it. Calls only queue work, so the host stays a step ahead."""

import ctypes
import time
from collections import deque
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
        builder = Builder(network, placement.dtype, on_gpu, placement.threads * job.uses_kernels)
        self._channels_last = {
            n for n, s in network.parameters.items() if builder.is_channels_last(s)
        }
        self._weights = {
            name: nd.zeros(self._stored_shape(name, shape), context, placement.dtype)
            if is_matrix(shape)
            else nd.zeros(shape, context)
            for name, shape in network.parameters.items()
        }
        self._context, self._labels = context, nd.zeros(job.batch_size, context)
        self._inlet = cache(partial(_Inlet, labels=self._labels))
        self._all_statistics, statistics = flat_views(network.statistics, self._labels)
        self._totals, self._step_sums = nd.zeros(3, context), nd.zeros(2, context)
        self._statistics_before: NDArray | None = None
        self._forward_seconds = 0.0
        self._state = self._weights | statistics
        arguments = self._weights | {
            "pixel_mean": nd.array([[[PIXEL_MEAN]]], context),
            "pixel_std": nd.array([[[PIXEL_STD]]], context),
        }
        self._averager = None
        self._trainers: dict[tuple[int, ...], mx.executor.Executor] = {}
        if job.update:
            gradients = {name: weight.zeros_like() for name, weight in self._weights.items()}
            self._optimizer = Optimizer(job.update, self._weights, gradients)
            self._state |= self._optimizer_state()
            extra = {"labels": self._labels, "loss_scale": self._optimizer.counters["loss_scale"]}
            loss = builder.loss(job.update.label_smoothing, job.batch_size * job.update.accumulate)
            self._accumulated = list(gradients.values()) if job.update.accumulate > 1 else []
            request = "add" if self._accumulated else "write"
            self._bind_trainer = lambda images, shared: loss.bind(
                context,
                arguments | extra | {"images": images},
                gradients,
                request,
                statistics,
                shared_exec=shared,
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
        self.description = ", ".join(
            [f"MXNet {mx.__version__}", precision, builder.layout]
            + (["rn50's 3x3 kernels"] if job.uses_kernels else [])
            + (["Horovod"] if self._averager else [])
        )

    def train_step(self, images: Images, labels: np.ndarray, lr: float | None) -> None:
        self._state_changed()
        started = time.perf_counter()
        trainer = self._trainer(self._inlet(shape_of(images)).feed(images, labels))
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
        if self._accumulated:
            nd.reset_arrays(*self._accumulated, num_arrays=len(self._accumulated))

    def take_totals(self) -> Totals:
        nd.waitall()
        loss, samples, skipped = self._totals.asnumpy()
        totals = Totals(float(loss), int(samples), int(skipped), self._forward_seconds)
        self._totals[:], self._forward_seconds = 0, 0.0
        return totals

    def logits(self, images: Images) -> np.ndarray:
        pixels = self._inlet(shape_of(images)).feed(images)
        self._predictor = self._predictor or self._bind_predictor(pixels)
        logits: np.ndarray = self._predictor.forward(is_train=False)[0].asnumpy()
        return logits

    def state(self, names: Collection[str] | None = None) -> State:
        state = {}
        for name in self._state if names is None else names:
            value = self._state[name].asnumpy().astype(np.float32, copy=False)
            if name.rpartition("/")[2] in self._channels_last:
                value = np.ascontiguousarray(value.transpose(0, 3, 1, 2))
            state[name] = value
        return state

    def load_state(self, state: State) -> None:
        for name, value in state.items():
            if name.rpartition("/")[2] in self._channels_last:
                value = value.transpose(0, 2, 3, 1)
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

    def _stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], *shape[2:], shape[1]) if name in self._channels_last else shape


class _Inlet:
    """The device memory that batches of one image size pass through."""

    def __init__(self, shape: tuple[int, ...], labels: NDArray) -> None:
        self._images, self._labels = nd.zeros(shape, labels.context, "uint8"), labels
        # Filling a buffer waits for its last reader, so two take turns.
        self._staging = deque((self._images.copy(), labels.copy()) for _ in range(2))

    def feed(self, images: Images, labels: np.ndarray | None = None) -> NDArray:
        self._staging.rotate()
        staged_images, staged_labels = self._staging[0]
        if isinstance(images, np.ndarray):
            staged_images[:] = images
        else:
            images.copy_to_external(_writable_address(staged_images))
        staged_images.copyto(self._images)
        if labels is not None:
            staged_labels[:] = labels
            staged_labels.copyto(self._labels)
        return self._images


def _writable_address(array: NDArray) -> ctypes.c_void_p:
    """MXNet's Python side offers neither the wait nor the address."""
    address = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(array.handle))
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address
