"""Where a data setting points, found without opening the data: the clock has not started yet."""

import glob
import math
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..files import reading

HUB = "hf:"  # before the name of a model on Hugging Face
_SAMPLE = Path(__file__).parent.parent / "sample"
_SHORT_INDEX_LINE_BYTES = 10
_EMBEDDED = {f"sample:{split}": _SAMPLE / f"{split}.rec" for split in ("train", "val")}


@dataclass(frozen=True)
class Location:
    """A file, a folder or a pattern, with the companion files that the user named."""

    given: Path
    index: Path | None = None
    labels: Path | None = None
    label_column: str | None = None
    parts: tuple[Path, ...] = ()  # the pattern's matches, where they are known already

    def paths(self) -> list[Path]:
        """One path, or the matches of a pattern. Raises if anything named is missing."""
        if self.parts:
            return list(self.parts)
        path = _EMBEDDED.get(str(self.given), self.given)
        with reading(path):
            matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
            for named in (matches[0] if matches else path, self.index, self.labels):
                if named and not named.exists():
                    raise InputError(f"{named} does not exist")
        return matches

    def most_samples(self) -> float:
        """A rough bound, from the size of a RecordIO index. Infinite where there is none."""
        indexes = [self.index or path.parent / f"{path.stem}.idx" for path in self.paths()]
        if not all(index.is_file() for index in indexes):
            return math.inf
        return sum(index.stat().st_size for index in indexes) / _SHORT_INDEX_LINE_BYTES


def anchored(path: Path, folder: Path) -> Path:
    """`path` as seen from `folder`. The sample and the Hub are the same from anywhere."""
    return path if str(path) in _EMBEDDED or is_on_the_hub(path) else (folder / path).absolute()


def is_on_the_hub(path: Path) -> bool:
    return str(path).startswith(HUB)
