"""The twins of LayerNorm and RMSNorm, in `nn/norm.py`.

Each block of rows goes through the whole formula while it is in the cache, and is written straight
into the result. A mean is a product with a vector of 1/width, which BLAS does faster than `mean`.
A mean of products is a dot product, which needs no array of them.
"""

import numpy as np

from ref3d.arrays import Array
from ref3d.kernels.cpu.blocks import row_blocks, tiled
from ref3d.kernels.cpu.sums import constant


def layer_norm_forward(
    x: Array, gain: Array, bias: Array, eps: float
) -> tuple[Array, Array, Array]:
    dtype = np.result_type(x, gain)
    average = constant(len(gain), 1 / len(gain), dtype)
    gains = tiled(gain, x.shape)
    biases = tiled(bias, x.shape)
    normed = np.empty(x.shape, dtype)
    y = np.empty(x.shape, dtype)
    scale = np.empty((len(x), 1), dtype)
    for block in row_blocks(x.shape):
        x_block = x[block]
        rows = len(x_block)
        centred = np.subtract(x_block, (x_block @ average)[:, None], out=normed[block])
        scale[block] = 1 / np.sqrt(_mean_products(centred, centred) + eps)
        normed_block = np.multiply(centred, scale[block], out=centred)
        y_block = np.multiply(normed_block, gains[:rows], out=y[block])
        y_block += biases[:rows]
    return y, normed, scale


def layer_norm_backward(g: Array, gain: Array, normed: Array, scale: Array) -> Array:
    average = constant(len(gain), 1 / len(gain), g.dtype)
    gains = tiled(gain, g.shape)
    grad = np.empty(g.shape, g.dtype)
    for block in row_blocks(g.shape):
        normed_block = normed[block]
        # h turns into the gradient in place.
        h = np.multiply(g[block], gains[: len(normed_block)], out=grad[block])
        through_variance = normed_block * _mean_products(h, normed_block)
        h -= (h @ average)[:, None]
        h -= through_variance
        h *= scale[block]
    return grad


def rms_norm_forward(x: Array, gain: Array, eps: float) -> tuple[Array, Array, Array]:
    x = x.astype(np.result_type(x, eps), copy=False)  # in case it holds integers
    gains = tiled(gain, x.shape)
    normed = np.empty(x.shape, x.dtype)
    y = np.empty(x.shape, np.result_type(x, gain))
    scale = np.empty((len(x), 1), x.dtype)
    for block in row_blocks(x.shape):
        x_block = x[block]
        scale[block] = 1 / np.sqrt(_mean_products(x_block, x_block) + eps)
        normed_block = np.multiply(x_block, scale[block], out=normed[block])
        np.multiply(normed_block, gains[: len(x_block)], out=y[block])
    return y, normed, scale


def rms_norm_backward(g: Array, gain: Array, normed: Array, scale: Array) -> Array:
    gains = tiled(gain, g.shape)
    grad = np.empty(g.shape, g.dtype)
    for block in row_blocks(g.shape):
        normed_block = normed[block]
        # h turns into the gradient in place.
        h = np.multiply(g[block], gains[: len(normed_block)], out=grad[block])
        h -= normed_block * _mean_products(h, normed_block)
        h *= scale[block]
    return grad


def _mean_products(a: Array, b: Array) -> Array:
    """The mean of a × b in each row, as [rows 1]."""
    return np.vecdot(a, b)[:, None] / a.shape[1]
