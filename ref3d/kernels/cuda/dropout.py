"""The twins of dropout, in `nn/dropout.py`. Each thread hashes its own elements' counters."""

from typing import Any

from ref3d.arrays import Array, Shape, is_float
from ref3d.kernels.cuda.kernel import PerElement, as_signed, dense, empty_like

DIMS = 4  # of a shard, once those that follow on from each other are merged

_forward = PerElement(
    "dropout",
    f"x y keep growth threshold first lengths[{DIMS}] steps[{DIMS}]",
    """
    bits_t counter = first;
    index_t rest = i;
    #pragma unroll
    for (int dim = 0; dim < DIMS; dim++) {  // from the last
      if (rest < lengths[dim]) {
        counter += bits_t(rest) * steps[dim];
        break;
      }
      counter += bits_t(rest % lengths[dim]) * steps[dim];
      rest /= lengths[dim];
    }
    Values survives;
    EACH(j) survives.at[j] = random_bits(counter + j * bits_t(steps[0])) >= bits_t(threshold);
    store(y + i, load(x + i) * survives * growth);
    store(keep + i, survives);
    """,
)

_backward = PerElement(
    "dropout_backward",
    "g keep growth grad",
    """
    const Values survives = load(keep + i);
    Values own = load(g + i) * growth;
    EACH(j) if (!survives.at[j]) own.at[j] = 0;
    store(grad + i, own);
    """,
)


def dropout_forward(x: Array, mask: Any) -> tuple[Array, Array]:
    first, shape, steps = mask.field.counters()
    dims = _merged(shape, steps)
    if len(dims) > DIMS or not is_float(x.dtype):
        return NotImplemented
    lengths, steps = zip(*dims, *[(1, 0)] * (DIMS - len(dims)))
    y = empty_like(x)
    keep = empty_like(x, bool)
    numbers = 1 / (1 - mask.p), threshold(mask.p), as_signed(first)
    arguments = dense(x), y, keep, *numbers, *lengths, *map(as_signed, steps)
    _forward(x.size, *arguments, run=lengths[0], DIMS=DIMS)
    return y, keep


def dropout_backward(g: Array, keep: Array, p: float) -> Array:
    grad = empty_like(g)
    _backward(g.size, dense(g), dense(keep), 1 / (1 - p), grad)
    return grad


def threshold(p: float) -> int:
    """An element survives if its random bits, as a number, are at least this."""
    return as_signed(int(p * 2**64))


def _merged(shape: Shape, steps: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each dim's length and step, from the last. Only a dim that is sharded needs a new entry."""
    dims: list[tuple[int, int]] = []
    for length, step in zip(reversed(shape), reversed(steps)):
        if dims and dims[-1][0] * dims[-1][1] % 2**64 == step:
            dims[-1] = (dims[-1][0] * length, dims[-1][1])
        elif length != 1:
            dims.append((length, step))
    return dims
