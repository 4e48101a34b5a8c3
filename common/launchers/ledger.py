"""A series' folder: which runs have ended, so that a later job can carry on."""

from __future__ import annotations

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Exit, InputError
from ..files import try_lock, write_whole, writing

_LEDGER = "series.json"
_INTERRUPTED = ".interrupted"  # hidden, so that `rn50 score` passes over it
_STATUS_OF_SUMMARY = {
    "success": Exit.DONE,
    "completed": Exit.DONE,
    "target_missed": Exit.TARGET_MISSED,
}


class Ledger:
    def __init__(self, folder: Path, recipe: dict[str, Any]) -> None:
        """Locks the folder, and refuses one whose runs had another recipe."""
        self.folder = folder
        self._path = folder / _LEDGER
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write into {folder}: {error.strerror}") from None
        if not try_lock(self._lock):
            raise InputError(f"another series is running in {folder}")

        self._recipe = recipe
        self._statuses: dict[str, int] = {}
        if self._path.exists():
            self._read()
        elif any(folder.glob("run_*")):
            raise InputError(f"{folder} already holds runs; set another DATESTAMP")
        self._write()

    def status_of(self, name: str) -> int | None:
        """None unless that run came to its own end. A failure counts, as the rules demand."""
        if name in self._statuses:
            return self._statuses[name]
        # The series may have been killed just after the run finished.
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.folder / name / "summary.json").read_text())
            return _STATUS_OF_SUMMARY[summary["status"]]
        return None

    def record(self, name: str, status: int) -> None:
        self._statuses[name] = status
        self._write()

    def set_aside(self, name: str) -> Path | None:
        """A resumed run could not be scored, so an interrupted one starts afresh."""
        found = [
            path for path in (self.folder / name, self.folder / f"{name}.log") if path.exists()
        ]
        if not found:
            return None
        places = (self.folder / _INTERRUPTED / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        with writing(place):
            place.mkdir(parents=True)
            for path in found:
                path.rename(place / path.name)
        return place

    def _read(self) -> None:
        try:
            stored = json.loads(self._path.read_text())
            self._statuses = dict(stored["statuses"])
            recipe = dict(stored["recipe"])
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self._path} is damaged; set another DATESTAMP") from None

        has_runs = any(self.status_of(path.name) is not None for path in self.folder.glob("run_*"))
        for name in sorted(recipe.keys() | self._recipe.keys()):
            if (has_runs or self._statuses) and recipe.get(name) != self._recipe.get(name):
                raise InputError(
                    f"{self.folder} holds runs with other settings: {name} was {recipe.get(name)} "
                    f"and is now {self._recipe.get(name)}; set another DATESTAMP"
                )

    def _write(self) -> None:
        content = {"recipe": self._recipe, "statuses": self._statuses}
        write_whole(self._path, json.dumps(content, indent=2).encode())
