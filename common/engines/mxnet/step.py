"""One training step: the symbol forward and backward, Horovod's allreduce, then the optimizer."""

from collections.abc import Callable
from concurrent.futures import Future

import mxnet as mx
from mxnet import nd
from mxnet.ndarray import NDArray

from ...model.resnet import DENSE
from ..protocol import EngineConfig, Totals
from .allreduce import GradientAverager
from .arrays import keep_if
from .busy_clock import BusyClock
from .model import Model
from .optimizer import Optimizer
from .symbol import SymbolBuilder


class Step:
    def __init__(
        self, config: EngineConfig, builder: SymbolBuilder, model: Model, labels: NDArray
    ) -> None:
        assert config.update
        self._model = model
        self._labels = labels
        self._loss = builder.loss(config.update, config.batch_size)
        self._executors: dict[tuple[int, ...], mx.executor.Executor] = {}

        self._accumulates = config.update.accumulate > 1
        self._grads = {name: weight.zeros_like() for name, weight in model.weights.items()}
        # The backward pass reaches only as far as these. Any other gradient stays zero.
        trained = DENSE if config.update.dense_only else self._grads
        self._wanted_grads = {name: self._grads[name] for name in trained}
        self.optimizer = Optimizer(config.update, model.weights, self._grads)
        self.averager = None
        if config.cluster.size > 1:
            grads = list(self._grads.values())
            self.averager = GradientAverager(grads, config.cluster, config.placement)

        self._pending = nd.zeros(2, labels.context)  # this step's loss and samples
        self._totals = nd.zeros(3, labels.context)  # loss, samples, skipped steps
        self._bn_stats_before: NDArray | None = None  # what a step that overflows goes back to

        self._forward_timing: Future[float] | None = None
        self._busy = BusyClock()
        # Its gradient, and then its weight, are the last to be written.
        self._stem = f"{config.network.stem.conv}.weight"

    def accumulate(self, images: NDArray, started: float) -> None:
        self._forward_backward(images, started)
        self._busy.watch(started, self._grads[self._stem].sum())

    def train(self, images: NDArray, lr: float, started: float) -> None:
        self._forward_backward(images, started)
        if self.averager:
            self.averager.queue()
        self._update(lr)
        self._busy.watch(started, self._model.weights[self._stem].sum())

    def update_bn_stats(self, images: NDArray) -> None:
        executor = self._executor(images)
        executor.forward(is_train=True)
        executor.backward()  # on a CPU, this is what moves them
        self._clear_accumulated()

    def queue_totals(self) -> Callable[[], Totals]:
        sums = self._totals.copyto(mx.cpu())
        pending_busy = self._busy.queue_seconds()
        forward = self._forward_timing
        self._totals[:] = 0
        self._forward_timing = None

        def totals() -> Totals:
            loss, samples, skipped = sums.asnumpy().tolist()
            forward_seconds = forward.result() if forward else 0.0
            return Totals(loss, int(samples), int(skipped), forward_seconds, pending_busy())

        return totals

    def _forward_backward(self, images: NDArray, started: float) -> None:
        executor = self._executor(images)
        if self.optimizer.scales_loss and self._bn_stats_before is None:
            self._bn_stats_before = self._model.flat_bn_stats.copy()

        _, loss = executor.forward(is_train=True)
        if self._forward_timing is None:  # once a report
            self._forward_timing = self._busy.time_part(started, loss.copy())
        executor.backward()

        samples = (self._labels >= 0).sum()
        self._pending += nd.concat(loss, samples, dim=0)

    def _update(self, lr: float) -> None:
        is_finite = self.optimizer.step(lr)
        if self._bn_stats_before is not None:
            keep_if(is_finite, self._model.flat_bn_stats, self._bn_stats_before)
            keep_if(is_finite, self._pending, self._pending.zeros_like())
            self._bn_stats_before = None

        skipped = 1 - is_finite
        self._totals += nd.concat(self._pending, skipped, dim=0)
        self._pending[:] = 0
        self._clear_accumulated()

    def _clear_accumulated(self) -> None:
        if self._accumulates:
            nd.reset_arrays(*self._grads.values(), num_arrays=len(self._grads))

    def _executor(self, images: NDArray) -> mx.executor.Executor:
        """One for each image size. They share the memory of the first."""
        if images.shape not in self._executors:
            inputs = {"labels": self._labels, "loss_scale": self.optimizer.counters["loss_scale"]}
            self._executors[images.shape] = self._loss.bind(
                images.context,
                args=self._model.arguments(images) | inputs,
                args_grad=self._wanted_grads,
                grad_req="add" if self._accumulates else "write",
                aux_states=self._model.bn_stats,
                shared_exec=next(iter(self._executors.values()), None),
            )
        return self._executors[images.shape]
