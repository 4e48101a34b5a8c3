"""Assembles the model, its trunk, the optimizer and the step."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed

from ...errors import InputError
from ...resnet import State
from ..protocol import Images, Job, Placement, Totals
from .allreduce import join_process_group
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


def start(job: Job) -> "TorchEngine":
    return TorchEngine(job)


class TorchEngine:
    def __init__(self, job: Job) -> None:
        placement, update = job.placement, job.update
        device = torch.device("cpu" if placement.gpu is None else f"cuda:{placement.gpu}")
        torch.set_num_threads(placement.threads)
        if placement.gpu is not None:
            torch.cuda.set_device(device)
            torch.backends.cudnn.benchmark = job.autotunes
        self._runner = CpuRunner() if placement.gpu is None else GpuRunner(job)
        self._model = ResNet(job.network, getattr(torch, placement.dtype), device)
        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        statistics = {name: self._model.get_buffer(name) for name in job.network.statistics}
        self._state = self._weights | statistics
        notes = ["CUDA graph"] if placement.cuda_graph else []
        if update and (job.cluster.size > 1 or update.bn_group > 1):
            join_process_group(job.cluster, device)
            notes.append(distributed.get_backend().upper())
            if isinstance(self._runner, GpuRunner):
                self._runner.release_graphs_at_exit()
        if update and update.bn_group > 1:
            # The self-test runs a group's code on one rank.
            group, _ = distributed.new_subgroups(min(update.bn_group, job.cluster.size))
            self._model.norm_group = group
            notes.append(f"BN over {update.bn_group} ranks")
        # The optimizer moves the weights into its table, so it comes before the trunk.
        optimizer = update and Optimizer(update, self._weights)
        self._trunk, self._step = choose_trunk(job, self._model), None
        if optimizer:
            self._step = Step(job, self._model, self._trunk, optimizer)
            self._state |= optimizer.masters | optimizer.counters
            for slot, buffers in optimizer.slots.items():
                self._state |= {f"{slot}/{name}": buffer for name, buffer in buffers.items()}
        facts = [f"PyTorch {torch.__version__}", placement.dtype, self._trunk.description]
        self.description = ", ".join(facts + notes)

    def train_step(self, images: Images, labels: np.ndarray, lr: float | None) -> None:
        assert self._step
        self._runner.run(self._step, images, labels, lr)

    def take_totals(self) -> Totals:
        loss = samples = skipped = 0.0
        if self._step:
            loss, samples, skipped = self._runner.to_host(self._step.totals).tolist()
            self._step.totals.zero_()
        return Totals(loss, int(samples), int(skipped), *self._runner.take_seconds())

    def logits(self, images: Images) -> np.ndarray:
        return self._runner.predict(self._predict, images)

    @torch.no_grad()
    def _predict(self, images: Tensor) -> Tensor:
        return self._model.head(self._trunk.forward(images, training=False))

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
        if self._step:
            self._step.keep_statistics()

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
