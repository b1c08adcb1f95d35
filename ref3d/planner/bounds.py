"""Quick lower bounds on a layout's memory, so that a search need not count most layouts."""

from collections.abc import Iterable
from functools import lru_cache

from ref3d.pipeline.schedules import SCHEDULES, actions_of, breadth_first, check_schedule
from ref3d.planner.counts import buffer_bytes, gradient_itemsize, least_state, state_bytes
from ref3d.planner.layers import Workload, layer_costs
from ref3d.planner.stages import count_microbatches, cut_of, stages_of, total
from ref3d.training import Layout


def average_state(workload: Workload, layout: Layout) -> float:
    """The quickest lower bound on the fullest rank's memory, for any number of micro-batches."""
    gradient = min(workload.itemsize, gradient_itemsize(workload, layout))
    each = state_bytes(workload.config.dtype, gradient, layout.zero, layout.dp)
    return sum(each) * workload.parameters / (layout.tp * layout.pp)


def least_memory(workload: Workload, layout: Layout) -> float:
    """A closer one, with activations and buffers."""
    stages, microbatches = stages_of(workload, layout), count_microbatches(workload, layout)
    rows = -(-workload.batch_size // layout.dp) // microbatches
    embedding, block, head = layer_costs(workload, cut_of(layout, rows))
    most = 0.0
    for load in stages.loads:
        kept = total(load, (embedding.kept, block.kept, head.kept))
        kept += 0 if load.head else block.recomputed
        if (load.embedding or load.head) and isinstance(layout.schedule, str):
            rank, blocks = 0 if load.embedding else layout.pp - 1, stages.layers[-1].block
            for f, b in _in_flight(layout.schedule, layout.pp, layout.chunks, microbatches, rank):
                kept = max(kept, blocks * (f * block.kept + b * block.postponed))
        most = max(most, least_state(workload, layout, load) + kept)
    return most + buffer_bytes(workload, layout)


def _in_flight(
    name: str, pp: int, chunks: int | None, microbatches: int, rank: int
) -> Iterable[tuple[int, int]]:
    """The forwards that wait for their B, and for their W, at a rank's worst moments."""
    if SCHEDULES[name][0] is breadth_first:
        return [(microbatches * (chunks or 1), 0)]
    return _worst_moments(name, pp, chunks, min(microbatches, 2 * pp), rank)


@lru_cache(maxsize=16384)
def _worst_moments(
    name: str, pp: int, chunks: int | None, microbatches: int, rank: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    actions = actions_of(rank, name, pp, microbatches, check_schedule(name, pp, 1, chunks))
    splits, before_b, before_w, moments = actions[-1].kind == "W", 0, 0, set()
    for kind, _, _ in actions:
        before_b += (kind == "F") - (kind == "B")
        before_w += (kind == "B" and splits) - (kind == "W")
        moments.add((before_b, before_w))
    return max(moments), max(moments, key=lambda waiting: (sum(waiting), waiting[1]))
