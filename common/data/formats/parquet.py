"""Parquet shards, as Hugging Face hands out images: a struct of bytes and path, and a label.

Their pages are compressed, so they can be read only in order.
"""

import bisect
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyarrow import parquet, types

from ...errors import InputError
from ...files import reading
from ..class_names import canonical, refuse_lookalikes, refuse_unusable
from ..dataset import Dataset, Names, SequentialStore, refuse_too_many
from .columns import titled_label
from .declared_classes import with_declared_names
from .labelling import number_by_name

_BATCH_ROWS = 32
_READ_BUFFER_BYTES = 1 << 20
_OPEN_ROW_GROUPS = 8


class _Columns(NamedTuple):
    image: str  # the bytes, as a path into the schema
    name: str | None
    label: str
    class_names: tuple[str, ...] | None


class _RowGroup(NamedTuple):
    shard: Path
    number: int
    first_sample: int


@dataclass(frozen=True)
class ParquetStore(SequentialStore):
    shards: Sequence[Path]
    firsts: list[int]  # each shard's first sample
    row_groups: list[_RowGroup]
    image_column: str
    names: Names

    def stream(self, random: np.random.Generator | None) -> Iterator[tuple[int, memoryview]]:
        """Shuffling takes the row groups in a random order, several at a time."""
        if random is None:
            for group in self.row_groups:
                yield from self._read(group)
            return

        waiting = [self.row_groups[index] for index in random.permutation(len(self.row_groups))]
        for start in range(0, len(waiting), _OPEN_ROW_GROUPS):
            readers = map(self._read, waiting[start : start + _OPEN_ROW_GROUPS])
            for turn in itertools.zip_longest(*readers):
                yield from filter(None, turn)

    def describe(self, sample: int) -> str:
        shard = bisect.bisect_right(self.firsts, sample) - 1
        name = self.names[sample]
        where = f"{self.shards[shard]} row {sample - self.firsts[shard]}"
        return f"{where} ({name})" if name else where

    def source_name(self, sample: int) -> str:
        return self.names[sample] or Path(self.describe(sample)).name

    def find(self, text: str) -> int | None:
        return self.names.find(text)

    def _read(self, group: _RowGroup) -> Iterator[tuple[int, memoryview]]:
        samples = itertools.count(group.first_sample)
        with _opened(group.shard) as file:
            for batch in file.iter_batches(
                _BATCH_ROWS, [group.number], [self.image_column], use_threads=False
            ):
                for image in _leaf(batch):  # as views, since copying takes as long as decoding
                    yield next(samples), memoryview(image.as_buffer() or b"").cast("B")


def open_parquet(path: Path, shards: Sequence[Path], label_column: str | None) -> Dataset:
    columns = None
    firsts = []
    row_groups = []
    names = Names()
    label_chunks = []
    for shard in shards:
        with _opened(shard) as file:
            own_columns = _find_columns(shard, file.schema_arrow, label_column)
            columns = columns or own_columns
            if own_columns != columns:
                raise InputError(f"{shard} has other columns or classes than {shards[0]}")

            firsts.append(len(names))
            for number in range(file.num_row_groups):
                row_groups.append(_RowGroup(shard, number, len(names)))
                refuse_too_many(len(names) + file.metadata.row_group(number).num_rows, path)
                labels = _leaf(file.read_row_group(number, [columns.label], use_threads=False))
                if labels.null_count:
                    raise InputError(f"{shard} has rows with no {columns.label}")
                label_chunks.append(_as_array(labels))
                for name in _file_names(file, number, columns.name) or [""] * len(labels):
                    names.append(name or "")
    if columns is None or not names:
        raise InputError(f"{path} holds no images")

    store = ParquetStore(shards, firsts, row_groups, columns.image, names)
    form = f"{len(shards):,} Parquet shard(s), labelled by the column {columns.label}"
    labels = np.concatenate(label_chunks)
    if labels.dtype != object:
        return with_declared_names(Dataset(path, store, labels, form), columns.class_names, path)

    class_names, labels = number_by_name(map(canonical, labels))
    refuse_unusable(class_names, path)
    refuse_lookalikes(class_names, path)
    return Dataset(path, store, labels, form, class_names)


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    with reading(shard), shard.open("rb"):  # for the usual message, which Arrow's errors lack
        pass
    try:
        with parquet.ParquetFile(
            pyarrow.OSFile(os.fsencode(shard)),
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{shard} is not a whole Parquet file: {cause:.200}") from None


def _leaf(table: Any) -> Any:
    """The one column that was asked for, which may be a field of a struct."""
    column = table.column(0)
    return column.flatten()[0] if types.is_struct(column.type) else column


def _as_array(labels: Any) -> np.ndarray:
    """Not by `to_numpy`, which imports pandas, for longer than it takes to pack 1,000 images."""
    values = labels.to_pylist()
    return np.array(values, object if values and isinstance(values[0], str) else None)


def _file_names(file: Any, row_group: int, column: str | None) -> list[str | None] | None:
    if column is None:
        return None
    return _leaf(file.read_row_group(row_group, [column], use_threads=False)).to_pylist()


def _find_columns(shard: Path, schema: Any, requested: str | None) -> _Columns:
    images: dict[str, str | None] = {}
    for field in schema:
        if _is_binary(field.type):
            images[field.name] = None
        elif types.is_struct(field.type):
            parts = {part.name: part.type for part in field.type}
            if "bytes" in parts and _is_binary(parts["bytes"]):
                has_path = "path" in parts and _is_text(parts["path"])
                images[f"{field.name}.bytes"] = f"{field.name}.path" if has_path else None
    if len(images) != 1:
        raise InputError(f"{shard} has {len(images)} columns of images, and one is needed")
    ((image, name),) = images.items()

    declared = _declared_classes(schema)
    titles = [field.name for field in schema if _could_label(field.type)]
    try:
        column = titled_label(titles, requested)
    except ValueError as error:
        raise InputError(f"{shard} {error}") from None
    candidates = (
        [title for title in titles if title in declared] if column is None else [titles[column]]
    )
    if len(candidates) != 1:
        raise InputError(
            f"{shard} has no one column of labels, among {', '.join(titles) or 'none'}; "
            "name it with --label-column"
        )
    return _Columns(image, name, candidates[0], declared.get(candidates[0]))


def _declared_classes(schema: Any) -> dict[str, tuple[str, ...]]:
    """The names of each ClassLabel column, which the `datasets` library keeps in the metadata."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            title: tuple(map(str, feature["names"]))
            for title, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _is_binary(kind: Any) -> bool:
    return types.is_binary(kind) or types.is_large_binary(kind)


def _is_text(kind: Any) -> bool:
    return types.is_string(kind) or types.is_large_string(kind)


def _could_label(kind: Any) -> bool:
    if types.is_dictionary(kind):  # a pandas category
        kind = kind.value_type
    return types.is_integer(kind) or _is_text(kind)
