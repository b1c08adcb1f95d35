"""An array that is only a shape and a dtype. Each operation on it notes its cost in the ledger.

NumPy itself says what comes out. It gives a dtype if it is run on one element, and the shape of a
view if it is run on an array whose elements have no bytes.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from ref3d.arrays import Shape, wide_dtype
from ref3d.errors import UsageError
from ref3d.planner.paper.ledger import Ledger, current

_NO_BYTES = np.dtype([])


class PaperArray:
    library: ClassVar[Any]  # its `xp`, which library.py sets
    run_kernel: ClassVar[Any]  # which kernels.py sets
    __hash__ = None  # type: ignore[assignment]
    flags = None  # by having which ref3d knows an array

    _owner_in: Ledger | None = None  # where its memory is counted, if it owns any
    values: Callable[[], np.ndarray] | None = None  # plausible ones, if the host must see some

    def __init__(self, shape: Shape, dtype: Any, base: "PaperArray | None" = None) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.dtype = np.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.base = base
        if base is None:
            self.allocate()

    def allocate(self) -> None:
        ledger = current.get()
        if self._owner_in is None and not ledger.is_in_kernel:
            self._owner_in = ledger
            ledger.alive += self.nbytes
            ledger.most_alive = max(ledger.most_alive, ledger.alive)

    def __del__(self) -> None:
        if self._owner_in is not None:
            self._owner_in.alive -= self.nbytes

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on paper>"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    # It has no values

    def get(self) -> np.ndarray:
        return self.values() if self.values else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "the planner runs layers on shapes alone, and this one reads a tensor's values, as "
            "to_dense(), item() and indexing by a mask do; use np.where, or a fixed size"
        )

    __array__ = __bool__ = __float__ = __int__ = __index__ = item = tolist = _refuse

    # Views, which cost nothing

    def view_of_shape(self, shape: Shape) -> "PaperArray":
        return PaperArray(shape, self.dtype, self if self.base is None else self.base)

    def hollow(self) -> np.ndarray:
        return np.empty(self.shape, _NO_BYTES)

    def reshape(self, *shape: Any) -> "PaperArray":
        return self.view_of_shape(self.hollow().reshape(*shape).shape)

    def ravel(self) -> "PaperArray":
        return self.view_of_shape((self.size,))

    def transpose(self, *axes: Any) -> "PaperArray":
        return self.view_of_shape(self.hollow().transpose(*axes).shape)

    def swapaxes(self, first: int, second: int) -> "PaperArray":
        return self.view_of_shape(self.hollow().swapaxes(first, second).shape)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __getitem__(self, index: Any) -> "PaperArray":
        items = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(item, PaperArray | np.ndarray | list) for item in items):
            return self.view_of_shape(np.shape(self.hollow()[index]))
        picked = PaperArray(self._shape_picked_by(items), self.dtype)
        current.get().touch(2 * picked.nbytes)
        return picked

    def _shape_picked_by(self, items: tuple[Any, ...]) -> Shape:
        """Index arrays broadcast, and their dims take the place of those that they index."""
        arrays = [item for item in items if isinstance(item, PaperArray | np.ndarray | list)]
        if any(getattr(each, "dtype", None) == np.bool_ for each in arrays):
            self._refuse()
        added = np.broadcast_shapes(*map(shape_of, arrays))
        unnamed = self.ndim - sum(item is not None and item is not ... for item in items)
        spelled_out = [[slice(None)] * unnamed if item is ... else [item] for item in items]

        lengths = iter(self.shape)
        others: list[int] = []
        places = set()  # of the arrays, among the other dims
        for item in itertools.chain(*spelled_out):
            length = 1 if item is None else next(lengths)
            if item is None or isinstance(item, slice):
                others.append(len(range(length)[item or slice(None)]))
            else:
                places.add(len(others))
        at = places.pop() if len(places) == 1 else 0  # if they stand apart, they go in front
        return (*others[:at], *added, *others[at:], *lengths)

    def __setitem__(self, index: Any, value: Any) -> None:
        ledger = current.get()
        before = ledger.touched
        written = self[index].nbytes
        ledger.touched = before
        ledger.touch(written + bytes_of(value))

    # Copies and reductions

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> "PaperArray":
        return made(self.shape, dtype, self) if copy or self.dtype != dtype else self

    def copy(self, order: str = "C") -> "PaperArray":
        twin = made(self.shape, self.dtype, self)
        twin.values = self.values
        return twin

    def fill(self, value: Any) -> None:
        self[...] = value

    def reduce(
        self, name: str, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> "PaperArray":
        dims = (
            range(self.ndim)
            if axis is None
            else np.atleast_1d(axis).astype(int) % max(1, self.ndim)
        )
        lengths = [1 if dim in dims else length for dim, length in enumerate(self.shape)]
        if not keepdims:
            lengths = [length for dim, length in enumerate(lengths) if dim not in dims]
        return made(tuple(lengths), dtype or dtype_of(getattr(np, name), self), self)

    # Arithmetic. The operators are added below.

    def __matmul__(self, other: Any) -> Any:
        return NotImplemented if _is_foreign(other) else matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or any(map(_is_foreign, operands)):
            return NotImplemented
        [out] = options.get("out", [None])
        return getattr(self.library, ufunc.__name__)(*operands, out=out)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return getattr(self.library, function.__name__)(*args, **options)


def made(shape: Shape, dtype: Any, *operands: Any) -> PaperArray:
    """The result of a kernel that reads all of these."""
    result = PaperArray(shape, dtype)
    current.get().touch(result.nbytes + sum(map(bytes_of, operands)))
    return result


def elementwise(function: Any, *operands: Any, out: PaperArray | None = None) -> PaperArray:
    if out is not None:
        current.get().touch(out.nbytes + sum(map(bytes_of, operands)))
        return out
    shapes = {shape_of(each) for each in operands} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return made(shape, dtype_of(function, *operands), *operands)


def matmul(a: Any, b: Any, out: PaperArray | None = None) -> PaperArray:
    rows = a.shape[-2:-1]  # of which a vector has none
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    if out is None:
        out = PaperArray(shape, dtype_of(np.multiply, a, b))
    ledger = current.get()
    ledger.flops += 2 * math.prod(shape) * a.shape[-1]
    ledger.stream(sum(map(bytes_of, [a, b, out])))
    return out


def shape_of(x: Any) -> Shape:
    return x.shape if isinstance(x, PaperArray) else np.shape(x)


def bytes_of(x: Any) -> int:
    return x.nbytes if isinstance(x, PaperArray) else 0


def dtype_of(function: Any, *operands: Any) -> np.dtype:
    kinds: list[Any] = [getattr(each, "dtype", type(each)) for each in operands]
    return _dtype_of(function, *kinds)


@functools.cache
def _dtype_of(function: Any, *kinds: Any) -> np.dtype:
    """A kind is an array's dtype, or the type of a Python number."""
    samples = [np.ones(1, wide_dtype(k)) if isinstance(k, np.dtype) else k(1) for k in kinds]
    with np.errstate(all="ignore"):
        found = np.asarray(function(*samples)).dtype
    floats = {kind for kind in kinds if isinstance(kind, np.dtype) and wide_dtype(kind) == found}
    return floats.pop() if len(floats) == 1 else found  # 16 bits stay 16 bits


def _is_foreign(x: Any) -> bool:
    """A ParallelTensor gets to answer for itself."""
    return hasattr(x, "__array_ufunc__") and not isinstance(x, PaperArray | np.ndarray)


def _add_operator(name: str) -> None:
    function = getattr(operator, f"__{name}__")

    def apply(*operands: Any, out: PaperArray | None = None) -> Any:
        if any(map(_is_foreign, operands)):
            return NotImplemented
        return elementwise(function, *operands, out=out)

    setattr(PaperArray, f"__{name}__", apply)
    if hasattr(operator, f"__i{name}__"):
        setattr(PaperArray, f"__r{name}__", lambda a, b: apply(b, a))
        setattr(PaperArray, f"__i{name}__", lambda a, b: apply(a, b, out=a))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    _add_operator(_name)
for _name in "eq ne lt le gt ge neg pos abs invert".split():
    _add_operator(_name)
REDUCTIONS = "sum prod mean max min all any argmax argmin".split()
for _name in REDUCTIONS:
    setattr(PaperArray, _name, functools.partialmethod(PaperArray.reduce, _name))
