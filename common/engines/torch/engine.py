"""Runs the module. On a GPU, calls only queue work, so the host stays a step ahead."""

import ctypes
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import InputError
from ...resnet import State
from ..protocol import Images, Job, Placement, Totals
from .allreduce import data_parallel
from .model import ResNet
from .optimizer import Optimizer

Forward = Callable[[Tensor], Tensor]


def check_device(placement: Placement) -> None:
    if placement.gpu is not None and not torch.cuda.is_available():
        raise InputError(
            f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build that suits "
            "the driver, or give --device cpu"
        )


def start(job: Job) -> "TorchEngine":
    return TorchEngine(job)


class TorchEngine:
    def __init__(self, job: Job) -> None:
        placement = job.placement
        self._job = job
        self._device = torch.device("cpu" if placement.gpu is None else f"cuda:{placement.gpu}")
        torch.set_num_threads(placement.threads)
        if placement.gpu is not None:
            torch.cuda.set_device(self._device)
            torch.backends.cudnn.benchmark = True
            self._staging = deque(
                (torch.empty(job.image_shape, dtype=torch.uint8, device="cuda"), torch.cuda.Event())
                for _ in range(2)
            )
        self._model = ResNet(job.network, getattr(torch, placement.dtype), self._device)
        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        statistics = {name: self._model.get_buffer(name) for name in job.network.statistics}
        self._statistics = list(statistics.values())
        self._state = self._weights | statistics
        self._totals, self._step_sums = (torch.zeros(n, device=self._device) for n in (3, 2))
        self._statistics_before: Tensor | None = None
        self._forward_seconds = 0.0
        self._without_reducing: Callable[[], AbstractContextManager[None]] = nullcontext
        self._predict: Forward = self._model
        self._forward: Forward = self._model
        notes = [f"PyTorch {torch.__version__}", placement.dtype, "channels-last"]
        if job.update:
            self._optimizer = Optimizer(job.update, self._weights)
            self._state |= self._optimizer.masters | self._optimizer.counters
            for slot, buffers in self._optimizer.slots.items():
                self._state |= {f"{slot}/{name}": buffer for name, buffer in buffers.items()}
            if job.cluster.size > 1:
                wrapped = data_parallel(self._model, job.cluster, self._device)
                self._forward, self._without_reducing = wrapped, wrapped.no_sync
                notes.append(torch.distributed.get_backend().upper())
            if job.update.bn_group > 1:
                self._model.norm_group, _ = torch.distributed.new_subgroups(job.update.bn_group)
                notes.append(f"BN over {job.update.bn_group} ranks")
        if placement.compile:
            # Given the DDP wrapper, the compiler splits at each bucket and keeps the overlap.
            self._forward = torch.compile(self._forward, dynamic=False)
            self._predict = torch.compile(self._predict, dynamic=False)
            notes.append("compiled")
        self.description = ", ".join(notes)

    def train_step(self, images: Images, labels: np.ndarray, lr: float | None) -> None:
        update, started = self._job.update, time.perf_counter()
        assert update
        if self._optimizer.scaled and self._statistics_before is None:
            self._statistics_before = torch.cat(self._statistics)
        self._set_training(True)
        targets = self._on_device(labels.astype(np.int64))
        with self._without_reducing() if lr is None else nullcontext():
            logits = self._forward(self._images_on_device(images))
            loss = functional.cross_entropy(
                logits,
                targets,
                ignore_index=-1,
                reduction="sum",
                label_smoothing=update.label_smoothing,
            )
            if not self._forward_seconds:
                loss.item()
                self._forward_seconds = time.perf_counter() - started
            scale = self._optimizer.counters["loss_scale"]
            (loss * scale / (len(labels) * update.accumulate)).backward()
        self._step_sums += torch.stack((loss.detach(), (targets >= 0).sum()))
        if lr is not None:
            self._update(lr)

    def _update(self, lr: float) -> None:
        applied = self._optimizer.step(lr)
        for weight in self._weights.values():
            weight.grad = None
        if self._statistics_before is not None:
            kept = torch.cat(self._statistics).where(applied > 0, self._statistics_before)
            torch._foreach_copy_(self._statistics, kept.split([len(s) for s in self._statistics]))
            self._statistics_before = None
        self._totals += torch.cat((self._step_sums.where(applied > 0, 0), 1 - applied))
        self._step_sums.zero_()

    def take_totals(self) -> Totals:
        loss, samples, skipped = self._totals.tolist()
        totals = Totals(loss, int(samples), int(skipped), self._forward_seconds)
        self._totals.zero_()
        self._forward_seconds = 0.0
        return totals

    @torch.no_grad()
    def logits(self, images: Images) -> np.ndarray:
        self._set_training(False)
        return self._predict(self._images_on_device(images)).cpu().numpy()

    def state(self, names: Collection[str] | None = None) -> State:
        return {
            name: self._state[name]
            .detach()
            .to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            .numpy()
            for name in (self._state if names is None else names)
        }

    @torch.no_grad()
    def load_state(self, state: State) -> None:
        for name, value in state.items():
            self._state[name].copy_(torch.tensor(value))
            if name in self._weights:
                self._weights[name].copy_(self._state[name])

    def _set_training(self, training: bool) -> None:
        if self._model.training != training:
            self._model.train(training)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _images_on_device(self, images: Images) -> Tensor:
        if isinstance(images, np.ndarray):
            return self._on_device(images)
        # DALI copies on a stream of its own, so it must not fill a buffer that is still being read.
        self._staging.rotate()
        buffer, free = self._staging[0]
        free.synchronize()
        images.copy_to_external(ctypes.c_void_p(buffer.data_ptr()))
        copy = buffer.clone()
        free.record()
        return copy
