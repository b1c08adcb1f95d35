"""Read a rule's text, such as "... m k, k n -> ... m n", and give every dim its label."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ref3d.arrays import Shape
from ref3d.errors import UsageError

Labels: TypeAlias = tuple[str, ...]


class Labelling(NamedTuple):
    operands: list[Labels]
    result: Labels
    lengths: dict[str, int]  # of each label that an operand has


@lru_cache(maxsize=1024)
def parse(dims: str) -> tuple[list[list[str]], list[str]]:
    """Split a rule's text into the words of each operand and those of the result."""
    left, arrow, right = dims.partition("->")
    operands = [part.split() for part in left.split(",")]
    result = right.split()
    for words in (*operands, result):
        named = words[1:] if words[:1] == ["..."] else words
        if not arrow or len(set(named)) < len(named) or not all(map(str.isidentifier, named)):
            raise UsageError(
                f"cannot read the rule {dims!r}; write it like '... m k, k n -> ... m n': "
                "distinct names separated by spaces, with any '...' first"
            )
    return operands, result


def label_dims(dims: str, names: tuple[str, ...], shapes: list[Shape | None]) -> Labelling:
    """`names` and `shapes` are the operands'. One that is a plain number has no shape."""
    operand_words, result_words = parse(dims)
    listing = ", ".join(f"{name}={shape or ()}" for name, shape in zip(names, shapes))
    misfit = UsageError(
        f"the shapes {listing} do not fit '{dims}'; "
        "dims with one name must be equal, and '...' must broadcast"
    )

    operands = []
    lengths: dict[str, int] = {}
    for words, shape in zip(operand_words, shapes):
        labels = () if shape is None else _spell_out(words, len(shape) - len(words) + 1)
        if len(labels) != len(shape or ()):
            raise misfit
        for label, length in zip(labels, shape or ()):
            known = lengths.get(label, length)
            broadcasts = label.startswith(".") and 1 in (known, length)
            if known != length and not broadcasts:
                raise misfit
            lengths[label] = length if known == 1 else known
        operands.append(labels)

    # A dim of length 1 that is stretched cannot be split like the dim that it is stretched to.
    for index, shape in enumerate(shapes):
        operands[index] = tuple(
            label if lengths[label] == length else f"{label} stretched"
            for label, length in zip(operands[index], shape or ())
        )
    unnamed = sum(label.startswith(".") for label in lengths)
    return Labelling(operands, _spell_out(result_words, unnamed), lengths)


def _spell_out(words: list[str], unnamed: int) -> Labels:
    """Write "..." as ".3 .2 .1", so that these dims line up from the right, as in NumPy."""
    if words[:1] != ["..."]:
        return tuple(words)
    return (*(f".{place}" for place in range(unnamed, 0, -1)), *words[1:])
