"""Dropout whose mask depends on an element's global index, so that no layout changes it."""

from ref3d.arrays import Array, namespace
from ref3d.errors import UsageTypeError, check_number
from ref3d.nn.module import Module
from ref3d.tensor import ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Field, Key


@custom_op("... -> ...", linear="x")
def dropout(
    x: Array, *, p: float, key: Key, start: int, ctx: Context
) -> tuple[Array, dict[str, Array]]:
    keep = Field(key, ctx.shape("x"), ctx.slices("x"), start).keep(namespace(x), p)
    return x * keep / (1 - p), {"keep": keep}


@dropout.gradient("x")
def _(g: Array, keep: Array, p: float) -> Array:
    return g * keep / (1 - p)


class Dropout(Module):
    """Zeroes each element with probability `p` while training. Every call draws a new mask."""

    def __init__(self, p: float) -> None:
        check_number("the dropout probability", p, 0, 1)
        self.p = float(p)

    def forward(self, x: ParallelTensor) -> ParallelTensor:
        if not isinstance(x, ParallelTensor):
            raise UsageTypeError(
                f"Dropout takes a ParallelTensor, not {type(x).__name__}; use from_dense(x, mesh)"
            )
        if not self.training or not self.p:
            return x
        key, start = x.mesh.draws.next_array(x.shape)
        return dropout(x, p=self.p, key=key, start=start)
