"""Turns the loop's events into the MLPerf log, the metrics, the summary and lines for people."""

import dataclasses
import json
import time
from contextlib import suppress
from typing import Any

import numpy as np

from ..checkpoint.format import Checkpoint
from ..distributed.telemetry import Sensor
from ..errors import RunError
from ..mlperf import published, system
from ..mlperf.log import MlperfLog, caches_dropped, hyperparameters
from ..mlperf.rules import Division, submission_faults
from ..report.tensorboard import Board
from ..run_dir import CONFIG, SUMMARY, SYSTEM, TENSORBOARD, RunDir, Status, Summary
from ..settings.saved import to_toml
from ..settings.schema import TrainSettings
from ..terminal import Terminal
from . import hints
from .context import RunContext
from .datasets import Datasets
from .evaluation import Score, is_unbalanced
from .inputs import Inputs
from .meter import EpochTimes, Interval, Position
from .monitor import Monitor
from .schedule import Schedule
from .stragglers import describe_straggler, find_straggler


class Recorder:
    """It only writes: nothing here steers the run. The meter calls it from another thread."""

    def __init__(
        self,
        settings: TrainSettings,
        context: RunContext,
        run_dir: RunDir,
        terminal: Terminal,
        checkpoint: Checkpoint | None,
        resumed: bool,
    ) -> None:
        """Collective."""
        self._settings = settings
        self._cluster = cluster = context.cluster
        self._run_dir = run_dir
        self.terminal = terminal
        self._log = MlperfLog(run_dir.append_result)

        # These are slow to make, so they come before the clock.
        self._system = cluster.from_root(lambda: system.describe(cluster, context.placement))
        wants_board = settings.tensorboard and cluster.is_root
        self._board = Board(run_dir.path / TENSORBOARD) if wants_board else None
        self.monitor = Monitor(Sensor(context.gpu))

        self._seconds_before = checkpoint.seconds if checkpoint else 0.0
        self._init_started = 0.0
        self._init_seconds = 0.0
        self._clock_started = 0.0
        self._clock_stopped = False
        self._has_begun = False
        self._note: str | None = None
        self._hinted: set[str] = set()
        self._classes = 0
        self._steps_per_epoch = 1
        self._epoch_loss: float | None = None
        self._watches_curve = False
        self._stores_images = False
        self._is_unbalanced = False
        self._trained_images = 0
        self._training_seconds = 0.0

        self.summary = Summary(
            engine=settings.engine,
            step=checkpoint.step if checkpoint else 0,
            accuracy_threshold=settings.accuracy_threshold,
            resumed=resumed,
            output_dir=str(run_dir.path),
            device=context.placement.device_name,
            ranks=cluster.size,
            seed=settings.seed,
        )

    @property
    def seconds(self) -> float:
        """On the clock."""
        return round(time.time() - self._clock_started, 3)

    def init_starts(self) -> None:
        self._init_started = self._log.start("init_start")

    def start_clock(self) -> None:
        self.monitor.clock_starts()
        self._init_seconds = self._log.end("init_stop") - self._init_started
        self._clock_started = self._log.start("run_start") - self._seconds_before

    def begin(self, paths: str, inputs: Inputs, division: Division) -> None:
        """The data is accepted, so the run starts to write. `paths` names the step and decoder."""
        data = inputs.data
        schedule = inputs.schedule
        self._has_begun = True
        self._is_unbalanced = not data.train.has_unread_labels and is_unbalanced(
            data.train.class_sizes
        )
        self._stores_images = inputs.stored_size is not None
        self._classes = data.train.class_count
        self._steps_per_epoch = schedule.steps_per_epoch
        # Trained on smaller images, a run scores low at full size until it nears its end.
        self._watches_curve = data.profile.is_imagenet and self._settings.first_size == 1
        self._watches_curve = self._watches_curve and not data.profile.synthetic
        self._run_dir.drop_torn_lines()
        self._log_header(data, schedule, division)

        summary = self.summary
        summary.epochs = int(schedule.epochs_after(summary.step))
        summary.division = division.name
        summary.global_batch_size = schedule.global_batch_size
        summary.classes = data.profile.outputs
        summary.train_samples = len(data.train)
        self._save_summary()
        self._run_dir.write(CONFIG, to_toml(self._settings))
        self._run_dir.write(SYSTEM, json.dumps(self._system | {"sw_notes": paths}, indent=2) + "\n")

        say = self.terminal.say
        for line in (paths, *data.describe()):
            say(line)
        say(
            f"Data: {len(data.train):,} training and {len(data.val):,} validation images, "
            f"{data.profile.outputs:,} classes, {self._settings.image_size} px, "
            f"global batch {schedule.global_batch_size:,}"
        )
        if inputs.note:
            say(inputs.note)
        for line in division.describe():
            say(line)
        if division.is_closed:
            for fault in submission_faults(caches_dropped(self._cluster.hosts), self._init_seconds):
                say(f"Warning: {fault}")
        if step := summary.step:
            say(f"Resuming after step {step}, at epoch {schedule.epochs_after(step):.2f}")

    def stop_clock(self, reached_target: bool) -> None:
        if self._clock_stopped:
            return
        self._clock_stopped = True

        status = "aborted"
        if reached_target:  # scoring tools count only `success`
            status = "resumed" if self.summary.resumed else "success"
        seconds = round(self._log.end("run_stop", status=status) - self._clock_started, 3)
        self.monitor.clock_stops()
        self.summary.seconds = seconds
        self.summary.seconds_to_target = seconds if reached_target else None

    def block_starts(self, first_epoch: int, last_epoch: int) -> None:
        epochs = last_epoch - first_epoch + 1
        self._log.start("block_start", first_epoch_num=first_epoch, epoch_count=epochs)

    def block_done(self, first_epoch: int) -> None:
        self._log.end("block_stop", first_epoch_num=first_epoch)

    def epoch_starts(self, epoch: int) -> None:
        self._log.start("epoch_start", epoch_num=epoch)

    def epoch_done(self, epoch: int) -> None:
        self._log.end("epoch_stop", epoch_num=epoch)

    def steps_done(self, position: Position, interval: Interval) -> None:
        epoch = position.epoch
        self.summary.step = position.step
        values = dataclasses.asdict(interval)
        self._metrics("step", epoch, step=position.step, lr=position.lr, **values)
        self._note = f"epoch {epoch}  {_describe_speed(interval.loss, interval.images_per_second)}"

    def take_note(self) -> str | None:
        """For the progress display, if there is a new one."""
        note = self._note
        self._note = None
        return note

    def epoch_measured(self, epoch: int, times: EpochTimes) -> None:
        images_per_second = times.images / times.seconds
        if not self._clock_stopped:
            self._log.event("tracked_stats", {"throughput": images_per_second}, step=epoch)

        self._trained_images += times.images
        self._training_seconds += times.seconds
        self.summary.epochs = self.summary.step // self._steps_per_epoch
        self.summary.images_per_second = self._trained_images / self._training_seconds
        if not self._cluster.is_root:
            return

        self.terminal.say(
            f"Epoch {epoch}: {_describe_speed(times.loss, images_per_second)}  "
            f"{times.seconds:.1f} s  device idle {times.idle_share:.0%}"
        )
        self._metrics(
            "epoch",
            epoch,
            loss=times.loss,
            images_per_second=images_per_second,
            idle_share=times.idle_share,
            input_wait_share=times.input_wait_share,
            rank_step_seconds=times.rank_step_seconds.astype(float).round(6).tolist(),
            straggler=self._straggler(times.rank_step_seconds, times.timings),
            **times.telemetry,
        )
        self._save_summary()
        self._epoch_loss = times.loss
        if not self._stores_images:  # where only the first epoch decodes, and is meant to wait
            self._hint("input", hints.slow_input(times.input_wait_share))

    def evaluation_starts(self, epoch: int) -> None:
        if not self._clock_stopped:
            self._log.start("eval_start", epoch_num=epoch)

    def evaluation_done(self, epoch: int, score: Score) -> None:
        if not self._clock_stopped:
            self._log.end("eval_stop", epoch_num=epoch)
            self._log.event("eval_accuracy", score.top1, epoch_num=epoch)

        self.summary.top1 = score.top1
        self.summary.top5 = score.top5
        self.summary.mean_recall = score.mean_recall
        self.summary.eval_samples = score.samples
        self._metrics("eval", epoch, **score.as_dict())
        self.terminal.say(f"Epoch {epoch}: {score.describe(self._is_unbalanced)}")

        if self._epoch_loss is not None:
            hint = hints.mismatched_labels(
                self._settings, self._classes, self._epoch_loss, score.top1
            )
            self._hint("labels", hint)
        if self._watches_curve:
            self._hint("curve", published.lag(self._settings, epoch, score.top1))

    def saved(self, step: int, pause_seconds: float, write_seconds: float) -> None:
        times = {"pause_seconds": round(pause_seconds, 3), "write_seconds": round(write_seconds, 3)}
        self._run_dir.append_metrics(event="checkpoint", seconds=self.seconds, step=step, **times)

    def finish(self, status: Status, joules: float | None) -> None:
        if not self.summary.resumed:  # or it would be that of the last part alone
            self.summary.gpu_joules = joules
            self.summary.gpu_joules_to_target = joules if status is Status.SUCCESS else None
        if self._board:
            self._board.close()
        self.summary.status = status
        self._save_summary()
        self._run_dir.flush()

    def failed(self, error: RunError) -> None:
        if self._has_begun:
            with suppress(RunError):  # the first failure is the one to report
                self.stop_clock(reached_target=False)
            self.summary.status = Status.FAILED
            self.summary.error = str(error).partition("\n")[0]
            with suppress(RunError):
                self._save_summary()
        self._run_dir.release()

    def _log_header(self, data: Datasets, schedule: Schedule, division: Division) -> None:
        self._log.publish(self._settings, division.name, caches_dropped(self._cluster.hosts))
        if self.summary.resumed:
            step = self.summary.step
            self._log.event("run_resumed", step)
            self._run_dir.append_metrics(event="resume", seconds=self.seconds, step=step)

        logged = hyperparameters(self._settings, schedule.batching, schedule.total_steps)
        logged |= {"train_samples": len(data.train), "eval_samples": len(data.val)}
        for key, value in logged.items():
            self._log.event(key, value)

    def _save_summary(self) -> None:
        """Along the way too, so that a run that is killed leaves a true one."""
        self._run_dir.write(SUMMARY, json.dumps(self.summary.as_dict(), indent=2) + "\n")

    def _hint(self, topic: str, hint: str | None) -> None:
        """Once a run."""
        if hint and topic not in self._hinted:
            self._hinted.add(topic)
            self.terminal.say(hint)

    def _metrics(self, event: str, epoch: int, **values: Any) -> None:
        row = {"event": event, "seconds": self.seconds, "epoch": epoch, **values}
        self._run_dir.append_metrics(**row)
        if self._board:
            self._board.add(row)

    def _straggler(self, seconds: np.ndarray, timings: int) -> dict[str, Any] | None:
        cluster = self._cluster
        straggler = find_straggler(seconds, timings, cluster)
        if straggler is None:
            return None
        self.terminal.say(describe_straggler(straggler, cluster))
        self._count_straggler(straggler)
        return straggler

    def _count_straggler(self, found: dict[str, Any]) -> None:
        """The summary has each one's worst ratio, and the number of epochs in which it lagged."""
        known = next((s for s in self.summary.stragglers if s["rank"] == found["rank"]), None)
        if known is None:
            self.summary.stragglers.append(found | {"epochs": 1})
        else:
            known |= {"ratio": max(known["ratio"], found["ratio"]), "epochs": known["epochs"] + 1}


def _describe_speed(loss: float | None, images_per_second: float) -> str:
    shown = "overflowed" if loss is None else f"{loss:.3f}"
    return f"loss {shown}  {images_per_second:,.1f} images/s"
