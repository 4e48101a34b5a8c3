"""The trunk for a CPU, as Numba kernels on NumPy arrays."""
