"""The driver: assembles data, model, checkpoints and logs around the loop, and runs the clock."""

import math
from contextlib import closing
from typing import Any

from . import resume
from .checkpoint import Checkpoint
from .config import TrainSettings
from .data import classes
from .data.dataset import Dataset
from .data.loader import Loader
from .data.sampler import Sampler
from .data.sources import open_dataset
from .engines.protocol import Engine, Learner
from .errors import InputError
from .evaluation import Evaluator
from .files import write_whole
from .flags import to_entries
from .growth import Growing, can_stay_shallow
from .loop import Loop
from .resnet import Network, State
from .results.folder import CHECKPOINTS, MODEL
from .results.recorder import Recorder
from .results.rules import DataFacts
from .saver import Saver, restore
from .schedule import training_phases, training_sides
from .startup import Rig
from .watchdog import Watchdog
from .weights import Weights, to_safetensors


def fit(
    settings: TrainSettings,
    rig: Rig,
    recorder: Recorder,
    watchdog: Watchdog,
    start: Checkpoint | None,
) -> None:
    """Train from `start`, or from the beginning. Collective."""
    cluster, seed, say = rig.cluster, settings.seed, recorder.terminal.say
    assert seed is not None

    def build(network: Network, warm_up: bool) -> list[Engine]:
        """The whole network's engine comes last."""
        state = cluster.from_root(lambda: network.initial_state(seed, settings.zero_gamma))
        engines = []
        for part, part_sides in training_phases(settings, network):
            engines.append(rig.engine(part, {name: state[name] for name in part.tensors}, settings))
            if warm_up:
                rig.warm_up(engines[-1], train_decoder, val_decoder, part_sides)
        return engines

    def open_data() -> tuple[Dataset, Dataset, DataFacts, dict[str, dict[str, Any]]]:
        train, val = open_dataset(settings.training_data), open_dataset(settings.validation_data)
        facts = DataFacts.of(train, val, settings)
        val = classes.align_with_training(val, train)
        identity = {"train": resume.identify(train), "val": resume.identify(val)}
        if start:
            resume.check_data(start, identity, facts.outputs, say)
        return train, val, facts, identity

    def describe(step: int, state: State) -> Checkpoint:
        entries = to_entries(settings)
        return Checkpoint(
            step, recorder.seconds, cluster.size, rig.global_batch, entries, identity, state
        )

    recorder.log.start("init_start")
    sides, note = training_sides(settings), recorder.terminal.note
    examples = settings.num_examples or settings.training_data.most_samples()
    rig = rig.with_proven_step(Network(2), sides, note, examples * settings.num_epochs)
    rig = rig.with_proven_decoding(note)
    rig.import_framework()
    train_decoder, val_decoder = rig.decoder(), rig.decoder()
    engines = []
    if settings.num_classes:
        engines = build(Network(settings.num_classes), warm_up=True)
    elif rig.gpu:  # all but the dense layer is then loaded and tuned
        build(Network(2), warm_up=True)
    else:
        rig.compile_kernels(Network(2))
    cluster.barrier()

    # The rules let nothing touch the data before this.
    recorder.start_clock()
    watchdog.at("opening the data", patient=True)
    train, val, facts, identity = cluster.from_root(open_data)
    network = Network(facts.outputs)
    sampler = Sampler(len(train), rig.batch_size, cluster.rank, cluster.size, settings.accumulate)
    step = start.step if start else 0
    with cluster.agreement():
        if step > settings.num_epochs * sampler.steps_per_epoch:
            raise InputError(f"cannot resume: the run is past --num-epochs {settings.num_epochs}")
    plans, depth = sampler.run(seed, settings.num_epochs, step, sides), settings.dali_prefetch_queue
    checkpoints = recorder.folder.path / CHECKPOINTS
    with (
        closing(Loader(train, plans, train_decoder.submit, depth, settings.crop_areas)) as loader,
        closing(Evaluator(val, val_decoder, rig.batch_size, depth, cluster)) as evaluator,
        closing(Saver(settings, checkpoints, cluster, describe, recorder.saved)) as saver,
    ):
        engines = engines or build(network, warm_up=False)
        engine: Learner = engines.pop()
        total_steps = settings.num_epochs * sampler.steps_per_epoch
        shallow_steps = math.ceil(settings.shallow_share * total_steps) - step
        if shallow_steps >= 0 and engines and (not start or can_stay_shallow(network, start.state)):
            engine = Growing(engines[0], engine, shallow_steps)
        engines.clear()
        if start:
            restore(engine, start.state, network, cluster)
            start.state.clear()  # hundreds of megabytes
        saver.catch_signals()
        with cluster.agreement():
            paths = rig.describe(engine, train_decoder)
            recorder.begin(paths, train, val, facts, sampler.steps_per_epoch)
        parts = (engine, network, loader, evaluator, saver, recorder, watchdog)
        status = Loop(settings, rig, *parts, sampler.steps_per_epoch, step).run()
        watchdog.at("saving", patient=True)
        saver.wait()
        with cluster.agreement():
            if cluster.is_root and status != "stopped":
                state = engine.state(network.tensors)
                weights = Weights(state, train.class_count, settings.image_size, train.class_names)
                write_whole(recorder.folder.path / MODEL, to_safetensors(weights))
            recorder.save_summary(status=status)
