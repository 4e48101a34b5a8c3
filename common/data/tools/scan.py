"""Goes through every image of a data set once, in groups, on several threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ..dataset import Dataset, SequentialStore

_GROUP_SAMPLES = 64
_STREAMED_GROUP_BYTES = 8 << 20
_STREAMED_GROUPS_AHEAD = 10  # a shuffle buffer's worth, as it yields nothing while it fills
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
    return _ahead(work, _groups(data, random), threads, depth=threads)


def _ahead[S, T](
    work: Callable[[S], T], items: Iterable[S], threads: int, depth: int
) -> Iterator[T]:
    """`map` on threads, which are at most `depth` items ahead of the caller."""
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[T]] = deque()
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > depth:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _groups(data: Dataset, random: np.random.Generator | None) -> Iterator[Group]:
    if not isinstance(data.store, SequentialStore):
        order = np.arange(len(data)) if random is None else random.permutation(len(data))
        for first in range(0, len(data), _GROUP_SAMPLES):
            samples = order[first : first + _GROUP_SAMPLES]
            yield Group(first, samples, partial(data.read, samples))
        return

    stream = data.store.stream(random)
    groups = _grouped(data, _shuffled(stream, random) if random else stream)

    # A thread of its own decompresses while the caller writes.
    results = _ahead(
        lambda _: next(groups, None), itertools.count(), threads=1, depth=_STREAMED_GROUPS_AHEAD
    )
    yield from iter(partial(next, results), None)


def _grouped(data: Dataset, stream: Iterator[tuple[int, memoryview]]) -> Iterator[Group]:
    """Large images make smaller groups, so that reading ahead takes bounded memory."""
    first = 0
    while True:
        samples, images = [], []
        group_bytes = 0
        for sample, image in itertools.islice(stream, _GROUP_SAMPLES):
            samples.append(sample)
            images.append(image)
            group_bytes += len(image)
            if group_bytes >= _STREAMED_GROUP_BYTES:
                break
        if not samples:
            break
        yield Group(first, np.array(samples), partial(list, images))
        first += len(samples)

    if first != len(data):
        raise InputError(
            f"{data.path} is damaged: it has {first:,} images for {len(data):,} labels"
        )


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
