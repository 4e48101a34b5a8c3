"""Time a part of training alone: the `step` on made-up images, its `allreduce`, or the `input`."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..acceptance.timing import STEP_DEFAULTS, Timer, synthetic_step
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.pipeline.batches import EncodedBatch
from ..data.pipeline.decoding import DecoderConfig, Pending
from ..data.pipeline.sampler import Sampler
from ..data.pipeline.throughput import images_per_second
from ..distributed import hardware
from ..distributed.cluster import Cluster
from ..distributed.failures import explain
from ..distributed.gpus import claim_gpu
from ..distributed.versions import machine_identity
from ..distributed.watchdog import Watchdog
from ..engines.protocol import BenchEngine, Work
from ..engines.selftest.decoder_trial import prove_decoder
from ..engines.selftest.ladder import SelfTest
from ..errors import Exit, InputError
from ..files import writing
from ..model.resnet import Network
from ..settings.fields import fields_of, flag
from ..settings.parser import Parser, resolve
from ..settings.schema import BenchInputSettings, BenchStepSettings
from ..terminal import Terminal
from ..training.context import RunContext, device_capacity
from ..training.stragglers import describe_straggler, find_straggler

_HOST_TIME_FRACTION = 0.25
_LEAST_ROUNDS = 3
_ROUND_SECONDS = 0.5  # long enough that waiting for the device at its end costs nothing

Result = tuple[dict[str, Any], str]


class Seconds(NamedTuple):
    median: float
    least: float
    most: float


@dataclass(frozen=True, kw_only=True)
class _AnyPart(BenchStepSettings, BenchInputSettings):
    """Every part's flags"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("part", choices=["step", "allreduce", "input"])
    parser.add_settings(_AnyPart, presets=True)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    kind = BenchInputSettings if arguments.part == "input" else BenchStepSettings
    with cluster.sync_errors():
        if others := (fields_of(_AnyPart).keys() - fields_of(kind)) & vars(arguments).keys():
            raise InputError(f"{flag(min(others))} has no part in `rn50 bench {arguments.part}`")

    with Watchdog(cluster) as watchdog:
        if arguments.part == "input":
            values, line = _time_input(arguments, cluster, terminal, watchdog)
        else:
            values, line = _time_engine(arguments, cluster, terminal, watchdog)
    terminal.result(values, line)
    return Exit.DONE


def _time_engine(
    arguments: Namespace, cluster: Cluster, terminal: Terminal, watchdog: Watchdog
) -> Result:
    with cluster.sync_errors():
        settings = resolve(BenchStepSettings, arguments, **STEP_DEFAULTS)
        if arguments.part == "allreduce" and cluster.size == 1:
            raise InputError("an allreduce takes several ranks: mpirun -n 2 rn50 bench allreduce")
        if settings.profile and settings.profile.exists():
            raise InputError(f"{settings.profile} exists already; give another --profile")
    capacity = device_capacity(settings, cluster)
    with cluster.sync_errors():
        settings = settings.fitted(cluster.size, capacity)

    context = RunContext.check(settings, cluster, [])
    watchdog.explain = partial(explain, batching=context.batching)
    network = Network(settings.num_classes)
    context.connect_early(watchdog)
    watchdog.heartbeat("the self-test", may_compile=True)
    if arguments.part == "step":
        training_sizes = [] if settings.evaluate else [settings.image_size]
        context = context.with_proven_step(network, training_sizes, terminal.note)
    else:  # no step runs, so none needs its kernels
        context = replace(context, placement=replace(context.placement, fused=False, compile=False))
    context.connect(watchdog)
    watchdog.heartbeat("the warm-up", may_compile=True)
    engine = context.start_engine(network, network.initial_state(0), settings)

    time_part = _time_step if arguments.part == "step" else _time_allreduce
    figures, line = time_part(engine, context, settings, watchdog)
    values = {
        "engine": context.placement.engine,
        "description": engine.description,
        "device": context.placement.device_name,
        "ranks": cluster.size,
        "threads": context.placement.threads,
        **figures,
        "peak_host_memory_mb": hardware.peak_memory_mb(),
    }
    return values, f"{context.describe(engine)}\n{line}"


