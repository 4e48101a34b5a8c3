import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.config import ScheduleSettings
from common.schedule import evaluation_epochs, learning_rate


@given(st.integers(1, 12), st.floats(0, 1), st.integers(1, 40), st.floats(0.01, 30))
def test_polynomial_schedule_is_nvidias_formula(epochs, warmup_share, steps, lr):
    settings = ScheduleSettings(num_epochs=epochs, warmup_epochs=warmup_share * epochs, lr=lr)
    t, warmup = np.arange(1, epochs * steps + 1), settings.warmup_epochs * steps
    with np.errstate(all="ignore"):
        decayed = 1e-4 + (lr - 1e-4) * (1 - (t - warmup) / (epochs * steps - warmup)) ** 2
        expected = np.where(t <= warmup, lr * t / warmup, decayed)
    found = [learning_rate(settings, int(step), steps) for step in t]
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert 0 < min(found) <= max(found) <= lr * (1 + 1e-12)


def test_step_decay_drops_after_each_listed_epoch():
    settings = ScheduleSettings(num_epochs=4, warmup_epochs=1, lr=1, lr_step_epochs="2,3")
    found = [learning_rate(settings, step, 2) for step in range(1, 9)]
    assert found == pytest.approx([0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(("offset", "first", "last"), [(2, 3, 35), (0, 1, 37), (3, 4, 36)])
def test_evaluation_offset_counts_from_zero(offset, first, last):
    settings = ScheduleSettings(num_epochs=37, eval_period=4, eval_offset=offset)
    assert list(evaluation_epochs(settings)) == list(range(first, last + 1, 4))
