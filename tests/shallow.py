"""The real command on a shallow network, with faults on cue: python -m tests.shallow train ...

FAULTS holds entries `rank:step:action`, where a rank of `*` means all of them. With WIDE set, the
network has the widths that the fused kernels need. Ranks vote at every step, so that several
stop or save exactly one step after the cue.
"""

import os
import signal
import sys
import time

from common import fit
from common.cli import main
from common.model import weights
from common.model.resnet import Network
from common.training import vote
from common.training.loop import Loop
from tests.support import SHALLOW, WIDE


def send(number):
    return lambda loop: os.kill(os.getpid(), number)


def fail(error):
    def action(loop):
        raise error

    return action


def slow_input(seconds):
    """From then on, as a failing disk would be."""

    def action(loop):
        submit = loop.loader._submit
        loop.loader._submit = lambda batch: (time.sleep(seconds), submit(batch))[1]

    return action


def exhaust_memory(loop):
    import torch

    torch.empty(1 << 50)


ACTIONS = {
    "due": lambda loop: setattr(loop.checkpoints, "_saved_at", -1e9),
    "term": send(signal.SIGTERM),
    "kill": send(signal.SIGKILL),
    "freeze": send(signal.SIGSTOP),
    "raise": fail(ZeroDivisionError("planted")),
    "exhaust": exhaust_memory,
    "hang": lambda loop: time.sleep(600),
    "dawdle": lambda loop: time.sleep(5),
    "lag": slow_input(0.1),
    "starve": slow_input(600),
    "poison": lambda loop: loop.engine.load_state(
        {"fc.bias": loop.engine.state()["fc.bias"] * float("nan")}
    ),
}
train_step = Loop._train_step


def faulty_step(loop):
    for fault in os.environ.get("FAULTS", "").split():
        rank, step, action = fault.split(":")
        if rank in ("*", str(loop.cluster.rank)) and int(step) == loop.step + 1:
            ACTIONS[action](loop)
    return train_step(loop)


if __name__ == "__main__":
    Loop._train_step = faulty_step
    vote.PERIOD_SECONDS = 0
    stages = (WIDE if os.environ.get("WIDE") else SHALLOW).stages
    fit.Network = weights.Network = lambda classes: Network(classes, stages)
    sys.exit(main())
