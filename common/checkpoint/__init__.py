"""Checkpoints: their format, when they are written, and carrying on from one."""
