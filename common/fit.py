"""The driver: assembles data, model and logs, then runs epochs and evaluations on the clock."""

import itertools
import math
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .config import TrainSettings
from .data import classes
from .data.dataset import Dataset
from .data.loader import Loader
from .data.sampler import Sampler
from .data.sources import open_dataset
from .engines.protocol import Engine
from .errors import RunError
from .evaluation import Evaluator, average_statistics
from .flags import to_toml
from .resnet import Network
from .results import rules
from .results.folder import CONFIG, MODEL, RunFolder
from .results.recorder import Recorder, describe_speed
from .schedule import evaluation_epochs, learning_rate
from .startup import Rig
from .terminal import Advance, Terminal
from .weights import Weights, save_weights

# By then the loss scale has fallen from its ceiling to its floor, and no scale can help.
_MAX_SKIPPED_IN_A_ROW = 40


def fit(settings: TrainSettings, rig: Rig, folder: RunFolder, terminal: Terminal) -> dict[str, Any]:
    """Train, and return the summary. Collective."""
    cluster, seed = rig.cluster, settings.seed
    assert seed is not None
    recorder = Recorder(settings, folder, terminal)

    def build(outputs: int) -> Engine:
        state = cluster.from_root(lambda: Network(outputs).initial_state(seed))
        return rig.engine(Network(outputs), state, settings)

    recorder.log.start("init_start")
    rig.import_framework()
    train_decoder, val_decoder = rig.decoder(), rig.decoder()
    engine = None
    if settings.num_classes:
        engine = build(settings.num_classes)
        rig.warm_up(engine, train_decoder, val_decoder)
    cluster.barrier()

    # The rules let nothing touch the data before this.
    recorder.start_clock()
    train, val, outputs = cluster.from_root(lambda: _open_data(settings))
    sampler = Sampler(len(train), rig.batch_size, cluster.rank, cluster.size)
    plans = (
        p for epoch in range(1, settings.num_epochs + 1) for p in sampler.training(seed, epoch)
    )
    areas, depth = settings.crop_areas, settings.dali_prefetch_queue
    with (
        closing(Loader(train, plans, train_decoder.decode, depth, areas)) as loader,
        closing(Evaluator(val, val_decoder, rig.batch_size, depth, cluster)) as evaluator,
    ):
        engine = engine or build(outputs)
        terminal.say(rig.describe(engine, train_decoder))
        network = Network(outputs)
        loop = Loop(settings, rig, engine, network, sampler, loader, evaluator, recorder, terminal)
        loop.announce(train, val)
        folder.write(CONFIG, to_toml(settings))
        try:
            status = loop.run()
        except BaseException as error:
            with suppress(RunError):  # the first failure is the one to report
                recorder.stop_clock(reached_target=False)
                recorder.save_summary(status="failed", error=str(error) or type(error).__name__)
            raise
    with cluster.agreement():
        if cluster.is_root:
            state = engine.state(network.tensors)
            weights = Weights(state, train.class_count, settings.image_size, train.class_names)
            save_weights(folder.path / MODEL, weights)
        recorder.save_summary(status=status, output_dir=str(folder.path))
    return recorder.summary


def _open_data(settings: TrainSettings) -> tuple[Dataset, Dataset, int]:
    train, val = open_dataset(settings.training_data), open_dataset(settings.validation_data)
    outputs = classes.model_outputs(train, settings.num_classes)
    return train, classes.align_with_training(val, train), outputs


