"""A second stream, for the weight gradients, which nothing waits for until the pass ends.

They fill the device while the main stream runs its small kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # The allocator would give a freed tensor to the main stream while this one still reads it.
        self._in_use: list[tuple[Any, ...]] = []

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Starts after all that is queued so far. The result may be read after `join`."""
        if self._stream is None:  # Triton's interpreter
            return function(*arguments)
        self._in_use.append(arguments)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            return function(*arguments)

    def join(self) -> None:
        if self._stream and self._in_use:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._in_use.clear()
