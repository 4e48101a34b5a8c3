"""When two class names are the same, and which names cannot be used."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError
from ..files import read_text
from ..model.resnet import MAX_CLASSES

WORDNET_ID = re.compile(r"n\d{8}(?!\S)")
WORDNET_ID_IN_NAME = re.compile(r"(?<![^\W_])n\d{8}(?![^\W_])")
_MAX_CLASS_LIST_BYTES = 64 << 20
_CONTROL = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")


def canonical(name: str) -> str:
    """macOS stores an accent apart from its letter, and a class list drops outer spaces."""
    return unicodedata.normalize("NFC", name).strip()


def without_description(name: str) -> str:
    """ImageNet's files follow a WordNet id with words or with bounding boxes."""
    match = WORDNET_ID.match(name)
    return match[0] if match else name


def read_names(path: Path) -> tuple[str, ...]:
    """One a line, in label order."""
    lines = read_text(path, _MAX_CLASS_LIST_BYTES).split("\n")
    names = tuple(filter(None, map(_unquoted, lines)))
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"{path} must name 1 to {MAX_CLASSES:,} classes, not {len(names):,}")
    return names


def told_apart(names: Sequence[str]) -> tuple[str, ...]:
    """A name that repeats, as ImageNet's "crane" does, gets its label number."""
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names))


def is_repeated_in(name: str, names: Sequence[str]) -> bool:
    return any(other == f"{name} ({label})" for label, other in enumerate(names))


def refuse_unusable(names: Iterable[str], source: Path) -> None:
    for name in names:
        if not name.strip() or _CONTROL.search(name):
            raise InputError(
                f"{source}: the class name {name!r} is blank or holds a line break or a control "
                "character; rename it"
            )


def refuse_lookalikes(names: Iterable[str], source: Path) -> None:
    """For names that people typed, where two spellings are more likely one class than two."""
    if pair := _lookalikes(names):
        raise InputError(f"{source}: {pair}; merge them, or rename one if they are two classes")


def note_lookalikes(names: Iterable[str], source: Path) -> tuple[str, ...]:
    """For a declared list, such as ImageNet's with its Cardigan and its cardigan."""
    pair = _lookalikes(names)
    return (f"{source}: {pair}, and stay two classes",) if pair else ()


def _lookalikes(names: Iterable[str]) -> str | None:
    seen: dict[str, str] = {}
    for name in names:
        key = "".join(canonical(name).split())
        if len(key) > 1:  # a and A are two letters
            key = key.casefold()
        if key in seen:
            pair = f"{seen[key]!a} and {name!a}"
            return f"the classes {pair} differ only in case, spaces or Unicode form"
        seen[key] = name
    return None


def _unquoted(line: str) -> str:
    """A spreadsheet quotes a name that holds a comma, and may pad a row with empty cells."""
    name = line.strip().rstrip(",;\t")
    if len(name) > 1 and name[0] == name[-1] == '"':
        return name[1:-1].replace('""', '"').strip()
    return line.strip() if name else ""
