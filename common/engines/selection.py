"""Picks the engine, device and precision before any framework is imported, then imports it."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType

from ..distributed import hardware, network
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import InputError
from ..settings.schema import EngineName, MachineSettings
from .machine import Machine
from .mxnet.support import MxnetSupport
from .protocol import BenchEngine, Device, EngineConfig, Placement, Support
from .torch.support import TorchSupport

# In order of preference.
ENGINES: dict[EngineName, Support] = {"mxnet": MxnetSupport(), "torch": TorchSupport()}
_FIRST_ALLREDUCE_BYTES = 1 << 20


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
    start: Callable[[EngineConfig], BenchEngine] = _import(placement).start
    return start


def open_lone_device(placement: Placement) -> Device:
    device: Device = _import(placement).open_device(placement, Cluster())
    return device


def connect(placement: Placement, cluster: Cluster, watchdog: Watchdog) -> Device:
    """Joins the engine's allreduce and tries it, which is where new clusters hang. Collective."""
    watchdog.heartbeat(f"loading {ENGINES[placement.engine].framework}", may_compile=True)
    with cluster.sync_errors():
        module = _import(placement)

    library = ENGINES[placement.engine].allreduce_library(placement.gpu is not None)
    advice = network.advice(cluster, library)
    watchdog.heartbeat(f"joining {library}")
    with watchdog.advising(advice):
        device: Device = module.open_device(placement, cluster)
        if cluster.size > 1:
            watchdog.heartbeat(f"the first allreduce through {library}")
            device.allreduce(_FIRST_ALLREDUCE_BYTES)()
            device.wait()
            cluster.barrier()
    return device


def _import(placement: Placement) -> ModuleType:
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
    return module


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
