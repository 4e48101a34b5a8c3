"""The BN statistics that a model is evaluated and saved with."""

from collections.abc import Iterable

import numpy as np

from ..engines.protocol import Engine, Images
from ..model.resnet import BN_DECAY, Network, is_finite


def refit_bn_stats(engine: Engine, network: Network, batches: Iterable[Images]) -> bool:
    """Measures them afresh with the weights as they are. Returns whether they are finite.

    The running average lags about ten steps behind the weights, which in a short run is much of
    their movement (Wu and Johnson, 2021, arXiv 2105.07576). Started from zero, after n batches it
    is a weighted sum whose weights add up to 1 - decay^n.
    """
    before = engine.state(network.bn_stats)
    engine.load_state({name: np.zeros_like(value) for name, value in before.items()})
    count = 0
    for images in batches:
        engine.update_bn_stats(images)
        count += 1

    sums = engine.state(network.bn_stats)
    total_weight = np.float32(1 - BN_DECAY**count)
    # The blocks that a shallow phase leaves out have not run.
    fitted = {
        name: sums[name] / total_weight if sums[name].any() else before[name] for name in sums
    }
    engine.load_state(fitted)
    return is_finite(fitted)
