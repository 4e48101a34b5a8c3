"""Passes over a whole data set, for `rn50 prepare` and `rn50 verify`."""
