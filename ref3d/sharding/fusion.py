"""Which moves of several tensors can travel in one message.

A message costs a fixed time however small it is, and most of a model's tensors are small. So
tensors that need the same collective on the same axis are laid end to end, and sent as one:

    bias  Partial -> Replicate  ┐
    gain  Partial -> Replicate  ├─  one all_reduce
    W     Partial -> Replicate  ┘

This changes no result. tensor/fused.py sends the messages, and the planner counts their bytes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ref3d.sharding.geometry import Sharding
from ref3d.sharding.moves import Move, real_moves


class Journey(NamedTuple):
    """One tensor that is to be redistributed."""

    source: Sharding
    target: Sharding
    dtype: np.dtype


class Message(NamedTuple):
    kind: str
    axis_name: str
    dtype: np.dtype
    # Whether other groups of ranks take this same sum, each for its own copy of the tensors, and
    # could add its terms in another order.
    is_repeated_sum: bool
    moves: dict[int, Move]  # by the number of their journey


@lru_cache(maxsize=4096)
def rounds(journeys: tuple[Journey, ...]) -> list[list[Message]]:
    """Round n has the n-th move of each tensor. A round's messages can travel at the same time."""
    found: list[dict[tuple[str, str, np.dtype, bool], dict[int, Move]]] = []
    for number, journey in enumerate(journeys):
        for turn, move in enumerate(real_moves(journey.source, journey.target)):
            if turn == len(found):
                found.append({})
            is_sum = move.kind in ("all_reduce", "reduce_scatter")
            has_orders = move.before.axes[move.axis][1] > 2  # two terms add up in one way only
            is_repeated_sum = is_sum and has_orders and bool(move.before.copied_along())
            alike = move.kind, move.axis_name, journey.dtype, is_repeated_sum
            found[turn].setdefault(alike, {})[number] = move
    return [[Message(*alike, moves) for alike, moves in each.items()] for each in found]
