"""Twins for NumPy arrays. They stay in the cache, work in place, and lean on BLAS."""
