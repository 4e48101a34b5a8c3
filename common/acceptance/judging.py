"""Tells a slow rank, host or link from a noisy one.

Each is timed for some rounds, and each round's rate is divided by a reference, such as the others'
rate in that round. Of n such ratios, with the median m and the median absolute deviation d,

    error = 1.86 d / sqrt(n)        the standard error of m, if the noise were normal

    sound   m - 2 error >= 1 - tolerance
    slow    m < 1 - tolerance, and m + 3 error < 1 - tolerance / 2, and every timing by itself has
            m < 1 - tolerance / 2, and there were at least three

Whatever is neither is timed again, along with all the others, and in the end is called too noisy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..distributed.cluster import Cluster

MOST_TIMINGS = 4
_ERROR_OF_A_MEDIAN = 1.2533 * 1.4826
_FEW_UNITS = 16  # among more, a unit's own rate hardly moves the reference


@dataclass(frozen=True)
class Standard:
    name: str  # as in "the median"
    ratios: Callable[[np.ndarray], np.ndarray]  # from units x rounds of rates, in the same shape
    tolerance: float


@dataclass(frozen=True)
class Judgement:
    standard: Standard
    ratios: np.ndarray
    errors: np.ndarray
    slow: np.ndarray  # the units' numbers
    unclear: np.ndarray

    def shortfall(self, unit: int) -> str:
        return f"{1 - self.ratios[unit]:.0%} below {self.standard.name}"

    def doubt(self, what: str, units: str) -> list[str]:
        if not len(self.unclear):
            return []
        noise = 2 * self.errors[self.unclear].max()
        return [
            f"{what} of {len(self.unclear)} {units} is uncertain by up to {noise:.1%} against "
            f"{self.standard.name}; stop other work on these hosts, or give more --minutes"
        ]


def peers(tolerance: float, quantile: float = 0.5, name: str = "the median") -> Standard:
    def ratios(rates: np.ndarray) -> np.ndarray:
        if len(rates) == 1:
            return np.ones_like(rates)
        if len(rates) > _FEW_UNITS:
            return rates / np.quantile(rates, quantile, axis=0)
        others = (np.delete(rates, unit, axis=0) for unit in range(len(rates)))
        return rates / np.array([np.quantile(each, quantile, axis=0) for each in others])

    return Standard(name, ratios, tolerance)


def fixed(name: str, references: np.ndarray | float, tolerance: float) -> Standard:
    return Standard(name, lambda rates: rates / np.reshape(references, (-1, 1)), tolerance)


def judge(timings: Sequence[np.ndarray], standard: Standard) -> Judgement:
    each_timing = [standard.ratios(rates) for rates in timings]
    pooled = np.hstack(each_timing)
    ratios = np.median(pooled, axis=1)
    deviations = np.median(np.abs(pooled - ratios[:, None]), axis=1)
    errors = _ERROR_OF_A_MEDIAN * deviations / math.sqrt(pooled.shape[1])

    line = 1 - standard.tolerance
    halfway = 1 - standard.tolerance / 2
    is_repeated = np.max([np.median(each, axis=1) for each in each_timing], axis=0) < halfway
    is_slow = (ratios < line) & (ratios + 3 * errors < halfway) & is_repeated & (len(timings) > 2)
    is_sound = ratios - 2 * errors >= line
    if len(timings) == MOST_TIMINGS:  # a steady one just above the line is no case of noise
        is_sound |= (ratios >= line) & (errors <= standard.tolerance / 4)
    unclear = np.flatnonzero(~is_slow & ~is_sound)
    return Judgement(standard, ratios, errors, np.flatnonzero(is_slow), unclear)


def time_until_clear(
    measure: Callable[[], np.ndarray],
    standards: Sequence[Standard],
    cluster: Cluster,
    first: np.ndarray | None = None,
) -> tuple[np.ndarray, list[Judgement]]:
    """Each unit's median rate, and a judgement by each standard, on rank 0 alone. Collective.

    `measure` gives rank 0 units x rounds of rates. `first` is such a timing that is made already.
    """
    timings = [measure() if first is None else first]
    while True:
        judgements = [judge(timings, standard) for standard in standards if cluster.is_root]
        is_unclear = any(len(judgement.unclear) for judgement in judgements)
        if len(timings) == MOST_TIMINGS or not cluster.broadcast(is_unclear):
            return np.median(np.hstack(timings), axis=1), judgements
        timings.append(measure())
