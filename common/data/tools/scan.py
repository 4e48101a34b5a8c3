"""Goes through every image of a data set once, in groups, on several threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from ..dataset import Dataset, SequentialStore

_GROUP_SAMPLES = 64
_SHUFFLE_BUFFER_BYTES = 64 << 20


class Group(NamedTuple):
    first: int  # how many samples came before it
    samples: np.ndarray
    read: Callable[[], list[memoryview]]


def scan[T](
    data: Dataset, work: Callable[[Group], T], threads: int, seed: int | None = None
) -> Iterator[T]:
    """Each group's result in turn, with only a few held at a time. A seed shuffles the samples."""
    random = None if seed is None else np.random.default_rng(seed)
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[T]] = deque()
        for group in _groups(data, random):
            ahead.append(pool.submit(work, group))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _groups(data: Dataset, random: np.random.Generator | None) -> Iterator[Group]:
    firsts = range(0, len(data), _GROUP_SAMPLES)
    if not isinstance(data.store, SequentialStore):
        order = np.arange(len(data)) if random is None else random.permutation(len(data))
        for first in firsts:
            samples = order[first : first + _GROUP_SAMPLES]
            yield Group(first, samples, partial(data.read, samples))
        return

    stream = data.store.stream(random)
    if random:
        stream = _shuffled(stream, random)
    for first in firsts:
        numbers, images = zip(*itertools.islice(stream, _GROUP_SAMPLES), strict=True)
        yield Group(first, np.array(numbers), partial(list, images))


def _shuffled(
    stream: Iterable[tuple[int, memoryview]], random: np.random.Generator
) -> Iterator[tuple[int, memoryview]]:
    """Within a buffer of bounded size."""
    held = []
    held_bytes = 0
    for sample, image in stream:
        held.append((sample, image))
        held_bytes += len(image)
        if held_bytes > _SHUFFLE_BUFFER_BYTES:
            yield from (held[index] for index in random.permutation(len(held)))
            held = []
            held_bytes = 0
    yield from (held[index] for index in random.permutation(len(held)))
