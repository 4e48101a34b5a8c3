"""The pages' charts, as SVG. They hold no text of users': the page's own table is the legend."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from ..mlperf.published import CURVE
from .history import History

Points = tuple[np.ndarray, np.ndarray]

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#7b3294", "#8c564b", "#a6a600", "#e41a1c"),
)
_MOST_POINTS = 1000
_MOST_MARKERS = 40


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str | None  # None if no run has these figures


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def draw_all(runs: list[History], colours: list[str]) -> Iterator[Chart]:
    published = any(run.is_imagenet for run in runs)
    by_epoch = partial(_draw, runs, colours, x_label="epoch")
    yield _draw(
        runs, colours, "Top-1 accuracy against time", _accuracy_by_minute, "minutes", percent=True
    )
    yield by_epoch(
        "Top-1 accuracy against epoch", _field("eval", "top1"), percent=True, published=published
    )
    yield by_epoch("Training loss", _field("step", "loss"))
    yield by_epoch("Learning rate", _field("step", "lr"))
    yield by_epoch("Throughput, images/s", _field("epoch", "images_per_second"))
    yield by_epoch(
        "Input wait, share of the epoch", _field("epoch", "input_wait_share"), percent=True
    )
    yield by_epoch("Per-rank spread, slowest over fastest", _field("epoch", "rank_spread"))
    if any(any(run.column("epoch", "gpu_celsius")) for run in runs):
        yield by_epoch("Lowest GPU clock, MHz", _field("epoch", "gpu_clock_mhz"))
        yield by_epoch("Mean GPU power, W", _field("epoch", "gpu_watts"))
        yield by_epoch("Highest GPU temperature, C", _field("epoch", "gpu_celsius"))


def _accuracy_by_minute(run: History) -> Points:
    seconds, top1 = (np.array(run.column("eval", name), float) for name in ("seconds", "top1"))
    return seconds / 60, top1


def _field(event: str, name: str) -> Callable[[History], Points]:
    def points(run: History) -> Points:
        epochs = _step_epochs(run) if event == "step" else run.column(event, "epoch")
        return np.array(epochs, float), np.array(run.column(event, name), float)

    return points


def _step_epochs(run: History) -> list[float]:
    samples = run.log.value("train_samples")
    batch = run.log.value("global_batch_size")
    if not (samples and batch):
        return run.column("step", "epoch")
    return [step / math.ceil(samples / batch) for step in run.column("step", "step")]


def _draw(
    runs: list[History],
    colours: list[str],
    title: str,
    points: Callable[[History], Points],
    x_label: str,
    percent: bool = False,
    published: bool = False,
) -> Chart:
    axes = new_axes()
    for run, run_colour in zip(runs, colours, strict=True):
        x, y = points(run)
        if known := np.flatnonzero(np.isfinite(y)).tolist():
            shown = [*known[: -1 : len(known) // _MOST_POINTS + 1], known[-1]]
            marker = "o" if len(shown) <= _MOST_MARKERS else ""
            axes.plot(x[shown], y[shown], color=run_colour, marker=marker, markersize=3, lw=1.4)
    if not axes.lines:
        return Chart(title, None)

    if published:
        axes.plot(list(CURVE), list(CURVE.values()), color="#222", ls="--", lw=1.2, gid="published")
    axes.set_xlim(0, None)
    return finish(axes, title, x_label, percent, whole_numbers=x_label == "epoch")


def new_axes() -> Axes:
    return Figure((5.6, 3.1), layout="constrained").subplots()


def finish(
    axes: Axes, title: str, x_label: str, percent: bool = False, whole_numbers: bool = False
) -> Chart:
    axes.set(xlabel=x_label, ylim=(0, axes.dataLim.ymax * 1.08 or 1))
    if axes.get_xscale() == "linear":
        locator = MaxNLocator(steps=(1, 2, 5, 10), integer=whole_numbers, min_n_ticks=1)
        axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1) if percent else StrMethodFormatter("{x:,g}"))
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)

    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return Chart(title, svg.getvalue()[svg.getvalue().index("<svg") :])
