"""Rotary positions, or RoPE (Su et al. 2021): turn queries and keys by their positions.

A head's d elements form d/2 pairs. Each pair is a point in a plane, and is turned by the token's
position times the pair's frequency. The product of a turned query and a turned key then depends on
their positions only through the distance between them.

Element i is paired with element i + d/2, as in Llama's Hugging Face weights.
"""

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.tensor.op import custom_op


@custom_op("batch seq heads slots d -> batch seq heads slots d", whole="seq slots d")
def rotate(qkv: Array, *, positions: np.ndarray, theta: float) -> Array:
    return _turn(qkv, positions, theta)


@rotate.gradient("qkv")
def _(g: Array, positions: np.ndarray, theta: float) -> Array:
    return _turn(g, -positions, theta)  # the transpose of a rotation is the rotation back


def _turn(qkv: Array, positions: np.ndarray, theta: float) -> Array:
    xp = namespace(qkv)
    half = qkv.shape[-1] // 2
    # The angles are float64 whatever qkv is, since a large position would use up float32's digits.
    frequencies = theta ** (-np.arange(half) / half)  # from 1 down to nearly 1/theta
    angles = positions[:, None, None, None] * frequencies  # [seq 1 1 d/2]
    cos = xp.asarray(np.cos(angles).astype(qkv.dtype))
    sin = xp.asarray(np.sin(angles).astype(qkv.dtype))

    # The last slot is the value, which is not turned.
    x = qkv[..., :-1, :half]
    y = qkv[..., :-1, half:]
    out = qkv.copy()
    out[..., :-1, :half] = x * cos - y * sin
    out[..., :-1, half:] = y * cos + x * sin
    return out
