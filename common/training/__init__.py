"""The parts that `fit.py` assembles into a run."""
