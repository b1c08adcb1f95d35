"""Trees: values nested in tuples, lists and dicts, as in JAX's pytrees.

A layer takes one tree and returns one. The machinery looks only at its *leaves*, in order:

    tree      {"hidden": (x, y), "cache": None, "mask": mask}
    leaves    [x, y, mask]

A tensor by itself is a tree with one leaf, and None is a tree with none.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any


def leaves(tree: Tree) -> list[Any]:
    if tree is None:
        return []
    if isinstance(tree, tuple | list):
        return [leaf for child in tree for leaf in leaves(child)]
    if isinstance(tree, Mapping):
        return leaves(list(tree.values()))
    return [tree]


def named_leaves(tree: Tree, name: str) -> dict[str, Any]:
    """For messages: each leaf under the expression that reaches it, such as `name['mask']`."""
    if tree is None:
        return {}
    if not isinstance(tree, tuple | list | Mapping):
        return {name: tree}
    named: dict[str, Any] = {}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        named |= named_leaves(child, f"{name}[{key!r}]")
    return named


def tree_map(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """A new tree of the same structure, with `function(leaf)` in place of each leaf."""
    if tree is None:
        return None
    if isinstance(tree, tuple | list):
        return _like(tree, [tree_map(function, child) for child in tree])
    if isinstance(tree, Mapping):
        return {key: tree_map(function, child) for key, child in tree.items()}
    return function(tree)


def with_leaves(tree: Tree, new: Iterable[Any]) -> Tree:
    """The inverse of `leaves`: a tree like this one, which holds these leaves."""
    remaining = iter(new)
    return tree_map(lambda _: next(remaining), tree)


def map_arrays(function: Callable[[Any, str], Any], given: Tree, name: str) -> Tree:
    """`tree_map` for a user's data, in which a list of mere numbers is one array, and so a leaf.

    So is None. `function` also gets the expression that reaches the leaf, for its messages.
    """
    if isinstance(given, Mapping):
        return {key: map_arrays(function, given[key], f"{name}[{key!r}]") for key in given}
    if not isinstance(given, tuple | list) or (isinstance(given, list) and _only_numbers(given)):
        return function(given, name)
    children = [map_arrays(function, child, f"{name}[{i}]") for i, child in enumerate(given)]
    return _like(given, children)


def _only_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_only_numbers, value))
    return isinstance(value, int | float | np.generic)


def _like(sequence: Any, children: list[Tree]) -> Tree:
    if hasattr(sequence, "_make"):  # a named tuple
        return sequence._make(children)
    return children if isinstance(sequence, list) else tuple(children)
