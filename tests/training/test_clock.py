"""Nothing but training is on the clock: reports, votes and checkpoints hold no step up."""

import threading
import time
from types import SimpleNamespace

import pytest

from common.distributed.background import Background
from common.distributed.cluster import Cluster
from common.distributed.telemetry import Sensor
from common.engines.protocol import Totals
from common.mlperf.rules import submission_faults
from common.settings.schema import Batching
from common.training import vote
from common.training.evaluation import predictions
from common.training.meter import Meter, Position
from common.training.monitor import Monitor
from tests.support import checkpoint_steps, metrics, shallow_run


def metered_epoch(pending_totals, waited=0.0):
    """Returns the meter, and the list into which the epoch's times will go."""
    found = []
    listener = SimpleNamespace(
        steps_done=lambda *_: None, epoch_measured=lambda _, times: found.append(times)
    )
    engine = SimpleNamespace(queue_totals=iter(pending_totals).__next__)
    meter = Meter(engine, Background(Cluster()), Batching(8, 1, 1), Monitor(Sensor(None)), listener)
    meter.start_epoch(Position(1, 0, 0.0, 0.0))
    meter.report(Position(1, 1, 0.1, waited), ends_epoch=True)
    return meter, found


def at_the_start():
    return Totals(0.0, 0, 0, 0.0, 0.0, ended_at=0)


@pytest.mark.parametrize(
    ("busy", "waited", "idle", "starved"), [(9, 9.3, 0.1, 0.1), (4, 2, 0.6, 0.2)]
)
def test_a_host_that_waits_while_its_device_works_costs_nothing(busy, waited, idle, starved):
    meter, found = metered_epoch([at_the_start, lambda: Totals(1, 8, 0, 0.1, busy, 10)], waited)
    meter.settle()
    assert (found[0].idle_share, found[0].input_wait_share) == pytest.approx((idle, starved))


def test_a_report_does_not_wait_for_the_device():
    device_done = threading.Event()
    meter, found = metered_epoch(
        [at_the_start, lambda: device_done.wait(10) and Totals(4.0, 8, 0, 0.1, 1, 1)]
    )
    assert not found
    device_done.set()
    meter.settle()
    assert found[0].loss == 0.5


def test_quick_steps_vote_rarely_and_every_vote_is_read(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    ballot = vote.Vote(Background(Cluster()), step=0)
    outcomes = {}
    for step in range(1, 400):
        now[0] += 1 / 256
        if ballot.is_due(step):
            outcomes[step] = ballot.cast(step, stops=False, saves=len(outcomes) == 8).saves
    steps = list(outcomes)
    assert steps[-1] - steps[-2] == 256 * vote.PERIOD_SECONDS
    assert [step for step, saves in outcomes.items() if saves] == [steps[9]]


def test_evaluation_queues_a_batch_before_it_reads_the_last():
    order = []

    def queue_logits(images):
        order.append(f"queue {images}")
        return lambda: order.append(f"read {images}")

    batches = [SimpleNamespace(images=n, labels=n) for n in range(3)]
    found = predictions(SimpleNamespace(queue_logits=queue_logits), batches)
    assert [labels for _, labels in found] == [0, 1, 2]
    assert order == ["queue 0", "queue 1", "read 0", "queue 2", "read 1", "read 2"]


@pytest.mark.slow
def test_the_only_checkpoint_of_a_short_run_comes_after_the_clock(tiny, tmp_path):
    assert shallow_run(tiny, tmp_path, "--engine=mxnet").returncode == 0
    assert checkpoint_steps(tmp_path) == [9]
    assert metrics(tmp_path, "checkpoint")[0]["seconds"] > metrics(tmp_path, "eval")[-1]["seconds"]


def test_a_closed_run_says_what_keeps_it_from_being_submitted():
    assert not list(submission_faults(caches_dropped=True, init_seconds=1800))
    cache, start_up = submission_faults(caches_dropped=False, init_seconds=1900)
    assert "page cache" in cache and "took 32 minutes" in start_up
