"""Scores every validation image exactly once, in integers, whatever the ranks and batch size."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..data.dataset import Dataset
from ..data.pipeline.decoding import Decoder
from ..data.pipeline.loader import Batch, Batches, Loader
from ..data.pipeline.sampler import Sampler
from ..distributed.cluster import Cluster
from ..engines.protocol import Engine


@dataclass(frozen=True)
class Score:
    top1_correct: int
    top5_correct: int
    samples: int

    @property
    def top1(self) -> float:
        return self.top1_correct / self.samples

    @property
    def top5(self) -> float:
        return self.top5_correct / self.samples

    def as_dict(self) -> dict[str, float]:
        return {"top1": self.top1, "top5": self.top5, "eval_samples": self.samples}

    def describe(self) -> str:
        return f"top-1 {self.top1:.2%}  top-5 {self.top5:.2%}  on {self.samples:,} images"


class Evaluator:
    """Keeps the first batches of the next evaluation decoded while training goes on."""

    def __init__(self, loader: Batches, batches: int, cluster: Cluster) -> None:
        """`loader` goes round this rank's batches for ever."""
        self.batches = batches
        self._loader = loader
        self._cluster = cluster

    @classmethod
    def streaming(
        cls, data: Dataset, decoder: Decoder, batch_size: int, depth: int, cluster: Cluster
    ) -> "Evaluator":
        plans = Sampler(len(data), batch_size, cluster.rank, cluster.size).evaluation()
        return cls(Loader(data, itertools.cycle(plans), decoder.submit, depth), len(plans), cluster)

    def score(self, engine: Engine, on_batch: Callable[[], None] = lambda: None) -> Score:
        """Collective."""
        counts = np.zeros(3, np.int64)
        with self._cluster.sync_errors():
            for logits, labels in predictions(engine, itertools.islice(self._loader, self.batches)):
                counts += count_correct(logits, labels)
                on_batch()
        top1_correct, top5_correct, samples = self._cluster.allreduce_sum(counts).tolist()
        return Score(top1_correct, top5_correct, samples)

    def close(self) -> None:
        self._loader.close()


def predictions(
    engine: Engine, batches: Iterable[Batch]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Logits and labels, read one batch late so that the device always has the next."""
    queued: deque[tuple[Callable[[], np.ndarray], np.ndarray]] = deque()
    for batch in batches:
        queued.append((engine.queue_logits(batch.images), batch.labels))
        if len(queued) > 1:
            pending, labels = queued.popleft()
            yield pending(), labels
    for pending, labels in queued:
        yield pending(), labels


def count_correct(logits: np.ndarray, labels: np.ndarray) -> tuple[int, int, int]:
    """Top-1, top-5 and samples. Ties go to the lower class, as with argmax; a NaN is wrong."""
    is_real = labels >= 0
    logits = logits[is_real]
    labels = labels[is_real, None]

    own = np.take_along_axis(logits, labels, axis=1)
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels))
    places = ahead.sum(axis=1)[~np.isnan(logits).any(axis=1)]
    return int((places < 1).sum()), int((places < 5).sum()), len(labels)
