"""Lists the members of an uncompressed tar, so that they can be read where they lie."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ...errors import InputError
from ...files import is_hidden, reading

HEADER_BYTES = tarfile.BLOCKSIZE
_CHECKSUM_FIELD = slice(148, 156)
_END = bytes(tarfile.BLOCKSIZE)


class Member(NamedTuple):
    name: str
    offset: int
    size: int  # -1 for a link or the like, which has no bytes of its own
    checksum: int  # of its header


def members(path: Path) -> Iterator[Member]:
    """A tar within the tar counts as a folder: ImageNet's training tar holds one for each class."""
    try:
        with reading(path), path.open("rb", buffering=0) as file:
            for member in _members(file, 0, os.fstat(file.fileno()).st_size):
                if not member.name.lower().endswith(".tar") or member.size < 0:
                    yield member
                    continue
                folder = member.name[: -len(".tar")]
                for inner in _members(file, member.offset, member.offset + member.size):
                    yield inner._replace(name=f"{folder}/{inner.name}")
    except tarfile.TarError as error:
        raise InputError(f"{path} is not a whole, uncompressed tar: {error}") from None


def has_checksum(header: memoryview, checksum: int) -> bool:
    digits = bytes(header[_CHECKSUM_FIELD]).strip(b" \0").lstrip(b"0")
    return digits == b"%o" % checksum


def _members(file: IO[bytes], start: int, end: int) -> Iterator[Member]:
    file.seek(start)
    with tarfile.TarFile(fileobj=file) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            name = os.path.normpath(member.name).lstrip("/")
            if member.isdir() or any(map(is_hidden, name.split("/"))):
                continue
            is_plain = member.isreg() and not member.issparse()
            yield Member(name, member.offset_data, member.size if is_plain else -1, member.chksum)

        # tarfile takes a cut or a corrupt header for the end.
        file.seek(tar.offset)
        if tar.offset >= end or file.read(tarfile.BLOCKSIZE) != _END:
            raise tarfile.ReadError(f"it is cut off or corrupt at offset {tar.offset}")
