"""A layout's pipeline in short: the layers in each stage, and the rows in each micro-batch."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ref3d.pipeline import Schedule, make_schedule
from ref3d.pipeline.assignment import layers_per_stage
from ref3d.planner.layers import Cut, Layers, Workload
from ref3d.sharding.placements import even_sizes
from ref3d.training import Layout


class Stages(NamedTuple):
    layers: list[Layers[int]]  # how many of each kind each stage has
    owners: tuple[int, ...]
    splits_backward: bool
    # The different loads that ranks have. With each go the blocks that a micro-batch must pass
    # before the last such rank can start.
    loads: dict[Layers[int], int]


def stages_of(workload: Workload, layout: Layout) -> Stages:
    return _stages(workload.config.layers, layout.schedule, layout.pp, layout.chunks)


@lru_cache(maxsize=4096)
def _stages(blocks: int, named: str | Schedule, pp: int, chunks: int | None) -> Stages:
    schedule = make_schedule(named, pp, 1, chunks) if isinstance(named, str) else named
    counts = layers_per_stage(blocks, schedule.stages, pp)
    layers = [Layers(int(s == 0), n, int(s == len(counts) - 1)) for s, n in enumerate(counts)]
    own: dict[int, list[Layers[int]]] = {}
    before: dict[int, int] = {}
    for stage, rank in enumerate(schedule.owners):
        own.setdefault(rank, []).append(layers[stage])
        before.setdefault(rank, sum(counts[:stage]))
    loads = {Layers(*map(sum, zip(*own[rank]))): before[rank] for rank in own}
    return Stages(layers, schedule.owners, schedule.splits_backward, loads)


def total(counts: Layers[int], each: Iterable[float]) -> float:
    """The sum over some layers, given the value for one of each kind."""
    embedding, block, head = each
    return counts.embedding * embedding + counts.block * block + counts.head * head


def microbatch_rows(workload: Workload, layout: Layout, dp_rank: int) -> tuple[int, ...]:
    """As `cut_inputs` cuts them: a micro-batch that is empty on every replica is left out."""
    rows = even_sizes(workload.batch_size, layout.dp)
    return even_sizes(rows[dp_rank], count_microbatches(workload, layout))


def count_microbatches(workload: Workload, layout: Layout) -> int:
    asked = layout.microbatches or layout.make_schedule().microbatches
    return min(asked, -(-workload.batch_size // layout.dp))


def cut_of(layout: Layout, rows: int, tp_rank: int = 0) -> Cut:
    return Cut(rows, layout.tp, tp_rank, layout.sequence_parallel, layout.recompute)
