"""MLPerf's description of a system, filled in from this machine. What it cannot know is empty."""

import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..distributed import hardware
from ..distributed.cluster import Cluster
from ..distributed.gpus import visible_gpus
from ..distributed.versions import versions
from ..engines.protocol import Placement
from ..engines.selection import ENGINES
from ..errors import InputError
from ..files import read_text
from ..run_dir import RESULT, SYSTEM
from .published import Comparison, compare
from .reader import Log, is_number
from .rules import IMAGENET_SAMPLES

_MAX_SYSTEM_BYTES = 1 << 20
_LEFT_EMPTY = (
    *("host_processor_interconnect", "host_storage_type", "host_storage_capacity"),
    *("host_networking", "host_networking_topology", "host_memory_configuration"),
    *("accelerator_host_interconnect", "accelerator_frequency", "accelerator_on-chip_memories"),
    *("accelerator_memory_configuration", "accelerator_interconnect"),
    *("accelerator_interconnect_topology", "cooling", "hw_notes", "sw_notes"),
)


def describe(cluster: Cluster, placement: Placement | None) -> dict[str, Any]:
    """With no placement it describes the whole machine. Counts are text, as the checker wants."""
    on_gpu = placement is None or placement.gpu is not None
    gpus = visible_gpus() if on_gpu else []
    gpu = gpus[0] if gpus else None
    used_gpus = len(gpus)
    if placement and placement.gpu is not None:
        gpu = gpus[placement.gpu]
        used_gpus = cluster.local_size

    packages = Path("/sys/devices/system/cpu").glob("cpu*/topology/physical_package_id")
    sockets = len({path.read_text() for path in packages}) or 1

    software = versions() | {"kernel": platform.release()}
    framework = f"rn50 {software['rn50']}"
    if placement:
        version = next((v for n, v in software.items() if n.startswith(placement.engine)), "")
        framework += f" on {ENGINES[placement.engine].framework} {version}"

    megahertz = hardware.cpuinfo("cpu MHz").partition(".")[0]
    return {
        "number_of_nodes": str(len(cluster.hosts)),
        "host_processors_per_node": str(sockets),
        "host_processor_model_name": hardware.cpu_name(),
        "host_processor_core_count": str((psutil.cpu_count(logical=False) or 1) // sockets),
        "host_processor_vcpu_count": str(os.cpu_count()),
        "host_processor_frequency": megahertz and f"{megahertz} MHz",
        "host_processor_caches": hardware.cpuinfo("cache size"),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "accelerators_per_node": str(used_gpus),
        "accelerator_model_name": gpu.name if gpu else "N/A",
        "accelerator_memory_capacity": f"{gpu.memory_bytes >> 20} MiB" if gpu else "N/A",
        "framework": framework,
        "other_software_stack": software,
        "operating_system": _operating_system(),
        **dict.fromkeys(_LEFT_EMPTY, ""),
    }


def _operating_system() -> str:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return platform.system()


def recorded_file(log: Log) -> Path | None:
    """What the run wrote about its machine, or the file of the submission that the log is in."""
    system_folder = log.path.absolute().parent.parent
    submitted = system_folder.parent.parent / "systems" / f"{system_folder.name}.json"
    return beside(log, SYSTEM) or (submitted if submitted.is_file() else None)


def beside(log: Log, name: str) -> Path | None:
    path = log.path.with_name(name)
    return path if log.path.name == RESULT and path.is_file() else None


def read_file(path: Path) -> dict[str, Any]:
    try:
        description = json.loads(read_text(path, _MAX_SYSTEM_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(description, dict):
        raise InputError(f"{path} must hold one JSON object")
    return {name.strip().lower(): value for name, value in description.items()}


def of_run(log: Log) -> dict[str, Any]:
    """Empty where nothing readable was recorded."""
    with suppress(InputError):
        if path := recorded_file(log):
            return read_file(path)
    return {}


def nearest_published(log: Log, minutes: float | None) -> Comparison:
    """Without a system file, the platform's name and the batch must stand for the GPUs."""
    machine = of_run(log)
    name = str(machine.get("accelerator_model_name") or log.value("submission_platform"))
    span = log.value("model_bn_span")
    gpus = (log.value("global_batch_size") or 1) / span if is_number(span) and span > 0 else 1
    with suppress(KeyError, ValueError, TypeError):
        gpus = int(machine["number_of_nodes"]) * int(machine["accelerators_per_node"])

    samples = (log.value("train_samples"), log.value("eval_samples"))
    return compare(name, round(gpus), minutes if samples == IMAGENET_SAMPLES else None)
