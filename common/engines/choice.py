"""Picks the engine, device and precision before any framework is imported, then starts it."""

import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass

from .. import hardware
from ..binding import bind
from ..cluster import Cluster
from ..config import MachineSettings, UpdateSettings
from ..errors import InputError
from ..gpus import Gpu, claim_gpu
from .protocol import Engine, Job, Placement

# MXNet 1.9.1 holds no PTX, and machine code up to sm_86, which also runs on sm_89.
_MXNET_OLDEST_GPU, _MXNET_NEWEST_GPU = (5, 0), (8, 9)
_FIRST_BFLOAT16_GENERATION = 8


@dataclass(frozen=True)
class Machine:
    """The facts that the choice rests on."""

    gpu_index: int | None
    gpu: Gpu | None
    packages: set[str]
    cores: int
    cpu_bfloat16: bool

    @classmethod
    def probe(cls, settings: MachineSettings, cluster: Cluster) -> "Machine":
        """Collective."""
        packages = {
            name
            for name in ("mxnet", "horovod", "torch", "numba")
            if importlib.util.find_spec(name)
        }
        index, gpu = claim_gpu(settings.device, cluster, settings.gpu_list)
        installed = importlib.metadata.distributions() if gpu else ()
        if any((each.name or "").replace("_", "-").startswith("mxnet-cu") for each in installed):
            packages.add("mxnet-cuda")
        if settings.bind:
            bind(cluster, gpu)
        return cls(index, gpu, packages, hardware.core_share(cluster), hardware.cpu_has_bfloat16())


def place(settings: MachineSettings, machine: Machine, cluster: Cluster) -> Placement:
    """With the path that is the first choice, until the self-test has had its say."""
    gpu = machine.gpu
    obstacles = {
        "mxnet": _mxnet_obstacle(settings, machine, gpu, cluster.size),
        "torch": None if "torch" in machine.packages else _not_installed("PyTorch", "torch"),
    }
    usable = [name for name, obstacle in obstacles.items() if not obstacle]
    engine = settings.engine or (usable[0] if usable else None)
    if engine is None:
        raise InputError(f"no engine can run: {'; '.join(filter(None, obstacles.values()))}")
    if obstacle := obstacles[engine]:
        raise InputError(obstacle + ("; or use --engine torch" if engine == "mxnet" else ""))
    dtype, is_torch = settings.dtype or _fastest_dtype(engine, gpu, machine), engine == "torch"
    fusable = not settings.compile and _has_kernels(settings, machine, dtype)
    return Placement(
        engine=engine,
        gpu=machine.gpu_index,
        device_name=gpu.name if gpu else hardware.cpu_name(),
        dtype=dtype,
        threads=settings.threads or machine.cores,
        compile=bool(settings.compile),
        fused=is_torch and fusable and settings.fused is not False,
        cuda_graph=is_torch and gpu is not None and settings.cuda_graph is not False,
    )


def import_engine(placement: Placement) -> Callable[[Job], Engine]:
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
    start: Callable[[Job], Engine] = module.start
    return start


def _mxnet_obstacle(
    settings: MachineSettings, machine: Machine, gpu: Gpu | None, ranks: int
) -> str | None:
    if gpu and not _MXNET_OLDEST_GPU <= gpu.capability <= _MXNET_NEWEST_GPU:
        major, minor = gpu.capability
        return f"MXNet has no code for the {gpu.name} (sm_{major}{minor})"
    if "mxnet" not in machine.packages:
        return _not_installed("MXNet", "mxnet") + " on Python 3.11"
    if gpu and "mxnet-cuda" not in machine.packages:
        return "this MXNet is a CPU build: install mxnet-cu112 or give --device cpu"
    if ranks > 1 and "horovod" not in machine.packages:
        return "MXNet needs Horovod for more than one rank: scripts/setup.sh builds it"
    if settings.dtype == "bfloat16":
        return "MXNet cannot train in bfloat16: give another --dtype"
    if _shares_norms(settings):
        return "stock MXNet cannot share BN statistics between ranks: leave out --bn-group"
    if isinstance(settings, UpdateSettings) and settings.optimizer == "muon":
        return "MXNet has no Muon: give --optimizer lars, with a --lr and --lars-eta that suit it"
    if settings.compile:
        return "MXNet has no compiler: leave out --compile"
    return None


def _has_kernels(settings: MachineSettings, machine: Machine, dtype: str) -> bool:
    if machine.gpu:
        return machine.gpu.capability[0] >= _FIRST_BFLOAT16_GENERATION and dtype != "float32"
    return "numba" in machine.packages and dtype != "float16" and not _shares_norms(settings)


def _shares_norms(settings: MachineSettings) -> bool:
    return isinstance(settings, UpdateSettings) and settings.bn_group > 1


def _not_installed(name: str, extra: str) -> str:
    return f"{name} is not installed: install rn50 with its [{extra}] extra"


def _fastest_dtype(engine: str, gpu: Gpu | None, machine: Machine) -> str:
    if gpu is None:
        return "bfloat16" if engine == "torch" and machine.cpu_bfloat16 else "float32"
    modern = gpu.capability[0] >= _FIRST_BFLOAT16_GENERATION
    return "bfloat16" if engine == "torch" and modern else "float16"
