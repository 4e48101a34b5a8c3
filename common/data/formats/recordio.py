"""One record of MXNet's RecordIO format, to and from bytes.

A record is the magic number, a word of 3 flag bits and 29 of length, the payload, and padding to
4 bytes. Wherever the magic number falls on a word of a payload, the writer drops it and starts a
new part. The payload is a header, any array of labels, then the encoded image.
"""

import struct

import numpy as np

from ..dataset import BadImage

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)
FRAME = struct.Struct("<II")
HEADER = struct.Struct("<IfQQ")  # length of the label array or 0, scalar label, id, second id
HEAD_BYTES = FRAME.size + HEADER.size
# Marks go in the second id, which im2rec leaves 0.
RESIZED = int.from_bytes(b"rn50size", "little")
SYNTHETIC = int.from_bytes(b"rn50fake", "little")
_LABEL = struct.Struct("<f")


def pack(
    image: bytes | memoryview, label: int, number: int, mark: int = 0
) -> list[bytes | memoryview]:
    """The record's bytes, in pieces so that the image is not copied."""
    header = HEADER.pack(0, label, number, mark)
    words = np.frombuffer(image, "<u4", len(image) // 4)
    if MAGIC_BYTES not in header and not (words == MAGIC).any():
        frame = FRAME.pack(MAGIC, HEADER.size + len(image))
        return [frame + header, image, bytes(-len(image) % 4)]

    payload = header + image
    cuts = 4 * np.flatnonzero(np.frombuffer(payload, "<u4", len(payload) // 4) == MAGIC)
    parts = [payload[a:b] for a, b in zip([0, *(cuts + 4)], [*cuts, None], strict=True)]
    flags = [FIRST, *[MIDDLE] * (len(parts) - 2), LAST] if len(cuts) else [WHOLE]
    return [
        FRAME.pack(MAGIC, flag << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    ]


def unpack(stored: bytes | memoryview, alone: bool = False) -> tuple[float, memoryview]:
    """The label and image of the record that `stored` starts with, or with `alone`, is."""
    parts, length = _parts(stored)
    if alone and len(stored) > length:
        raise BadImage("the record ends before the next one of the index starts; delete the .idx")
    payload = parts[0] if len(parts) == 1 else memoryview(MAGIC_BYTES.join(parts))
    if len(payload) < HEADER.size + _LABEL.size:
        raise BadImage("the record is too short to hold an image")
    label_count, label, _, _ = HEADER.unpack_from(payload)
    if label_count > 1:
        raise BadImage(f"the record has {label_count} labels, and one is needed")
    if label_count:
        (label,) = _LABEL.unpack_from(payload, HEADER.size)
    return label, payload[HEADER.size + label_count * _LABEL.size :]


def stored_length(stored: bytes) -> int:
    """How many bytes the record that `stored` starts with takes up."""
    return _parts(stored)[1]


def identify(head: bytes) -> tuple[int, int]:
    """From a record's first HEAD_BYTES: its id, and its mark."""
    if len(head) < HEAD_BYTES or not head.startswith(MAGIC_BYTES):
        raise BadImage("the record's frame is corrupt")
    _, _, number, mark = HEADER.unpack_from(head, FRAME.size)
    return number, mark


def _parts(stored: bytes | memoryview) -> tuple[list[memoryview], int]:
    parts = []
    position = 0
    allowed = (WHOLE, FIRST)
    while True:
        start = position + FRAME.size
        if start > len(stored):
            raise BadImage("the record is cut off")
        magic, word = FRAME.unpack_from(stored, position)
        flag = word >> LENGTH_BITS
        length = word & LENGTH_MASK
        if magic != MAGIC or flag not in allowed:
            raise BadImage("the record's frame is corrupt")
        if start + length > len(stored):
            raise BadImage("the record is cut off")

        position = start + length + -length % 4
        parts.append(memoryview(stored)[start : start + length])
        if flag in (WHOLE, LAST):
            return parts, position
        allowed = (MIDDLE, LAST)
