"""The paths that a step can take on this device, from the fastest to the plainest."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..config import MachineSettings, UpdateSettings
from ..resnet import Network
from ..selftest import Candidate, Rung
from .protocol import Job, Placement
from .step_trial import CLASSES, StepTrial

# Compiling takes about 100 s for each image size, and saves about a fifth of the eager step.
_COMPILE_REPAID_SECONDS_A_SIZE = 500.0
_CPU_TRIAL_BATCH, _CPU_TRIAL_BLOCKS = 8, 2


def step_ladder(
    settings: MachineSettings, job: Job, training_sizes: Collection[int]
) -> list[Rung[Placement]]:
    """`job` has the first choice. A path that a flag asks for is the only one."""
    first = job.placement
    on_gpu = first.gpu is not None

    def rung(name: str, required_by: str | None = None) -> Rung[Placement]:
        graphs = [False]
        if first.cuda_graph:
            graphs = [True] if settings.cuda_graph else [True, False]
        path = replace(first, fused=name == "fused", compile=name == "compiled")
        candidates = []
        for graph in graphs:
            placement = replace(path, cuda_graph=graph)
            trial = _trial(replace(job, placement=placement), training_sizes)
            title = f"the {name} step" + (" in a CUDA graph" if graph else "")
            candidates.append(Candidate(title, placement, trial))
        obstacle = compiler_obstacle() if on_gpu and name != "eager" else None
        return Rung(candidates, required_by, obstacle)

    if settings.compile:
        return [rung("compiled", "--compile")]
    if job.uses_kernels and settings.fused:
        return [rung("fused", "--fused")]

    ladder = [rung("fused")] if job.uses_kernels else []
    # A BN group's collectives would cut the compiled code into 53 pieces.
    shares_norms = job.update and job.update.bn_group > 1
    if on_gpu and first.engine == "torch" and settings.compile is None and not shares_norms:
        seconds = _COMPILE_REPAID_SECONDS_A_SIZE * max(len(set(training_sizes)), 1)
        ladder.append(replace(rung("compiled"), repaid_after_seconds=seconds))
    requires_graph = first.cuda_graph and settings.cuda_graph
    return [*ladder, rung("eager", "--cuda-graph" if requires_graph else None)]


def compiler_obstacle() -> str | None:
    """Triton builds its launchers with the C compiler, against Python's headers."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if not header.exists():
        return f"Triton needs {header}; install Python's development package, such as python3-dev"
    return None


def _trial(job: Job, training_sizes: Collection[int]) -> StepTrial:
    """With only the settings that choose what code runs, so that the others share a verdict."""
    stages, batch_size = job.network.stages, job.batch_size
    update = job.update and UpdateSettings(
        optimizer="sgd" if job.placement.gpu is None else job.update.optimizer,
        loss=job.update.loss,
        accumulate=min(job.update.accumulate, 2),
        bn_group=min(job.update.bn_group, 2),
        wd=0,
    )
    if job.placement.gpu is None and job.placement.fused:
        # Further images and blocks would only repeat the same calls, slowly.
        stages = tuple((w, min(blocks, _CPU_TRIAL_BLOCKS), stride) for w, blocks, stride in stages)
        batch_size = _CPU_TRIAL_BATCH
    sizes = tuple(sorted(set(training_sizes), reverse=True))
    network = Network(CLASSES, stages)
    return StepTrial(job.placement, network, batch_size, sizes, job.image_size, update)
