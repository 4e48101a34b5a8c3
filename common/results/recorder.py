"""Turns the loop's events into the MLPerf log, the metrics, the summary and lines for people."""

import dataclasses
import json
import statistics
import time
from contextlib import suppress
from typing import Any

from ..checkpoint import Checkpoint
from ..config import TrainSettings
from ..data.dataset import Dataset
from ..errors import RunError
from ..evaluation import Score
from ..flags import to_toml
from ..meter import EpochTimes, Interval
from ..startup import Rig
from ..terminal import Terminal
from . import mllog, published, rules, system
from .board import Board
from .folder import CONFIG, SUMMARY, SYSTEM, TENSORBOARD, RunFolder

INPUT_BOUND_SHARE = 0.1
LAGGING_RATIO = 1.3
_JITTER_SECONDS = 0.02  # a lag that adds up to less may be the scheduler's doing
_INPUT_HINT = (
    "Input is the bottleneck: a device waited for images for {share:.0%} of that epoch. Give "
    "each rank more cores or --dali-threads, or pack the data on a faster disk with `rn50 prepare` "
    "(outside the closed division, with --max-side). `rn50 bench input` times the input alone."
)


class Recorder:
    def __init__(
        self,
        settings: TrainSettings,
        rig: Rig,
        folder: RunFolder,
        terminal: Terminal,
        start: Checkpoint | None,
    ) -> None:
        """Collective."""
        self._settings, self._rig = settings, rig
        self.folder, self.terminal = folder, terminal
        self.log = mllog.MlperfLog(folder.append_result)
        self.closed = self._watches_curve = False
        # Both are slow to make, so they come before the clock.
        self._system = rig.cluster.from_root(lambda: system.describe(rig.cluster, rig.placement))
        wants_board = settings.tensorboard and rig.cluster.is_root
        self._board = Board(folder.path / TENSORBOARD) if wants_board else None
        self._resumed = rig.cluster.from_root(folder.is_used)
        self._seconds_before = start.seconds if start else 0.0
        self._started = 0.0
        self._begun = self._stopped = self._hinted = False
        self._trained_images, self._training_seconds = 0, 0.0
        self.summary: dict[str, Any] = {
            "status": "unfinished",
            "engine": settings.engine,
            "epochs": 0,
            "step": start.step if start else 0,
            **dict.fromkeys(("top1", "top5", "eval_samples")),
            **dict.fromkeys(("seconds_to_target", "images_per_second")),
            "accuracy_threshold": settings.accuracy_threshold,
            "resumed": self._resumed,
            "output_dir": str(folder.path),
        }

    @property
    def seconds(self) -> float:
        return round(time.time() - self._started, 3)

    def start_clock(self) -> None:
        self.log.end("init_stop")
        self._started = self.log.start("run_start") - self._seconds_before

    def begin(
        self, paths: str, train: Dataset, val: Dataset, data: rules.DataFacts, steps_per_epoch: int
    ) -> None:
        """The data is accepted, so the run starts to write. `paths` names the step and decoder."""
        settings, rig, step = self._settings, self._rig, self.summary["step"]
        broken = rules.broken_rules(settings, rig.global_batch, data)
        broken += ["an unbroken run"] * self._resumed
        self.closed, self._begun = not broken, True
        # Trained on smaller images, a run scores low at full size until it nears its end.
        self._watches_curve = data.is_imagenet and self._settings.first_size == 1
        self.folder.drop_torn_lines()
        self.log.publish(settings, self.closed, mllog.caches_dropped(rig.cluster.hosts))
        if self._resumed:
            self.log.event("run_resumed", step)
            self.folder.append_metrics(event="resume", seconds=self.seconds, step=step)
        logged = mllog.hyperparameters(settings, rig.batch_size, rig.global_batch, steps_per_epoch)
        for key, value in (
            logged | {"train_samples": len(train), "eval_samples": len(val)}
        ).items():
            self.log.event(key, value)
        self.save_summary(
            epochs=step // steps_per_epoch,
            division="closed" if self.closed else "open",
            device=rig.placement.device_name,
            ranks=rig.cluster.size,
            global_batch_size=rig.global_batch,
            classes=data.outputs,
            train_samples=len(train),
            seed=settings.seed,
        )
        self.folder.write(CONFIG, to_toml(settings))
        self.folder.write(SYSTEM, json.dumps(self._system | {"sw_notes": paths}, indent=2) + "\n")
        for line in (
            paths,
            *train.notes,
            *val.notes,
            f"Data: {len(train):,} training and {len(val):,} validation images, "
            f"{data.outputs:,} classes, {settings.image_size} px, "
            f"global batch {rig.global_batch:,}",
            rules.describe_division(broken),
        ):
            self.terminal.say(line)
        if step:
            self.terminal.say(f"Resuming after step {step}, at epoch {step / steps_per_epoch:.2f}")

    def stop_clock(self, reached_target: bool) -> None:
        if not self._stopped:
            self._stopped = True
            # Scoring tools count only `success`.
            status = ("resumed" if self._resumed else "success") if reached_target else "aborted"
            seconds = round(self.log.end("run_stop", status=status) - self._started, 3)
            self.summary |= {
                "seconds": seconds,
                "seconds_to_target": seconds if reached_target else None,
            }

    def steps_done(self, epoch: int, step: int, lr: float, interval: Interval) -> str:
        """Returns a note for the progress display."""
        self.summary["step"] = step
        self._metrics("step", epoch, step=step, lr=lr, **dataclasses.asdict(interval))
        return f"epoch {epoch}  {_describe_speed(interval.loss, interval.images_per_second)}"

    def epoch_done(self, epoch: int, times: EpochTimes) -> None:
        rate, share = times.images / times.seconds, times.input_wait_share
        self.log.end("epoch_stop", epoch_num=epoch)
        self.log.event("tracked_stats", {"throughput": rate}, step=epoch)
        self._trained_images += times.images
        self._training_seconds += times.seconds
        self.save_summary(
            epochs=epoch, images_per_second=self._trained_images / self._training_seconds
        )
        self.terminal.say(
            f"Epoch {epoch}: {_describe_speed(times.loss, rate)}  {times.seconds:.1f} s  "
            f"device idle {times.idle_share:.0%}"
        )
        self._metrics(
            "epoch",
            epoch,
            loss=times.loss,
            images_per_second=rate,
            idle_share=times.idle_share,
            input_wait_share=share,
            rank_step_seconds=[round(seconds, 6) for seconds in times.rank_step_seconds],
            straggler=self._straggler(times.rank_step_seconds, times.timings),
        )
        if share > INPUT_BOUND_SHARE and not self._hinted:
            self._hinted = True
            self.terminal.say(_INPUT_HINT.format(share=share))

    def evaluation_starts(self, epoch: int) -> None:
        if not self._stopped:
            self.log.start("eval_start", epoch_num=epoch)

    def evaluation_done(self, epoch: int, score: Score) -> None:
        if not self._stopped:
            self.log.end("eval_stop", epoch_num=epoch)
            self.log.event("eval_accuracy", score.top1, epoch_num=epoch)
        self.summary |= score.as_dict()
        self._metrics("eval", epoch, **score.as_dict())
        self.terminal.say(f"Epoch {epoch}: {describe_score(score)}")
        if self._watches_curve and (lag := published.lag(self._settings, epoch, score.top1)):
            self._watches_curve = False
            self.terminal.say(lag)

    def saved(self, step: int, pause_seconds: float, write_seconds: float) -> None:
        times = {"pause_seconds": round(pause_seconds, 3), "write_seconds": round(write_seconds, 3)}
        self.folder.append_metrics(event="checkpoint", seconds=self.seconds, step=step, **times)

    def failed(self, error: RunError) -> None:
        if self._begun:
            with suppress(RunError):  # the first failure is the one to report
                self.stop_clock(reached_target=False)
            with suppress(RunError):
                self.save_summary(status="failed", error=str(error).partition("\n")[0])
        self.folder.release()

    def save_summary(self, **facts: Any) -> None:
        """Called along the way too, so that a run that is killed leaves a true one."""
        self.summary |= facts
        self.folder.write(SUMMARY, json.dumps(self.summary, indent=2) + "\n")

    def _metrics(self, event: str, epoch: int, **values: Any) -> None:
        row = {"event": event, "seconds": self.seconds, "epoch": epoch, **values}
        self.folder.append_metrics(**row)
        if self._board:
            self._board.add(row)

    def _straggler(self, seconds: list[float], timings: int) -> dict[str, Any] | None:
        rank, cluster = seconds.index(max(seconds)), self._rig.cluster
        usual = statistics.median_low(seconds)
        ratio = seconds[rank] / usual
        if ratio < LAGGING_RATIO or (seconds[rank] - usual) * timings < _JITTER_SECONDS:
            return None
        self.terminal.say(f"Straggler: {cluster.name(rank)} takes {ratio:.1f}x as long as is usual")
        return {"rank": rank, "host": cluster.hosts[rank], "ratio": round(ratio, 2)}


def describe_score(score: Score) -> str:
    top5 = score.as_dict()["top5"]
    return f"top-1 {score.top1:.2%}  top-5 {top5:.2%}  on {score.samples:,} images"


def _describe_speed(loss: float | None, images_per_second: float) -> str:
    shown = "overflowed" if loss is None else f"{loss:.3f}"
    return f"loss {shown}  {images_per_second:,.1f} images/s"