def _measure(
    work: Work,
    engine: BenchEngine,
    context: RunContext,
    settings: BenchStepSettings,
    watchdog: Watchdog,
) -> tuple[Seconds, dict[str, Any] | None]:
    """What one call takes on the slowest rank, and any straggler. Collective."""
    cluster = context.cluster
    forward_seconds = []

    def wait() -> None:
        forward_seconds.append(engine.take_totals().forward_seconds)

    timer = Timer(work, wait, cluster, watchdog).calibrated(_ROUND_SECONDS, bool(context.gpu))
    rounds: list[float] = []
    while len(rounds) < _LEAST_ROUNDS or sum(rounds) * timer.calls < settings.seconds:
        rounds += cluster.allreduce_max(timer.round())
    alone = cluster.gather_array(np.median(forward_seconds[-len(rounds) :], keepdims=True))
    straggler = find_straggler(alone.ravel(), len(rounds), cluster) if cluster.is_root else None

    if path := settings.profile:
        with cluster.sync_errors(), writing(path):
            path.touch()
        with engine.tracing(path) if cluster.is_root else nullcontext():
            replace(timer, calls=2).round()
    return Seconds(statistics.median(rounds), min(rounds), max(rounds)), straggler


def _time_step(
    engine: BenchEngine, context: RunContext, settings: BenchStepSettings, watchdog: Watchdog
) -> Result:
    step = synthetic_step(engine, settings, context.batching, seed=context.cluster.rank)
    seconds, straggler = _measure(step, engine, context, settings, watchdog)

    batching = context.batching
    if settings.evaluate:
        batching = replace(batching, micro_batches=1)
    images = batching.global_batch_size
    values = {
        "images_per_second": images / seconds.median,
        "batch_size": batching.batch_size,
        "image_size": settings.image_size,
        "straggler": straggler,
        "seconds": seconds._asdict(),
    }
    line = (
        f"{images / seconds.median:,.1f} images/s "
        f"({images / seconds.most:,.1f} to {images / seconds.least:,.1f}) of "
        f"{'evaluation' if settings.evaluate else 'training'} at {settings.image_size} px, "
        f"batch {batching.batch_size}"
    )
    if straggler:
        line += f"\n{describe_straggler(straggler, context.cluster)}"
    return values, line


def _time_allreduce(
    engine: BenchEngine, context: RunContext, settings: BenchStepSettings, watchdog: Watchdog
) -> Result:
    gigabytes = engine.reduce_gradients() / 1e9
    seconds, _ = _measure(engine.reduce_gradients, engine, context, settings, watchdog)

    bandwidth = gigabytes / seconds.median
    values = {
        "gigabytes_per_second": bandwidth,
        "gigabytes": gigabytes,
        "seconds": seconds._asdict(),
    }
    line = f"{bandwidth:.2f} GB/s: {1000 * gigabytes:.0f} MB in {1000 * seconds.median:.1f} ms"
    return values, line


def _time_input(
    arguments: Namespace, cluster: Cluster, terminal: Terminal, watchdog: Watchdog
) -> Result:
    cores = hardware.cores_per_rank(cluster)
    with cluster.sync_errors():
        settings = resolve(BenchInputSettings, arguments)
        batch_size = settings.batching(cluster.size).batch_size
    gpu_index, gpu = claim_gpu(settings.device, cluster)
    with cluster.sync_errors():
        config = DecoderConfig.first_choice(settings, batch_size, cores, gpu_index)
    watchdog.heartbeat("the self-test", may_compile=True)
    config = prove_decoder(config, SelfTest(cluster, machine_identity(gpu, cluster), terminal.note))

    watchdog.heartbeat("the input")
    data = cluster.from_root(partial(open_dataset, settings.training_data, lazily=True))
    terminal.say("\n".join(data.describe()))
    with cluster.sync_errors():
        decoder = config.start()
    sampler = Sampler(len(data), batch_size, cluster.rank, cluster.size)

    def job_speed(data: Dataset, stage: Callable[[EncodedBatch], Pending], seconds: float) -> float:
        """Ranks train in step, so the slowest sets the pace."""
        with cluster.sync_errors():
            depth = settings.dali_prefetch_queue
            speed = images_per_second(data, sampler, stage, depth, settings.crop_areas, seconds)
        (slowest,) = cluster.allreduce_min(speed)
        return slowest * cluster.size

    with cluster.sync_errors():
        stored = data if settings.cached else data.cold(drops_files=cluster.local_rank == 0)
    decoded = job_speed(stored, decoder.submit, settings.seconds)
    host_alone = job_speed(data, decoder.hand_over, settings.seconds * _HOST_TIME_FRACTION)
    values = {
        "images_per_second": decoded,
        "host_images_per_second": host_alone,
        "cached": settings.cached,
        "decoder": decoder.description,
        "ranks": cluster.size,
        "threads": config.threads,
    }
    line = (
        f"{decoded:,.0f} images/s from {'the page cache' if settings.cached else 'storage'} "
        f"at {settings.image_size} px by {decoder.description}, "
        f"{cluster.size} rank(s) of {config.threads} thread(s); "
        f"the host alone: {host_alone:,.0f} images/s"
    )
    return values, line
