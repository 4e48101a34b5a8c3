"""The real command, with a fault in the fused kernels of its last rank.

python -m tests.planted FAULT train ...
"""

import ctypes
import sys
import time
from dataclasses import dataclass
from functools import partial

from common import fit, isolation
from common.cli import main
from common.cluster import launched_rank, launched_size
from common.engines import ladder
from common.engines.step_trial import StepTrial
from common.resnet import Network

STAGES = ((64, 1, 1),)  # the least that the kernels take


def wrong_value(sums):
    sums.views["layer1.0.bn2.weight"].mul_(1.2)


FAULTS = {
    "none": lambda sums: None,
    "wrong": wrong_value,
    "nan": lambda sums: sums.views["conv1.weight"][0, 0, 0].fill_(float("nan")),
    "exception": lambda sums: 1 / 0,
    "segfault": lambda sums: ctypes.string_at(0),
    "hang": lambda sums: time.sleep(600),
}


def plant(fault):
    from common.engines.torch.kernel_trunk import KernelTrunk

    backward = KernelTrunk.backward

    def faulty(trunk, gradient, sums, late_done):
        backward(trunk, gradient, sums, late_done)
        FAULTS[fault](sums)

    KernelTrunk.backward = faulty


@dataclass(frozen=True)
class PlantedTrial(StepTrial):
    fault: str

    def __call__(self):
        plant(self.fault)
        return super().__call__()


if __name__ == "__main__":
    from tests import planted  # under the name by which a trial's process can import it

    fault = sys.argv.pop(1)
    fit.Network = lambda classes: Network(classes, STAGES)
    if (launched_rank() or 0) == (launched_size() or 1) - 1:
        plant(fault)
        ladder.StepTrial = partial(planted.PlantedTrial, fault=fault)
        if fault == "hang":
            isolation.STALL_SECONDS = 8
    sys.exit(main())
