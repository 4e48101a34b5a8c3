"""A run's telemetry: each epoch's extremes over all GPUs, and the energy on the clock."""

import math
import time
from typing import Any

import numpy as np

from ..distributed.cluster import Cluster
from ..distributed.telemetry import THROTTLE_REASONS, Reading, Sensor

_READING_SECONDS = 1.0  # NVML's own figures change no faster, and a query can take milliseconds


class Monitor:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._readings: list[Reading] = []
        self._read_at = -math.inf
        self._joules = math.nan

    def sample(self) -> None:
        if time.monotonic() - self._read_at >= _READING_SECONDS:
            self._read_at = time.monotonic()
            self._readings.append(self._sensor.read())

    def take_epoch(self, cluster: Cluster) -> dict[str, Any]:
        """Fields for metrics.jsonl. One that no GPU gives is left out. Collective."""
        clocks, watts, celsius, bits = np.array(self._readings or [self._sensor.read()]).T
        self._readings = []

        throttled = [(bits.astype(int) & bit).any() for bit in THROTTLE_REASONS]
        extremes = np.nan_to_num([-clocks.min(), celsius.max(), watts.max()], nan=-math.inf)
        negated_clock, hottest, most_watts, *throttled = cluster.allreduce_max(
            *extremes, *throttled
        )
        (total_watts,) = cluster.allreduce_sum(np.array([watts.mean()])).tolist()

        fields = {
            "gpu_clock_mhz": -negated_clock,
            "gpu_celsius": hottest,
            "gpu_watts": total_watts / cluster.size,
            "gpu_peak_watts": most_watts,
        }
        known: dict[str, Any] = {n: round(v, 1) for n, v in fields.items() if math.isfinite(v)}
        if known:
            reasons = zip(THROTTLE_REASONS.values(), throttled, strict=True)
            known["gpu_throttling"] = [reason for reason, is_seen in reasons if is_seen]
        return known

    def clock_starts(self) -> None:
        self._joules = -self._sensor.joules()

    def clock_stops(self) -> None:
        self._joules += self._sensor.joules()

    def total_joules(self, cluster: Cluster) -> float | None:
        """None unless every GPU counts its energy. Collective."""
        (total,) = cluster.allreduce_sum(np.array([self._joules])).tolist()
        return round(total, 1) if math.isfinite(total) else None
