"""CSV files in which users' names stay text."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError
from ..files import write_whole

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def refuse_existing(path: Path | None) -> None:
    """Before the work, so that none is wasted."""
    if path and os.path.lexists(path):
        raise InputError(f"{path} exists; remove it or name another file")
    if path and not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(_as_text, row) for row in rows)
    write_whole(path, text.getvalue().encode(errors="surrogateescape"))


def _as_text(cell: object) -> object:
    """A spreadsheet would run such a cell as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
