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

# Rough figures, which only decide whether a run is long enough to try a path.
_FUSED_SETUP_SECONDS, _FUSED_SAVING = 45.0, 0.5
_COMPILE_SECONDS_A_SIZE, _COMPILED_SAVING = 100.0, 0.2
_CPU_TRIAL_BATCH, _CPU_TRIAL_BLOCKS = 8, 2


def step_ladder(
    settings: MachineSettings, job: Job, training_sizes: Collection[int]
) -> list[Rung[Placement]]:
    """`job` has the first choice. A path that a flag asks for is the only one."""
    first = job.placement
    on_gpu = first.gpu is not None

    def rung(name: str, flag: str | None, fused: bool, compile: bool) -> list[Candidate[Placement]]:
        graphs = [False]
        if first.cuda_graph:
            graphs = [True] if settings.cuda_graph else [True, False]
        obstacle = compiler_obstacle() if on_gpu and (fused or compile) else None
        candidates = []
        for graph in graphs:
            placement = replace(first, fused=fused, compile=compile, cuda_graph=graph)
            trial = _trial(replace(job, placement=placement), training_sizes)
            title = f"the {name} step" + (" in a CUDA graph" if graph else "")
            candidates.append(Candidate(title, placement, trial, obstacle, flag))
        return candidates[-1:] if obstacle else candidates

    if first.compile and settings.compile:
        return [Rung(rung("compiled", "--compile", fused=False, compile=True))]
    if job.uses_kernels and settings.fused:
        return [Rung(rung("fused", "--fused", fused=True, compile=False))]

    ladder = []
    if job.uses_kernels:
        fused = rung("fused", None, fused=True, compile=False)
        ladder.append(Rung(fused, _FUSED_SETUP_SECONDS, _FUSED_SAVING))
    # A BN group's collectives would cut the compiled code into 53 pieces.
    shares_norms = job.update and job.update.bn_group > 1
    if on_gpu and first.engine == "torch" and settings.compile is None and not shares_norms:
        seconds = _COMPILE_SECONDS_A_SIZE * (len(set(training_sizes)) + 1)
        compiled = rung("compiled", None, fused=False, compile=True)
        ladder.append(Rung(compiled, seconds, _COMPILED_SAVING))
    flag = "--cuda-graph" if first.cuda_graph and settings.cuda_graph else None
    return [*ladder, Rung(rung("eager", flag, fused=False, compile=False))]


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
