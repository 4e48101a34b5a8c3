"""One training step, on device memory alone, so that a CUDA graph can replay it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..protocol import Job
from ..update_rule import prior_log_odds
from .allreduce import Reducer
from .model import ResNet
from .optimizer import Optimizer
from .trunk import Trunk


class Step:
    def __init__(self, job: Job, model: ResNet, trunk: Trunk, optimizer: Optimizer) -> None:
        assert job.update
        self._update, self._optimizer = job.update, optimizer
        self._model, self._trunk = model, trunk
        device = model.pixel_mean.device
        self.reducer = Reducer(optimizer.gradients, job)
        self.totals = torch.zeros(3, device=device)  # loss, samples, skipped steps
        self._sums = torch.zeros(2, device=device)
        self._head = {"fc.weight": model.fc.weight, "fc.bias": model.fc.bias}
        self._statistics = [model.get_buffer(name) for name in job.network.statistics]
        self._kept_statistics = torch.cat(self._statistics)

    def __call__(
        self, images: Tensor, labels: Tensor, lr: Tensor | None, forward_done: Callable[[], None]
    ) -> None:
        gradients = self._optimizer.gradients
        features = self._trunk.forward(images, training=True).requires_grad_()
        loss = self._summed_loss(self._model.head(features), labels)
        forward_done()
        # The ranks' gradients are summed, so each is divided by their number beforehand.
        batches = self._update.accumulate * self.reducer.ranks
        scale = self._optimizer.counters["loss_scale"][0] / (len(labels) * batches)
        gradient = gradients.differentiate(loss, scale, self._head, features)
        self._trunk.backward(
            gradient, gradients, lambda: None if lr is None else self.reducer.start()
        )
        self._sums += torch.stack((loss.detach(), (labels >= 0).sum()))
        if lr is not None:
            self.reducer.finish()
            self._apply(lr)

    def keep_statistics(self) -> None:
        """Notes what a step that overflows goes back to."""
        torch.cat(self._statistics, out=self._kept_statistics)

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing, classes = self._update.label_smoothing, logits.shape[1]
        if self._update.loss == "softmax":
            return functional.cross_entropy(
                logits, labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing
            )
        hits = labels[:, None] == torch.arange(classes, device=labels.device)
        targets, real = hits * (1 - smoothing) + smoothing / classes, (labels[:, None] >= 0).float()
        return functional.binary_cross_entropy_with_logits(
            logits + prior_log_odds(classes), targets, real, reduction="sum"
        )

    def _apply(self, lr: Tensor) -> None:
        applied = self._optimizer.step(lr)
        if self._optimizer.scaled:
            kept = torch.cat(self._statistics).where(applied > 0, self._kept_statistics)
            torch._foreach_copy_(self._statistics, kept.split([len(s) for s in self._statistics]))
            self.keep_statistics()
        self.totals += torch.cat((self._sums.where(applied > 0, 0), 1 - applied))
        self._sums.zero_()
