"""What rn50 decides about GPUs, from made-up drivers and devices."""

import json
import os
import subprocess

import pytest
import torch

from common.distributed.gpus import Gpu, assign_gpus
from common.engines.protocol import Placement
from common.engines.torch.allreduce import wire_dtype
from common.engines.torch.engine import has_code_for
from common.errors import InputError
from common.training.context import images_that_fit
from tests.support import ROOT, launch, parse, rn50, small_run, write

BROKEN_DRIVER = """
int cuInit(int flags) { return STATUS; }
int cuGetErrorString(int status, const char** text) { *text = "not ready"; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int gpu) { return 0; }
int cuCtxPushCurrent_v2(void* context) { return 0; }
int cuCtxPopCurrent_v2(void** context) { return 0; }
"""
NVJPEG = """
int nvjpegCreateEx(int backend, void* a, void* b, int flags, void** handle) {
  return backend == 3 ? STATUS : 0;
}
int nvjpegDestroy(void* handle) { return 0; }
"""


def with_library(folder, name, source="", status=0):
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", folder / name]
    subprocess.run(command, input=source, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.mpi
def test_a_driver_that_does_not_start_is_a_fault_and_not_a_cpu_run(tiny, tmp_path):
    env = with_library(tmp_path, "libcuda.so.1", BROKEN_DRIVER, 802)
    words = [word for word in small_run(tiny, tmp_path / "run") if word not in ("--device", "cpu")]
    done = rn50(*words, env=env, ranks=2)
    assert done.returncode == 2
    assert done.stderr.count("(error 802, not ready): start NVIDIA's Fabric Manager") == 1
    faults = json.loads(rn50("doctor", "--json", env=env).stdout)["faults"]
    assert any("Fabric Manager" in fault for fault in faults)


def test_a_driver_with_no_device_is_no_fault(tmp_path):
    env = with_library(tmp_path, "libcuda.so.1", BROKEN_DRIVER, 100)
    done = launch("-c", "from common.distributed.gpus import *; print(visible_gpus())", env=env)
    assert done.stdout == "[]\n"


def test_the_hardware_decoder_is_claimed_only_if_nvjpeg_has_it(tmp_path):
    def described(nvjpeg_status):
        env = with_library(tmp_path, "libnvjpeg.so.12", NVJPEG, nvjpeg_status)
        code = (
            "from common.data.pipeline.hardware_decoder import *; ctypes.CDLL('libnvjpeg.so.12'); "
            "print(describe_hardware_decoder(0, 0.65))"
        )
        return launch("-c", code, env=env).stdout

    with_library(tmp_path, "libcuda.so.1", BROKEN_DRIVER)
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video" in described(0)
    with_library(tmp_path, "libnvcuvid.so.1")
    assert described(7).startswith("no hardware decoder")
    assert described(0) == "hardware decoder for 65% of the images\n"


@pytest.mark.parametrize(
    ("seen", "listed", "indices"),
    [
        (["abcd"] * 3, [], [0, 1, 2]),
        (["abcd"] * 2, [2, 3], [2, 3]),
        (["a", "b", "c"], [], [0, 0, 0]),
        (["a", "b"], [0, 1], [0, 0]),
        (["a", "b"], [2, 3], [0, 0]),
        (["ab", "ab", "cd", "cd"], [], [0, 1, 0, 1]),
        (["", ""], [], [None, None]),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(seen, listed, indices):
    assert assign_gpus(seen, listed) == indices


@pytest.mark.parametrize(("seen", "listed"), [(["a"] * 2, []), (["ab"] * 3, []), (["ab"] * 2, [1])])
def test_ranks_never_share_a_gpu(seen, listed):
    with pytest.raises(InputError, match="need a GPU each"):
        assign_gpus(seen, listed)


@pytest.mark.parametrize(("gibibytes", "batch"), [(15.8, 200), (31.7, 400), (79.2, 400)])
def test_a_presets_batch_fits_the_device_and_keeps_the_global_one(gibibytes, batch):
    settings = parse("--config=imagenet-8xh100", "--data-train=a", "--data-val=b")
    room = images_that_fit(settings, Gpu("GPU", (7, 0), memory_bytes=int(gibibytes * 2**30)))
    fitted = settings.fitted(8, room)
    assert (fitted.batching(8).batch_size, fitted.accumulate) == (batch, 400 / batch)


def test_which_gpus_a_pytorch_wheel_serves():
    wheel = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]
    served = [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)]
    assert all(has_code_for(gpu, wheel) for gpu in served)
    assert not any(has_code_for(gpu, wheel) for gpu in [(6, 0), (7, 0), (11, 0)])


@pytest.mark.parametrize(
    ("driver", "capabilities", "cuda"),
    [("580.65.06", "9.0", 13), ("570.1", "9.0", 12), ("590.1", "10.0\n7.0", 12), ("", "", 13)],
)
def test_setup_picks_pytorch_by_driver_and_gpu(tmp_path, driver, capabilities, cuda):
    script = f'#!/bin/sh\ncase $1 in *driver*) echo "{driver}";; *) echo "{capabilities}";; esac'
    write(tmp_path / "nvidia-smi", script).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert int(subprocess.check_output([ROOT / "scripts/torch_cuda.sh"], env=env)) == cuda


@pytest.mark.parametrize(("dtype", "wire"), [("bfloat16", torch.float32), ("float16", torch.half)])
def test_gradients_are_never_summed_in_bfloat16(dtype, wire):
    assert wire_dtype(Placement("torch", 0, "GPU", dtype, 1)) == wire
