"""Python's operator methods, made from ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from ref3d.errors import UsageError, UsageTypeError
from ref3d.tensor import arithmetic
from ref3d.tensor.autograd import recording
from ref3d.tensor.op import Op

if TYPE_CHECKING:
    from ref3d.tensor.tensor import ParallelTensor

Operator: TypeAlias = "Callable[[ParallelTensor, Any], ParallelTensor]"


def operators(op: Op) -> tuple[Operator, Operator, Operator]:
    """The methods for `x + other`, `other + x` and `x += other`."""

    def plain(x: ParallelTensor, other: Any) -> ParallelTensor:
        return op(x, _operand(other))

    def augmented(x: ParallelTensor, other: Any) -> ParallelTensor:
        """A weight changes in place, as in `w -= lr * w.grad`. Any other name is bound anew."""
        if not x._is_weight():
            return plain(x, other)
        if recording.get():
            raise UsageError("change a weight inside `with ref3d.no_grad():`, or write x = x + ...")
        if (result := plain(x, other)).shape != x.shape:
            raise UsageError(f"cannot store shape {result.shape} in a weight of shape {x.shape}")
        x.local[...] = result.moved_to(x.sharding, "the result goes into the weight").local
        return x

    return plain, lambda x, other: op(_operand(other), x), augmented


def comparison(how: Callable[[Any, Any], Any]) -> Any:
    return lambda x, other: (
        NotImplemented if other is None else arithmetic.compare(x, other, how=how)
    )


def _operand(other: Any) -> Any:
    if other is None:
        raise UsageTypeError("an operand is None; a grad is None until backward has reached it")
    return other
