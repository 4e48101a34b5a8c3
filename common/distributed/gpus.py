"""The GPUs that the CUDA driver shows, and which of them a rank takes."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from .cluster import Cluster

_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_REMEDIES = {
    802: "start NVIDIA's Fabric Manager",
    803: "the driver's library and its kernel module differ, so reboot or reinstall it",
    804: "take the cuda-compat library off LD_LIBRARY_PATH",
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    bus_id: str = ""
    memory_bytes: int = 0
    uuid: str = ""  # the parts of a GPU that MIG has split share its bus id
    driver: int = 0  # the newest CUDA that it serves, as in 13000
    is_exclusive: bool = False  # to one process at a time


def visible_gpus() -> list[Gpu]:
    """Ask the CUDA driver, which unlike NVML obeys CUDA_VISIBLE_DEVICES."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    count = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    if status:
        name = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(name))
        raise InputError(
            f"the CUDA driver does not start (error {status}, {(name.value or b'?').decode()}): "
            f"{_REMEDIES.get(status, 'see what nvidia-smi says')}; or give --device cpu"
        )
    return [_describe(cuda, index) for index in range(count.value)]


def _describe(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor, mode, driver = (ctypes.c_int() for _ in range(5))
    name, bus_id, uuid = (ctypes.create_string_buffer(size) for size in (256, 32, 16))
    memory = ctypes.c_size_t()

    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
    cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    if hasattr(cuda, "cuDeviceGetUuid_v2"):  # from CUDA 11.4
        cuda.cuDeviceGetUuid_v2(uuid, device)
    cuda.cuDriverGetVersion(ctypes.byref(driver))

    return Gpu(
        name=name.value.decode(),
        capability=(major.value, minor.value),
        bus_id=bus_id.value.decode(),
        memory_bytes=memory.value,
        uuid=uuid.raw.hex(),
        driver=driver.value,
        is_exclusive=mode.value != 0,
    )


def claim_gpu(
    device: str | None, cluster: Cluster, listed: Sequence[int] = ()
) -> tuple[int, Gpu] | tuple[None, None]:
    """This rank's GPU and its index, unless it computes on the CPU. Collective."""
    with cluster.sync_errors():
        gpus = [] if device == "cpu" else visible_gpus()
        if device == "gpu" and not gpus:
            raise InputError("--device gpu was given, but the CUDA driver shows no GPU")
    seen = cluster.local_allgather([f"{gpu.bus_id} {gpu.uuid}" for gpu in gpus])
    with cluster.sync_errors():
        index = assign_gpus(seen, listed)[cluster.local_rank]
    return (None, None) if index is None else (index, gpus[index])


def assign_gpus(seen: Sequence[Sequence[str]], listed: Sequence[int] = ()) -> list[int | None]:
    """For each rank of a host, the first of the GPUs that it sees that no earlier rank took.

    A launcher may show each rank all GPUs, or only its own, so their indices say nothing.
    """
    taken: set[str] = set()
    indices: list[int | None] = []
    for identities in seen:
        sees_only_its_own = len(identities) == 1 and any(other != identities for other in seen)
        if listed and not sees_only_its_own:
            usable = [index for index in listed if index < len(identities)]
        else:
            usable = list(range(len(identities)))

        free = [index for index in usable if identities[index] not in taken]
        if identities and not free:
            raise InputError(
                f"{len(seen)} ranks on one host need a GPU each, but it shows "
                f"{len(taken)}{' of --gpus' if listed else ''}; start fewer ranks or give "
                "--device cpu"
            )
        if free:
            taken.add(identities[free[0]])
        indices.append(free[0] if free else None)
    return indices
