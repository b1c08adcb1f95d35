"""The twins of dropout, in `nn/dropout.py`. They draw the very bits of `tensor/random.py`."""

import math
from functools import lru_cache
from typing import Protocol

import numpy as np

from ref3d.arrays import Array, Shape
from ref3d.kernels.cpu.blocks import CACHE_BLOCK, row_blocks


class Field(Protocol):
    """Part of a random array, in which each element is the hash of a counter."""

    def counters(self) -> tuple[int, Shape, tuple[int, ...]]: ...

    def part(self, index: tuple[slice, ...]) -> "Field": ...


class Dropout(Protocol):
    """A mask that is described, but not yet drawn."""

    @property
    def field(self) -> Field: ...

    @property
    def p(self) -> float: ...


def dropout_forward(x: Array, mask: Dropout) -> tuple[Array, Array]:
    keep = draw_mask(mask.field, mask.p)
    flat_x = x.reshape(x.size)
    flat_keep = keep.reshape(x.size)
    y = np.empty(x.size, np.result_type(x, 1.0))
    for block in row_blocks(y.shape):
        y_block = np.multiply(flat_x[block], flat_keep[block], out=y[block])
        y_block /= 1 - mask.p
    return y.reshape(x.shape), keep


def dropout_backward(g: Array, keep: Array, p: float) -> Array:
    if g.dtype not in (np.float32, np.float64):  # no integer is as wide
        return np.where(keep, g / (1 - p), 0)
    flat_g = g.reshape(g.size)
    flat_keep = keep.reshape(g.size)
    grad = np.empty(g.size, g.dtype)
    # `where` branches at every element. Multiplying a float's bits, as an integer, by 0 or 1 does
    # not, and still turns an infinity into 0.
    bits = grad.view(f"i{g.itemsize}")
    for block in row_blocks(grad.shape):
        np.divide(flat_g[block], 1 - p, out=grad[block])
        bits[block] *= flat_keep[block]
    return grad.reshape(g.shape)


def draw_mask(field: Field, p: float) -> Array:
    """`field.keep(np, p)`, a block at a time.

    The counters of all blocks are one pattern, plus a number for each block. Adding a number to an
    array takes a third of the time of adding a column to a row, as the definition does.
    """
    first, shape, steps = field.counters()
    keep = np.empty(shape, bool)
    if keep.size == 0:
        return keep
    # A block is some slices of the dim `cut`, with all of the dims after it.
    shape, steps = (1, *shape), (0, *steps)  # so that even a single number has such a dim
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= CACHE_BLOCK)
    blocks = row_blocks(shape[cut:])
    block_shape = (min(blocks[0].stop, shape[cut]), *shape[cut + 1 :])
    pattern = _outer_sum(block_shape, steps[cut:])
    threshold = np.uint64(int(p * 2**64))

    slabs = keep.reshape(-1, *shape[cut:])
    for slab, offset in zip(slabs, _outer_sum(shape[:cut], steps[:cut]).ravel().tolist()):
        for block in blocks:
            out = slab[block]
            start = (first + offset + block.start * steps[cut]) % 2**64
            counters = pattern[: len(out)] + np.uint64(start)
            np.greater_equal(_hash(counters), threshold, out=out)
    return keep


@lru_cache(maxsize=16)
def _outer_sum(shape: Shape, steps: tuple[int, ...]) -> Array:
    """The sum of index × step over the dims, mod 2**64. All callers share it, so none may write."""
    total = np.zeros((), np.uint64)
    for length, step in zip(shape, steps):
        total = total[..., None] + np.arange(length, dtype=np.uint64) * np.uint64(step)
    return total


def _hash(z: Array) -> Array:
    """SplitMix64's output function, in place, with one array for all three shifts."""
    shifted = z >> 30
    z ^= shifted
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= np.right_shift(z, 27, out=shifted)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= np.right_shift(z, 31, out=shifted)
    return z
