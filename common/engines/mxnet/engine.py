"""Binds the symbol and runs it. Calls only queue work, so the host stays a step ahead."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...distributed.cluster import Cluster
from ...errors import InputError
from ...model.resnet import State
from ..protocol import BenchEngine, EngineConfig, Images, Placement, Totals, shape_of
from .device import MxnetDevice
from .model import Model
from .staging import StagingBuffers
from .step import Step
from .symbol import SymbolBuilder


def check_device(placement: Placement) -> None:
    if placement.gpu is not None and not mx.runtime.Features().is_enabled("CUDNN"):
        raise InputError("this MXNet was built without cuDNN; use --engine torch or --device cpu")


def open_device(placement: Placement, cluster: Cluster) -> MxnetDevice:
    return MxnetDevice(placement, cluster)


def start(config: EngineConfig) -> "MxnetEngine":
    return MxnetEngine(config)


class MxnetEngine(BenchEngine):
    def __init__(self, config: EngineConfig) -> None:
        placement = config.placement
        network = config.network
        self._cluster = config.cluster
        on_gpu = placement.gpu is not None
        self._context = mx.gpu(placement.gpu) if on_gpu else mx.cpu()
        if on_gpu:  # NVIDIA's settings: fewer and larger pushes to MXNet's scheduler
            os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_FWD", "999")
            os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_BWD", "25")
            os.environ["MXNET_ENFORCE_DETERMINISM"] = str(int(not config.autotunes))

        freezes_bn = config.update is not None and config.update.dense_only
        self._builder = SymbolBuilder(network, placement.dtype, on_gpu, freezes_bn)
        self._model = Model.allocate(network, placement.dtype, self._context)
        self._labels = nd.zeros(config.batch_size, self._context)
        self._staging: dict[tuple[int, ...], StagingBuffers] = {}
        self._predictor: mx.executor.Executor | None = None

        self._state = self._model.weights | self._model.bn_stats
        self._step = None
        if config.update:
            self._step = Step(config, self._builder, self._model, self._labels)
            self._state |= self._step.optimizer.state
        self.description = self._describe()

    def accumulate(self, images: Images, labels: np.ndarray) -> None:
        assert self._step
        self._state_changed()
        started = time.perf_counter()
        self._step.accumulate(self._feed(images, labels), started)

    def train_step(self, images: Images, labels: np.ndarray, lr: float) -> None:
        assert self._step
        self._state_changed()
        started = time.perf_counter()
        self._step.train(self._feed(images, labels), lr, started)

    def update_bn_stats(self, images: Images) -> None:
        assert self._step
        self._state_changed()
        self._step.update_bn_stats(self._feed(images))

    def average_bn_stats(self) -> None:
        if self._cluster.size > 1:
            nd.waitall()  # see `state`
            flat = self._model.flat_bn_stats
            flat[:] = self._cluster.allreduce_mean(flat.asnumpy())
            self._state_changed()

    def queue_totals(self) -> Callable[[], Totals]:
        if self._step:
            return self._step.queue_totals()
        return lambda: Totals(0.0, samples=0, skipped_steps=0, forward_seconds=0, busy_seconds=0)

    def take_totals(self) -> Totals:
        nd.waitall()
        return self.queue_totals()()

    def queue_logits(self, images: Images) -> Callable[[], np.ndarray]:
        pixels = self._feed(images)
        if self._predictor is None:
            self._predictor = self._builder.logits().bind(
                self._context, self._model.arguments(pixels), aux_states=self._model.bn_stats
            )
        return self._predictor.forward(is_train=False)[0].copyto(mx.cpu()).asnumpy

    def state(self, names: Collection[str] | None = None) -> State:
        nd.waitall()  # BN's backward pass writes the statistics, unknown to MXNet's scheduler
        return {
            name: self._state[name].asnumpy().astype(np.float32, copy=False)
            for name in (self._state if names is None else names)
        }

    def load_state(self, state: State) -> None:
        for name, value in state.items():
            self._state[name][:] = value
            weight = self._model.weights.get(name)
            if weight is not None and weight is not self._state[name]:  # it has an fp32 master
                weight[:] = value
        self._state_changed()

    def reduce_gradients(self) -> int:
        assert self._step and self._step.averager
        self._step.averager.queue()
        return self._step.averager.bytes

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

    def _feed(self, images: Images, labels: np.ndarray | None = None) -> NDArray:
        shape = shape_of(images)
        if shape not in self._staging:
            self._staging[shape] = StagingBuffers(shape, self._labels)
        return self._staging[shape].feed(images, labels)

    def _describe(self) -> str:
        precision = self._builder.dtype
        if self._builder.compute_dtype != precision:
            precision += f" weights with {self._builder.compute_dtype} arithmetic"
        allreduce = ", Horovod" if self._step and self._step.averager else ""
        return f"MXNet {mx.__version__}, {precision}, the ResNet-50 symbol{allreduce}"
