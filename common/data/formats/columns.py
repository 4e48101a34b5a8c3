"""Which column of a table is the label. A header decides, and what is ambiguous is refused."""

import re
from collections.abc import Sequence

from ..class_names import WORDNET_ID
from .split_names import split_of

NAME_TITLE = re.compile(r"#?((image|img|file|photo)s?[ _-]?(id|name|path)?|path|f?name|id)", re.I)
# The first that heads any column decides.
_LABEL_TITLES = (
    re.compile(r"labels?|PredictionString", re.I),
    re.compile(r"class|category|target|synset|wnid", re.I),
    re.compile(
        r"(.*[ _.-])?(label|class|category|target|synset)([ _.-]?(id|idx|index|name))?", re.I
    ),
)
_OTHER_TITLE = re.compile(
    r"|#|unnamed: 0|id|idx|index|row|split|(sub|data)?set|usage|fold|is_\w+"
    r"|width|height|size|url|source|licen[cs]e|date|notes?|comments?",
    re.I,
)
NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.I)

_AMBIGUOUS = "has several columns that could be the label"
_REMEDY = "head the right one 'label'"


def titled_label(titles: Sequence[str], requested: str | None) -> int | None:
    """Raises ValueError if the titles name several."""
    if requested is not None:
        if titles.count(requested) != 1:
            raise ValueError(f"has no one column headed {requested}, among {list(titles)}")
        return titles.index(requested)

    for pattern in _LABEL_TITLES:
        columns = [column for column, title in enumerate(titles) if pattern.fullmatch(title)]
        if len(columns) > 1:
            raise ValueError(_ambiguous([titles[column] for column in columns]))
        if columns:
            return columns[0]
    return None


def is_label_title(title: str) -> bool:
    return any(pattern.fullmatch(title) for pattern in _LABEL_TITLES)


def choose_label_column(
    header: list[str], sample: list[list[str]], name_column: int, requested: str | None
) -> int:
    """From the header if there is one, and from the first rows. Raises ValueError."""
    titles = [title if column != name_column else "" for column, title in enumerate(header)]
    if (titled := titled_label(titles, requested)) is not None:
        return titled

    columns = dict(enumerate(zip(*sample, strict=True)))
    del columns[name_column]
    candidates = {
        column: values
        for column, values in columns.items()
        if not (header and _OTHER_TITLE.fullmatch(header[column])) and not _names_splits(values)
    }
    if len(columns) > 1 and name_column > 0 and _numbers_rows(columns[0]):
        candidates.pop(0, None)  # as im2rec and pandas write
    if not any(map(any, candidates.values())):
        raise ValueError("needs a name and a label")

    wordnet = [column for column, values in candidates.items() if WORDNET_ID.match(values[0])]
    if len(wordnet) == 1:
        return wordnet[0]
    if not header and name_column == 0 and _is_name_then_box(list(candidates.values())):
        return min(candidates)
    if len(candidates) > 1:
        raise ValueError(_ambiguous([header[column] for column in candidates] if header else []))

    ((column, values),) = candidates.items()
    if not header and _is_several_columns(values):
        raise ValueError(_ambiguous([]))
    return column


def _ambiguous(titles: list[str]) -> str:
    if titles:
        return f"{_AMBIGUOUS} ({', '.join(titles)}); {_REMEDY}, or give prepare a --label-column"
    return f"{_AMBIGUOUS}; add a header, and {_REMEDY}"


def _numbers_rows(values: Sequence[str]) -> bool:
    return all(map(str.isdecimal, values)) and len(set(values)) == len(values)


def _names_splits(values: Sequence[str]) -> bool:
    """A column of train and val. One of bus and train names classes."""
    return all(value.isalpha() and split_of(value) for value in set(values))


def _is_name_then_box(columns: list[Sequence[str]]) -> bool:
    """As in Tiny ImageNet: a class's name, and then the numbers of a box or a size."""
    numeric = [all(map(NUMBER.fullmatch, values)) for values in columns]
    return len(columns) > 2 and not numeric[0] and all(numeric[1:])


def _is_several_columns(values: Sequence[str]) -> bool:
    """Between spaces, "tabby cat" is one label, but "cat train" or "1 640" is not."""
    labels = [value.split() for value in set(values)]
    if len({len(words) for words in labels}) > 1 or len(labels[0]) < 2:
        return False
    columns = [set(words) for words in zip(*labels, strict=True)]
    if any(all(map(NUMBER.fullmatch, words)) or _names_splits(list(words)) for words in columns):
        return True
    return len(labels) > max(map(len, columns))  # the words vary apart from each other
