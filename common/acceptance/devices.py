"""Each device alone, and all at once, so that they share power and cooling as they do in a run."""

from functools import partial

import numpy as np

from ..distributed.cluster import Cluster
from ..engines.selection import open_lone_device
from .judging import Judgement, fixed, peers, time_until_clear
from .results import Result
from .session import Session
from .timing import Timer

TOLERANCE = 0.05
REMEDY = "check its clocks, cooling and power, and for other processes on it"
_STEP_FRACTION = 0.08  # of the whole time, for one timing
_KERNEL_FRACTION = 0.015
# On a GPU and on a CPU: far beyond the caches, and yet quick.
_MATRIX_SIZES = (8192, 1024)
_COPY_BYTES = (1 << 30, 64 << 20)
# Each figure's key, and its name and unit for people.
_FIGURES = {
    "images_per_second": ("the training step", "images/s"),
    "matmul_tflops": ("a matrix product", "TFLOP/s"),
    "copy_gigabytes_per_second": ("a copy", "GB/s"),
}


def check_devices(session: Session) -> Result:
    """Collective."""
    result = Result("devices")
    seconds = session.seconds(_STEP_FRACTION)
    timer = session.step_timer(session.start_engine(Cluster()), seconds, alone=True)
    session.rank_rates = _check(
        session, result, "images_per_second", timer, session.images_a_step, seconds
    )

    device = open_lone_device(session.context.placement)
    size = _MATRIX_SIZES[session.context.gpu is None]
    size_bytes = _COPY_BYTES[session.context.gpu is None]
    seconds = session.seconds(_KERNEL_FRACTION)
    timer = session.timer(device.matmul(size), device.wait, seconds, alone=True)
    _check(session, result, "matmul_tflops", timer, 2 * size**3 / 1e12, seconds)
    timer = session.timer(device.copy(size_bytes), device.wait, seconds, alone=True)
    # CPU ranks share their host's memory, and differ by up to 15% with the pages that they get.
    is_judged = session.context.gpu is not None
    gigabytes = 2 * size_bytes / 1e9
    _check(session, result, "copy_gigabytes_per_second", timer, gigabytes, seconds, is_judged)

    session.slow_ranks = {finding.rank for finding in result.findings if finding.rank is not None}
    return result


def record(
    result: Result, key: str, rates: np.ndarray, judgements: list[Judgement], cluster: Cluster
) -> None:
    name, unit = _FIGURES[key]
    result.figures[key] = rates.tolist()
    spread = f"{np.median(rates):,.4g} {unit} ({rates.min():,.4g} to {rates.max():,.4g})"
    result.summary = "; ".join(filter(None, (result.summary, spread)))

    named: set[int] = set()
    for judgement in judgements:
        result.doubts += judgement.doubt(name, "rank(s)")
        for rank in sorted(set(judgement.slow.tolist()) - named):
            named.add(rank)
            figure = f"{name} runs at {rates[rank]:,.4g} {unit}"
            result.name_rank(cluster, rank, f"{figure}, {judgement.shortfall(rank)}; {REMEDY}")


def _check(
    session: Session,
    result: Result,
    key: str,
    timer: Timer,
    amount: float,
    seconds: float,
    is_judged: bool = True,
) -> np.ndarray:
    cluster = session.cluster
    standards = [peers(TOLERANCE)]
    if (before := session.baseline.of_each_rank(key, cluster)) is not None:
        standards.append(fixed("its baseline", before, TOLERANCE))
    if not is_judged:
        standards = []

    measure = partial(timer.rates, session.rounds_within(timer, seconds), amount)
    rates, judgements = time_until_clear(measure, standards, cluster)
    if cluster.is_root:
        record(result, key, rates, judgements, cluster)
    return rates
