"""A tensor's operators and methods. Each only passes the call on to a function in ops/.

NumPy calls a dim an axis. Here an axis is a mesh's, so methods say `dim`, and take `axis` too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar

import numpy as np

from ref3d.arrays import Shape
from ref3d.errors import UsageError, UsageTypeError
from ref3d.tensor.library import FUNCTIONS, call_function, call_ufunc

Tensor = TypeVar("Tensor")  # it is ParallelTensor, which cannot be imported from here
Dims: TypeAlias = int | Sequence[int] | None
Operator: TypeAlias = Callable[[Any, Any], Any]


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """The methods for `x + other`, `other + x` and `x += other`."""

    def checked(other: Any) -> Any:
        if other is None:
            raise UsageTypeError("an operand is None; a grad is None until backward has reached it")
        return other

    def plain(x: Any, other: Any) -> Any:
        return FUNCTIONS[name](x, checked(other))

    def reflected(x: Any, other: Any) -> Any:
        return FUNCTIONS[name](checked(other), x)

    def augmented(x: Any, other: Any) -> Any:
        return x._become(plain(x, other))

    return plain, reflected, augmented


def _comparison(name: str) -> Any:
    def compare(x: Any, other: Any) -> Any:
        return NotImplemented if other is None else FUNCTIONS[name](x, other)

    return compare


def _either(dim: Any, axis: Any) -> Any:
    if dim is not None and axis is not None:
        raise UsageTypeError(f"dim and axis are two names for one thing, but got {dim} and {axis}")
    return axis if dim is None else dim


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(
        self: Any, dim: Dims = None, keepdims: bool = False, *, axis: Dims = None, **options: Any
    ) -> Any:
        if not isinstance(keepdims, Integral | np.bool_):
            raise UsageTypeError(
                f"{name}'s second argument is keepdims, not {keepdims!r}; write dtype= for a dtype"
            )
        return call_function(
            getattr(np, name), (self, _either(dim, axis)), {"keepdims": keepdims, **options}
        )

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"As `np.{name}`, which has the further options."
    return reduce


class _Methods(Generic[Tensor]):
    dtype: np.dtype

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...

        def to_dense(self) -> np.ndarray: ...

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return call_function(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise UsageTypeError(
            "a ParallelTensor is spread over ranks, so it is no array by itself; "
            "call to_dense() on every rank, or take this rank's .local. Both lose the gradient. "
            "To keep it: join a list of tensors with np.stack; make a plain array a tensor too "
            "before indexing it by one; and for a collective, use ref3d.local_map and its mesh"
        )

    # Sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numel(self) -> int:
        return self.size

    def __len__(self) -> int:
        if not self.shape:
            raise UsageTypeError("a tensor of shape () has no rows; its value is x.item()")
        return self.shape[0]

    # A single value. All ranks must ask together, since they may each hold a term of it.

    def item(self) -> Any:
        return self._single(UsageError)

    def __bool__(self) -> bool:
        return bool(self._single(UsageError))

    def __float__(self) -> float:
        return float(self._single(UsageTypeError))

    def __int__(self) -> int:
        return int(self._single(UsageTypeError))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise UsageTypeError(f"a tensor of {self.dtype} {self.shape} is no single integer")
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._single(UsageTypeError), digits)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __format__(self, spec: str) -> str:
        return format(self._single(UsageTypeError), spec) if spec else repr(self)

    def _single(self, error: type[Exception]) -> Any:
        """`error` is what NumPy raises for the same mistake."""
        if self.size != 1:
            raise error(
                f"a tensor of shape {self.shape} is no single number or truth value; "
                "reduce it, as by sum() or any(), or call to_dense() on every rank"
            )
        return self.to_dense().item()

    # Arithmetic

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __matmul__, __rmatmul__ = _operators("matmul")[:2]
    __divmod__, __rdivmod__ = _operators("divmod")[:2]
    __lt__ = _comparison("less")
    __le__ = _comparison("less_equal")
    __gt__ = _comparison("greater")
    __ge__ = _comparison("greater_equal")
    __eq__ = _comparison("equal")
    __ne__ = _comparison("not_equal")
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return FUNCTIONS["negative"](self)

    def __pos__(self) -> Tensor:
        return FUNCTIONS["positive"](self)

    def __invert__(self) -> Tensor:
        return FUNCTIONS["invert"](self)

    def add(self, other: Any) -> Tensor:
        return self + other

    def matmul(self, other: Any) -> Tensor:
        return self @ other

    def dot(self, other: Any) -> Tensor:
        return FUNCTIONS["dot"](self, other)

    # Elementwise

    def exp(self) -> Tensor:
        return FUNCTIONS["exp"](self)

    def log(self) -> Tensor:
        return FUNCTIONS["log"](self)

    def sqrt(self) -> Tensor:
        return FUNCTIONS["sqrt"](self)

    def abs(self) -> Tensor:
        return FUNCTIONS["absolute"](self)

    __abs__ = abs

    def relu(self) -> Tensor:
        return FUNCTIONS[".relu"](self)

    def tanh(self) -> Tensor:
        return FUNCTIONS["tanh"](self)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return FUNCTIONS["clip"](self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        return FUNCTIONS["round"](self, decimals)

    def astype(self, dtype: Any, *, copy: bool = False) -> Tensor:
        return FUNCTIONS["astype"](self, dtype, copy=copy)

    def copy(self) -> Tensor:
        return FUNCTIONS["copy"](self)

    # Along dims

    sum = _reduction("sum")
    mean = _reduction("mean")
    prod = _reduction("prod")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")
    var = _reduction("var")
    std = _reduction("std")
    any = _reduction("any")
    all = _reduction("all")

    def softmax(self, dim: Dims = None, *, axis: Dims = None) -> Tensor:
        return FUNCTIONS[".softmax"](self, _either(dim, axis))

    def cumsum(
        self, dim: int | None = None, dtype: Any = None, *, axis: int | None = None
    ) -> Tensor:
        return FUNCTIONS["cumsum"](self, _either(dim, axis), dtype)

    def argsort(self, dim: int = -1, *, axis: int | None = -1, **options: Any) -> Tensor:
        return call_function(np.argsort, (self, axis if dim == -1 else dim), options)

    # Views

    @property
    def T(self) -> Tensor:
        return FUNCTIONS["transpose"](self)

    @property
    def mT(self) -> Tensor:
        return FUNCTIONS["matrix_transpose"](self)

    def permute(self, *dims: Any) -> Tensor:
        return FUNCTIONS["transpose"](self, dims[0] if len(dims) == 1 else dims)

    def transpose(self, a: Any = None, b: int | None = None, *more: int) -> Tensor:
        """Two dims are swapped, as in PyTorch, and *not* put in this order, as in NumPy.

        So `transpose(0, 1)` transposes a matrix. Any other arguments mean what they do in NumPy.
        """
        if b is not None and not more:
            return FUNCTIONS["swapaxes"](self, a, b)
        return FUNCTIONS["transpose"](self, a if b is None else (a, b, *more))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return FUNCTIONS["swapaxes"](self, axis1, axis2)

    def reshape(self, *shape: Any) -> Tensor:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> Tensor:
        return FUNCTIONS["ravel"](self)

    def flatten(self) -> Tensor:
        return FUNCTIONS["copy"](self.ravel())

    def squeeze(self, dim: Dims = None, *, axis: Dims = None) -> Tensor:
        return FUNCTIONS["squeeze"](self, _either(dim, axis))

    # Selecting

    def __getitem__(self, index: Any) -> Tensor:
        return FUNCTIONS["x[index]"](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise UsageTypeError(
            "a tensor's elements cannot be assigned to, since backward may need the old ones; "
            "make a new tensor, as in x = np.where(mask, value, x), or with np.concatenate"
        )

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def narrow(
        self,
        dim: int | None = None,
        start: int | None = None,
        length: int | None = None,
        *,
        axis: int | None = None,
    ) -> Tensor:
        """`length` elements along `dim`, from `start` on. Nothing is sent."""
        return FUNCTIONS[".narrow"](self, _either(dim, axis), start, length)

    def take(self, indices: Any, dim: int | None = None, *, axis: int | None = None) -> Tensor:
        return FUNCTIONS["take"](self, indices, _either(dim, axis))

    def repeat(self, repeats: Any, dim: int | None = None, *, axis: int | None = None) -> Tensor:
        return FUNCTIONS["repeat"](self, repeats, _either(dim, axis))

    def nonzero(self) -> tuple[Tensor, ...]:
        return FUNCTIONS["nonzero"](self)
