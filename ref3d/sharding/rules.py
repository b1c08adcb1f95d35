"""Sharding rules: which placements an op can work on, and what its result then is.

A rule names an op's dims as einsum does. On each mesh axis, "m k, k n -> m n" allows:

    split      a            b            result
    nothing    Replicate    Replicate    Replicate
    m          Shard(0)     Replicate    Shard(0)      data parallel
    n          Replicate    Shard(1)     Shard(1)      column parallel
    k          Shard(1)     Shard(0)     Partial       row parallel: k is `summed`
    a's sum    Partial      Replicate    Partial       the op is `linear` in a
    b's sum    Replicate    Partial      Partial

`plan` picks the row that the operands reach with the least communication.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ref3d.errors import UsageError
from ref3d.sharding.geometry import Sharding, normalised
from ref3d.sharding.placements import Partial, Placement, Replicate, Shard

Labels: TypeAlias = tuple[str, ...]
UNKNOWN = -1  # the length of a result's dim that no operand has: the kernel decides it


class Rule(NamedTuple):
    """`dims` is the einsum-like text; the rest list dims, or operands, separated by spaces.

    A dim of the result may be split unless it is `whole`. A dim that the result lacks may be
    split only if the op sums over it (`summed`), or if the kernel communicates across it by
    itself (`combined`). `linear` lists the operands that may be Partial, each while the others
    are replicated; "a+b" says that a and b may be so together.
    """

    dims: str
    summed: str = ""
    combined: str = ""
    whole: str = ""
    linear: str = ""


@dataclass(frozen=True, eq=False)
class Plan:
    """The shardings that an op's operands must have, and the one that its result then has."""

    operands: tuple[Sharding | None, ...]  # None stands for an operand that is no tensor
    result: Sharding
    combined_axes: tuple[str, ...] = ()  # the axes across which the kernel communicates


def plan(
    rule: Rule,
    names: tuple[str, ...],
    operands: tuple[Sharding | None, ...],
    keep_sums: bool = True,
) -> Plan:
    """Plan an op on operands with these `names`. Without `keep_sums`, none stays Partial."""
    labels, result_labels, lengths = _label(rule, names, operands)
    axes = next(sharding.axes for sharding in operands if sharding)
    splittable = {*result_labels, *rule.summed.split(), *rule.combined.split()}
    splittable -= set(rule.whole.split())
    linear = [group.split("+") for group in rule.linear.split()] if keep_sums else []

    def placements(choice: _Choice, name: str, own: Labels) -> Placement:
        if isinstance(choice, str):
            return Shard(own.index(choice)) if choice in own else Replicate()
        return Partial() if name in choice else Replicate()

    def cost(choice: _Choice, axis: int) -> float:
        return sum(
            _cost(sharding, axis, placements(choice, name, own))
            for name, own, sharding in zip(names, labels, operands)
        )

    choices: list[_Choice] = []
    for axis in range(len(axes)):
        split_already = [
            own[p.dim]
            for own, sharding in zip(labels, operands)
            if sharding and isinstance(p := sharding.placements[axis], Shard)
        ]
        options: list[_Choice] = [[], *linear, *(d for d in split_already if d in splittable)]
        choices.append(min(options, key=lambda choice: cost(choice, axis)))

    sizes = _shard_sizes(choices, labels, operands)

    def lay_out(shape: tuple[int, ...], rough: list[Placement]) -> Sharding:
        exact = [Shard(p.dim, s) if isinstance(p, Shard) else p for p, s in zip(rough, sizes)]
        return normalised(shape, axes, tuple(exact))

    def outcome(choice: _Choice) -> Placement:
        if choice in result_labels:
            return Shard(result_labels.index(choice))
        return Replicate() if not choice or choice in rule.combined.split() else Partial()

    return Plan(
        tuple(
            sharding and lay_out(sharding.shape, [placements(c, name, own) for c in choices])
            for name, own, sharding in zip(names, labels, operands)
        ),
        lay_out(
            tuple(lengths.get(label, UNKNOWN) for label in result_labels),
            [outcome(choice) for choice in choices],
        ),
        tuple(name for (name, _), c in zip(axes, choices) if c in rule.combined.split()),
    )


