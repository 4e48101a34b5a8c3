"""The real command, with a fault in the fused kernels of its last rank.

python -m tests.planted FAULT train ...
"""

import ctypes
import sys
import time
from dataclasses import dataclass
from functools import partial

from common import fit
from common.cli import main
from common.distributed.joining import launched_rank, launched_size
from common.engines.selftest import isolation, step_ladder
from common.engines.selftest.step_trial import StepTrial
from common.model.resnet import Network, Stage

STAGES = (Stage(64, 1, 1),)  # the least that the kernels take


def wrong_value(grads):
    grads.views["layer1.0.bn2.weight"].mul_(1.2)


FAULTS = {
    "none": lambda grads: None,
    "wrong": wrong_value,
    "nan": lambda grads: grads.views["conv1.weight"][0, 0, 0].fill_(float("nan")),
    "exception": lambda grads: 1 / 0,
    "segfault": lambda grads: ctypes.string_at(0),
    "hang": lambda grads: time.sleep(600),
}


def plant(fault):
    from common.engines.torch.cpu_kernels.trunk import CpuTrunk

    backward = CpuTrunk.backward

    def faulty(trunk, gradient, grads, late_done):
        backward(trunk, gradient, grads, late_done)
        FAULTS[fault](grads)

    CpuTrunk.backward = faulty


@dataclass(frozen=True)
class PlantedTrial(StepTrial):
    fault: str

    def __call__(self):
        plant(self.fault)
        return super().__call__()


if __name__ == "__main__":
    from tests import planted

    fault = sys.argv.pop(1)
    fit.Network = lambda classes: Network(classes, STAGES)
    if (launched_rank() or 0) == (launched_size() or 1) - 1:
        plant(fault)
        step_ladder.StepTrial = partial(planted.PlantedTrial, fault=fault)
        if fault == "hang":
            isolation.STALL_SECONDS = 8
    sys.exit(main())
