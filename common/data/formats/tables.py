"""Reads a table of image names and labels: CSV and its kin, im2rec's .lst, or "name label" text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...files import reading, refuse_above
from .columns import NAME_TITLE, choose_label_column
from .image_files import is_image_name

MAX_TABLE_BYTES = 4 << 30
_MAX_LINE = 1 << 16
_DELIMITERS = "\t;,| "
_SAMPLED_ROWS = 1000
_MOST_TITLE_ROWS = 20
_MOST_WORDS = 24  # that are tried as one name

IsImage = Callable[[str], bool]


class Row(NamedTuple):
    line: int
    name: str
    label: str


@dataclass(frozen=True)
class Table:
    """Its first row fixes the columns, so that a gap in a later one cannot shift their meaning."""

    path: Path
    delimiter: str
    first_line: int
    header: list[str]
    width: int
    name_column: int
    label_column: int = -1

    @classmethod
    def find(cls, path: Path, is_image: IsImage) -> "Table | None":
        """By its first row that names an image. None if it has none, or is no table at all."""
        # A missing image must not make its row pass for a header, so a file's name counts too.
        tables = [
            table
            for test in (is_image, is_image_name)
            for delimiter in _DELIMITERS
            if (table := _first_row(path, delimiter, test))
        ]
        return min(tables, key=lambda table: table.first_line, default=None)

    def with_label(self, requested: str | None) -> "Table":
        sample = [cells for _, cells in itertools.islice(self.cells(), _SAMPLED_ROWS)]
        try:
            column = choose_label_column(self.header, sample, self.name_column, requested)
        except ValueError as error:
            raise InputError(f"{self.path} line {self.first_line} {error}") from None
        return replace(self, label_column=column)

    @property
    def label_title(self) -> str:
        return self.header[self.label_column] if self.header else ""

    def describe(self) -> str:
        title = f" ({self.label_title})" if self.label_title else ""
        return f"column {self.label_column + 1}{title} of {self.path}"

    def rows(self) -> Iterator[Row]:
        for line, cells in self.cells():
            name = cells[self.name_column]
            label = cells[self.label_column]
            if not name or not label:
                raise InputError(f"{self.path} line {line} needs a name and a label")
            yield Row(line, name, label)

    def cells(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header, at the table's width."""
        try:
            for line, cells in _records(self.path, self.delimiter):
                if line < self.first_line or _is_comment(cells):
                    continue
                if self.delimiter == " ":
                    cells = self._rejoined(cells)
                if len(cells) > self.width:
                    raise InputError(f"{self.path} line {line} has more columns than the first row")
                yield line, cells + [""] * (self.width - len(cells))
        except csv.Error as error:
            raise InputError(f"{self.path} is not a whole table: {error}") from None

    def _rejoined(self, words: list[str]) -> list[str]:
        """Between spaces, a name runs to its extension, and the last column to the line's end."""
        start = self.name_column
        end = next((i for i in range(start, len(words)) if is_image_name(words[i])), start)
        cells = [*words[:start], " ".join(words[start : end + 1]), *words[end + 1 :]]
        return [*cells[: self.width - 1], " ".join(cells[self.width - 1 :])]


def read_lines(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        refuse_above(path, MAX_TABLE_BYTES)
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), start=1):
            if len(line) == _MAX_LINE:
                raise InputError(f"{path} line {number} is longer than {_MAX_LINE:,} characters")
            if "\0" in line:
                raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
            yield line


def _records(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its first line's number."""
    lines = read_lines(path)
    if delimiter == " ":
        lines = (line.replace("\t", " ") for line in lines)
    # Spaces after a closing quote would be an error.
    lines = (re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    line = 1
    for record in reader:
        cells = [cell.strip() for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells
        line = reader.line_num + 1


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(is_image_name, cells))


def _first_row(path: Path, delimiter: str, is_image: IsImage) -> Table | None:
    above: list[str] = []
    with suppress(csv.Error):
        for line, cells in itertools.islice(_records(path, delimiter), _MOST_TITLE_ROWS):
            span = _name_span(cells, above, is_image, joins=delimiter == " ")
            if span is None or len(cells) == len(span):
                above = cells
                continue

            width = len(cells) - len(span) + 1
            if delimiter == " ":
                header = above if _heads_words(above, span.start) else []
                has_tail = span.stop < len(cells)
                width = len(header) or span.start + (2 if has_tail else 1)
            else:
                header = above if len(above) >= width else []
            return Table(path, delimiter, line, header, max(width, len(header)), span.start)
    return None


def _name_span(cells: list[str], above: list[str], is_image: IsImage, joins: bool) -> range | None:
    """The cells that make up an image's name: one, or between spaces perhaps several."""
    spans = [range(start, start + 1) for start in range(len(cells))]
    if joins:
        ends = [i + 1 for i, word in enumerate(cells[:_MOST_WORDS]) if is_image_name(word)]
        spans = [range(start, ends[0]) for start in range(ends[0])] if ends else spans
    naming = [span for span in spans if is_image(" ".join(cells[span.start : span.stop]))]

    def evidence(span: range) -> tuple[bool, bool]:
        """A row number or a label can equal the stem of some image too."""
        title = above[span.start] if span.start < len(above) else ""
        return is_image_name(cells[span.stop - 1]), bool(NAME_TITLE.fullmatch(title))

    return max(naming, key=evidence, default=None)


def _heads_words(words: list[str], name_column: int) -> bool:
    """Between spaces a title looks like a header, unless the name's column is headed as one."""
    return len(words) > max(name_column, 1) and bool(NAME_TITLE.fullmatch(words[name_column]))
