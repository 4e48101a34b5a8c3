"""The rest of the time under full load, for what shows only once the devices are hot."""

import time
import warnings

import numpy as np

from ..distributed.cluster import Cluster
from ..distributed.telemetry import POWER_CAP, THROTTLE_REASONS, Reading, Sensor
from .devices import REMEDY, TOLERANCE
from .judging import Judgement, Standard, peers, time_until_clear
from .results import Result
from .session import ROUNDS, Session

_LEAST_FRACTION = 0.15  # of the whole time, even if start-up has used that up
_SOAK_ROUNDS = 4 * ROUNDS
_LEAST_ROUNDS = 8
_SHARED_DRIFT_TOLERANCE = 0.2  # boost clocks sag on every sound GPU as it warms
_LEAST_THROTTLED_READINGS = 2


def check_soak(session: Session) -> Result:
    """Collective."""
    cluster = session.cluster
    sensor = Sensor(session.context.gpu)
    faults_before = sensor.faults()
    engine = session.start_engine(Cluster())
    seconds = max(session.seconds_left(), session.seconds(_LEAST_FRACTION))
    timer = session.step_timer(engine, seconds, _SOAK_ROUNDS, alone=True)

    # A round's end, its rate, and a reading under its load.
    rounds: list[tuple[float, ...]] = []
    readings: list[Reading] = []
    started = time.monotonic()
    while len(rounds) < _LEAST_ROUNDS or cluster.broadcast(time.monotonic() - started < seconds):
        rate = session.images_a_step / timer.round(lambda: readings.append(sensor.read()))
        rounds.append((time.monotonic() - started, rate, *readings[-1]))
    times, rates, *telemetry = np.moveaxis(cluster.gather_array(np.array(rounds)), 2, 0)

    quarter = len(rounds) // 4
    _, judgements = time_until_clear(
        lambda: timer.rates(max(quarter, _LEAST_ROUNDS), session.images_a_step),
        standards(rates[:, :quarter]) if cluster.is_root else [],
        cluster,
        first=rates[:, -quarter:],
    )
    new_faults = cluster.gather([fault for fault in sensor.faults() if fault not in faults_before])

    result = Result("soak")
    if cluster.is_root:
        record_drift(result, times[0], rates, judgements, session.slow_ranks, cluster)
        record_telemetry(result, telemetry, cluster)
        for rank, faults in enumerate(new_faults):
            for fault in faults:
                result.name_rank(cluster, rank, f"under load, {fault}")
    return result


def standards(early_rates: np.ndarray) -> list[Standard]:
    """Of the last rounds: each rank against the others, and all against their first rounds."""
    start = np.median(early_rates)

    def drift(rates: np.ndarray) -> np.ndarray:
        return np.median(rates, axis=0, keepdims=True) / start

    return [peers(TOLERANCE), Standard("its start", drift, _SHARED_DRIFT_TOLERANCE)]


def record_drift(
    result: Result,
    times: np.ndarray,
    rates: np.ndarray,
    judgements: list[Judgement],
    named_already: set[int],
    cluster: Cluster,
) -> None:
    each, shared = judgements
    medians = np.median(rates, axis=0)
    result.figures |= {
        "seconds": times.tolist(),
        "median_images_per_second": medians.tolist(),
        "least_images_per_second": rates.min(axis=0).tolist(),
    }
    result.summary = f"over {times[-1]:,.0f} s, the rate moved by {shared.ratios[0] - 1:+.1%}"
    result.doubts += each.doubt("the final rate", "rank(s)") + shared.doubt("the drift", "job")

    ratios = each.standard.ratios(rates)
    for rank in sorted(set(each.slow.tolist()) - named_already):
        # The round from which on its rounds fall furthest short of the halfway mark, in sum.
        shortfalls = (1 + each.ratios[rank]) / 2 - ratios[rank]
        onset = int(np.cumsum(shortfalls[::-1])[::-1].argmax())
        since = times[onset - 1] if onset else 0
        message = f"from about {since:,.0f} s into the soak, it ran {each.shortfall(rank)}"
        result.name_rank(cluster, rank, f"{message}; {REMEDY}")
    if len(shared.slow):
        message = f"the whole job ended {shared.shortfall(0)}; check the room's cooling and power"
        result.name_host(cluster.host_of(0), message)


def record_telemetry(result: Result, telemetry: list[np.ndarray], cluster: Cluster) -> None:
    """Each array is ranks x rounds."""
    clocks, watts, celsius, bits = telemetry
    with warnings.catch_warnings(action="ignore"):  # of rounds in which no GPU answered
        for key, series, unit, extreme in (
            ("least_clock_mhz", np.nanmin(clocks, axis=0), "MHz at least", np.nanmin),
            ("most_watts", np.nanmax(watts, axis=0), "W at most", np.nanmax),
            ("most_celsius", np.nanmax(celsius, axis=0), "C at most", np.nanmax),
        ):
            if not np.isnan(series).all():
                result.figures[key] = [None if np.isnan(x) else x for x in series.tolist()]
                result.summary += f"; {extreme(series):,.0f} {unit}"

    for bit, reason in THROTTLE_REASONS.items():
        counts = np.count_nonzero(bits.astype(int) & bit, axis=1)
        for rank in np.flatnonzero(counts >= _LEAST_THROTTLED_READINGS).tolist():
            if reason != POWER_CAP:
                message = f"its GPU was in {reason} in {counts[rank]} of {bits.shape[1]} readings"
                result.name_rank(cluster, rank, f"{message}; check its cooling and power supply")