@dataclass
class Loop:
    settings: TrainSettings
    rig: Rig
    engine: Engine
    network: Network
    sampler: Sampler
    loader: Loader
    evaluator: Evaluator
    recorder: Recorder
    terminal: Terminal
    closed: bool = False
    skipped_in_a_row: int = 0

    def announce(self, train: Dataset, val: Dataset) -> None:
        settings, log, rig = self.settings, self.recorder.log, self.rig
        global_batch, outputs = rig.batch_size * rig.cluster.size, self.network.classes
        broken = rules.broken_rules(settings, global_batch, outputs, train, val)
        self.closed = not broken
        log.publish(settings, self.closed)
        log.hyperparameters(
            settings, rig.batch_size, rig.cluster.size, self.sampler.steps_per_epoch
        )
        log.event("train_samples", len(train))
        log.event("eval_samples", len(val))
        self.recorder.save_summary(
            division="closed" if self.closed else "open",
            device=rig.placement.device_name,
            ranks=rig.cluster.size,
            global_batch_size=global_batch,
            classes=outputs,
            train_samples=len(train),
            seed=settings.seed,
        )
        for line in (
            *train.notes,
            *val.notes,
            f"Data: {len(train):,} training and {len(val):,} validation images, "
            f"{outputs:,} classes, {settings.image_size} px, global batch {global_batch:,}",
            f"Division: open, as closed needs {', '.join(broken)}"
            if broken
            else "Division: closed",
        ):
            self.terminal.say(line)

    def run(self) -> str:
        settings, log = self.settings, self.recorder.log
        target, scheduled = settings.accuracy_threshold, evaluation_epochs(settings)
        total_steps = settings.num_epochs * self.sampler.steps_per_epoch
        first = 1
        with self.terminal.progress(total_steps, "steps") as advance:
            for last in sorted({*scheduled, settings.num_epochs}):
                log.start("block_start", first_epoch_num=first, epoch_count=last - first + 1)
                for epoch in range(first, last + 1):
                    self._train_epoch(epoch, advance)
                # The final weights are always scored, but a closed run may not count that.
                counts = last in scheduled or not self.closed
                top1 = self._evaluate(last) if counts else -1.0
                log.end("block_stop", first_epoch_num=first)
                if target is not None and top1 >= target:
                    self.recorder.stop_clock(reached_target=True)
                    return "success"
                first = last + 1
            self.recorder.stop_clock(reached_target=False)
            if not counts:
                self._evaluate(last)
        return "completed" if target is None else "target_missed"

    def _train_epoch(self, epoch: int, advance: Advance) -> None:
        steps, cluster = self.sampler.steps_per_epoch, self.rig.cluster
        self.recorder.log.start("epoch_start", epoch_num=epoch)
        started = reported = time.perf_counter()
        waited_before = self.loader.waited_seconds
        epoch_totals, unreported = np.zeros(2), 0
        for index, batch in enumerate(itertools.islice(self.loader, steps), start=1):
            step = (epoch - 1) * steps + index
            lr = learning_rate(self.settings, step, steps)
            self.engine.train_step(batch.images, batch.labels, lr)
            unreported += 1
            note = None
            if unreported == self.settings.disp_batches or index == steps:
                totals, skipped = self._collect(step, unreported)
                now = time.perf_counter()
                rate = unreported * self.rig.batch_size * cluster.size / (now - reported)
                loss = _mean_loss(totals)
                self.recorder.steps_done(
                    epoch=epoch,
                    step=step,
                    lr=lr,
                    loss=loss,
                    images_per_second=rate,
                    skipped=skipped,
                )
                note = f"epoch {epoch}  {describe_speed(loss, rate)}"
                epoch_totals, unreported, reported = epoch_totals + totals, 0, now
            advance(1, note)
        waited = max(cluster.gather(self.loader.waited_seconds - waited_before))
        loss, seconds = _mean_loss(epoch_totals), reported - started
        self.recorder.epoch_done(epoch, loss, self.sampler.samples, seconds, waited)

    def _collect(self, step: int, steps: int) -> tuple[np.ndarray, int]:
        """All ranks' loss and samples over the last `steps`, and how many of those were skipped."""
        mine = self.engine.take_totals()
        totals = self.rig.cluster.sum(np.array([mine.loss, mine.samples]))
        all_skipped = mine.skipped_steps == steps
        self.skipped_in_a_row = self.skipped_in_a_row + steps if all_skipped else 0
        if not math.isfinite(totals[0]) or self.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            error = RunError(f"training diverged by step {step}; try a lower --lr or more warmup")
            error.on_every_rank = True
            raise error
        return totals, mine.skipped_steps

    def _evaluate(self, epoch: int) -> float:
        self.recorder.evaluation_starts(epoch)
        average_statistics(self.engine, self.network, self.rig.cluster)
        score = self.evaluator.score(self.engine)
        self.recorder.evaluation_done(epoch, score)
        return score.top1


def _mean_loss(totals: np.ndarray) -> float | None:
    return float(totals[0] / totals[1]) if totals[1] else None
