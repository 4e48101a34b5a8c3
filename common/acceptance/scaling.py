"""The real step on groups of 1, 2, 4... ranks, up to all. All groups of a size run at once."""

import numpy as np

from .devices import TOLERANCE
from .judging import Judgement, fixed, time_until_clear
from .results import Result
from .session import Session
from .timing import Timer

_FRACTION = 0.12  # of the whole time, for all sizes
_ROUNDS = 5


def group_sizes(ranks: int, bn_group: int) -> list[int]:
    """Those above 1."""
    doublings = (bn_group << power for power in range(ranks.bit_length()))
    return sorted({size for size in (*doublings, ranks) if 1 < size <= ranks})


def check_scaling(session: Session) -> Result:
    """Collective."""
    cluster = session.cluster
    if cluster.size == 1:
        return Result.not_run("scaling", "there is one rank")

    result = Result("scaling")
    sizes = group_sizes(cluster.size, session.settings.bn_group)
    seconds = session.seconds(_FRACTION) / len(sizes)
    rates = [rates_alone(session), *(time_groups(session, size, seconds, result) for size in sizes)]

    if cluster.is_root:
        medians = [float(np.median(each)) for each in rates]
        efficiencies = [rate / medians[0] for rate in medians]
        assert session.job_rate
        result.figures |= {
            "ranks": [1, *sizes],
            "images_per_second_per_rank": medians,
            "efficiency": efficiencies,
            f"on_{cluster.size}_ranks": session.job_rate,
        }
        result.summary = (
            f"{session.job_rate:,.0f} images/s on {cluster.size:,} ranks, "
            f"{efficiencies[-1]:.0%} of what they do alone"
        )
    return result


def rates_alone(session: Session) -> np.ndarray:
    """Each rank's images a second, on rank 0 alone, timed now unless a check has. Collective."""
    if session.rank_rates is None:
        session.rank_rates = time_groups(session, 1, session.seconds(_FRACTION) / 4, Result(""))
    return session.rank_rates


def job_rate(session: Session) -> float:
    """All ranks' images a second, timed now unless a check has. Collective."""
    cluster = session.cluster
    if cluster.size == 1:
        return float(rates_alone(session)[0])
    if session.job_rate is None:
        time_groups(session, cluster.size, session.seconds(_FRACTION) / 4, Result(""))
    assert session.job_rate
    return session.job_rate


def time_groups(session: Session, size: int, seconds: float, result: Result) -> np.ndarray:
    """One rank's images a second in each whole group, on rank 0 alone. Collective."""
    cluster = session.cluster
    firsts = slice(0, cluster.size - size + 1, size)
    before = session.baseline.figure("scaling", f"on_{size}_ranks")
    standards = [fixed("the baseline", before / size, TOLERANCE)] if before else []

    def timed(timer: Timer) -> tuple[np.ndarray, list[Judgement]]:
        """It holds the engine, which must go before its allreduce does."""
        return time_until_clear(
            lambda: timer.rates(_ROUNDS, session.images_a_step)[firsts], standards, cluster
        )

    with session.in_groups(cluster.rank // size) as (group, _):
        rates, judgements = timed(session.step_timer(session.start_engine(group), seconds, _ROUNDS))

    if size == cluster.size:
        session.job_rate = cluster.broadcast(size * float(rates.sum()))
    for judgement in judgements:
        result.doubts += judgement.doubt(f"the step on {size} ranks", "group(s)")
        for group_index in judgement.slow:
            message = (
                f"the step on the {size:,} ranks from rank {group_index * size} on is "
                f"{judgement.shortfall(group_index)}; see the other checks for the cause"
            )
            result.name_host(cluster.host_of(group_index * size), message)
    return rates
