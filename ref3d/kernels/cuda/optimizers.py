"""The optimizers' updates and the gradient's norm, each in one pass over a weight."""

import math

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.kernels.cuda.kernel import BLOCK, PerElement, PerRow, ceil_div, dense

_adamw = PerElement(
    "adamw_update",
    "weight grad m v rounded grad_factor beta1 rest1 beta2 rest2 eps shrinking step_size",
    """
    const Values g = load(grad + i) * grad_factor, w = load(weight + i);
    const Values mean = beta1 * load(m + i) + rest1 * g;
    const Values square = beta2 * load(v + i) + rest2 * g * g;
    const Values updated = w * shrinking - step_size * mean / (sqrt(square) + eps);
    store(m + i, mean);
    store(v + i, square);
    store(weight + i, updated);
    if (has_rounded) store(rounded + i, updated);
    """,
)


def adamw_update(
    weight: Array,
    grad: Array,
    m: Array,
    v: Array,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    step: int,
    grad_factor: float = 1.0,
    rounded: Array | None = None,
) -> None:
    """The arrays that it writes must be contiguous."""
    beta1, beta2 = betas
    # The bias corrections are folded into the constants. 1 - beta is taken here, in float64.
    correction = math.sqrt(1 - beta2**step)
    step_size = lr * correction / (1 - beta1**step)
    averaging = beta1, 1 - beta1, beta2, 1 - beta2
    numbers = grad_factor, *averaging, eps * correction, 1 - lr * decay, step_size
    _adamw(weight.size, weight, dense(grad), m, v, rounded, *map(float, numbers))


_sgd = PerElement(
    "sgd_update",
    "weight grad velocity rounded grad_factor lr momentum decay",
    """
    const Values w = load(weight + i);
    Values direction = load(grad + i) * grad_factor + decay * w;
    if (has_velocity) {
      direction = momentum * load(velocity + i) + direction;
      store(velocity + i, direction);
    }
    const Values updated = w - lr * direction;
    store(weight + i, updated);
    if (has_rounded) store(rounded + i, updated);
    """,
)


def sgd_update(
    weight: Array,
    grad: Array,
    velocity: Array | None,
    *,
    lr: float,
    momentum: float,
    decay: float,
    grad_factor: float = 1.0,
    rounded: Array | None = None,
) -> None:
    """The arrays that it writes must be contiguous."""
    numbers = grad_factor, lr, momentum, decay
    _sgd(weight.size, weight, dense(grad), velocity, rounded, *map(float, numbers))


PIECE = 8192  # elements for one block, which are few enough to be summed in float32

_squares = PerRow(
    "sum_of_squares",
    "x size sums first",
    """
    x += row * PIECE;
    const index_t length = min(size - row * PIECE, index_t(PIECE));
    real total = 0;
    #pragma unroll 4
    COLUMNS(c, length) {
      const Values own = load(x + c, length - c, 0);
      total += sum(own * own);
    }
    total = team_sum(total);
    if (leads_team()) sums[first + row] = __double_as_longlong(total);
    """,
    team=BLOCK,
)


def sum_of_squares(*arrays: Array) -> Array:
    """Every piece of every array writes its sum into one list, which is added up at the end."""
    pieces = [ceil_div(x.size, PIECE) for x in arrays]
    # They are float64, but such an array would make the whole kernel compute in float64.
    sums = namespace(arrays[0]).empty(sum(pieces), np.int64)
    first = 0
    for x, count in zip(arrays, pieces):
        _squares(count, dense(x), x.size, sums, first, pitch=PIECE, PIECE=PIECE)
        first += count
    return sums.view(np.float64).sum()
