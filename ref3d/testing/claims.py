"""A `local_map` says how its outputs lie, and ref3d takes its word. Here that word is checked.

A wrong claim is best caught where it is made. Later ops would slice or sum the copies that differ,
and then the report could only say that some result is wrong.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ref3d.arrays import to_host, widen
from ref3d.sharding.drawing import format_ranks
from ref3d.sharding.geometry import Sharding, all_coords, format_slices
from ref3d.tensor import ParallelTensor
from ref3d.tensor.local_map import on_output
from ref3d.testing.compare import DifferenceError, Tolerance, distance, epsilon, largest

# One rank's parts, by the output's name, the ranks that made it together, and a count of calls.
Claims: TypeAlias = dict[tuple[str, tuple[int, ...], int], tuple[Sharding, np.ndarray]]


@contextlib.contextmanager
def collecting_claims() -> Iterator[Claims]:
    """Keep a copy of each output that is said to be replicated along some axis."""
    claims: Claims = {}
    calls: Counter[str] = Counter()

    def keep(name: str, y: ParallelTensor) -> None:
        calls[name] += 1
        if axes := y.sharding.copied_along():
            copies = y.mesh.group(*axes).members
            claims[name, copies, calls[name]] = y.sharding, to_host(y.local).copy()

    token = on_output.set(keep)
    try:
        yield claims
    finally:
        on_output.reset(token)


def false_claim(by_rank: Sequence[Claims]) -> DifferenceError | None:
    """The first output whose copies differ in the upper half of their digits.

    Copies may differ by rounding, if the ranks add the same terms in different orders. Whether
    that is within the tolerance shows in the results.
    """
    for rank, claims in enumerate(by_rank):
        for key, (sharding, first) in claims.items():
            name, copies, _ = key
            if rank != copies[0]:
                continue
            rtol = math.sqrt(epsilon(first.dtype))
            tolerance = Tolerance(rtol, rtol * largest(first))
            others = {other: widen(by_rank[other][key][1]) for other in copies[1:]}
            differing = [
                r for r, own in others.items() if tolerance.misses(own, widen(first)).any()
            ]
            if differing:
                return _report(name, sharding, rank, differing, first, others[differing[0]])
    return None


def _report(
    name: str,
    sharding: Sharding,
    rank: int,
    differing: list[int],
    first: np.ndarray,
    other: np.ndarray,
) -> DifferenceError:
    coords = all_coords(sharding.axes)
    along = [
        axis
        for index, (axis, _) in enumerate(sharding.axes)
        if any(coords[each][index] != coords[rank][index] for each in differing)
    ]
    at = np.unravel_index(np.nan_to_num(distance(first, other), nan=np.inf).argmax(), first.shape)
    slices = sharding.slices(coords[rank])
    place = [piece.start + int(index) for piece, index in zip(slices, at)]
    return DifferenceError(
        f"{name} is said to be replicated, but on {format_ranks(differing)} it differs from "
        f"rank {rank}'s, in the slice {format_slices(slices)}\n"
        f"  layout   {sharding}\n"
        f"  worst    at {place}: {first[at].item()} on rank {rank} and {other[at].item()} on "
        f"rank {differing[0]}\n"
        f"  pattern  replicas disagree along {' and '.join(along)}. A collective is missing, or "
        "the local_map's `output` should say Partial() or Shard(dim) there",
        name,
        "replicas",
        [rank, *differing],
        slices,
    )
