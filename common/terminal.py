"""What rank 0 shows people: messages, progress and the final result."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TextIO

import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun", "srun")
_PLAIN_LINE_SECONDS = 5.0

Say = Callable[[str], None]
Advance = Callable[..., None]


class Terminal:
    def __init__(self, speaks: bool = True, as_json: bool = False) -> None:
        self._speaks = speaks
        self.last_result: dict[str, Any] = {}
        self._json_out = None
        if as_json:
            # Frameworks print from C, so move the descriptor and not only sys.stdout.
            self._json_out = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
        self._interactive = speaks and _reaches_terminal(2 if as_json else 1)

    def say(self, message: str) -> None:
        if self._speaks:
            _write(printable(message), sys.stdout)

    def note(self, message: str) -> None:
        """About how the run is set up, and not about its results."""
        if self._speaks:
            warn(message)

    def result(self, values: dict[str, Any], line: str) -> None:
        self.last_result = values
        if line:
            self.say(line)
        if self._speaks and self._json_out:
            _write(json.dumps(values), self._json_out)

    @contextmanager
    def progress(self, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
        """Yields `advance(count, note=None)`: a bar on a terminal, else a line now and then."""
        if not self._interactive:
            yield self._plain_progress(total, unit, done)
            return
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn(unit + "  {task.description}", markup=False),
            TimeRemainingColumn(),
        )
        console = Console(force_terminal=True, soft_wrap=True)
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda count, note=None: bar.update(task, advance=count, description=note)

    def _plain_progress(self, total: int, unit: str, done: int) -> Advance:
        """The time left follows the latest pace, as steps slow down when images or depth grow."""
        shown = time.monotonic()
        before = done

        def advance(count: int, note: str | None = None) -> None:
            nonlocal done, shown, before
            done += count
            now = time.monotonic()
            if note is not None and done > before and now - shown >= _PLAIN_LINE_SECONDS:
                left = timedelta(seconds=round((now - shown) * (total - done) / (done - before)))
                shown = now
                before = done
                parts = (f"{done:,}/{total:,} {unit}", note, f"{left} left")
                self.say("  ".join(part for part in parts if part))

        return advance


def printable(text: str) -> str:
    """File and class names come from users, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """From any rank."""
    _write(printable(message), sys.stderr)


def complain(message: str) -> None:
    warn(f"rn50: error: {message}")


def _write(line: str, stream: TextIO) -> None:
    """A reader that has gone, as `head` does, is no reason to lose a run."""
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _reaches_terminal(descriptor: int) -> bool:
    """A rank writes to its launcher, so it is the launcher's own output that counts."""
    with suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if parent.name().startswith(_LAUNCHERS):
                target = os.readlink(f"/proc/{parent.pid}/fd/{descriptor}")
                return target.startswith(("/dev/pts/", "/dev/tty"))
    return os.isatty(descriptor)
