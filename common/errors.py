"""Failures that users should read as one line, and the exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    TARGET_MISSED = 3
    INTERRUPTED = 130


class RunError(Exception):
    """The job cannot go on, and the message says why."""

    status = Exit.FAILED
    # Set once every rank is known to raise this error, so that none is left waiting.
    on_every_rank = False


class InputError(RunError):
    """Bad settings or data."""

    status = Exit.BAD_INPUT
