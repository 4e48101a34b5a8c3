"""TFRecord shards of tf.train.Example, read without TensorFlow.

A record is its length in 8 bytes, their checksum, the message, and its checksum. A checksum is the
CRC-32C, rotated right by 15 bits, plus a constant.
"""

import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ...errors import InputError
from ...files import reading
from ..class_names import read_names
from ..dataset import MAX_IMAGE_BYTES, Dataset
from .declared_classes import with_declared_names
from .image_files import SpanList

_HEAD = struct.Struct("<QI")
_TAIL = struct.Struct("<I")
_CHECKSUM_OFFSET = 0xA282EAD8
_SEARCHED_BYTES = 32
_TFDS_CLASS_LIST = "label.labels.txt"


@dataclass(frozen=True)
class _Layout:
    """The keys of an example's features."""

    image: str
    label: str
    file_name: str
    class_names: tuple[str, ...] = ()
    first_label: int = 0


# As imagenet_to_gcs.py writes them for the MLPerf reference, which leaves label 0 unused.
_REFERENCE = _Layout(
    "image/encoded",
    "image/class/label",
    "image/filename",
    ("image/class/synset", "image/class/text"),
    first_label=1,
)
_TFDS = _Layout("image", "label", "file_name")


def open_tfrecord(path: Path, shards: Sequence[Path]) -> Dataset:
    spans = SpanList(path, shards)
    found = array("q")
    names: dict[int, str] = {}
    layout = None
    for index, shard in enumerate(shards):
        for number, (offset, message) in enumerate(_records(shard)):
            where = f"{shard} record {number}"
            features = _features(message, where)
            layout = layout or (_TFDS if _TFDS.image in features else _REFERENCE)
            image = _only(features, layout.image, "bytes_list", where)
            label = _only(features, layout.label, "int64_list", where)

            name = _text(features, layout.file_name) or f"record {number}"
            spans.add(name, index, offset + _place_of(image, message), len(image))
            found.append(label)
            class_name = next(
                filter(None, (_text(features, key) for key in layout.class_names)), ""
            )
            if names.setdefault(label, class_name) != class_name:
                raise InputError(f"{where}: label {label} is both {names[label]} and {class_name}")
    if layout is None:
        raise InputError(f"{path} holds no images")

    labels = np.array(found)
    form = f"{len(shards):,} TFRecord shard(s), labelled by {layout.label}"
    if all(names.values()) and labels.min() >= 0:
        numbers, labels = np.unique(labels, return_inverse=True)
        data = Dataset(path, spans.store(), labels, f"{form}, with the classes' names")
        return with_declared_names(data, [names[number] for number in numbers], path)

    # TF-Slim's small sets have the reference's keys, but do use label 0.
    first = layout.first_label if labels.min() > 0 else 0
    data = Dataset(path, spans.store(), labels - first, f"{form}, counting from {first}")
    listing = shards[0].with_name(_TFDS_CLASS_LIST)
    return with_declared_names(data, read_names(listing) if listing.exists() else None, listing)


def _records(shard: Path) -> Iterator[tuple[int, bytes]]:
    """Each message, and its offset."""
    with reading(shard), shard.open("rb", buffering=0) as file:
        offset = 0
        while head := file.read(_HEAD.size):
            if len(head) < _HEAD.size:
                raise InputError(f"{shard} is cut off at offset {offset}")
            length, checksum = _HEAD.unpack(head)
            if checksum != _checksum(head[:8]):
                fault = "is damaged" if offset else "is compressed, or is not a TFRecord file,"
                raise InputError(f"{shard} {fault} at offset {offset}")
            if length > MAX_IMAGE_BYTES:
                raise InputError(
                    f"{shard} has a record over the limit of {MAX_IMAGE_BYTES:,} bytes"
                )

            message = file.read(length)
            tail = file.read(_TAIL.size)
            if len(tail) < _TAIL.size:
                raise InputError(f"{shard} is cut off at offset {offset}")
            if _TAIL.unpack(tail) != (_checksum(message),):
                raise InputError(f"{shard} is damaged at offset {offset}")
            yield offset + _HEAD.size, message
            offset += _HEAD.size + length + _TAIL.size


def _place_of(image: bytes, message: bytes) -> int:
    """Searching for its start is a hundred times as fast as searching for all of it."""
    guess = message.index(image[:_SEARCHED_BYTES])
    return guess if message.startswith(image, guess) else message.index(image)


def _checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) & 0xFFFFFFFF


def _features(message: bytes, where: str) -> dict[str, Any]:
    try:
        example = _example_class().FromString(message)
    except DecodeError:
        raise InputError(f"{where} is not a tf.train.Example") from None
    return {entry.key: entry.value for entry in example.features.feature}


def _only(features: dict[str, Any], key: str, kind: str, where: str) -> Any:
    values = getattr(features[key], kind).value if key in features else []
    if len(values) != 1:
        raise InputError(
            f"{where} has {len(values)} values of {key}, and one is needed; its features are "
            f"{', '.join(sorted(features)):.200}"
        )
    return values[0]


def _text(features: dict[str, Any], key: str) -> str:
    return os.fsdecode(b"".join(features[key].bytes_list.value)) if key in features else ""


@cache
def _example_class() -> Any:
    """The part of TensorFlow's example.proto that holds bytes and integers."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages = {
        "BytesList": [("value", 1, many, field.TYPE_BYTES)],
        "Int64List": [("value", 1, many, field.TYPE_INT64)],
        "Feature": [("bytes_list", 1, one, "BytesList"), ("int64_list", 3, one, "Int64List")],
        "Entry": [("key", 1, one, field.TYPE_STRING), ("value", 2, one, "Feature")],
        "Features": [("feature", 1, many, "Entry")],
        "Example": [("features", 1, one, "Features")],
    }

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for name, number, label, kind in fields:
            added = message.field.add(name=name, number=number, label=label)
            if isinstance(kind, str):
                added.type = field.TYPE_MESSAGE
                added.type_name = f".{kind}"
            else:
                added.type = kind

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
