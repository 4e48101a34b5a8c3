"""Failures that users should read as one line, and the exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    TARGET_MISSED = 3
    STOPPED = 75
    INTERRUPTED = 130


class RunError(Exception):
    """The job cannot go on, and the message says why."""

    status = Exit.FAILED
    # Set once every rank is known to raise this error, so that none is left waiting.
    on_every_rank = False


class InputError(RunError):
    """Bad settings or data."""

    status = Exit.BAD_INPUT


class Interrupted(RunError):
    """Ctrl-C, at a time when there was no checkpoint to take."""

    status = Exit.INTERRUPTED


class Stopped(RunError):
    """A signal, after which a checkpoint was taken."""

    status = Exit.STOPPED


def diverged(step: int) -> RunError:
    error = RunError(
        f"training diverged by step {step}, and no checkpoint of that was kept; "
        "try a lower --lr or more warmup"
    )
    error.on_every_rank = True
    return error
