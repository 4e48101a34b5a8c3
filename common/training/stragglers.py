"""Names a rank that holds the others up, from the part of a step that each does alone."""

from typing import Any

import numpy as np

from ..distributed.cluster import Cluster

_LAGGING_RATIO = 1.3
_JITTER_SECONDS = 0.02  # a lag that adds up to less may be the scheduler's doing


def find_straggler(seconds: np.ndarray, timings: int, cluster: Cluster) -> dict[str, Any] | None:
    """`seconds` has a median of that many timings for each rank."""
    rank = int(seconds.argmax())
    usual = float(np.quantile(seconds, 0.5, method="lower"))
    lag = float(seconds[rank]) - usual
    if not usual or 1 + lag / usual < _LAGGING_RATIO or lag * timings < _JITTER_SECONDS:
        return None
    return {"rank": rank, "host": cluster.host_of(rank), "ratio": round(1 + lag / usual, 2)}


def describe_straggler(straggler: dict[str, Any], cluster: Cluster) -> str:
    name = cluster.name(straggler["rank"])
    return f"Straggler: {name} takes {straggler['ratio']:.1f}x as long as is usual"
