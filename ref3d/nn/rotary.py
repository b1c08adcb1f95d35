"""Rotary positions (Su et al. 2021): turn queries and keys by an angle that grows with position.

Element i of a head is paired with element i + d/2, as in Llama's Hugging Face weights.
"""

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.tensor.op import custom_op


def _turn(qkv: Array, positions: np.ndarray, theta: float) -> Array:
    xp, half = namespace(qkv), qkv.shape[-1] // 2
    angles = positions[:, None, None, None] * theta ** (-np.arange(half) / half)
    cos, sin = (xp.asarray(f(angles).astype(qkv.dtype)) for f in (np.cos, np.sin))
    a, b = qkv[..., :-1, :half], qkv[..., :-1, half:]  # the last slot is the value
    out = qkv.copy()
    out[..., :-1, :half], out[..., :-1, half:] = a * cos - b * sin, b * cos + a * sin
    return out


@custom_op("batch seq heads slots d -> batch seq heads slots d", whole="seq slots d")
def rotate(qkv: Array, *, positions: np.ndarray, theta: float) -> Array:
    return _turn(qkv, positions, theta)


@rotate.gradient("qkv")
def _(g: Array, positions: np.ndarray, theta: float) -> Array:
    return _turn(g, -positions, theta)
