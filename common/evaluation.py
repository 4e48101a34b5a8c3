"""Scores every validation image exactly once, in integers, whatever the ranks and batch size."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .cluster import Cluster
from .data.dataset import Dataset
from .data.decoding import Decoder
from .data.loader import Loader
from .data.sampler import Sampler
from .engines.protocol import Learner
from .resnet import Network, pack_statistics, unpack_statistics


@dataclass(frozen=True)
class Score:
    top1_correct: int
    top5_correct: int
    samples: int

    @property
    def top1(self) -> float:
        return self.top1_correct / self.samples

    def as_dict(self) -> dict[str, float]:
        top5 = self.top5_correct / self.samples
        return {"top1": self.top1, "top5": top5, "eval_samples": self.samples}


class Evaluator:
    """Keeps the first batches of the next evaluation decoded while training goes on."""

    def __init__(
        self, data: Dataset, decoder: Decoder, batch_size: int, depth: int, cluster: Cluster
    ) -> None:
        plans = Sampler(len(data), batch_size, cluster.rank, cluster.size).evaluation()
        self.batches, self._cluster = len(plans), cluster
        self._loader = Loader(data, itertools.cycle(plans), decoder.submit, depth)

    def score(self, engine: Learner, on_batch: Callable[[], None] = lambda: None) -> Score:
        """Collective."""
        counts = np.zeros(3, np.int64)
        with self._cluster.agreement():
            for batch in itertools.islice(self._loader, self.batches):
                counts += count_correct(engine.logits(batch.images), batch.labels)
                on_batch()
        return Score(*self._cluster.sum(counts).tolist())

    def close(self) -> None:
        self._loader.close()


def count_correct(logits: np.ndarray, labels: np.ndarray) -> tuple[int, int, int]:
    """Top-1, top-5 and samples. Ties go to the lower class, as with argmax; a NaN is wrong."""
    logits, labels = logits[labels >= 0], labels[labels >= 0, None]
    own = np.take_along_axis(logits, labels, axis=1)
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels))
    places = ahead.sum(axis=1)[~np.isnan(logits).any(axis=1)]
    return int((places < 1).sum()), int((places < 5).sum()), len(labels)


def average_statistics(engine: Learner, network: Network, cluster: Cluster) -> None:
    """Each rank saw other images, and all must evaluate one model. Collective."""
    if cluster.size > 1:
        mean = cluster.mean(pack_statistics(engine.state(network.statistics)))
        engine.load_state(unpack_statistics(mean, network))
