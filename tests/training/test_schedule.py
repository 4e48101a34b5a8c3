import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.model.resnet import Network
from common.training.schedule import training_sizes
from tests.support import schedule_of

samples, batches = st.integers(1, 300), st.integers(1, 40)


def rates(*flags, steps_per_epoch):
    schedule = schedule_of("--batch-size=1", *flags, samples=steps_per_epoch)
    return [schedule.learning_rate(step) for step in range(1, schedule.total_steps + 1)]


@given(st.integers(1, 12), st.floats(0, 1), st.integers(1, 40), st.floats(0.01, 30))
def test_polynomial_schedule_is_nvidias_formula(epochs, warmup_fraction, steps, lr):
    flags = f"--num-epochs={epochs}", f"--warmup-epochs={warmup_fraction * epochs}", f"--lr={lr}"
    t, warmup = np.arange(1, epochs * steps + 1), warmup_fraction * epochs * steps
    with np.errstate(all="ignore"):
        decayed = 1e-4 + (lr - 1e-4) * (1 - (t - warmup) / (epochs * steps - warmup)) ** 2
        expected = np.where(t <= warmup, lr * t / warmup, decayed)
    found = rates(*flags, steps_per_epoch=steps)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert 0 < min(found) <= max(found) <= lr * (1 + 1e-12)


def test_step_decay_drops_after_each_listed_epoch():
    flags = "--num-epochs=4", "--warmup-epochs=1", "--lr=1", "--lr-step-epochs=2,3"
    assert rates(*flags, steps_per_epoch=2) == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_linear_decay():
    flags = "--lr-step-epochs=linear", "--warmup-epochs=0", "--num-epochs=1", "--lr=2"
    assert rates(*flags, steps_per_epoch=4) == pytest.approx(np.linspace(2, 1e-4, 5)[1:])


@pytest.mark.parametrize(("offset", "first", "last"), [(2, 3, 35), (0, 1, 37), (3, 4, 36)])
def test_evaluation_offset_counts_from_zero(offset, first, last):
    flags = "--num-epochs=37", "--eval-period=4", f"--eval-offset={offset}"
    schedule = schedule_of(*flags, samples=1)
    assert list(schedule.evaluation_epochs) == list(range(first, last + 1, 4))


@given(samples, batches, st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_is_the_fewest_steps_that_take_every_sample(samples, batch, ranks, accumulate):
    flags = f"--batch-size={batch}", f"--accumulate={accumulate}", "--num-epochs=2"
    schedule = schedule_of(*flags, samples=samples, ranks=ranks)
    plans = [plan for rank in range(ranks) for plan in schedule.plans(rank)]
    taken = np.concatenate([plan.samples[: plan.real] for plan in plans])
    assert (np.bincount(taken, minlength=samples) == 2).all()
    assert len(plans) == schedule.total_steps * ranks * accumulate
    assert 0 <= len(plans) * batch // 2 - samples < batch * ranks * accumulate


@given(samples, batches, st.integers(1, 4), st.integers(0, 30))
def test_a_run_resumes_anywhere_with_accumulation_in_place_of_ranks(samples, batch, parts, done):
    flags = f"--batch-size={batch}", "--num-epochs=3", "--first-size=0.4"
    on_ranks = schedule_of(*flags, samples=samples, ranks=parts)
    steps = list(zip(*map(on_ranks.plans, range(parts)), strict=True))
    expected = [plan for step in steps[done:] for plan in step]
    found = schedule_of(*flags, f"--accumulate={parts}", samples=samples).plans(0, done)
    np.testing.assert_equal(list(map(vars, found)), list(map(vars, expected)))


def test_each_fifth_of_a_run_has_its_image_size():
    flags = "--batch-size=1", "--num-epochs=2", "--image-shape=192", "--first-size=0.5"
    sizes = [plan.image_size for plan in schedule_of(*flags, samples=5).plans(0)]
    assert sizes == [96, 96, 96, 96, 128, 128, 160, 160, 192, 192]


@given(st.integers(16, 2048), st.floats(0.01, 1), st.floats(0.01, 1))
def test_images_only_grow_and_never_past_the_test_size(size, a, b):
    def sizes_of(*flags):
        return training_sizes(schedule_of(f"--image-shape={size}", *flags, samples=1).settings)

    sizes = sizes_of(f"--first-size={min(a, b)}", f"--last-size={max(a, b)}")
    assert sizes == sorted(sizes) and min(size, 32) <= sizes[0] <= sizes[-1] <= size
    assert sizes_of() == [size] * len(sizes)


def test_cosine_decay_and_a_held_rate():
    flags = "--num-epochs=1", "--lr=2", "--end-lr=0"
    cosine = rates(*flags, "--lr-step-epochs=cosine", "--warmup-epochs=0.2", steps_per_epoch=10)
    assert cosine == pytest.approx([1, *(1 + np.cos(np.pi * np.arange(9) / 8))])
    held = "--lr-step-epochs=linear", "--warmup-epochs=0", "--hold-share=0.6"
    assert rates(*flags, *held, steps_per_epoch=5) == pytest.approx([2, 2, 2, 1, 0])


@given(samples, st.integers(1, 400), st.floats(0, 0.95))
def test_a_runs_flops_are_those_of_its_steps(samples, most_steps, shallow):
    flags = "--batch-size=7", "--num-epochs=3", "--first-size=0.4", "--zero-gamma"
    limits = f"--max-steps={most_steps}", f"--shallow-share={shallow}"
    schedule = schedule_of(*flags, *limits, samples=samples)
    sizes = [plan.image_size for plan in schedule.plans(0)]
    assert len(sizes) == min(most_steps, schedule.total_steps)

    whole = Network(10)
    networks = [whole.truncated(1)] * schedule.shallow_steps + [whole] * len(sizes)
    expected = sum(7 * network.flops(size) for network, size in zip(networks, sizes, strict=False))
    assert schedule.flops(whole) == expected
