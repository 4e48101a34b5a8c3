"""`rn50 accept` on a small network, with a fault planted in the last rank.

python -m tests.faulty_cluster FAULT accept ...
"""

import os
import sys
import time

import numpy as np

from common.acceptance import diagnosis, same_answer, session, suite
from common.cli import main
from common.data.pipeline import loader
from common.distributed.joining import launched_rank, launched_size
from common.model.resnet import Network
from tests.support import SHALLOW

SLOWDOWN = float(os.environ.get("SLOWDOWN", "0.1"))


def slow_steps(is_slow):
    """Each step then takes that much longer, as on a lower clock."""
    make = session.synthetic_step

    def slowed(engine, *arguments):
        step = make(engine, *arguments)

        def work():
            started = time.perf_counter()
            step()
            if is_slow():
                engine.take_totals()
                until = started + (time.perf_counter() - started) / (1 - SLOWDOWN)
                while time.perf_counter() < until:
                    pass

        return work

    session.synthetic_step = slowed


def slow_mid_soak():
    onset = [float("inf")]
    soak = suite.check_soak

    def check_soak(run):
        onset[0] = time.monotonic() + run.seconds(0.08)
        return soak(run)

    suite.check_soak = check_soak
    slow_steps(lambda: time.monotonic() > onset[0])


def wrong_bit(tries):
    digest = same_answer._digest
    is_wrong = iter(tries)

    def corrupted(run, engine, start, step):
        flips = iter([next(is_wrong)])

        def work():
            step()
            if next(flips, False):
                weights = engine.state(["fc.weight"])
                weights["fc.weight"].view(np.uint32)[0, 0] ^= 1 << 4
                engine.load_state(weights)

        return digest(run, engine, start, work)

    same_answer._digest = corrupted


def slow_storage():
    read = loader.read_batch
    loader.read_batch = lambda *arguments: (time.sleep(0.2), read(*arguments))[1]


FAULTS = {
    "none": lambda: None,
    "slow": lambda: slow_steps(lambda: True),
    "mid-soak": slow_mid_soak,
    "wrong-bit": lambda: wrong_bit([True, True]),
    "flaky-bit": lambda: wrong_bit([False, True]),
    "storage": slow_storage,
}

if __name__ == "__main__":
    faults = sys.argv.pop(1).split(",")
    diagnosis._LEAST_SHARED_MEMORY = 1  # the test machine's affair
    if not os.environ.get("WHOLE"):
        suite.Network = lambda classes: Network(classes, SHALLOW.stages)
    if (launched_rank() or 0) == (launched_size() or 1) - 1:
        for fault in faults:
            FAULTS[fault]()
    sys.exit(main())
