"""Epochs, evaluations and checkpoints, from any step to the end."""

import math
from dataclasses import dataclass

from ..checkpoint.writer import CheckpointWriter
from ..data.pipeline.loader import Batch, Loader
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..engines.protocol import WARM_UP_STEPS, Engine
from ..errors import Stopped, diverged
from ..mlperf.rules import Division
from ..model.resnet import Network
from ..run_dir import Status
from ..terminal import Advance
from .bn_stats import average_bn_stats, refit_bn_stats
from .evaluation import Evaluator
from .meter import Meter
from .preemption import Preemption
from .recorder import Recorder
from .schedule import Schedule


@dataclass(kw_only=True)
class Loop:
    schedule: Schedule
    division: Division
    cluster: Cluster
    network: Network
    engine: Engine
    loader: Loader
    evaluator: Evaluator
    checkpoints: CheckpointWriter
    preemption: Preemption
    recorder: Recorder
    watchdog: Watchdog
    step: int  # steps done

    def __post_init__(self) -> None:
        self._settings = self.schedule.settings
        self._meter = Meter(self.engine, self.cluster, self.schedule.batching)
        self._first_step = self.step
        self._has_evaluated = False

    def run(self) -> Status:
        """Collective."""
        terminal = self.recorder.terminal
        with terminal.progress(self.schedule.total_steps, "steps", self.step) as advance:
            try:
                return self._run_blocks(advance)
            except Stopped:
                self.recorder.stop_clock(reached_target=False)
                return Status.STOPPED

    def _run_blocks(self, advance: Advance) -> Status:
        """In MLPerf's log, a block is the epochs up to an evaluation."""
        target = self._settings.accuracy_threshold
        final_epoch = self._settings.num_epochs
        scheduled = self.schedule.evaluation_epochs
        # The final weights are always scored, but a closed run may count only the scheduled ones.
        final_score_counts = final_epoch in scheduled or not self.division.is_closed

        # An epoch's checkpoint precedes its evaluation, so a resumed run starts with that epoch.
        first = max(1, math.ceil(self.schedule.epochs_after(self.step)))
        for last in sorted(epoch for epoch in {*scheduled, final_epoch} if epoch >= first):
            self.recorder.block_starts(first, last)
            for epoch in range(first, last + 1):
                self._train_epoch(epoch, advance)
            top1 = self._evaluate(last) if last < final_epoch or final_score_counts else None
            self.recorder.block_done(first)

            if target is not None and top1 is not None and top1 >= target:
                self.recorder.stop_clock(reached_target=True)
                return Status.SUCCESS
            first = last + 1

        self.recorder.stop_clock(reached_target=False)
        if not final_score_counts:
            self._evaluate(final_epoch)
        return Status.COMPLETED if target is None else Status.TARGET_MISSED

    def _train_epoch(self, epoch: int, advance: Advance) -> None:
        last_step = self.schedule.last_step_of(epoch)
        if self.step >= last_step:  # resumed at its very end
            return
        meter = self._meter
        self.recorder.epoch_starts(epoch)
        meter.start_epoch(self.step, self.loader.waited_seconds)

        while self.step < last_step:
            lr = self._train_step()
            stops, is_due = self.cluster.allreduce_any(
                self.preemption.is_signalled, self.checkpoints.is_due()
            )
            ends_epoch = self.step == last_step
            saves = stops or is_due or ends_epoch

            # The report comes first, as it is what finds a loss that must not be saved.
            note = None
            if saves or self.step - meter.reported_step == self._settings.disp_batches:
                note = self.recorder.steps_done(epoch, self.step, lr, meter.interval(self.step))
            advance(1, note)
            if ends_epoch:
                self.recorder.epoch_done(epoch, meter.end_epoch(self.loader.waited_seconds))
                self._refit_bn_stats(epoch)

            if saves:
                self.watchdog.heartbeat(f"saving step {self.step}", long_timeout=True)
                self.checkpoints.save(self.engine, self.step, self.recorder.seconds)
            if stops:
                raise Stopped

    def _train_step(self) -> float:
        """Returns its learning rate."""
        self.step += 1
        lr = self.schedule.learning_rate(self.step)
        for _ in range(self.schedule.batching.micro_batches - 1):
            batch = self._next_batch()
            self.engine.accumulate(batch.images, batch.labels)
        batch = self._next_batch()
        self.engine.train_step(batch.images, batch.labels, lr)
        return lr

    def _next_batch(self) -> Batch:
        self.watchdog.heartbeat(f"the input of step {self.step}")
        batch = next(self.loader)
        may_compile = self.step - self._first_step <= WARM_UP_STEPS
        self.watchdog.heartbeat(f"step {self.step}", long_timeout=may_compile)
        return batch

    def _refit_bn_stats(self, epoch: int) -> None:
        """Before the epoch's checkpoint, so that what is saved is what is evaluated."""
        if count := self.schedule.refit_batches(epoch):
            batches = (self._next_batch().images for _ in range(count))
            is_finite = refit_bn_stats(self.engine, self.network, batches)
            (has_diverged,) = self.cluster.allreduce_any(not is_finite)
            if has_diverged:
                raise diverged(self.step)

    def _evaluate(self, epoch: int) -> float:
        """Returns the top-1 accuracy."""
        place = f"the evaluation of epoch {epoch}"
        may_compile = not self._has_evaluated

        def on_batch() -> None:
            self.watchdog.heartbeat(place, long_timeout=may_compile)
            if self.preemption.is_signalled:  # this epoch's checkpoint is already taken
                raise Stopped

        self.watchdog.heartbeat(place, long_timeout=may_compile)
        self.recorder.evaluation_starts(epoch)
        average_bn_stats(self.engine, self.network, self.cluster)
        score = self.evaluator.score(self.engine, on_batch)
        self._has_evaluated = True
        self.recorder.evaluation_done(epoch, score)
        return score.top1
