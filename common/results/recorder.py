"""Turns the loop's events into the MLPerf log, the metrics, the summary and lines for people."""

import json
import time
from typing import Any

from ..config import TrainSettings
from ..evaluation import Score
from ..terminal import Terminal
from .folder import SUMMARY, RunFolder
from .mllog import MlperfLog

INPUT_BOUND_SHARE = 0.1
_INPUT_HINT = (
    "Input is the bottleneck: a rank waited for images for {share:.0%} of that epoch. Give each "
    "rank more cores or --dali-threads, or pack the data on a faster disk with `rn50 prepare` "
    "(outside the closed division, with --max-side). `rn50 bench input` times the input alone."
)


class Recorder:
    def __init__(self, settings: TrainSettings, folder: RunFolder, terminal: Terminal) -> None:
        self._settings, self._folder, self._terminal = settings, folder, terminal
        self.log = MlperfLog(folder.append_result)
        self._started = 0.0
        self._stopped: float | None = None
        self._trained_images, self._training_seconds = 0, 0.0
        self._hinted = False
        self.summary: dict[str, Any] = {
            "status": "unfinished",
            "engine": settings.engine,
            "epochs": 0,
            "top1": None,
            "top5": None,
            "eval_samples": None,
            "seconds_to_target": None,
            "images_per_second": None,
        }

    @property
    def seconds(self) -> float:
        return round(time.time() - self._started, 3)

    def start_clock(self) -> None:
        self.log.end("init_stop")
        self._started = self.log.start("run_start")

    def stop_clock(self, reached_target: bool) -> None:
        if self._stopped is None:
            status = "success" if reached_target else "aborted"
            self._stopped = self.log.end("run_stop", status=status)
            self.summary["seconds"] = round(self._stopped - self._started, 3)
            if reached_target:
                self.summary["seconds_to_target"] = self.summary["seconds"]

    def steps_done(self, **values: Any) -> None:
        self._folder.append_metrics(event="step", seconds=self.seconds, **values)

    def epoch_done(
        self, epoch: int, loss: float | None, images: int, seconds: float, waited: float
    ) -> None:
        self.log.end("epoch_stop", epoch_num=epoch)
        rate, share = images / seconds, min(waited / seconds, 1)
        self.log.event("tracked_stats", {"throughput": rate}, step=epoch)
        self._trained_images += images
        self._training_seconds += seconds
        self.summary["epochs"] = epoch
        self.summary["images_per_second"] = self._trained_images / self._training_seconds
        self.save_summary()
        self._folder.append_metrics(
            event="epoch",
            seconds=self.seconds,
            epoch=epoch,
            loss=loss,
            images_per_second=rate,
            input_wait_share=share,
        )
        self._terminal.say(
            f"Epoch {epoch}: {describe_speed(loss, rate)}  {seconds:.1f} s  input wait {share:.0%}"
        )
        if share > INPUT_BOUND_SHARE and not self._hinted:
            self._hinted = True
            self._terminal.say(_INPUT_HINT.format(share=share))

    def evaluation_starts(self, epoch: int) -> None:
        if self._stopped is None:
            self.log.start("eval_start", epoch_num=epoch)

    def evaluation_done(self, epoch: int, score: Score) -> None:
        if self._stopped is None:
            self.log.end("eval_stop", epoch_num=epoch)
            self.log.event("eval_accuracy", score.top1, epoch_num=epoch)
        self.summary |= score.as_dict()
        self._folder.append_metrics(
            event="eval", seconds=self.seconds, epoch=epoch, **score.as_dict()
        )
        self._terminal.say(f"Epoch {epoch}: {describe_score(score)}")

    def save_summary(self, **facts: Any) -> None:
        """Called along the way too, so that a run that is killed leaves a true one."""
        self.summary |= facts
        self._folder.write(SUMMARY, json.dumps(self.summary, indent=2) + "\n")


def describe_speed(loss: float | None, images_per_second: float) -> str:
    shown = "overflowed" if loss is None else f"{loss:.3f}"
    return f"loss {shown}  {images_per_second:,.1f} images/s"


def describe_score(score: Score) -> str:
    top5 = score.as_dict()["top5"]
    return f"top-1 {score.top1:.2%}  top-5 {top5:.2%}  on {score.samples:,} images"
