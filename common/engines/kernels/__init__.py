"""Convolutions for a CPU, in Numba on NumPy arrays, which both engines call."""
