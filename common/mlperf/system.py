"""MLPerf's description of a system, filled in from this machine. What it cannot know is empty."""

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
