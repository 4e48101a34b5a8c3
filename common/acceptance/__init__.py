"""Checks and timings of a machine, for `rn50 accept`, `doctor` and `bench`."""
