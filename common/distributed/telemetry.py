"""What NVML says of a rank's GPU. Cards and drivers differ in what they answer, so any figure may
be missing, and no failure of NVML's stops a run."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from .gpus import Gpu

# Bits of NVML's clock event reasons. A GPU under full load is expected to sit at its power cap.
POWER_CAP = "power cap"
THROTTLE_REASONS = {
    0x04: POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_POWER_LIMIT_SLACK = 0.98


class Reading(NamedTuple):
    """NaN where NVML has no answer."""

    clock_mhz: float = math.nan
    watts: float = math.nan
    celsius: float = math.nan
    throttle_bits: float = 0


class Sensor:
    def __init__(self, gpu: Gpu | None) -> None:
        self._handle = None
        self.obstacle = "there is no GPU"
        if gpu:
            try:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id)
                self.obstacle = ""
            except pynvml.NVMLError as error:
                self.obstacle = f"NVML says: {error}"

    def read(self) -> Reading:
        bits = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if math.isnan(bits):  # its name before driver 535
            bits = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return Reading(
            clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            watts=self._ask(pynvml.nvmlDeviceGetPowerUsage) / 1000,
            celsius=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            throttle_bits=0 if math.isnan(bits) else bits & sum(THROTTLE_REASONS),
        )

    def joules(self) -> float:
        """Since the driver was loaded."""
        return self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption) / 1000

    def driver(self) -> str | None:
        with suppress(pynvml.NVMLError):
            return str(pynvml.nvmlSystemGetDriverVersion()) if self._handle else None
        return None

    def faults(self) -> list[str]:
        """Each with its remedy. Every comparison with NaN is false."""
        faults = []
        errors = self._ask(
            pynvml.nvmlDeviceGetTotalEccErrors,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        )
        if errors > 0:
            faults.append(f"its GPU has had {errors} uncorrected ECC error(s); have it replaced")

        rows = self._ask(pynvml.nvmlDeviceGetRemappedRows)
        _, uncorrectable, is_pending, has_failed = rows if isinstance(rows, tuple) else (0, 0, 0, 0)
        if has_failed:
            faults.append("its GPU has failed to remap a row of memory; have it replaced")
        elif is_pending:
            faults.append("its GPU is waiting to remap a row of memory; reset it or reboot")
        elif uncorrectable:
            faults.append(
                f"its GPU has remapped {uncorrectable} row(s) after uncorrectable errors; "
                "report that to the vendor"
            )

        limit = self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit) / 1000
        usual = self._ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit) / 1000
        if limit < _POWER_LIMIT_SLACK * usual:
            faults.append(
                f"its GPU's power limit is {limit:.0f} W, not the default {usual:.0f} W; raise it "
                f"with nvidia-smi -pl {usual:.0f}"
            )

        lanes = self._ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth)
        most_lanes = self._ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth)
        if lanes < most_lanes:
            faults.append(f"its GPU's PCIe link is x{lanes}, not x{most_lanes}; have it reseated")
        return faults

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        if self._handle:
            with suppress(pynvml.NVMLError):
                return query(self._handle, *arguments)
        return math.nan


def throttle_reasons(bits: float) -> list[str]:
    return [reason for bit, reason in THROTTLE_REASONS.items() if int(bits) & bit]
