"""RecordIO, against MXNet's own reader and writer."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mxnet import recordio as mxnet_recordio

from common.data import dataset
from common.data.formats import record_index, recordio
from common.data.formats.sources import open_unchecked
from common.data.tools.verify import find_faults
from common.errors import InputError
from common.settings.locations import Location
from tests.support import contents, encode, load, picture, write, write_with_mxnet

MAGIC = recordio.MAGIC_BYTES
payloads = st.lists(st.just(MAGIC) | st.binary(max_size=9), max_size=8).map(
    lambda pieces: b"".join(pieces).ljust(4, b"x")
)
record_lists = st.lists(st.tuples(st.integers(0, 999), payloads), min_size=1, max_size=6)
RECORDS = [(label, encode(picture(label, 8, 8), "PNG") + MAGIC * label) for label in range(5)]


@pytest.fixture
def packed(tmp_path):
    return write_with_mxnet(tmp_path / "data.rec", RECORDS)


@given(record_lists, st.booleans(), st.booleans())
def test_reads_what_mxnet_wrote(records, array_labels, with_index):
    with tempfile.TemporaryDirectory() as folder:
        stored = [([label] if array_labels else label, data) for label, data in records]
        path = write_with_mxnet(Path(folder, "data.rec"), stored)
        if not with_index:
            path.with_suffix(".idx").unlink()
        data = load(path)
        assert contents(data) == records
        assert bool(data.notes) != with_index


@given(record_lists)
def test_writes_the_bytes_that_mxnet_writes(records):
    with tempfile.TemporaryDirectory() as folder:
        expected = write_with_mxnet(Path(folder, "data.rec"), records).read_bytes()
    pieces = (p for n, (label, data) in enumerate(records) for p in recordio.pack(data, label, n))
    assert b"".join(pieces) == expected


def test_a_record_split_inside_its_header(tmp_path):
    writer = mxnet_recordio.MXRecordIO(str(tmp_path / "data.rec"), "w")
    writer.write(mxnet_recordio.pack(mxnet_recordio.IRHeader(0, 7, recordio.MAGIC, 0), b"image"))
    writer.close()
    assert contents(load(tmp_path / "data.rec")) == [(7, b"image")]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: [],
        lambda lines: lines[:-1],
        lambda lines: lines[1:],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: lines + lines[-1:],
        lambda lines: [*lines, "5\t999999"],
        lambda lines: [*lines[:2], "2\t12", *lines[3:]],
        lambda lines: ["garbage"],
        lambda lines: ["0\t" + "9" * 30],
    ],
)
def test_a_wrong_index_is_rebuilt_without_touching_the_folder(packed, spoil):
    idx = packed.with_suffix(".idx")
    idx.write_text("\n".join(spoil(idx.read_text().splitlines())))
    before = {path: path.read_bytes() for path in packed.parent.iterdir()}
    data = load(packed)
    assert contents(data) == RECORDS
    assert "rebuilt" in data.notes[0]
    assert {path: path.read_bytes() for path in packed.parent.iterdir()} == before


def test_a_rebuilt_index_is_remembered(packed, monkeypatch):
    packed.with_suffix(".idx").unlink()
    load(packed)
    monkeypatch.delattr(record_index, "_scan")
    assert contents(load(packed)) == RECORDS


def test_scan_and_inspection_cross_their_block_edges(tmp_path, monkeypatch):
    monkeypatch.setattr(record_index, "_SCAN_BYTES", 16)
    monkeypatch.setattr(record_index, "_RECORDS_A_TASK", 3)
    records = [(n, bytes([n]) * (4 + n * 7) + MAGIC) for n in range(100)]
    path = write_with_mxnet(tmp_path / "data.rec", records)
    path.with_suffix(".idx").unlink()
    assert contents(load(path)) == records


def test_an_index_saved_on_windows_or_named_apart_is_used(packed, tmp_path):
    idx = packed.with_suffix(".idx").rename(tmp_path / "other.idx")
    idx.write_bytes(b"\xef\xbb\xbf" + idx.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert not load(packed, index=idx).notes


def test_shards_join_by_folder_or_pattern(tmp_path):
    write_with_mxnet(tmp_path / "train_0.rec", RECORDS[:2])
    write_with_mxnet(tmp_path / "train_1.rec", RECORDS[2:])
    assert contents(load(tmp_path)) == RECORDS
    assert load(tmp_path).store.describe(2).endswith("train_1.rec record 0 at offset 0")
    write_with_mxnet(tmp_path / "train_3.rec", RECORDS)
    with pytest.raises(InputError, match="lacks shard 2"):
        load(tmp_path)
    (tmp_path / "train_3.rec").unlink()
    write_with_mxnet(tmp_path / "val_0.rec", RECORDS)
    assert contents(load(tmp_path / "train_*.rec")) == RECORDS
    with pytest.raises(InputError, match=r"mixes train_0\.rec with val_0\.rec"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (-1, "-1 is not"),
        (0.5, "0.5 is not"),
        (np.nan, "nan is not"),
        (1e9, "is not"),
        ([1, 2], "2 labels"),
    ],
)
def test_unusable_labels_are_refused(tmp_path, label, cause):
    path = write_with_mxnet(tmp_path / "data.rec", [(0, b"first"), (label, b"second")])
    write(tmp_path / "data.lst", "1\t0\tb/second.jpg\n0\t0\ta/first.jpg\n")
    with pytest.raises(InputError, match=rf"record 1 at offset 40 \(b/second.jpg\): .*{cause}"):
        load(path)


@pytest.mark.parametrize(
    "later", [[(1, b"same"), (0, b"size")], [(0, b"a longer one"), (1, b"size")]]
)
def test_a_file_that_is_replaced_is_noticed(tmp_path, later):
    data = load(write_with_mxnet(tmp_path / "data.rec", [(0, b"same"), (1, b"size")]))
    write_with_mxnet(tmp_path / "data.rec", later)
    with pytest.raises(InputError, match="has changed since it was opened"):
        contents(data)


def test_long_records_are_refused(packed, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_IMAGE_BYTES", 50)
    with pytest.raises(InputError, match=r"record 0 .*exceed the limit of 50"):
        contents(load(packed))


def test_a_damaged_record_is_named_and_the_rest_still_read(packed):
    offset = int(packed.with_suffix(".idx").read_text().split()[5])
    content = bytearray(packed.read_bytes())
    content[offset : offset + 4] = b"oops"
    packed.write_bytes(content)
    (faults,) = find_faults(open_unchecked(Location(packed)), threads=1)
    assert [bool(fault) for fault in faults] == [False, False, True, False, False]
    assert f"record 2 at offset {offset}: the record's frame is corrupt" in faults[2]


@given(st.data())
def test_a_cut_file_is_refused(data):
    with tempfile.TemporaryDirectory() as folder:
        path = write_with_mxnet(Path(folder, "data.rec"), RECORDS)
        starts = [int(n) for n in path.with_suffix(".idx").read_text().split()[1::2]]
        whole = path.read_bytes()
        near_a_start = st.sampled_from(starts[1:]).flatmap(lambda n: st.integers(n - 9, n + 9))
        keep = data.draw(st.integers(0, len(whole) - 4) | near_a_start)
        path.write_bytes(whole[:keep])
        with pytest.raises(InputError, match=r"data\.rec"):
            load(path)


@given(
    st.lists(st.tuples(st.integers(0, 10_000), st.just(MAGIC) | st.binary(min_size=1, max_size=8)))
)
def test_corruption_gives_messages_and_never_a_crash(edits):
    with tempfile.TemporaryDirectory() as folder:
        path = write_with_mxnet(Path(folder, "data.rec"), RECORDS)
        starts = [int(n) for n in path.with_suffix(".idx").read_text().split()[1::2]]
        content = bytearray(path.read_bytes())
        for place, junk in edits:  # aimed at the frames and headers
            position = starts[place % 5] + place // 5 % 44
            content[position : position + len(junk)] = junk
        path.write_bytes(content)
        try:
            (faults,) = find_faults(open_unchecked(Location(path)), threads=1)
        except InputError as error:
            faults = [str(error)]
        assert all("data.rec" in fault for fault in faults if fault)
        assert edits or not any(faults)


@given(st.binary(max_size=64), st.booleans())
def test_other_files_are_refused(junk, starts_well):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "data.rec"), MAGIC * starts_well + junk)
        with pytest.raises(InputError, match=r"data\.rec"):
            load(path)
