"""Puts whatever was raised during training into words for the user."""

import re
import traceback

from ..errors import Interrupted, RunError
from ..settings.schema import Batching

# How PyTorch, MXNet, DALI and the libraries under them say it.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|(can't|cannot|failed to|could not) allocate|alloc_failed",
    re.IGNORECASE,
)


def explain(error: BaseException, batching: Batching | None = None) -> RunError:
    """With the `batching`, it can advise on running out of memory."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("interrupted")

    cause = traceback.format_exception_only(error)[-1].strip()
    if batching and is_out_of_memory(error):
        advice = f"out of memory at batch {batching.batch_size}; {_smaller_batch(batching)}"
        return RunError(f"{advice}\n{cause.splitlines()[0]}")
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return RunError(f"{cause}\n{frames}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _smaller_batch(batching: Batching) -> str:
    batch_size = batching.batch_size
    sizes = range(batch_size // 2, 0, -1)
    size = next((size for size in sizes if batch_size % size == 0), None)
    if size is None:
        return "try a smaller --image-shape"
    micro_batches = batching.micro_batches * batch_size // size
    return f"try --batch-size {size} --accumulate {micro_batches}, which keeps the global batch"
