"""Puts whatever was raised during training into words for the user."""

import re
import traceback

from .errors import Interrupted, RunError

# How PyTorch, MXNet, DALI and the libraries under them say it.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|(can't|cannot|failed to|could not) allocate|alloc_failed",
    re.IGNORECASE,
)


def explain(error: BaseException, batch: tuple[int, int] | None = None) -> RunError:
    """`batch` is the batch size and the batches a step, once there is a model."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("interrupted")
    cause = traceback.format_exception_only(error)[-1].strip()
    if batch and is_out_of_memory(error):
        advice = f"out of memory at batch {batch[0]}; {_smaller_batch(*batch)}"
        return RunError(f"{advice}\n{cause.splitlines()[0]}")
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return RunError(f"{cause}\n{frames}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _smaller_batch(batch_size: int, accumulate: int) -> str:
    sizes = range(batch_size // 2, 0, -1)
    size = next((size for size in sizes if batch_size % size == 0), None)
    if size is None:
        return "try a smaller --image-shape"
    passes = accumulate * batch_size // size
    return f"try --batch-size {size} --accumulate {passes}, which keeps the global batch"
