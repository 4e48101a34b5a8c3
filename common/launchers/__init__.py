"""Starts a series of runs under mpirun, Slurm or Docker.

A host that only starts containers has no environment of rn50's. So this package takes nothing but
the standard library, and runs on Python 3.9 too.
"""
