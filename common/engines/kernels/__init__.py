"""The trunk for a CPU, as Numba kernels on NumPy arrays, which both engines call."""
