"""Turns a scheduler's signal, or Ctrl-C, into a flag that the loop reads between steps."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 1.0  # a terminal and a launcher may both deliver one Ctrl-C


class Preemption:
    def __init__(self) -> None:
        self._first_signal_at = math.inf

    @property
    def is_signalled(self) -> bool:
        """On this rank."""
        return self._first_signal_at < math.inf

    def note(self, number: int, _frame: object) -> None:
        """A second Ctrl-C does not wait for the checkpoint."""
        now = time.monotonic()
        if number == signal.SIGINT and now > self._first_signal_at + _ECHO_SECONDS:
            raise KeyboardInterrupt
        self._first_signal_at = min(self._first_signal_at, now)


@contextmanager
def catch_preemption(takes_checkpoints: bool) -> Iterator[Preemption]:
    """With no checkpoint to take, a signal may as well end the job at once."""
    preemption = Preemption()
    gets_signals = threading.current_thread() is threading.main_thread()
    numbers = _STOP_SIGNALS if takes_checkpoints and gets_signals else ()
    handlers = {number: signal.signal(number, preemption.note) for number in numbers}
    try:
        yield preemption
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
