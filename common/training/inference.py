"""A trained model, ready to run on a data set: what `rn50 eval` and `rn50 predict` share."""

from argparse import Namespace
from dataclasses import replace

from ..checkpoint.weights import load_weights
from ..data.pipeline.decoding import Decoder
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..engines.protocol import Engine
from ..model.weights import Weights
from ..settings.parser import resolve
from ..settings.schema import Batching, ModelSettings
from ..terminal import Say
from .context import RunContext

# Per rank, since any number of ranks must do.
_DEFAULTS = {"batch_size": 32, "global_batch_size": None}
# Compiling and checking the fused step takes a minute or two, which fewer images would not repay.
_LEAST_IMAGES_FOR_FAST_PATHS = {"cpu": 20_000, "gpu": 200_000}


def load_model[S: ModelSettings](
    kind: type[S], arguments: Namespace, cluster: Cluster, watchdog: Watchdog, say: Say
) -> tuple[S, Weights]:
    """The model's own image size is the default. Collective."""
    with cluster.sync_errors():
        settings = resolve(kind, arguments, **_DEFAULTS)
    path = settings.weights
    assert path
    watchdog.heartbeat("reading the weights", may_compile=True)  # a download shows no progress
    weights = cluster.from_root(lambda: load_weights(path, say, settings.classes))

    watchdog.heartbeat("opening the data")
    if weights.image_size:
        settings = resolve(kind, arguments, **_DEFAULTS, image_shape=str(weights.image_size))
    return settings, weights


def start_model(
    context: RunContext, weights: Weights, images: int, watchdog: Watchdog, say: Say
) -> tuple[RunContext, Engine, Decoder]:
    """For that many images in all. Collective."""
    settings = context.settings
    cluster = context.cluster
    batch_size = min(context.batching.batch_size, images)
    context = replace(
        context,
        batching=Batching(batch_size, 1, cluster.size),
        decoder_config=replace(context.decoder_config, batch_size=batch_size),
    )

    is_demanded = settings.fused or settings.compile or settings.cuda_graph
    is_brief = images < _LEAST_IMAGES_FOR_FAST_PATHS[context.placement.device] and not is_demanded
    if is_brief:
        plain = replace(context.placement, fused=False, cuda_graph=False, may_compile=False)
        context = replace(context, placement=plain)
    if images <= batch_size:  # nor would they repay trying the GPU's decoders
        context = replace(context, decoder_config=context.decoder_config.on_cpu)

    watchdog.heartbeat("the self-test", may_compile=True)
    context = context.with_proven_step(weights.network, [], say, images)
    context = context.with_proven_decoder(say)
    context.import_framework()
    engine = context.start_engine(
        weights.network, weights.state, update=None, autotunes=not is_brief
    )
    return context, engine, context.start_decoder()
