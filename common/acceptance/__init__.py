"""Checks and timings of a machine, for `rn50 doctor` and `rn50 bench`."""
