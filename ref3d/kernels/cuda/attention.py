"""The twins of attention, in `nn/dot_product.py`. There are two kernels, and this file chooses.

    fused_attention.py     cuDNN's FlashAttention, whose scores never leave the chip
    chunked_attention.py   batched matmuls round a softmax, for the calls that cuDNN does not take

cuDNN compiles its kernels for the card that it finds, so no test can have tried them all. Before
a kind of call is first fused, both kernels therefore get one small problem of that kind.
"""

import warnings
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ref3d.arrays import Array, is_float, namespace, widen
from ref3d.kernels.cuda import chunked_attention as chunked
from ref3d.kernels.cuda import fused_attention as fused
from ref3d.kernels.cuda.fused_attention import Band


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Any,
    dropout: Any = None,
    kept: list[Any] | None = None,
) -> tuple[Array, Array]:
    if not is_float(q.dtype):
        return NotImplemented
    band = _band_if_fused(q, k, mask, dropout)
    if band is None:
        return chunked.attention(q, k, v, mask, dropout, kept)
    result = fused.forward(q, k, v, band)
    if kept is not None:
        kept.append(result)
    return result


def attention_backward(
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Any,
    dropout: Any,
    kept: list[Any] | None,
    out: tuple[Array, Array, Array],
    totals: Any = None,
) -> None:
    band = _band_if_fused(q, k, mask, dropout)
    if band is None:
        chunked.attention_backward(g, q, k, v, mask, dropout, kept, out, totals)
        return
    mixed, log_sum_exp = totals or (kept[0] if kept else fused.forward(q, k, v, band))
    fused.backward(g, q, k, v, mixed, log_sum_exp, band, out)


def _band_if_fused(q: Array, k: Array, mask: Any, dropout: Any) -> Band | None:
    """cuDNN would draw dropout masks of its own, and so change the result."""
    band = None if dropout else fused.band_of(q, k, mask)
    if band is None:
        return None
    _, _, group, _, head_dim = q.shape
    kind = Kind(q.device.id, q.dtype, group, head_dim, band._replace(window=band.window and WINDOW))
    mask_type: Any = type(mask)
    return band if _can_be_trusted(kind, mask_type) else None


# The trial

QUERIES = 200  # more than one of cuDNN's tiles, and not a multiple of any
WINDOW = 50
# The two kernels differ by about 0.004 in bfloat16, and by 0.1 if a window is one token off.
MOST_DIFFERENCE = 0.02


class Kind(NamedTuple):
    gpu: int
    dtype: np.dtype
    group: int
    head_dim: int
    band: Band


@cache
def _can_be_trusted(kind: Kind, mask_type: Any) -> bool:
    import cupy

    rng = np.random.default_rng(0)  # so that all ranks come to one verdict

    def drawn(group: int, length: int) -> Array:
        values = rng.normal(size=(2, 2, group, length, kind.head_dim))
        return cupy.asarray(values.astype(kind.dtype))

    keys = QUERIES + 64 * kind.band.ends_aligned
    q, g = drawn(kind.group, QUERIES), drawn(kind.group, QUERIES)
    k, v = drawn(1, keys), drawn(1, keys)
    mask = mask_type(keys - QUERIES, kind.band.window)
    if not kind.band.is_causal:
        mask = replace(mask, offset=keys)

    found = _room_for(q, k, v)
    try:
        out, log_sum_exp = fused.forward(q, k, v, kind.band)
        fused.backward(g, q, k, v, out, log_sum_exp, kind.band, found)
    except fused.library().cudnnGraphNotSupportedError:
        return False
    except RuntimeError as error:
        return _distrust(kind, f"fails ({error})")
    wanted = _room_for(q, k, v)
    chunked.attention_backward(g, q, k, v, mask, None, None, wanted)
    pairs = zip((out, log_sum_exp, *found), (*chunked.attention(q, k, v, mask), *wanted))
    return all(_is_close(*pair) for pair in pairs) or _distrust(kind, "gives wrong results")


def _distrust(kind: Kind, why: str) -> bool:
    warnings.warn(
        f"cuDNN's attention {why} on this GPU, for {kind.dtype} heads of {kind.head_dim}. A slower "
        "kernel runs in its place; install the cuDNN of CuPy's CUDA version, or a newer one",
        stacklevel=1,
    )
    return False


def _room_for(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    xp = namespace(q)
    return xp.empty_like(q), xp.empty_like(k), xp.empty_like(v)


def _is_close(found: Array, wanted: Array) -> bool:
    found, wanted = widen(found.get()), widen(wanted.get())
    return bool(np.linalg.norm(found - wanted) <= MOST_DIFFERENCE * np.linalg.norm(wanted))
