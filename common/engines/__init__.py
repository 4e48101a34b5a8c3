"""Tensor work. This is the only package that imports a framework."""
