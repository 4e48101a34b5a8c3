import pytest

from common.mlperf.rules import DataProfile, Division
from tests.support import parse


def broken(preset, *words, train_samples=1_281_167, resized=False):
    settings = parse("--config", preset, "--data-train=t", "--data-val=v", *words)
    data = DataProfile(train_samples, 50_000, 1000, resized)
    return list(
        Division.decide(settings, settings.batching(8).global_batch_size, data).broken_rules
    )


@pytest.mark.parametrize("preset", ["imagenet-8xa100", "imagenet-8xh100"])
def test_imagenet_presets_are_closed_on_imagenet_alone(preset):
    assert broken(preset) == []
    assert broken(preset, train_samples=1_281_166) == ["all of ImageNet"]
    assert broken(preset, resized=True) == ["the original image files"]


@pytest.mark.parametrize(
    "change",
    [
        *("--image-shape=176", "--min-random-area=0.08", "--optimizer=adamw", "--lars-eta=0.002"),
        *("--mom=0.95", "--wd=3e-5", "--wd=0", "--clip-global-norm=1", "--label-smoothing=0.2"),
        *("--lr-step-epochs=30", "--end-lr=0", "--eval-period=1", "--accuracy-threshold=0.75"),
        *("--optimizer=muon", "--lr-step-epochs=linear", "--first-size=0.5", "--zero-gamma"),
        *("--optimizer=sgd --lr=1.0005", "--optimizer=sgd --warmup-epochs=1.5", "--loss=sigmoid"),
    ],
)
def test_each_departure_breaks_one_rule(change):
    assert len(broken("imagenet-8xh100", *change.split())) == 1


def test_momentum_is_free_from_32k():
    assert broken("imagenet-8xh100", "--global-batch-size=32256", "--mom=0.95") == []
    assert broken("imagenet-8xh100", "--global-batch-size=31744", "--mom=0.95") == ["momentum 0.9"]


def test_what_the_rules_leave_free():
    free = "--lr=23 --warmup-epochs=32 --num-epochs=78 --wd=2.5e-5 --batch-size=4096 --mom=0.95"
    assert broken("imagenet-8xh100", *free.split()) == []
