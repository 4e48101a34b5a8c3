"""Trains the first block of each stage alone, and then the whole network.

A block whose last BN has a scale and a bias of zero passes its input on unchanged. Until the other
blocks join, the shallow network therefore computes what the whole one does, at a third of the cost.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from ..engines.protocol import Engine, Images, Totals
from ..model.resnet import Network, State


def can_stay_shallow(network: Network, state: State) -> bool:
    later = (block.last.norm for block in network.blocks if not block.shortcut)
    return not any(state[f"{norm}.{part}"].any() for norm in later for part in ("weight", "bias"))


class GrowingEngine(Engine):
    """An engine that steps on the shallow network first, and then on the whole one.

    `state` gives every tensor of the whole network even before then, so that a checkpoint does not
    depend on the phase.
    """

    def __init__(self, shallow: Engine, whole: Engine, shallow_steps: int) -> None:
        self._active = shallow
        self._whole = whole
        self._shallow_steps_left = shallow_steps
        self._shallow_names = set(shallow.state())
        self._unreported: Totals | None = None
        self.description = whole.description

    def accumulate(self, images: Images, labels: np.ndarray) -> None:
        self._grow_if_due()
        self._active.accumulate(images, labels)

    def train_step(self, images: Images, labels: np.ndarray, lr: float) -> None:
        self._grow_if_due()
        self._active.train_step(images, labels, lr)
        self._shallow_steps_left -= 1

    def update_bn_stats(self, images: Images) -> None:
        self._active.update_bn_stats(images)

    def average_bn_stats(self) -> None:
        self._active.average_bn_stats()

    def update_average(self, weight: float) -> None:
        self._active.update_average(weight)

    def swap_average(self) -> None:
        self._active.swap_average()

    def queue_totals(self) -> Callable[[], Totals]:
        pending = self._active.queue_totals()
        before = self._unreported
        if before is None:
            return pending
        self._unreported = None

        def totals() -> Totals:
            now = pending()
            return replace(
                now,
                loss=now.loss + before.loss,
                samples=now.samples + before.samples,
                skipped_steps=now.skipped_steps + before.skipped_steps,
                busy_seconds=now.busy_seconds + before.busy_seconds,
            )

        return totals

    def queue_logits(self, images: Images) -> Callable[[], np.ndarray]:
        return self._active.queue_logits(images)

    def state(self, names: Collection[str] | None = None) -> State:
        state = self._whole.state(names)
        if self._active is not self._whole:
            state |= self._active.state(self._shallow_names & state.keys())
        return state

    def load_state(self, state: State) -> None:
        self._whole.load_state(state)
        if self._active is not self._whole:
            self._active.load_state({n: v for n, v in state.items() if n in self._shallow_names})

    def _grow_if_due(self) -> None:
        if self._shallow_steps_left == 0 and self._active is not self._whole:
            self._unreported = self._active.take_totals()
            self._whole.load_state(self._active.state())
            self._active = self._whole
