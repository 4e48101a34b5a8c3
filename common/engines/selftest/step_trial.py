"""The self-test's trial of a step: does a path compute what the plain one does, and how fast?

Rounding flips ReLUs, so two right paths can differ by far more than their precision. The plain path
in fp32 is therefore the truth, and its own error in the run's precision is the yardstick.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...data.pipeline import crops
from ...data.pipeline.stored import StoredCrops, crop_table
from ...distributed.cluster import Cluster
from ...distributed.hardware import keep_freed_memory
from ...errors import RunError
from ...model.resnet import Network, State
from ...settings.schema import UpdateSettings
from ..protocol import WARM_UP_STEPS, Engine, EngineConfig, Placement, repeat_batch
from ..selection import import_engine, open_lone_device
from ..update_rule import slot_names

CLASSES = 16
_LEAST_DISTINCT_IMAGES = 16
_TIMES_THE_YARDSTICK = 2.0
_ALWAYS_ALLOWED = 0.05
_CROPS_ALLOWED = 0.01
_TIMED_STEPS = 8


@dataclass(frozen=True)
class StepTrial:
    placement: Placement
    network: Network
    batch_size: int
    training_sizes: tuple[int, ...]
    evaluation_size: int
    update: UpdateSettings | None

    def __call__(self) -> float:
        """The device's seconds for a batch. Raises if the path disagrees."""
        results = self.compare()
        worst = max(results.errors, key=lambda each: each.error / each.allowed)
        if worst.error > worst.allowed:
            raise RunError(
                f"its {worst.name} is {worst.error:.0%} off the plain path's, "
                f"where rounding explains {worst.allowed:.0%}"
            )
        return results.seconds

    def compare(self) -> "Results":
        keep_freed_memory()
        state = calm_state(self.network)
        # BN's statistics and the mean gradient do not change when every image is repeated. So the
        # plain path can take a small batch, while the path on trial takes the real one.
        distinct = next(
            count
            for count in range(min(_LEAST_DISTINCT_IMAGES, self.batch_size), self.batch_size + 1)
            if self.batch_size % count == 0
        )
        order = np.random.default_rng(0).permutation(self.batch_size) % distinct

        truth = self._observe_plain("float32", state, distinct)
        rounded = truth
        if self.placement.dtype != "float32":
            rounded = self._observe_plain(self.placement.dtype, state, distinct)
        elif self.placement.gpu is not None:  # convolutions run in TF32, which is as fine as fp16
            rounded = self._observe_plain("float16", state, distinct)

        engine = self._engine(self.placement, self.batch_size, self.update, autotunes=True)
        warm_up_steps = WARM_UP_STEPS if self.placement.cuda_graph else 0
        found = self._observe(engine, state, order, warm_up_steps)
        seconds = 0.0 if self.placement.gpu is None else self._time(engine, order)
        errors = list(_errors(found, truth, rounded))
        if self.placement.fused and self.placement.gpu is not None:
            errors.append(self._compare_cropping())
        return Results(errors, seconds)

    def _compare_cropping(self) -> "Comparison":
        size = self.evaluation_size
        rows = np.arange(_LEAST_DISTINCT_IMAGES)
        images, _ = tinted_noise(rows, size)
        draws = np.random.default_rng(0).random((len(rows), crops.DRAWS_A_SAMPLE))
        table = crop_table(
            rows, *crops.random_crops(np.full((len(rows), 2), size), draws, (0.05, 1))
        )

        pixels = []
        for placement in (self.placement, replace(self.placement, fused=False)):
            store = open_lone_device(placement).make_store(len(rows), size)
            store.put(rows, images)
            pixels.append(store.read(StoredCrops(store, table, size // 2)).astype(np.float32))
        return Comparison("crop of stored images", relative_error(*pixels), _CROPS_ALLOWED)

    def _engine(
        self, placement: Placement, batch: int, update: UpdateSettings | None, autotunes: bool
    ) -> Engine:
        size = self.evaluation_size
        config = EngineConfig(self.network, size, batch, placement, Cluster(), update, autotunes)
        return import_engine(placement)(config)

    def _observe_plain(self, dtype: str, state: State, distinct: int) -> dict[str, State]:
        plain = replace(self.placement, dtype=dtype, fused=False, compile=False, cuda_graph=False)
        update = self.update and replace(self.update, bn_group=1)
        engine = self._engine(plain, distinct, update, autotunes=False)
        return self._observe(engine, state, np.arange(distinct), warm_up_steps=0)

    def _observe(
        self, engine: Engine, state: State, order: np.ndarray, warm_up_steps: int
    ) -> dict[str, State]:
        """Groups of results, whose members have errors of a like size."""
        engine.load_state(state)
        if self.update and engine.state(["loss_scale"])["loss_scale"] > 1:
            engine.load_state({"loss_scale": np.array([2 * len(order)], np.float32)})
        initial = engine.state()

        images, _ = tinted_noise(order, self.evaluation_size)
        for _ in range(warm_up_steps):  # on other pixels, so that a stale input shows
            engine.logits(~images)
        logits = engine.logits(images)[np.unique(order, return_index=True)[1]]
        groups = {"evaluation": {"logits": logits}}

        for size in self.training_sizes:
            assert self.update
            images, labels = tinted_noise(order, size)
            for _ in range(warm_up_steps):
                self._step(engine, ~images, labels[::-1].copy())
            engine.take_totals()
            engine.load_state(initial)
            self._step(engine, images, labels, lr=1.0)  # a step that fp32's rounding does not blur
            totals = engine.take_totals()

            # After one step, the optimizer's first buffer is a multiple of the gradient.
            after = engine.state()
            slot = slot_names(self.update)[0]
            groups[f"training at {size} px"] = {
                "loss": np.array(totals.loss / max(totals.samples, 1)),
                **{name: after[name] for name in self.network.bn_stats},
            }
            groups[f"the backward pass at {size} px"] = {
                f"gradient of {name}": after[f"{slot}/{name}"] for name in self.network.parameters
            }
            if slot == "momentum" and self.placement.gpu is not None:  # which has its own kernel
                groups[f"the update at {size} px"] = {
                    f"step of {name}": after[name] - initial[name]
                    for name in self.network.parameters
                }
        return groups

    def _step(
        self, engine: Engine, images: np.ndarray, labels: np.ndarray, lr: float = 1e-3
    ) -> None:
        assert self.update
        repeat_batch(engine, images, labels, lr, self.update.accumulate)

    def _time(self, engine: Engine, order: np.ndarray) -> float:
        batches = [tinted_noise(order, size) for size in self.training_sizes]
        images, _ = tinted_noise(order, self.evaluation_size)
        engine.load_state(calm_state(self.network))
        engine.take_totals()
        for _ in range(_TIMED_STEPS):
            for batch in batches:
                self._step(engine, *batch)
            if not batches:
                engine.logits(images)
        batches_a_round = len(batches) * self.update.accumulate if self.update else 1
        return engine.take_totals().busy_seconds / (_TIMED_STEPS * batches_a_round)


class Comparison(NamedTuple):
    name: str
    error: float
    allowed: float


@dataclass(frozen=True)
class Results:
    errors: list[Comparison]
    seconds: float


def _errors(
    found: dict[str, State], truth: dict[str, State], rounded: dict[str, State]
) -> Iterator[Comparison]:
    for group, expected in truth.items():
        yardsticks = {n: relative_error(rounded[group][n], v) for n, v in expected.items()}
        yardsticks = {name: error for name, error in yardsticks.items() if error < np.inf}
        usual = float(np.median(list(yardsticks.values()) or 0))
        for name, value in expected.items():
            allowed = _TIMES_THE_YARDSTICK * max(yardsticks.get(name, 0), usual) + _ALWAYS_ALLOWED
            yield Comparison(
                f"{name} in {group}", relative_error(found[group][name], value), allowed
            )


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    error = np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30)
    return float(error) if np.isfinite(error) else np.inf


def calm_state(network: Network) -> State:
    """An untrained network is chaotic. Weak blocks and mostly open ReLUs calm it."""
    state = network.initial_state(0)
    random = np.random.default_rng(0)
    for unit in network.units:
        for part, spread in (("weight", 0.3), ("bias", 0.3), ("running_mean", 0.1)):
            state[f"{unit.norm}.{part}"] += random.uniform(-spread, spread, unit.outputs)
        state[f"{unit.norm}.bias"] += 1
    for block in network.blocks:
        for part in ("weight", "bias"):
            state[f"{block.last.norm}.{part}"] *= 0.1
    return state


def tinted_noise(order: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, over a colour that goes with the label, so that the gradient has a direction."""
    random = np.random.default_rng(size)
    count = order.max() + 1
    labels = np.arange(count) % 4
    colours = random.integers(0, 160, (4, 1, 1, 3), np.uint8)
    images = colours[labels] + random.integers(0, 96, (count, size, size, 3), np.uint8)
    return images[order], labels[order]
