"""Twins for CuPy arrays. There are none yet, so a GPU runs the plain definitions."""
