"""An earlier accept.json, as the standard for this run's figures."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..distributed.cluster import Cluster
from ..errors import InputError
from ..files import read_text

FORMAT_VERSION = 1
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Baseline:
    """With no file, it has no figure."""

    rank_hosts: list[str]
    figures: dict[str, dict[str, Any]]  # of each check

    @classmethod
    def read(cls, path: Path | None, workload: dict[str, Any]) -> "Baseline":
        if path is None:
            return cls([], {})
        try:
            stored = json.loads(read_text(path, _MAX_BYTES))
            if stored["version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer rn50; upgrade to read it")
            before = dict(stored["workload"])
            figures = {name: dict(check["figures"]) for name, check in stored["checks"].items()}
            baseline = cls(list(map(str, stored["rank_hosts"])), figures)
            for rates in figures.get("devices", {}).values():
                if np.shape(rates) != (len(baseline.rank_hosts),) or not np.min(rates) > 0:
                    raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{path} is not an accept.json of rn50's") from None

        for name, value in workload.items():
            if before.get(name) != value:
                raise InputError(
                    f"{path} cannot be the baseline: its {name} was {before.get(name)} and is now "
                    f"{value}; give the flags that it was made with"
                )
        return baseline

    def of_each_rank(self, name: str, cluster: Cluster) -> np.ndarray | None:
        """A device's own figure where the baseline has its host, and else the median."""
        rates = self.figures.get("devices", {}).get(name)
        if rates is None:
            return None
        known = dict(zip(_devices(self.rank_hosts), rates, strict=True))
        median = np.median(rates)
        devices = _devices([cluster.host_of(rank) for rank in range(cluster.size)])
        return np.array([known.get(device, median) for device in devices])

    def figure(self, check: str, name: str) -> float | None:
        value = self.figures.get(check, {}).get(name)
        return value if isinstance(value, float) and value > 0 else None


def _devices(rank_hosts: list[str]) -> list[tuple[str, int]]:
    """Each rank's host, and its place among that host's ranks."""
    seen: dict[str, int] = {}
    devices = []
    for host in rank_hosts:
        seen[host] = seen.get(host, -1) + 1
        devices.append((host, seen[host]))
    return devices
