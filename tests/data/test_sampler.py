from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.pipeline.crops import DRAWS_A_SAMPLE, centre_crops, random_crops
from common.data.pipeline.sampler import Sampler, Share

sizes, batches, ranks = st.integers(1, 300), st.integers(1, 40), st.integers(1, 9)


def epoch_of(samples, batch, ranks, seed=5, epoch=1):
    """All ranks' plans, joined in the order of the global batches."""
    batches = range(-(-samples // (batch * ranks)))
    each = [Sampler(samples, batch, r, ranks).training(seed, epoch, batches) for r in range(ranks)]
    plans = [plan for step in zip(*each, strict=True) for plan in step]
    assert all(len(plan.samples) == batch for plan in plans)
    return SimpleNamespace(
        samples=np.concatenate([plan.samples[: plan.real] for plan in plans]),
        draws=np.concatenate([plan.draws[: plan.real] for plan in plans]),
    )


@given(sizes, batches, ranks)
def test_training_takes_every_sample_once(samples, batch, ranks):
    epoch = epoch_of(samples, batch, ranks)
    assert sorted(epoch.samples) == list(range(samples))


@given(sizes, batches, ranks)
def test_order_and_crops_do_not_depend_on_ranks_or_batch(samples, batch, ranks):
    shared, alone = epoch_of(samples, batch, ranks), epoch_of(samples, 7, 1)
    assert (shared.samples == alone.samples).all()
    assert (shared.draws == alone.draws).all()


@given(sizes, batches, ranks)
def test_evaluation_takes_every_sample_once(samples, batch, ranks):
    plans = [plan for r in range(ranks) for plan in Sampler(samples, batch, r, ranks).evaluation()]
    assert sorted(s for plan in plans for s in plan.samples[: plan.real]) == list(range(samples))
    assert all(len(plan.samples) == batch for plan in plans)


def test_each_seed_and_epoch_shuffles_the_whole_set_anew():
    epochs = [epoch_of(10_000, 100, 2, seed, epoch) for seed, epoch in ((1, 1), (1, 2), (2, 1))]
    for columns in (
        [np.arange(10_000), *(e.samples for e in epochs)],
        [e.draws[:, 0] for e in epochs],
    ):
        assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.04


@given(st.integers(1, 7000), st.integers(1, 7000), st.floats(0.001, 1))
def test_boxes_lie_inside_the_image(height, width, least_area):
    shapes = np.tile([height, width], (50, 1))
    draws = np.random.default_rng(0).random((50, DRAWS_A_SAMPLE))
    for boxes, _ in (random_crops(shapes, draws, (least_area, 1)), centre_crops(shapes)):
        assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] >= 1).all()
        assert (boxes[:, :2] + boxes[:, 2:] <= shapes).all()


def test_crops_have_the_asked_distribution():
    draws = np.random.default_rng(0).random((20_000, DRAWS_A_SAMPLE))
    boxes, flips = random_crops(np.full((20_000, 2), 1000), draws, (0.05, 0.7))
    quartiles = np.linspace(0, 1, 5)
    areas, aspects = boxes[:, 2] * boxes[:, 3] / 1e6, np.log(boxes[:, 3] / boxes[:, 2])
    assert np.quantile(areas, quartiles) == pytest.approx(0.05 + 0.65 * quartiles, abs=0.01)
    assert np.quantile(aspects, quartiles) == pytest.approx(
        np.log(4 / 3) * (2 * quartiles - 1), abs=0.01
    )
    assert (boxes[:, :2] + boxes[:, 2:] / 2).mean(axis=0) == pytest.approx([500, 500], abs=5)
    assert flips.mean() == pytest.approx(0.5, abs=0.01)


def test_evaluation_crop_is_224_of_256():
    assert centre_crops(np.array([[256, 384], [1024, 512]]))[0].tolist() == [
        [16, 80, 224, 224],
        [288, 32, 448, 448],
    ]


@given(st.integers(20, 300), batches, st.integers(1, 5), st.integers(1, 4))
def test_hosts_keep_to_their_shares_and_still_take_every_sample_once(samples, batch, hosts, each):
    steps = range(-(-samples // (batch * hosts * each)))

    def taken(host, epoch):
        samplers = (
            Sampler(samples, batch, host * each + place, hosts * each, Share(host, hosts, place))
            for place in range(each)
        )
        plans = (plan for sampler in samplers for plan in sampler.training(5, epoch, steps))
        return sorted(sample for plan in plans for sample in plan.samples[: plan.real])

    assert sorted(s for host in range(hosts) for s in taken(host, 1)) == list(range(samples))
    assert all(taken(host, 1) == taken(host, 2) for host in range(hosts))


def test_a_share_of_sorted_data_holds_every_class_alike():
    classes = Share(3, 8, 0).members(80_000, seed=1) // 8000
    assert np.bincount(classes) == pytest.approx(1000, rel=0.12)


@pytest.mark.parametrize(
    ("hosts", "samples", "share"),
    [([0, 1, 0, 1], 9000, Share(1, 2, 1)), ([0, 0, 0, 1], 9000, None), ([0, 1, 0, 1], 900, None)],
)
def test_only_like_hosts_and_large_sets_get_shares(hosts, samples, share):
    cluster = SimpleNamespace(hosts="ab", host_indices=np.array(hosts), rank=3, local_rank=1)
    assert Share.of_host(cluster, samples) == share
