"""One training step, on device memory alone, so that a CUDA graph can replay it."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn import functional

from ...model.resnet import DENSE
from ..protocol import EngineConfig
from ..update_rule import prior_log_odds
from .allreduce import Reducer
from .model import ResNet
from .optimizer import Optimizer
from .trunk import Trunk

Hook = Callable[[], None]


class Step:
    def __init__(
        self, config: EngineConfig, model: ResNet, trunk: Trunk, optimizer: Optimizer
    ) -> None:
        assert config.update
        self._settings = config.update
        self._model = model
        self._trunk = trunk
        self._optimizer = optimizer
        self.reducer = Reducer(optimizer.grads, config)

        device = model.pixel_mean.device
        self._pending = torch.zeros(2, device=device)  # this step's loss and samples
        self.totals = torch.zeros(3, device=device)  # loss, samples, skipped steps

        self._head_weights = {name: model.get_parameter(name) for name in DENSE}
        self._bn_stats = [model.get_buffer(name) for name in config.network.bn_stats]
        self._bn_stats_before = torch.cat(self._bn_stats)

    def accumulate(self, images: Tensor, labels: Tensor, forward_done: Hook) -> None:
        self._forward_backward(images, labels, forward_done, late_done=lambda: None)

    def train(self, images: Tensor, labels: Tensor, lr: Tensor, forward_done: Hook) -> None:
        self._forward_backward(images, labels, forward_done, late_done=self.reducer.start)
        self.reducer.finish()
        self._update(lr)

    def remember_bn_stats(self) -> None:
        """They are what a step that overflows goes back to."""
        torch.cat(self._bn_stats, out=self._bn_stats_before)

    def average_bn_stats(self) -> None:
        """In fp64, in which the mean of equal values is that value. Collective."""
        if self.reducer.ranks > 1:
            total = torch.cat(self._bn_stats).double()
            distributed.all_reduce(total)
            self._set_bn_stats((total / self.reducer.ranks).float())

    def _set_bn_stats(self, packed: Tensor) -> None:
        torch._foreach_copy_(self._bn_stats, packed.split([len(each) for each in self._bn_stats]))
        self.remember_bn_stats()

    def _forward_backward(
        self, images: Tensor, labels: Tensor, forward_done: Hook, late_done: Hook
    ) -> None:
        trains_trunk = not self._settings.dense_only
        features = self._trunk.forward(images, training=trains_trunk).requires_grad_()
        loss = self._summed_loss(self._model.head(features), labels)
        forward_done()

        # Gradients are summed over ranks and micro-batches, so each is divided beforehand.
        batches = self._settings.accumulate * self.reducer.ranks
        loss_grad = self._optimizer.counters["loss_scale"][0] / (len(labels) * batches)
        grads = self._optimizer.grads
        (features_grad,) = grads.backpropagate(loss, loss_grad, self._head_weights, features)
        if trains_trunk:
            self._trunk.backward(features_grad, grads, late_done)
        else:  # its gradients stay zero
            late_done()

        samples = (labels >= 0).sum()
        self._pending += torch.stack((loss.detach(), samples))

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self._settings.label_smoothing
        if self._settings.loss == "softmax":
            return functional.cross_entropy(
                logits, labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing
            )

        classes = logits.shape[1]
        one_hot = labels[:, None] == torch.arange(classes, device=labels.device)
        targets = one_hot * (1 - smoothing) + smoothing / classes
        is_real = (labels[:, None] >= 0).float()
        return functional.binary_cross_entropy_with_logits(
            logits + prior_log_odds(classes), targets, weight=is_real, reduction="sum"
        )

    def _update(self, lr: Tensor) -> None:
        is_finite = self._optimizer.step(lr)
        if self._optimizer.scales_loss:
            kept = torch.cat(self._bn_stats).where(is_finite > 0, self._bn_stats_before)
            self._set_bn_stats(kept)

        skipped = 1 - is_finite
        self.totals += torch.cat((self._pending.where(is_finite > 0, 0), skipped))
        self._pending.zero_()