# What one mesh axis does in an op: it splits the dim with this label, or it leaves these
# operands Partial (so [] replicates everything).
_Choice: TypeAlias = str | list[str]


def _cost(sharding: Sharding | None, axis: int, goal: Placement) -> float:
    """Roughly the elements that each rank sends to give an operand the placement `goal`."""
    now = sharding.placements[axis] if sharding else Replicate()
    if now == goal or (isinstance(now, Shard) and Shard(now.dim) == goal):
        return 0
    if isinstance(goal, Partial):
        return math.inf  # free now, but it would hide a sum that the caller never asked for
    if sharding is None or isinstance(now, Replicate):
        return 0.01  # slicing sends nothing
    gather = sharding.numel() + 1
    return gather * (2 if isinstance(now, Partial) else 1) / (2 if isinstance(goal, Shard) else 1)


def _shard_sizes(
    choices: list[_Choice], labels: list[Labels], operands: tuple[Sharding | None, ...]
) -> list[tuple[int, ...] | None]:
    """Each axis's shard sizes: those of the largest operand that is already cut the right way."""
    sizes: list[tuple[int, ...] | None] = []
    for axis, choice in enumerate(choices):
        splitters = tuple(other for other, same in enumerate(choices) if same == choice)
        fitting = [
            sharding
            for own, sharding in zip(labels, operands)
            if sharding and choice in own and sharding.splitters(own.index(choice)) == splitters
        ]
        sizes.append(max(fitting, key=Sharding.numel).pieces(axis) if fitting else None)
    return sizes


@lru_cache(maxsize=1024)
def parse(dims: str) -> tuple[list[list[str]], list[str]]:
    """Split a rule's text into the labels of each operand and those of the result."""
    left, arrow, right = dims.partition("->")
    operands, result = [part.split() for part in left.split(",")], right.split()
    for words in (*operands, result):
        plain = words[1:] if words[:1] == ["..."] else words
        if not arrow or len(set(plain)) < len(plain) or not all(map(str.isidentifier, plain)):
            raise UsageError(
                f"cannot read the rule {dims!r}; write it like '... m k, k n -> ... m n': "
                "distinct names separated by spaces, with any '...' first"
            )
    return operands, result


def _label(
    rule: Rule, names: tuple[str, ...], operands: tuple[Sharding | None, ...]
) -> tuple[list[Labels], Labels, dict[str, int]]:
    """Label every dim of the operands and the result, and find each label's length."""
    texts, result = parse(rule.dims)
    shapes = [sharding.shape if sharding else () for sharding in operands]

    def misfit() -> UsageError:
        return UsageError(
            f"the shapes {', '.join(f'{name}={shape}' for name, shape in zip(names, shapes))} "
            f"do not fit '{rule.dims}'; dims with one name must be equal, and '...' must broadcast"
        )

    labels: list[list[str]] = []
    lengths: dict[str, int] = {}
    for words, shape, sharding in zip(texts, shapes, operands):
        if sharding is None:
            words = []
        elif words[:1] == ["..."]:  # these dims line up from the right, as in NumPy
            words = [f".{i}" for i in range(len(shape) - len(words) + 1, 0, -1)] + words[1:]
        if len(words) != len(shape):
            raise misfit()
        for label, length in zip(words, shape):
            known, stretches = lengths.get(label, length), label.startswith(".")
            if known != length and not (stretches and 1 in (known, length)):
                raise misfit()
            lengths[label] = length if known == 1 else known
        labels.append(words)
    if result[:1] == ["..."]:
        count = sum(label.startswith(".") for label in lengths)
        result = [f".{i}" for i in range(count, 0, -1)] + result[1:]
    # A dim of length 1 that is stretched is another dim than the one that it is stretched to.
    return (
        [
            tuple(label if lengths[label] == n else f"{label} stretched" for label, n in pairs)
            for pairs in map(zip, labels, shapes)
        ],
        tuple(result),
        lengths,
    )
