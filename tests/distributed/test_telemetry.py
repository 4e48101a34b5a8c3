"""nvidia-ml-py against a stand-in libnvidia-ml, which gives NVML's documented return codes."""

import json
import math
import resource
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from common.acceptance import diagnosis
from common.distributed import telemetry
from common.distributed.cluster import Cluster
from common.distributed.gpus import Gpu
from common.training import recorder
from common.training.monitor import Monitor
from tests.support import metrics, summary, write

# $NVML_<function> overrides an answer, and a negative one is an error's code.
LIBRARY = """
#include <stdio.h>
#include <stdlib.h>
static long long ask(const char* name, long long usual) {
  char key[80]; sprintf(key, "NVML_%s", name);
  return getenv(key) ? atoll(getenv(key)) : usual;
}
#define GIVE(name, usual) { long long x = ask(#name, usual); \\
  if (x < 0) return -x; *out = x; return 0; }
#define PLAIN(name, type, usual) int nvmlDeviceGet##name(void* gpu, type* out) GIVE(name, usual)
#define OF_A_KIND(name, usual) \\
  int nvmlDeviceGet##name(void* gpu, int kind, unsigned* out) GIVE(name, usual)
int nvmlInitWithFlags(int flags) { return -ask("Init", 0); }
const char* nvmlErrorString(int code) { return "an error"; }
int nvmlSystemGetDriverVersion(char* out, int size) { sprintf(out, "580.65"); return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(char* id, long long* out) GIVE(Handle, 1)
static long long energy;
PLAIN(TotalEnergyConsumption, long long, energy += 5000)
PLAIN(PowerUsage, unsigned, 650000)
PLAIN(CurrentClocksThrottleReasons, long long, 4)
PLAIN(EnforcedPowerLimit, unsigned, 700000)
PLAIN(PowerManagementDefaultLimit, unsigned, 700000)
PLAIN(CurrPcieLinkWidth, unsigned, 16)
PLAIN(MaxPcieLinkWidth, unsigned, 16)
OF_A_KIND(ClockInfo, 1755)
OF_A_KIND(Temperature, 61)
int nvmlDeviceGetTotalEccErrors(void* gpu, int kind, int since, long long* out) GIVE(Ecc, 0)
int nvmlDeviceGetRemappedRows(void* gpu, int* a, int* b, int* out, int* failed) GIVE(Pending, 0)
"""
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST = -3, -4, -6, -9, -15
GPU = Gpu("H100", (9, 0), "0000:3B:00.0")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    return pynvml.CDLL(str(path))


@pytest.fixture
def sensor(library, monkeypatch):
    def answering(**answers):
        for name, value in answers.items():
            monkeypatch.setenv(f"NVML_{name}", str(value))
        return telemetry.Sensor(GPU)

    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return answering


def test_a_sound_gpu_with_an_older_driver(sensor):
    assert sensor().read() == (1755, 650, 61, 4)
    assert (sensor().faults(), sensor().driver()) == ([], "580.65")


@pytest.mark.parametrize(
    ("answers", "fault"),
    [
        ({"Ecc": 2}, "2 uncorrected ECC"),
        ({"Pending": 1}, "waiting to remap"),
        ({"EnforcedPowerLimit": 400_000}, "400 W, not the default 700 W"),
        ({"CurrPcieLinkWidth": 8}, "x8, not x16"),
    ],
)
def test_each_fault_is_found(sensor, answers, fault):
    (found,) = sensor(**answers).faults()
    assert fault in found


@pytest.mark.parametrize("code", [NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST])
def test_what_a_card_does_not_answer_is_left_out(sensor, code):
    names = ("Ecc", "Pending", "TotalEnergyConsumption", "PowerUsage", "EnforcedPowerLimit")
    consumer_card = sensor(**dict.fromkeys(names, code))
    monitor = Monitor(consumer_card)
    monitor.clock_starts()
    monitor.clock_stops()
    assert (consumer_card.faults(), monitor.total_joules(Cluster())) == ([], None)
    assert json.loads(json.dumps(monitor.take_epoch(Cluster()), allow_nan=False)) == {
        "gpu_clock_mhz": 1755,
        "gpu_celsius": 61,
        "gpu_throttling": ["power cap"],
    }


@pytest.mark.parametrize("answers", [{"Init": DRIVER_NOT_LOADED}, {"Handle": NOT_FOUND}])
def test_without_nvml_nothing_is_claimed(sensor, answers):
    blind = sensor(**answers)
    assert blind.obstacle.startswith("NVML says") and math.isnan(blind.read().watts)
    assert Monitor(blind).take_epoch(Cluster()) == {}


def test_a_run_records_its_gpu_and_the_energy_to_target(sensor, monkeypatch, in_process):
    monkeypatch.setattr(recorder, "Sensor", lambda _: sensor(CurrentClocksThrottleReasons=0x44))
    _, folder = in_process("--accuracy-threshold=0")
    (epoch,) = metrics(folder, "epoch")
    assert (epoch["gpu_watts"], epoch["gpu_celsius"]) == (650, 61)
    assert epoch["gpu_throttling"] == ["power cap", "hardware thermal slowdown"]
    assert summary(folder)["gpu_joules_to_target"] == 5


def test_gpus_on_several_hosts_need_infiniband_and_lockable_memory(tmp_path, monkeypatch):
    def faults():
        found = diagnosis.Findings()
        diagnosis._check_infiniband(found, SimpleNamespace(gpu=GPU), SimpleNamespace(hosts="ab"))
        return " ".join(found.faults)

    monkeypatch.setattr(diagnosis, "_INFINIBAND", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 16, 1 << 16))
    write(tmp_path / "mlx5_0/ports/1/state", "1: DOWN")
    assert "no InfiniBand port is active" in faults()
    write(tmp_path / "mlx5_1/ports/1/state", "4: ACTIVE")
    assert "only 64 kB of memory may be locked" in faults() and "no InfiniBand" not in faults()


def test_the_host_that_differs_is_named():
    def rank(host, nccl):
        versions = {"nvidia-nccl-cu13": nccl}
        return diagnosis.Findings(
            {"host": host, "versions": versions, "device_summary": "8 x H100"}
        )

    ((where, fault),) = diagnosis.all_faults(
        [rank("a", "2.27"), rank("b", "2.2"), rank("c", "2.27")]
    )
    assert (where, "is 2.2, but 2.27 on a" in fault) == ([1], True)
