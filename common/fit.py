"""The driver: assembles the input pipeline, the network, the allreduce and the optimizer, trains,
and logs the time to accuracy.

    part                        on MXNet                      on PyTorch
    the DALI pipeline           data/pipeline/dali_graph.py, which loader.py feeds
      or, in an open run,       data/pipeline/stored.py, as training/inputs.py decides
    ResNet-50, from the table   engines/mxnet/symbol.py       engines/torch/model.py
      in model/resnet.py
    the allreduce               engines/mxnet/allreduce.py    engines/torch/allreduce.py
                                (Horovod)                     (NCCL or Gloo)
    multi-precision LARS        engines/mxnet/optimizer.py    engines/torch/optimizer.py
    warmup, polynomial decay    training/schedule.py
    the clock and the log       training/recorder.py, mlperf/log.py

An engine holds the middle three, and its `train_step` runs them in that order.
"""

from contextlib import ExitStack, closing

from .checkpoint.format import Checkpoint
from .checkpoint.weights import load_weights
from .checkpoint.writer import CheckpointWriter
from .data.dataset import Dataset
from .data.pipeline.decoding import Decoder
from .distributed.background import Background
from .distributed.watchdog import Watchdog
from .errors import InputError, diverged
from .files import write_whole
from .mlperf.rules import Division
from .model.resnet import Network, is_finite
from .model.weights import Weights, to_safetensors
from .run_dir import CHECKPOINTS, MODEL, RunDir, Status, Summary
from .settings.schema import TrainSettings
from .terminal import Say, Terminal
from .training.context import RunContext
from .training.datasets import Datasets
from .training.engines import Engines
from .training.inputs import Inputs
from .training.loop import Loop
from .training.preemption import catch_preemption
from .training.recorder import Recorder
from .training.schedule import Schedule, training_sizes
from .training.transfer import transferred_state

_STAND_IN_CLASSES = 2  # for work that comes before the data can say how many there are


