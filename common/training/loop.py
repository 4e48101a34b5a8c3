"""Epochs, evaluations and checkpoints, from any step to the end."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ..checkpoint.writer import CheckpointWriter
from ..data.pipeline.loader import Batch, Batches
from ..distributed.background import Background
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..engines.protocol import WARM_UP_STEPS, Engine
from ..errors import Stopped, diverged
from ..mlperf.rules import Division
from ..model.resnet import Network
from ..run_dir import Status
from ..terminal import Advance
from .bn_stats import refit_bn_stats
from .evaluation import Evaluator
from .meter import Meter, Position
from .preemption import Preemption
from .recorder import Recorder
from .schedule import Schedule
from .vote import Outcome, Vote


@dataclass(kw_only=True)
class Loop:
    schedule: Schedule
    division: Division
    cluster: Cluster
    background: Background
    network: Network
    engine: Engine
    loader: Batches
    evaluator: Evaluator
    checkpoints: CheckpointWriter
    preemption: Preemption
    recorder: Recorder
    watchdog: Watchdog
    step: int  # steps done

    def __post_init__(self) -> None:
        self._settings = self.schedule.settings
        self._meter = Meter(
            self.engine,
            self.background,
            self.schedule.batching,
            self.recorder.monitor,
            self.recorder,
        )
        self._vote = Vote(self.background, self.step)
        self._reports_before_vote = 0
        self._first_step = self.step
        self._has_evaluated = False

    def run(self) -> Status:
        """Collective."""
        terminal = self.recorder.terminal
        with terminal.progress(self.schedule.final_step, "steps", self.step) as advance:
            try:
                status = self._run_blocks(advance)
            except Stopped:
                self.recorder.stop_clock(reached_target=False)
                status = Status.STOPPED
            self._meter.settle()
        return status

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """In this block the engine holds the weights that are evaluated and saved as the model."""
        with ExitStack() as stack:
            if self._settings.average_half_life:
                self.engine.swap_average()
                stack.callback(self.engine.swap_average)
            yield

    def _run_blocks(self, advance: Advance) -> Status:
        """In MLPerf's log, a block is the epochs up to an evaluation."""
        target = self._settings.accuracy_threshold
        final_epoch = self.schedule.final_epoch
        scheduled = self.schedule.evaluation_epochs
        # The final weights are always scored, but a closed run may count only the scheduled ones.
        final_score_counts = final_epoch in scheduled or not self.division.is_closed

        # A checkpoint at an epoch's end may precede its evaluation, so that epoch comes again.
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

        self._meter.settle()
        self.recorder.stop_clock(reached_target=False)
        if not final_score_counts:
            self._evaluate(final_epoch)
        was_cut_short = self.step < self.schedule.total_steps
        return Status.COMPLETED if target is None or was_cut_short else Status.TARGET_MISSED

    def _train_epoch(self, epoch: int, advance: Advance) -> None:
        last_step = min(self.schedule.last_step_of(epoch), self.schedule.final_step)
        if self.step >= last_step:  # resumed at its very end
            return
        self.recorder.epoch_starts(epoch)
        self._meter.start_epoch(self._position(epoch, lr=0.0))

        while self.step < last_step:
            lr = self._train_step()
            stops, saves = self._agree()
            ends_epoch = self.step == last_step
            is_report_due = self.step - self._meter.queued_step == self._settings.disp_batches
            if ends_epoch or is_report_due or stops or saves:
                self._meter.report(self._position(epoch, lr), ends_epoch)
            advance(1, self.recorder.take_note())

            if ends_epoch:
                self.recorder.epoch_done(epoch)
                self._refit_bn_stats(epoch)
            if stops:
                raise Stopped
            if saves:
                self.watchdog.heartbeat(f"saving step {self.step}")
                self._settle()  # which finds a loss that must not be saved
                self.checkpoints.save(self.engine, self.step, self.recorder.seconds)

    def _position(self, epoch: int, lr: float) -> Position:
        return Position(epoch, self.step, lr, self.loader.waited_seconds)

    def _agree(self) -> Outcome:
        """Whether all ranks stop, or save, after this step. Collective."""
        outcome = Outcome()
        if self._vote.is_due(self.step):
            # Those that went before the last vote are done, so this does not wait either.
            self._meter.settle(self._reports_before_vote)
            self._reports_before_vote = self._meter.pending
            own = Outcome(self.preemption.is_signalled, self.checkpoints.falls_due())
            outcome = self._vote.cast(self.step, *own)
            if self.cluster.size == 1:
                outcome = own
        if self.cluster.size == 1 and self.preemption.is_signalled:
            return Outcome(stops=True)
        return outcome

    def _settle(self) -> None:
        self._meter.settle()
        self._reports_before_vote = 0

    def _train_step(self) -> float:
        """Returns its learning rate."""
        self.step += 1
        lr = self.schedule.learning_rate(self.step)
        for _ in range(self.schedule.batching.micro_batches - 1):
            batch = self._next_batch()
            self.engine.accumulate(batch.images, batch.labels)
        batch = self._next_batch()
        self.engine.train_step(batch.images, batch.labels, lr)
        if weight := self.schedule.average_weight(self.step):
            self.engine.update_average(weight)
        return lr

    def _next_batch(self) -> Batch:
        self.watchdog.heartbeat(f"the input of step {self.step}")
        batch = next(self.loader)
        may_compile = self.step - self._first_step <= WARM_UP_STEPS
        self.watchdog.heartbeat(f"step {self.step}", may_compile)
        return batch

    def _refit_bn_stats(self, epoch: int) -> None:
        """Before any checkpoint of this step, so that what is saved is what is evaluated."""
        if count := self.schedule.refit_batches(epoch):
            batches = (self._next_batch().images for _ in range(count))
            with self.scored_weights():
                is_finite = refit_bn_stats(self.engine, self.network, batches)
            self._settle()
            (has_diverged,) = self.cluster.allreduce_any(not is_finite)
            if has_diverged:
                raise diverged(self.step)

    def _evaluate(self, epoch: int) -> float:
        """Returns the top-1 accuracy."""
        place = f"the evaluation of epoch {epoch}"
        may_compile = not self._has_evaluated

        def on_batch(*_: object) -> None:
            self.watchdog.heartbeat(place, may_compile)
            if self.preemption.is_signalled:
                raise Stopped

        self.watchdog.heartbeat(place, may_compile)
        self.recorder.evaluation_starts(epoch)
        self.engine.average_bn_stats()
        with self.scored_weights():
            score = self.evaluator.score(self.engine, self.network.classes, on_batch)
        self._has_evaluated = True
        self._settle()
        self.recorder.evaluation_done(epoch, score)
        return score.top1
