"""The trunk on a CPU, as Numba kernels with a hand-written backward pass."""
