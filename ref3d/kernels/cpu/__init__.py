"""Twins for NumPy arrays. They stay in the cache, work in place, and lean on BLAS."""

from ref3d.kernels.cpu.optimizers import adamw_update as adamw_update
from ref3d.kernels.cpu.optimizers import sum_of_squares as sum_of_squares
