"""Picks the engine, device and precision before any framework is imported, then imports it."""

import importlib
import os
from collections.abc import Callable

from ..distributed import hardware
from ..distributed.cluster import Cluster
from ..errors import InputError
from ..settings.schema import EngineName, MachineSettings
from .machine import Machine
from .mxnet.support import MxnetSupport
from .protocol import BenchEngine, EngineConfig, Placement, Support
from .torch.support import TorchSupport

# In order of preference.
ENGINES: dict[EngineName, Support] = {"mxnet": MxnetSupport(), "torch": TorchSupport()}


def place(settings: MachineSettings, machine: Machine, cluster: Cluster) -> Placement:
    """With the path that is the first choice, until the self-test has had its say."""
    engine = _choose_engine(settings, machine, cluster.size)
    support = ENGINES[engine]
    dtype = settings.dtype or support.fastest_dtype(machine)
    paths = support.fast_paths(settings, machine, dtype)
    return Placement(
        engine=engine,
        gpu=machine.gpu_index,
        device_name=machine.gpu.name if machine.gpu else hardware.cpu_name(),
        dtype=dtype,
        threads=settings.threads or machine.cores,
        compile=bool(settings.compile),
        fused=paths.fused and settings.fused is not False and not settings.compile,
        cuda_graph=paths.cuda_graph and settings.cuda_graph is not False,
        may_compile=paths.compiled and settings.compile is None,
    )


def import_engine(placement: Placement) -> Callable[[EngineConfig], BenchEngine]:
    # OpenMP reads this once, as the framework loads.
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)
    try:
        module = importlib.import_module(f".{placement.engine}.engine", __package__)
    except (ImportError, OSError, AttributeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"the {placement.engine} engine is installed but does not load ({cause}); "
            "scripts/setup.sh installs versions that work together"
        ) from None

    module.check_device(placement)
    start: Callable[[EngineConfig], BenchEngine] = module.start
    return start


def _choose_engine(settings: MachineSettings, machine: Machine, ranks: int) -> EngineName:
    obstacles = {}
    for name in [settings.engine] if settings.engine else ENGINES:
        obstacle = ENGINES[name].obstacle(settings, machine, ranks)
        if obstacle is None:
            return name
        obstacles[name] = obstacle

    if settings.engine is None:
        raise InputError(f"no engine can run: {'; '.join(obstacles.values())}")
    *_, last_resort = ENGINES
    way_out = "" if settings.engine == last_resort else f"; or use --engine {last_resort}"
    raise InputError(obstacles[settings.engine] + way_out)
