"""Whether DALI got the GPU's JPEG engines. Without them it falls back, and does not say so."""

import ctypes
import re
from pathlib import Path

_NVJPEG_BACKEND_HARDWARE = 3


def describe_hardware_decoder(gpu: int, load: float) -> str:
    """For a process in which DALI has built a pipeline, and so has loaded nvJPEG."""
    if not load:
        return "hardware decoder off by --dali-hw-decoder-load 0"
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return (
            "no hardware decoder, as libnvcuvid is missing "
            "(a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video)"
        )
    loaded = re.search(r"/\S*/libnvjpeg\.so\S*", Path("/proc/self/maps").read_text())
    if not loaded:
        return "hardware decoder unknown, as this DALI loads no libnvjpeg to ask"
    if not _has_engines(ctypes.CDLL(loaded[0]), gpu):
        return "no hardware decoder, as nvJPEG finds none on this GPU"
    return f"hardware decoder for {load:.0%} of the images"


def _has_engines(nvjpeg: ctypes.CDLL, gpu: int) -> bool:
    """The call by which nvImageCodec decides it, in this rank's context and not that of GPU 0."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    handle = ctypes.c_void_p()

    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    cuda.cuCtxPushCurrent_v2(context)
    status = nvjpeg.nvjpegCreateEx(_NVJPEG_BACKEND_HARDWARE, None, None, 0, ctypes.byref(handle))
    if status == 0:
        nvjpeg.nvjpegDestroy(handle)
    cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    return status == 0
