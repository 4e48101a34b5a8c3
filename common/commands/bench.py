"""Time a part of training alone: the `step` on made-up images, its `allreduce`, or the `input`."""

from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from .. import hardware, timing
from ..cluster import Cluster
from ..config import BenchInputSettings, BenchStepSettings
from ..data.decoding import Decoding
from ..data.sampler import Sampler
from ..data.sources import open_dataset
from ..data.throughput import images_per_second
from ..errors import Exit, InputError
from ..failures import explain
from ..flags import Parser, resolve
from ..gpus import claim_gpu
from ..options import fields_of, flag
from ..resnet import Network
from ..selftest import SelfTest
from ..startup import Rig, room_for_images
from ..terminal import Terminal
from ..versions import machine_identity
from ..watchdog import Watchdog

_HOST_TIME_SHARE = 0.25
_STEP_DEFAULTS = {"batch_size": 32, "global_batch_size": None}
_TIMEOUT_SECONDS = 120

Result = tuple[dict[str, Any], str]


@dataclass(frozen=True, kw_only=True)
class _AnyPart(BenchStepSettings, BenchInputSettings):
    """Every part's flags"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("part", choices=["step", "allreduce", "input"])
    parser.add_settings(_AnyPart, presets=True)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    kind = BenchInputSettings if arguments.part == "input" else BenchStepSettings
    with cluster.agreement():
        if others := (fields_of(_AnyPart).keys() - fields_of(kind)) & vars(arguments).keys():
            raise InputError(f"{flag(min(others))} has no part in `rn50 bench {arguments.part}`")
    with Watchdog(cluster, _TIMEOUT_SECONDS) as watchdog:
        if arguments.part == "input":
            result = _time_input(arguments, cluster, terminal)
        else:
            result = _time_engine(arguments, cluster, terminal, watchdog)
    terminal.result(*result)
    return Exit.DONE


def _time_engine(
    arguments: Namespace, cluster: Cluster, terminal: Terminal, watchdog: Watchdog
) -> Result:
    with cluster.agreement():
        settings = resolve(BenchStepSettings, arguments, **_STEP_DEFAULTS)
        if arguments.part == "allreduce" and cluster.size == 1:
            raise InputError("an allreduce takes several ranks: mpirun -n 2 rn50 bench allreduce")
        if settings.profile and settings.profile.exists():
            raise InputError(f"{settings.profile} exists already; give another --profile")
    room = room_for_images(settings, cluster)
    with cluster.agreement():
        settings = settings.fitted(cluster.size, room)
    rig, network = Rig.check(settings, cluster, []), Network(settings.num_classes)
    watchdog.explain = lambda error: explain(error, (rig.batch_size, rig.accumulate))
    if arguments.part == "step":
        training_sizes = [] if settings.evaluate else [settings.image_size]
        rig = rig.with_proven_step(network, training_sizes, terminal.note)
    else:  # no step runs, so none needs its kernels
        rig = replace(rig, placement=replace(rig.placement, fused=False, compile=False))
    rig.import_framework()
    engine = rig.engine(network, network.initial_state(0), settings)
    facts = {
        "engine": rig.placement.engine,
        "description": engine.description,
        "device": rig.placement.device_name,
        "ranks": cluster.size,
        "threads": rig.placement.threads,
    }
    if arguments.part == "allreduce":
        gigabytes = engine.reduce_gradients() / 1e9
        seconds = timing.measure(engine.reduce_gradients, engine, rig, settings)
        rate = gigabytes / seconds.median
        line = f"{rate:.2f} GB/s: {1000 * gigabytes:.0f} MB in {1000 * seconds.median:.1f} ms"
        facts |= {"gigabytes_per_second": rate, "gigabytes": gigabytes}
    else:
        seconds = timing.measure(timing.made_up_step(engine, rig, settings), engine, rig, settings)
        images = rig.batch_size * cluster.size * (1 if settings.evaluate else rig.accumulate)
        rate, slowest, fastest = (
            images / each for each in (seconds.median, seconds.most, seconds.least)
        )
        line = (
            f"{rate:,.1f} images/s ({slowest:,.1f} to {fastest:,.1f}) of "
            f"{'evaluation' if settings.evaluate else 'training'} at {settings.image_size} px, "
            f"batch {rig.batch_size}"
        )
        facts |= {
            "images_per_second": rate,
            "batch_size": rig.batch_size,
            "image_size": settings.image_size,
        }
    facts |= {"seconds": seconds._asdict(), "peak_host_memory_mb": hardware.peak_memory_mb()}
    return facts, f"{rig.describe(engine)}\n{line}"


def _time_input(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> Result:
    cores = hardware.core_share(cluster)
    with cluster.agreement():
        settings = resolve(BenchInputSettings, arguments)
        batch_size = settings.rank_batch_size(cluster.size)
    index, gpu = claim_gpu(settings.device, cluster)
    with cluster.agreement():
        decoding = Decoding.first_choice(settings, batch_size, cores, index)
    decoding = decoding.proven(SelfTest(cluster, machine_identity(gpu, cluster), terminal.note))
    data = cluster.from_root(lambda: open_dataset(settings.training_data))
    with cluster.agreement():
        decoder = decoding.start()
    for note in data.notes:
        terminal.say(note)
    sampler = Sampler(len(data), batch_size, cluster.rank, cluster.size)
    rates = []
    for stage, share in ((decoder.submit, 1), (decoder.hand_over, _HOST_TIME_SHARE)):
        with cluster.agreement():
            depth, seconds = settings.dali_prefetch_queue, settings.seconds * share
            rate = images_per_second(data, sampler, stage, depth, settings.crop_areas, seconds)
        # Ranks train in step, so the slowest sets the pace.
        rates.append(min(cluster.gather(rate)) * cluster.size)
    threads = decoding.threads
    return (
        {
            "images_per_second": rates[0],
            "host_images_per_second": rates[1],
            "decoder": decoder.description,
            "ranks": cluster.size,
            "threads": threads,
        },
        f"{rates[0]:,.0f} images/s at {settings.image_size} px by {decoder.description}, "
        f"{cluster.size} rank(s) of {threads} thread(s); the host alone: {rates[1]:,.0f} images/s",
    )
