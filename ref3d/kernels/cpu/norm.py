"""The twins of LayerNorm, in `nn/norm.py`.

Each block of rows goes through the whole formula while it is in the cache, and is written straight
into the result. A mean is a product with a vector of 1/width, which BLAS does faster than `mean`.
"""

import numpy as np

from ref3d.arrays import Array
from ref3d.kernels.cpu.blocks import row_blocks
from ref3d.kernels.cpu.sums import constant


def layer_norm_forward(
    x: Array, gain: Array, bias: Array, eps: float
) -> tuple[Array, Array, Array]:
    dtype = np.result_type(x, gain)
    average = constant(len(gain), 1 / len(gain), dtype)
    normed = np.empty(x.shape, dtype)
    y = np.empty(x.shape, dtype)
    scale = np.empty((len(x), 1), dtype)
    for block in row_blocks(x.shape):
        x_block = x[block]
        y_block = y[block]
        centred = np.subtract(x_block, (x_block @ average)[:, None], out=normed[block])
        squares = np.multiply(centred, centred, out=y_block)  # y is free until the last step
        scale[block, 0] = 1 / np.sqrt(squares @ average + eps)
        normed_block = np.multiply(centred, scale[block], out=centred)
        np.multiply(normed_block, gain, out=y_block)
        y_block += bias
    return y, normed, scale


def layer_norm_backward(g: Array, gain: Array, normed: Array, scale: Array) -> Array:
    average = constant(len(gain), 1 / len(gain), g.dtype)
    grad = np.empty(g.shape, g.dtype)
    for block in row_blocks(g.shape):
        normed_block = normed[block]
        h = np.multiply(g[block], gain, out=grad[block])  # which turns into the gradient in place
        product = h * normed_block
        through_variance = np.multiply(normed_block, (product @ average)[:, None], out=product)
        h -= (h @ average)[:, None]
        h -= through_variance
        h *= scale[block]
    return grad