def fit(
    settings: TrainSettings,
    context: RunContext,
    run_dir: RunDir,
    checkpoint: Checkpoint | None,
    terminal: Terminal,
    watchdog: Watchdog,
) -> Summary:
    """Trains from the checkpoint, or from the beginning. Collective."""
    cluster = context.cluster
    steps_done = checkpoint.step if checkpoint else 0
    resumed = cluster.from_root(run_dir.is_used)
    recorder = Recorder(settings, context, run_dir, terminal, checkpoint, resumed)
    watchdog.record = recorder.failed

    # Untimed: read any trained weights, join the allreduce, and prove the fast paths.
    recorder.init_starts()
    trained = None if checkpoint else _load_trained(settings, context, watchdog, terminal.note)
    context.connect_early(watchdog)
    watchdog.heartbeat("the self-test", may_compile=True)
    context = _prove_fast_paths(settings, context, terminal.note)
    device = context.connect(watchdog)

    # Still untimed: start DALI, and warm the network up on synthetic images.
    watchdog.heartbeat("the warm-up", may_compile=True)
    background = Background(cluster)
    train_decoder = context.start_decoder()
    val_decoder = context.start_decoder()
    engines = _warm_up(settings, context, train_decoder, val_decoder)
    cluster.barrier()

    # Timed from here on, as the rules let nothing touch the data before the clock starts.
    recorder.start_clock()
    watchdog.heartbeat("opening the data")
    data = Datasets.open(settings, cluster, checkpoint, terminal.say)

    # The data fixes the network's outputs, the division and the schedule.
    network = Network(data.profile.outputs)
    division = Division.decide(settings, context.batching.global_batch_size, data.profile, resumed)
    refits_bn_stats = not (division.keeps_the_method or settings.dense_only)
    schedule = Schedule(settings, context.batching, len(data.train), refits_bn_stats)
    with cluster.sync_errors():
        if steps_done > schedule.final_step:
            limit = "--num-epochs" if steps_done > schedule.total_steps else "--max-steps"
            raise InputError(f"cannot resume: at step {steps_done}, the run is past its {limit}")

    with ExitStack() as parts:
        parts.enter_context(background)

        # The input pipeline starts first, so that it decodes while the rest is assembled.
        inputs = Inputs.choose(context, data, schedule, division)
        loader = parts.enter_context(closing(inputs.training(device, train_decoder, steps_done)))
        evaluator = parts.enter_context(closing(inputs.evaluator(device, val_decoder)))

        # The network, the allreduce and the optimizer, as they were at the checkpoint.
        watchdog.heartbeat("building the network", may_compile=engines is None)
        engines = engines or Engines.build(settings, context, network)
        engine = engines.start_from(checkpoint, schedule)
        if trained:
            state, dense_layer = transferred_state(trained, data.train, network)
            engine.load_state(state)

        # Checkpoints are taken by time, on a signal and at the end.
        checkpoints = CheckpointWriter(
            folder=run_dir.path / CHECKPOINTS,
            settings=settings,
            cluster=cluster,
            network=network,
            data=data.identity,
            saved_step=steps_done,
            on_saved=recorder.saved,
        )
        parts.enter_context(closing(checkpoints))
        preemption = parts.enter_context(catch_preemption(settings.keep_checkpoints > 0))

        # Train and evaluate until the target or the last epoch, where the clock stops.
        with cluster.sync_errors():
            recorder.begin(context.describe(engine, train_decoder), inputs, division)
        if trained:
            terminal.say(f"Starting from {settings.init_weights}, {dense_layer}")
        loop = Loop(
            schedule=schedule,
            division=division,
            cluster=cluster,
            background=background,
            network=network,
            engine=engine,
            loader=loader,
            evaluator=evaluator,
            checkpoints=checkpoints,
            preemption=preemption,
            recorder=recorder,
            watchdog=watchdog,
            step=steps_done,
        )
        status = loop.run()

        # Untimed again: the last checkpoint, the model and the summary.
        watchdog.heartbeat("saving")
        checkpoints.save(engine, loop.step, recorder.summary.seconds or 0.0)
        checkpoints.wait()
        joules = recorder.monitor.total_joules(cluster)
        with cluster.sync_errors():
            if cluster.is_root and status is not Status.STOPPED:
                _save_model(run_dir, loop, data.train)
            recorder.finish(status, joules)
    return recorder.summary


def _load_trained(
    settings: TrainSettings, context: RunContext, watchdog: Watchdog, say: Say
) -> Weights | None:
    """Collective."""
    path = settings.init_weights
    watchdog.heartbeat("reading the weights", may_compile=True)  # a download shows no progress
    return context.cluster.from_root(lambda: load_weights(path, say) if path else None)


def _prove_fast_paths(settings: TrainSettings, context: RunContext, say: Say) -> RunContext:
    """Collective."""
    samples = settings.num_examples or settings.training_data.most_samples()
    images = samples * settings.num_epochs
    network = Network(_STAND_IN_CLASSES)
    context = context.with_proven_step(network, training_sizes(settings), say, images)
    return context.with_proven_decoder(say)


def _warm_up(
    settings: TrainSettings, context: RunContext, train_decoder: Decoder, val_decoder: Decoder
) -> Engines | None:
    """Returns the run's own engines if --num-classes lets it build them. Collective."""
    network = Network(settings.num_classes or _STAND_IN_CLASSES)
    if not settings.num_classes and not context.gpu:
        context.compile_kernels(network)
        return None

    # Even a stand-in leaves all but the dense layer loaded and tuned.
    engines = Engines.build(settings, context, network)
    engines.warm_up(train_decoder, val_decoder)
    return engines if settings.num_classes else None


def _save_model(run_dir: RunDir, loop: Loop, train: Dataset) -> None:
    with loop.scored_weights():
        state = loop.engine.state(loop.network.tensors)
    if not is_finite(state):
        raise diverged(loop.step)
    image_size = loop.schedule.settings.image_size
    weights = Weights(state, train.class_count, image_size, train.class_names)
    write_whole(run_dir.path / MODEL, to_safetensors(weights))
