import os

import numpy as np
import pytest

from common.data import bulk_read
from tests.support import write

CONTENT = np.random.default_rng(0).bytes(1 << 20)
RANGES = [(5, 100_000), (0, 0), (300_001, 7), (900_000, 500_000), (1 << 21, 10), (0, 1 << 20)]


@pytest.mark.parametrize("situation", ["cached", "evicted", "refused"])
def test_ranges_come_back_whole_or_cut_at_the_end(tmp_path, monkeypatch, situation):
    with write(tmp_path / "data", CONTENT).open("rb") as file:
        if situation == "evicted":
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 1 << 16, 0, os.POSIX_FADV_DONTNEED)
        if situation == "refused":
            monkeypatch.setattr(bulk_read, "_SUBMIT", -1)
        found = bulk_read.read_ranges([(file.fileno(), *span) for span in RANGES])
    assert list(map(bytes, found)) == [CONTENT[a : a + n] for a, n in RANGES]


def test_cached_ranges_need_no_read_of_their_own(tmp_path, monkeypatch):
    spans = [(start, 1000) for start in range(0, 1_000_000, 10_000)]
    with write(tmp_path / "data", CONTENT).open("rb") as file:
        monkeypatch.delattr(os, "pread")
        found = bulk_read.read_ranges([(file.fileno(), *span) for span in spans])
    assert list(map(bytes, found)) == [CONTENT[a : a + n] for a, n in spans]
