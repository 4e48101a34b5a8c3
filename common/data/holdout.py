"""Splits one set in two, for users who have no validation set."""

import hashlib
import os
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from .dataset import Dataset, Extent, Store


@dataclass(frozen=True)
class _Part:
    """Some of another store's samples, in order."""

    whole: Store
    members: np.ndarray

    def extents(self, samples: np.ndarray) -> list[Extent]:
        return self.whole.extents(self.members[samples])

    def unwrap(self, sample: int, stored: memoryview) -> memoryview:
        return self.whole.unwrap(int(self.members[sample]), stored)

    def describe(self, sample: int) -> str:
        return self.whole.describe(int(self.members[sample]))

    def layout(self) -> bytes:
        return bytes(self.whole.layout()) + self.members.tobytes()

    def source_name(self, sample: int) -> str:
        return self.whole.source_name(int(self.members[sample]))

    def find(self, text: str) -> int | None:
        return None


def hold_out(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The training part and the held-out one. A class with two images or more is in both.

    A hash of each image's name decides, and no seed. So the part is the same in every run, and
    nearly the same once the set has grown, or has been packed.
    """
    names = (os.fsencode(data.store.source_name(sample)) for sample in range(len(data)))
    hashes = np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in names), "<u8")
    order = np.lexsort((hashes, data.labels))

    sizes = data.class_sizes
    quotas = np.minimum(np.maximum(np.round(share * sizes), 1), sizes - 1)
    labels = data.labels[order]
    places = np.arange(len(data)) - (sizes.cumsum() - sizes)[labels]
    is_held_out = places < quotas[labels]
    if not is_held_out.any():
        raise InputError(f"no class of {data.path} has two images, so none can be held out")

    def part(samples: np.ndarray, form: str) -> Dataset:
        members = np.sort(samples)
        return replace(
            data, store=_Part(data.store, members), labels=data.labels[members], form=form
        )

    held_out = part(order[is_held_out], f"{data.form}, the {share:.0%} that is held out")
    return part(order[~is_held_out], f"{data.form}, less what is held out"), replace(
        held_out, notes=()
    )
