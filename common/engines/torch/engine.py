"""Assembles the model, its trunk, the optimizer and the step."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed

from ...distributed.cluster import Cluster
from ...errors import InputError
from ...model.resnet import State
from ..protocol import BenchEngine, EngineConfig, Images, Placement, Totals
from ..update_rule import AVERAGE
from .allreduce import join_process_group
from .device import TorchDevice, select_device
from .model import ResNet
from .optimizer import Optimizer
from .runners import CpuRunner, GpuRunner
from .step import Step
from .trunk import choose_trunk


def check_device(placement: Placement) -> None:
    if placement.gpu is None:
        return
    remedy = "scripts/setup.sh torch picks a build that suits both; or give --device cpu"
    build = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        raise InputError(f"{build} cannot use this GPU with this driver: {remedy}")
    major, minor = torch.cuda.get_device_capability(placement.gpu)
    if not has_code_for((major, minor), torch.cuda.get_arch_list()):
        raise InputError(
            f"{build} has no code for the {placement.device_name} (sm_{major}{minor}), whatever "
            f"the driver: {remedy}"
        )


def has_code_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code (sm_80) serves the later GPUs of its generation, and PTX (compute_80) all."""
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False


def open_device(placement: Placement, cluster: Cluster) -> TorchDevice:
    return TorchDevice(placement, cluster)


def start(config: EngineConfig) -> "TorchEngine":
    return TorchEngine(config)


class TorchEngine(BenchEngine):
    def __init__(self, config: EngineConfig) -> None:
        placement = config.placement
        device = select_device(placement)
        torch.backends.cudnn.benchmark = config.autotunes
        torch.backends.cudnn.deterministic = not config.autotunes
        self._runner = CpuRunner() if placement.gpu is None else GpuRunner(config)
        self._model = ResNet(config.network, getattr(torch, placement.dtype), device)
        notes = ["CUDA graph"] if placement.cuda_graph else []
        notes += self._connect(config, device)

        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        bn_stats = {name: self._model.get_buffer(name) for name in config.network.bn_stats}
        self._state = self._weights | bn_stats

        # The optimizer moves the weights into its buffer, so it comes before the trunk.
        is_fused = config.uses_kernels and placement.gpu is not None
        optimizer = Optimizer(config.update, self._weights, is_fused) if config.update else None
        self._optimizer = optimizer
        self._trunk = choose_trunk(config, self._model)
        self._step = None
        if optimizer:
            self._step = Step(config, self._model, self._trunk, optimizer)
            self._state |= optimizer.state

        parts = [f"PyTorch {torch.__version__}", placement.dtype, self._trunk.description, *notes]
        self.description = ", ".join(parts)

    def accumulate(self, images: Images, labels: np.ndarray) -> None:
        assert self._step
        self._runner.accumulate(self._step, images, labels)

    def train_step(self, images: Images, labels: np.ndarray, lr: float) -> None:
        assert self._step
        self._runner.train(self._step, images, labels, lr)

    def update_bn_stats(self, images: Images) -> None:
        self._runner.forward(self._forward_in_training, images)

    @torch.no_grad()
    def average_bn_stats(self) -> None:
        if self._step:
            self._step.average_bn_stats()

    def update_average(self, weight: float) -> None:
        assert self._optimizer
        self._optimizer.update_average(weight)

    def swap_average(self) -> None:
        assert self._optimizer
        self._optimizer.swap_average()

    def queue_totals(self) -> Callable[[], Totals]:
        sums = self._step.totals if self._step else torch.zeros(3)
        pending_sums = self._runner.to_host(sums)
        sums.zero_()
        pending_times = self._runner.queue_times()

        def totals() -> Totals:
            loss, samples, skipped = pending_sums().tolist()
            return Totals(loss, int(samples), int(skipped), *pending_times())

        return totals

    def queue_logits(self, images: Images) -> Callable[[], np.ndarray]:
        return self._runner.to_host(self._runner.predict(self._predict, images))

    @torch.no_grad()
    def _predict(self, images: Tensor) -> Tensor:
        return self._model.head(self._trunk.forward(images, training=False))

    def _forward_in_training(self, images: Tensor) -> None:
        self._trunk.forward(images, training=True)
        self._trunk.discard()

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
            average = f"{AVERAGE}/{name}"
            if average in self._state and average not in state:  # it starts at the weights
                self._state[average].copy_(self._state[name])
        if self._step:
            self._step.remember_bn_stats()

    def reduce_gradients(self) -> int:
        assert self._step
        self._step.reducer.start()
        self._step.reducer.finish()
        return self._step.reducer.bytes

    @contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(str(path))

    def _connect(self, config: EngineConfig, device: torch.device) -> list[str]:
        """Joins the other ranks, if training needs them. Returns notes for the description."""
        bn_group = config.update.bn_group if config.update else 1
        if not config.update or (config.cluster.size == 1 and bn_group == 1):
            return []

        join_process_group(config.cluster, device)
        if isinstance(self._runner, GpuRunner):
            self._runner.graphs.release_at_exit()
        notes = [distributed.get_backend().upper()]
        if bn_group > 1:
            # The self-test runs a group's code on one rank.
            self._model.bn_group, _ = distributed.new_subgroups(min(bn_group, config.cluster.size))
            notes.append(f"BN over {bn_group} ranks")
        return notes
