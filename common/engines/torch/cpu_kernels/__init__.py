"""The trunk for a CPU, as Numba kernels on NumPy arrays. Only `trunk.py` knows of PyTorch."""
