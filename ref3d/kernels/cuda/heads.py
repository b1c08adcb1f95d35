"""Copies of [batch kv_heads group seq d] arrays, in the orders that cuBLAS and cuDNN take."""

from typing import Any

from ref3d.arrays import Array, namespace
from ref3d.kernels.cuda.kernel import PerElement, element_strides, run_length

BY_HEAD = (0, 1, 3, 2, 4)  # [batch kv_heads seq group d]
BY_TOKEN = (0, 3, 1, 2, 4)  # [batch seq kv_heads group d]

_move = PerElement(
    "move_heads",
    "packed heads shape[5] strides[5]",
    """
    const index_t at = offset_of(i, shape, strides);
    if (PACKS) store(packed + i, load(heads + at));
    else store(heads + at, load(packed + i));
    """,
)


def move_heads(packed: Array, heads: Array, order: tuple[int, ...], packs: bool) -> None:
    """Copy `heads` to `packed`, or back. The memory of `packed` has no gaps, and this `order`."""
    ordered = heads.transpose(order)
    shape = ordered.shape
    strides = element_strides(ordered)
    _move(heads.size, packed, heads, *shape, *strides, run=run_length(shape, strides), PACKS=packs)


def empty_by_token(like: Array, dtype: Any = None) -> Array:
    """In the order of the tokens, so that no copy is needed to join the heads again."""
    batch, heads, group, length, head_dim = like.shape
    packed = namespace(like).empty((batch, length, heads, group, head_dim), dtype or like.dtype)
    return packed.transpose(0, 2, 3, 1, 4)
