import math

import numpy as np
import pytest

from common.model.resnet import Network


def test_size_is_resnet50s():
    shapes = Network(1000).parameters
    assert len(shapes) == 161
    assert sum(map(math.prod, shapes.values())) == 25_557_032


def test_initial_weights_follow_the_rules():
    state = Network(1000).initial_state(3)
    assert state["conv1.weight"].std() == pytest.approx(math.sqrt(2 / 147), rel=0.03)
    assert state["layer3.0.conv3.weight"].std() == pytest.approx(math.sqrt(2 / 256), rel=0.01)
    assert state["layer4.1.conv2.weight"].std() == pytest.approx(math.sqrt(2 / 4608), rel=0.01)
    assert state["fc.weight"].std() == pytest.approx(0.01, rel=0.01)
    for name, value in state.items():
        assert value.dtype == np.float32
        if value.ndim == 1:
            assert (value == name.endswith((".weight", "running_var"))).all(), name
