"""Which tensors NumPy would keep in one piece of memory.

`row = x[0]` is a view in NumPy, so `row += 1` changes x. Tensors cannot share memory like that: the
row may live on another rank. So each view remembers how it came from its base, in a tree:

    x <── index 0 ── row
    └──── order (1, 0) ── x.T <── index 2 ── column

A write (ops/assigning.py) asks this tree which other tensors it would change in NumPy. The tree
keeps no tensor alive, and one that is gone needs no change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import numpy as np

Tensor = TypeVar("Tensor")  # it is ParallelTensor, which cannot be imported from here


class View:
    """One tensor's place in its tree: it is `base[index]`, or `base.transpose(order)`.

    With neither, its elements cannot be traced back. A reshape is of that kind, since whether it
    copies in NumPy depends on the strides that the array happens to have.
    """

    __slots__ = ("base", "family", "index", "order", "shape", "tensor")

    def __init__(self, tensor: Any, base: "View | None", index: Any = None, order: Any = None):
        self.base = base
        self.index = index
        self.order = order
        self.shape = tensor.sharding.shape
        # The tensors of the whole tree, each of which takes itself out when it is freed.
        self.family: dict[int, Callable[[], Any]] = {} if base is None else base.family
        key = id(tensor)
        self.tensor: Callable[[], Any] = ref(tensor, partial(self.family.pop, key))
        self.family[key] = self.tensor

    @property
    def is_traceable(self) -> bool:
        return self.index is not None or self.order is not None

    def of(self, base: Any) -> Any:
        """The same view of another array or tensor."""
        return base.transpose(self.order) if self.index is None else base[self.index]

    def lineage(self) -> list["View"]:
        """From the tree's root down to this one."""
        return [self] if self.base is None else [*self.base.lineage(), self]


def as_view(y: Tensor, base: Any, index: Any = None, order: Any = None) -> Tensor:
    """Note that in NumPy, `y` would be a view of `base`."""
    if y is not base and not base.is_scalar:
        view: Any = y
        view._view = View(view, view_of(base), index, order)
        view._is_array = True
        view.why_read_only = base.why_read_only
    return y


def view_of(x: Any) -> View:
    if x._view is None or x._view.tensor() is not x:  # `copy.copy` has copied the attribute
        x._view = View(x, None)
    return x._view


def sharing_elements(x: Any, index: Any = None) -> list[Any]:
    """The other live tensors that may have an element of `x`, or of `x[index]`."""
    own = view_of(x)
    others = [each() for each in list(own.family.values())]
    return [
        other
        for other in others
        if other is not None and other is not x and _may_overlap(own, index, view_of(other))
    ]


def _may_overlap(first: View, index: Any, second: View) -> bool:
    """NumPy is asked, about views of an array that is never touched and so takes no memory."""
    ways = first.lineage(), second.lineage()
    shared = sum(a is b for a, b in zip(*ways))
    if not shared:
        return False
    blank = np.empty(ways[0][shared - 1].shape, np.uint8)
    written = [(view.index, view.order) for view in ways[0][shared:]] + [(index, None)]
    other = [(view.index, view.order) for view in ways[1][shared:]]
    return bool(np.shares_memory(_at_most(blank, written), _at_most(blank, other)))


def _at_most(array: np.ndarray, steps: list[tuple[Any, Any]]) -> np.ndarray:
    """The view that these steps lead to, as far as they can be followed."""
    for index, order in steps:
        if order is not None:
            array = array.transpose(order)
        elif index is not None and not any(hasattr(item, "shape") for item in index):
            array = array[index if ... in index else (*index, ...)]  # `...` keeps 0 dims an array
        else:
            break
    return array
