"""The page of `rn50 accept`, from what accept.json holds. It needs no other file and no script."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..mlperf.published import Comparison
from .charts import Chart, colour, finish, new_axes
from .layout import fill, system_facts

_FINDINGS_SHOWN = 50
_MOST_MARKERS = 128
_FAULT_COLOUR = "#b3261e"

Report = dict[str, Any]


def render(report: Report) -> str:
    findings = [finding | {"place": place_of(finding)} for finding in report["findings"]]
    facts = system_facts(report["system"], report["date"])
    if workload := report["workload"]:
        facts["Workload"] = (
            f"{len(report['rank_hosts']):,} rank(s) of {workload['engine']} in "
            f"{workload['dtype']}, batch {workload['batch_size']} at {workload['image_size']} px"
        )
    return fill(
        "accept.html",
        title="ResNet-50: acceptance test",
        verdict=report["verdict"],
        findings=findings[:_FINDINGS_SHOWN],
        more_findings=len(findings[_FINDINGS_SHOWN:]),
        outlook=outlook(report),
        systems={"System": facts},
        checks=report["checks"],
        charts=list(_charts(report)),
    )


def place_of(finding: dict[str, Any]) -> str:
    rank = finding["rank"]
    return finding["host"] if rank is None else f"rank {rank} on {finding['host']}"


def outlook(report: Report) -> list[str]:
    estimate = report["estimate"]
    if not estimate:
        return []
    run = "a closed run" if estimate["is_the_benchmark"] else "a run"
    line = (
        f"Estimate: {estimate['minutes']:,.2f} minutes for {run} of {estimate['epochs']} epochs on "
        f"{estimate['train_samples']:,} images, and {estimate['five_runs_minutes']:,.1f} for five"
    )
    if estimate["is_bound_by_decoding"]:
        line += "; decoding takes longer than the step"
    return [line, Comparison(**report["nearest_published"]).describe()]


def _charts(report: Report) -> Iterator[Chart]:
    figures = {name: check["figures"] for name, check in report["checks"].items()}
    named = [finding["rank"] for finding in report["findings"] if finding["rank"] is not None]
    for key, title in (
        ("images_per_second", "Training step of each device, images/s"),
        ("matmul_tflops", "Matrix product, TFLOP/s"),
        ("copy_gigabytes_per_second", "Copy, GB/s"),
    ):
        if rates := figures["devices"].get(key):
            yield _each(title, "rank", rates, sorted(set(named)))

    links = figures["links"]
    if "all_ranks" in links:
        title = "Allreduce over all ranks, bus GB/s"
        yield _curves(
            title, "message bytes", links["message_bytes"], [links["all_ranks"]], log=True
        )
    for key, label in (("within_hosts", "host"), ("between_hosts", "pair of hosts")):
        if units := links.get(f"each_{key}"):
            rates = [unit["gigabytes_per_second"] for unit in units]
            yield _each(f"Allreduce {key.replace('_', ' ')}, bus GB/s", label, rates)

    if scaling := figures["scaling"]:
        efficiency = [scaling["efficiency"]]
        yield _curves(
            "Scaling efficiency", "ranks", scaling["ranks"], efficiency, log=True, percent=True
        )
    if storage := figures["storage"]:
        yield _each("Cold storage, MB/s", "host", storage["megabytes_per_second"])

    soak = figures["soak"]
    for title, keys in (
        (
            "Soak: median and slowest device, images/s",
            ["median_images_per_second", "least_images_per_second"],
        ),
        ("Soak: lowest clock, MHz", ["least_clock_mhz"]),
        ("Soak: highest power, W", ["most_watts"]),
        ("Soak: highest temperature, C", ["most_celsius"]),
    ):
        if keys[0] in soak:
            yield _curves(title, "seconds", soak["seconds"], [soak[key] for key in keys])


def _each(title: str, label: str, values: list[float], marked: list[int] | None = None) -> Chart:
    axes = new_axes()
    if len(values) <= _MOST_MARKERS:
        axes.plot(values, "o", color=colour(0), markersize=4)
    else:
        axes.plot(values, color=colour(0), lw=0.7)
    shown = (marked or [])[:_MOST_MARKERS]
    axes.plot(shown, np.take(values, np.array(shown, int)), "o", color=_FAULT_COLOUR, markersize=5)
    axes.set_xlim(-0.5, len(values) - 0.5)
    return finish(axes, title, label, whole_numbers=True)


def _curves(
    title: str,
    label: str,
    x: list[float],
    curves: list[list[float | None]],
    log: bool = False,
    percent: bool = False,
) -> Chart:
    axes = new_axes()
    for index, curve in enumerate(curves):
        axes.plot(x, np.array(curve, float), "o-" if log else "-", color=colour(index), ms=4)
    if log:
        axes.set_xscale("log", base=2)
    return finish(axes, title, label, percent=percent)
