"""All of a model's tensors in one buffer, so that one kernel or one allreduce takes them all."""

import math
from collections.abc import Collection, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from ...model.resnet import is_matrix

Tensors = dict[str, Tensor]

_ROW = 256


class FlatBuffer:
    """Rows, with a view for each tensor in that tensor's own shape and strides.

    Each takes whole rows, so a column of per-tensor factors broadcasts over them all. The rest of
    its last row stays zero.
    """

    def __init__(self, tensors: Tensors, dtype: torch.dtype = torch.float32) -> None:
        device = next(iter(tensors.values())).device
        self.row_counts = [math.ceil(tensor.numel() / _ROW) for tensor in tensors.values()]
        self.rows = torch.zeros(sum(self.row_counts), _ROW, dtype=dtype, device=device)
        self._row_offsets = torch.tensor([0, *accumulate(self.row_counts)], device=device)
        self.views = {
            name: rows.as_strided(tensor.shape, tensor.stride())
            for (name, tensor), rows in zip(
                tensors.items(), self.rows.split(self.row_counts), strict=True
            )
        }

    def norms(self) -> Tensor:
        """Of each tensor. `_foreach_norm` would put a copy from the host into the CUDA graph."""
        squares = torch.linalg.vector_norm(self.rows, dim=1).square()
        return torch.segment_reduce(squares, "sum", offsets=self._row_offsets).sqrt()

    def count_matrix_rows(self, among: Collection[str]) -> int:
        counts = zip(self.views.items(), self.row_counts, strict=True)
        return sum(rows for (name, view), rows in counts if name in among and is_matrix(view.shape))


class Gradients(FlatBuffer):
    def __init__(self, weights: Tensors, accumulates: bool) -> None:
        """Without micro-batches it overwrites, which saves zeroing the buffer and reading it."""
        super().__init__(weights)
        self.accumulates = accumulates

    def accumulate(self, grads: Tensors) -> None:
        """One kernel for each type."""
        move = torch._foreach_add_ if self.accumulates else torch._foreach_copy_
        for dtype in {grad.dtype for grad in grads.values()}:
            names = [name for name, grad in grads.items() if grad.dtype == dtype]
            move([self.views[name] for name in names], [grads[name] for name in names])

    def backpropagate(
        self, output: Tensor, output_grad: Tensor, weights: Mapping[str, Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Accumulates the gradients of `weights`, and returns those of `inputs`."""
        grads = torch.autograd.grad(output, [*weights.values(), *inputs], output_grad)
        self.accumulate(dict(zip(weights, grads[: len(weights)], strict=True)))
        return grads[len(weights) :]
