"""The engines of a run: the whole network's, and the shallow one's if there is such a phase."""

from dataclasses import dataclass

from ..checkpoint import resume
from ..checkpoint.format import Checkpoint
from ..data.pipeline.decoding import Decoder
from ..engines.protocol import Engine
from ..model.resnet import Network
from ..settings.schema import TrainSettings
from .context import RunContext
from .growth import GrowingEngine, can_stay_shallow
from .schedule import Schedule, sizes_by_depth


@dataclass
class Engines:
    settings: TrainSettings
    context: RunContext
    network: Network
    shallow: Engine | None
    whole: Engine

    @classmethod
    def build(cls, settings: TrainSettings, context: RunContext, network: Network) -> "Engines":
        """With the seed's initial weights. Collective."""
        seed = settings.seed
        assert seed is not None
        state = context.cluster.from_root(
            lambda: network.initial_state(seed, settings.zero_gamma, settings.init)
        )

        shallow = None
        if settings.shallow_share:
            shallow = context.start_engine(network.truncated(1), state, settings)
        whole = context.start_engine(network, state, settings)
        return cls(settings, context, network, shallow, whole)

    def warm_up(self, train_decoder: Decoder, val_decoder: Decoder) -> None:
        """Collective."""
        shallow_sizes, whole_sizes = sizes_by_depth(self.settings)
        if self.shallow:
            self.context.warm_up(self.shallow, train_decoder, val_decoder, shallow_sizes)
        self.context.warm_up(self.whole, train_decoder, val_decoder, whole_sizes)

    def start_from(self, checkpoint: Checkpoint | None, schedule: Schedule) -> Engine:
        """The one engine that the loop drives."""
        shallow_steps = schedule.shallow_steps - (checkpoint.step if checkpoint else 0)
        is_shallow = not checkpoint or can_stay_shallow(self.network, checkpoint.state)

        engine = self.whole
        if self.shallow and shallow_steps >= 0 and is_shallow:
            engine = GrowingEngine(self.shallow, self.whole, shallow_steps)
        self.shallow = None  # so that its memory goes when its phase ends

        if checkpoint:
            resume.restore(engine, checkpoint, self.network, self.context.cluster)
        return engine
