"""The paths that a step can take on this device, from the fastest to the plainest."""

from collections.abc import Collection
from dataclasses import replace

from ...model.resnet import Network
from ...settings.schema import MachineSettings, UpdateSettings
from ..machine import compiler_obstacle
from ..protocol import EngineConfig, Placement
from .ladder import Candidate, Rung
from .step_trial import CLASSES, StepTrial

# Compiling takes about 100 s for each image size, and saves about a fifth of the eager step.
_COMPILE_REPAID_SECONDS_A_SIZE = 500.0
_CPU_TRIAL_BATCH = 8
_CPU_TRIAL_BLOCKS = 2


def step_ladder(
    settings: MachineSettings, config: EngineConfig, training_sizes: Collection[int]
) -> list[Rung[Placement]]:
    """`config` has the first choice. A path that a flag asks for is the only one."""
    first = config.placement
    on_gpu = first.gpu is not None

    def rung(name: str, required_by: str | None = None) -> Rung[Placement]:
        graphs = [False]
        if first.cuda_graph:
            graphs = [True] if settings.cuda_graph else [True, False]
        path = replace(first, fused=name == "fused", compile=name == "compiled")
        candidates = []
        for graph in graphs:
            placement = replace(path, cuda_graph=graph)
            trial = _trial(replace(config, placement=placement), training_sizes)
            title = f"the {name} step" + (" in a CUDA graph" if graph else "")
            candidates.append(Candidate(title, placement, trial))
        obstacle = compiler_obstacle() if on_gpu and name != "eager" else None
        return Rung(candidates, required_by, obstacle)

    if settings.compile:
        return [rung("compiled", "--compile")]
    if config.uses_kernels and settings.fused:
        return [rung("fused", "--fused")]

    ladder = [rung("fused")] if config.uses_kernels else []
    if first.may_compile:
        seconds = _COMPILE_REPAID_SECONDS_A_SIZE * max(len(set(training_sizes)), 1)
        ladder.append(replace(rung("compiled"), repaid_after_seconds=seconds))
    requires_graph = first.cuda_graph and settings.cuda_graph
    return [*ladder, rung("eager", "--cuda-graph" if requires_graph else None)]


def _trial(config: EngineConfig, training_sizes: Collection[int]) -> StepTrial:
    """With only the settings that choose what code runs, so that the others share a verdict."""
    update = config.update and UpdateSettings(
        optimizer="sgd" if config.placement.gpu is None else config.update.optimizer,
        loss=config.update.loss,
        accumulate=min(config.update.accumulate, 2),
        bn_group=min(config.update.bn_group, 2),
        wd=0,
    )

    network = Network(CLASSES, config.network.stages)
    batch_size = config.batch_size
    if config.placement.gpu is None and config.placement.fused:
        # Further images and blocks would only repeat the same calls, slowly.
        network = network.truncated(_CPU_TRIAL_BLOCKS)
        batch_size = _CPU_TRIAL_BATCH

    sizes = tuple(sorted(set(training_sizes), reverse=True))
    return StepTrial(config.placement, network, batch_size, sizes, config.image_size, update)
