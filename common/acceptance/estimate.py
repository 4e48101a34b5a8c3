"""How long a run would take here, from the rates of its three kinds of work."""

import math
import time
from dataclasses import replace
from typing import Any

from ..data import imagenet
from ..data.pipeline.batches import synthetic_batch
from ..data.pipeline.sampler import Sampler
from ..data.pipeline.throughput import images_per_second
from ..distributed.cluster import Cluster
from ..engines.selection import ENGINES
from ..mlperf.rules import DataProfile, Division
from ..mlperf.scoring import RUNS
from ..settings.schema import TrainSettings
from ..training.schedule import Schedule
from .scaling import job_rate
from .session import Session
from .timing import synthetic_step

_FRACTION = 0.01  # of the whole time, for each timing
_ROUNDS = 3


def estimate_run(session: Session, run: TrainSettings, val_samples: int | None) -> dict[str, Any]:
    """`run` is what `rn50 train` would make of the same flags. Collective."""
    context = session.context
    batching = context.batching
    train_samples = len(session.data) if session.data else imagenet.TRAIN_SAMPLES
    if val_samples is None:
        val_samples = math.ceil(train_samples * imagenet.VAL_SAMPLES / imagenet.TRAIN_SAMPLES)
    profile = DataProfile(train_samples, val_samples, session.network.classes)
    is_as_closed = session.data is None or session.data.synthetic
    is_as_closed = (
        is_as_closed or Division.decide(run, batching.global_batch_size, profile).keeps_the_method
    )
    schedule = Schedule(run, batching, train_samples, refits_bn_stats=not is_as_closed)

    # With a target, a run is expected to end at its last evaluation, as NVIDIA's do.
    scored = list(schedule.evaluation_epochs)
    if run.accuracy_threshold is None or not scored:
        scored = sorted({*scored, schedule.final_epoch})
    epochs = scored[-1]

    # The smaller images and the shallow phase of a recipe cost in proportion to their FLOPs.
    images = min(schedule.last_step_of(epochs), schedule.final_step) * schedule.global_batch_size
    full_flops = session.network.flops(run.image_size) * schedule.final_step
    lightness = schedule.flops(session.network) / (full_flops * schedule.global_batch_size)
    training = images * lightness / job_rate(session)

    batch_seconds, start_up = _evaluation_seconds(session)
    val_batches = math.ceil(val_samples / (batching.batch_size * batching.ranks))
    forward_batches = sum(val_batches + schedule.refit_batches(epoch) for epoch in scored)
    computing = training + forward_batches * batch_seconds

    stores = ENGINES[context.placement.engine].stores_images and run.store_images is not False
    decoded = images + len(scored) * val_samples
    if stores and not is_as_closed:
        decoded = train_samples + val_samples
    decoding = decoded / _decoding_rate(session, run)
    # A CPU decodes on the cores that train, and a GPU's input runs beside its step.
    seconds = max(computing, decoding) if context.gpu else computing + decoding
    return {
        "minutes": seconds / 60,
        "five_runs_minutes": RUNS * (seconds + start_up) / 60,
        "epochs": epochs,
        "train_samples": train_samples,
        "is_bound_by_decoding": decoding > computing,
        "is_the_benchmark": profile.is_imagenet and run.image_size == 224 and is_as_closed,
    }


def _evaluation_seconds(session: Session) -> tuple[float, float]:
    """Those of a batch on the slowest rank, and those of building the engine."""
    started = time.monotonic()
    engine = session.start_engine(Cluster())
    settings = replace(session.settings, evaluate=True)
    work = synthetic_step(engine, settings, session.context.batching)
    timer = session.timer(work, engine.take_totals, session.seconds(_FRACTION), _ROUNDS)
    start_up = time.monotonic() - started

    own = sorted(timer.round() for _ in range(_ROUNDS))[_ROUNDS // 2]
    batch_seconds, start_up = session.cluster.allreduce_max(own, start_up)
    return batch_seconds, start_up


def _decoding_rate(session: Session, run: TrainSettings) -> float:
    """Of the whole job, on the data if there is any, and else on a typical ImageNet file."""
    cluster = session.cluster
    decoder = session.context.start_decoder()
    batch_size = session.context.batching.batch_size
    depth = run.dali_prefetch_queue
    seconds = session.seconds(_FRACTION)

    if session.data:
        sampler = Sampler(len(session.data), batch_size, cluster.rank, cluster.size)
        with cluster.sync_errors():
            rate = images_per_second(
                session.data, sampler, decoder.submit, depth, run.crop_areas, seconds
            )
    else:
        batch = synthetic_batch(batch_size)
        in_flight = session.context.decoder_config.depth

        def decode() -> None:
            for pending in [decoder.submit(batch) for _ in range(in_flight)]:
                pending()

        rate = in_flight * batch_size / session.timer(decode, lambda: None, seconds, 1).round()
    (slowest,) = cluster.allreduce_min(rate)
    return slowest * cluster.size
