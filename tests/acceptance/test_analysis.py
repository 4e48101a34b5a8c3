"""Judging made-up timings, up to those of 3,584 ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.acceptance import cluster_of, simulated_report
from common.acceptance import judging, links, same_answer, soak
from common.acceptance.results import Result, verdict
from common.distributed.cluster import Cluster
from common.mlperf import published
from common.report import accept_page
from tests.mlperf.made_up_logs import HOSTILE
from tests.report.test_report import Page
from tests.support import write


def judged(speeds, noise, seed=0):
    random = np.random.default_rng(seed)
    timings = []

    def measure():
        timings.append(np.array(speeds)[:, None] * random.normal(1, noise, (len(speeds), 12)))
        return timings[-1]

    _, (judgement,) = judging.time_until_clear(measure, [judging.peers(0.05)], Cluster())
    return judgement, len(timings)


@pytest.mark.parametrize("ranks", [2, 3, 8, 100])
def test_a_slow_rank_is_timed_again_and_named_and_a_sound_job_is_timed_once(ranks):
    judgement, timings = judged([1] * (ranks - 1) + [0.9], noise=0.01)
    assert (judgement.slow.tolist(), len(judgement.unclear), timings) == ([ranks - 1], 0, 3)
    judgement, timings = judged([1] * ranks, noise=0.01)
    assert (len(judgement.slow), len(judgement.unclear), timings) == (0, 0, 1)


@given(st.integers(2, 20), st.floats(0, 0.25), st.integers(0, 1 << 30))
def test_noise_alone_never_names_a_rank(ranks, noise, seed):
    assert not len(judged([1] * ranks, noise, seed)[0].slow)


def test_what_stays_too_noisy_makes_the_verdict_inconclusive():
    judgement, timings = judged([1, 1, 0.95], noise=0.2)
    result = Result("devices", doubts=judgement.doubt("the step", "rank(s)"))
    assert (timings, verdict([result])) == (judging.MOST_TIMINGS, "inconclusive")


def test_a_passing_disturbance_is_not_named():
    timings = iter([np.array([[1.0] * 12, [0.5] * 12])] + [np.ones((2, 12))] * 3)
    _, (judgement,) = judging.time_until_clear(timings.__next__, [judging.peers(0.05)], Cluster())
    assert not len(judgement.slow)


@given(st.integers(2, 500))
def test_every_host_meets_both_neighbours_in_three_rounds(hosts):
    rounds = links.pairings(hosts)
    assert len(rounds) <= 3
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in rounds)
    circle = {frozenset((host, (host + 1) % hosts)) for host in range(hosts)}
    assert {frozenset(pair) for pairs in rounds for pair in pairs} == circle


@pytest.mark.parametrize(
    ("slow_pairs", "host", "words"),
    [([(1, 2)], "b", "between b and c"), ([(0, 2), (1, 2)], "c", "its links to both")],
)
def test_a_bad_link_and_a_bad_host_are_told_apart(slow_pairs, host, words):
    units = [pair for pairs in links.pairings(3) for pair in pairs]
    rates = np.array([[4.0 if pair in slow_pairs else 10.0] * 12 for pair in units])
    judgement = judging.judge([rates] * 3, judging.peers(links.TOLERANCE, 0.75))
    result = Result("links")
    links.record(result, "between_hosts", units, rates[:, 0], [judgement], list("abc"))
    assert [(f.rank, f.host, words in f.message) for f in result.findings] == [(None, host, True)]


def test_two_devices_that_disagree_are_both_named_and_other_kinds_are_not_compared():
    answers = [same_answer.Answer(kind, x, x) for kind, x in ("a1", "a2", "b3")]
    (finding,) = same_answer.judge_answers(answers, cluster_of(list("xyz"), 1)).findings
    assert finding.rank is None and "rank 0 on x and rank 1 on y" in finding.message


def test_a_slowdown_that_begins_mid_soak_is_dated_and_a_shared_one_is_found():
    rates = np.ones((4, 40))
    rates[2, 25:] = 0.9
    rates[:, 30:] *= 0.7
    standards = soak.standards(rates[:, :10])
    judgements = [judging.judge([rates[:, -10:]] * 3, standard) for standard in standards]
    result = Result("soak")
    soak.record_drift(result, np.arange(1, 41), rates, judgements, set(), cluster_of(["a"], 4))
    one, everyone = result.findings
    assert (one.rank, "from about 25 s" in one.message) == (2, True)
    assert (everyone.rank, "30% below its start" in everyone.message) == (None, True)


@pytest.mark.slow
def test_the_page_of_3584_ranks_is_small_and_keeps_names_as_text(tmp_path):
    report = simulated_report([HOSTILE, *(f"node{n}" for n in range(1, 448))], slow_ranks=[3, 2000])
    assert [finding["rank"] for finding in report["findings"]] == [3, 2000]
    path = write(tmp_path / "accept.html", accept_page.render(report))
    page = Page(path)
    assert path.stat().st_size < 2e6
    assert f"rank 3 on {HOSTILE}" in page.texts and not {"script", "img"} & set(page.tags)


@pytest.mark.parametrize(
    ("gpu", "count", "minutes"),
    [
        ("NVIDIA H100 80GB HBM3", 8, 13.326),
        ("NVIDIA H100 PCIe", 8, 20.831),
        ("NVIDIA H200", 8, 12.078),
        ("NVIDIA H100 80GB HBM3", 4000, 0.183),
        ("NVIDIA A100-SXM4-80GB", 64, 2.516),
    ],
)
def test_the_nearest_published_system(gpu, count, minutes):
    nearest = published.compare(gpu, count, 2 * minutes)
    assert (nearest.minutes, nearest.share) == (minutes, 0.5)
