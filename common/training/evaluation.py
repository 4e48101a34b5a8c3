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

_UNBALANCED_RATIO = 2  # of the largest class to the smallest
_MOST_CLASSES_WITHOUT_TOP5 = 5

OnBatch = Callable[[np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class Score:
    class_correct: np.ndarray
    class_sizes: np.ndarray
    top5_correct: int

    @property
    def samples(self) -> int:
        return int(self.class_sizes.sum())

    @property
    def top1_correct(self) -> int:
        return int(self.class_correct.sum())

    @property
    def mean_recall(self) -> float:
        """Over the classes that have images. Unlike in top-1, large ones cannot hide small."""
        present = self.class_sizes > 0
        return float(np.mean(self.class_correct[present] / self.class_sizes[present]))

    @property
    def top1(self) -> float:
        return self.top1_correct / self.samples

    @property
    def top5(self) -> float:
        return self.top5_correct / self.samples

    def as_dict(self) -> dict[str, float]:
        return {
            "top1": self.top1,
            "top5": self.top5,
            "mean_recall": self.mean_recall,
            "eval_samples": self.samples,
        }

    def describe(self, with_recall: bool = False) -> str:
        parts = [f"top-1 {self.top1:.2%}"]
        if len(self.class_sizes) > _MOST_CLASSES_WITHOUT_TOP5:
            parts.append(f"top-5 {self.top5:.2%}")
        if with_recall or is_unbalanced(self.class_sizes):
            parts.append(f"mean recall {self.mean_recall:.2%}")
        return "  ".join([*parts, f"on {self.samples:,} images"])


def is_unbalanced(class_sizes: np.ndarray) -> bool:
    return bool(class_sizes.max() >= _UNBALANCED_RATIO * class_sizes[class_sizes > 0].min())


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

    def score(self, engine: Engine, classes: int, on_batch: OnBatch = lambda *_: None) -> Score:
        """`on_batch` gets each batch's logits and labels. Collective."""
        counts = np.zeros((3, classes), np.int64)  # top-1, top-5 and all
        with self._cluster.sync_errors():
            for logits, labels in predictions(engine, itertools.islice(self._loader, self.batches)):
                is_real = labels >= 0
                places = places_of(logits[is_real], labels[is_real])
                for row, counted in enumerate((places < 1, places < 5, places >= 0)):
                    np.add.at(counts[row], labels[is_real][counted], 1)
                on_batch(logits, labels)
        top1, top5, sizes = self._cluster.allreduce_sum(counts)
        return Score(top1, sizes, int(top5.sum()))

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


def places_of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes beat each label. Ties go to the lower class, as with argmax; a NaN loses."""
    labels = labels[:, None]
    own = np.take_along_axis(logits, labels, axis=1)
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels))
    return np.where(np.isnan(logits).any(axis=1), np.iinfo(np.int32).max, ahead.sum(axis=1))
