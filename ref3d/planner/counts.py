"""The memory that a rank will hold, and the bytes that it will send in a step.

Weights and buckets are the trainer's own, laid out on paper. Activations follow the rank's real
list of actions.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby, pairwise

import numpy as np

from ref3d.arrays import Shape, as_dtype, is_half, wide_dtype
from ref3d.models import GPT
from ref3d.nn import Parameter
from ref3d.pipeline import Action, Schedule
from ref3d.pipeline.schedules import actions_of, check_schedule
from ref3d.planner.layers import Cost, Layers, Workload, layer_costs, shards, together
from ref3d.planner.stages import count_microbatches, cut_of, microbatch_rows, stages_of, total
from ref3d.planner.traffic import bytes_for_weights
from ref3d.sharding.geometry import Coords
from ref3d.tensor import Mesh
from ref3d.training import AdamW, Layout
from ref3d.training.memory import Memory, model_state
from ref3d.training.model import Model
from ref3d.training.slots import Slots, slots_of


class Counts:
    """For any rank of one layout. A rank is given by its coordinates: (dp, pp, tp)."""

    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.workload, self.layout, self.stages = workload, layout, stages_of(workload, layout)
        # The ranks that may hold or send the most. The longer shards come first on dp and tp, and
        # in a run of like stages, memory rises or falls from one end to the other.
        runs = [list(run) for _, run in groupby(range(layout.pp), self._own_stages)]
        self.fullest_ranks = [(0, rank, 0) for run in runs for rank in {run[0], run[-1]}]

    def _own_stages(self, rank: int) -> list[Layers[int]]:
        return [own for own, owner in zip(self.stages.layers, self.stages.owners) if owner == rank]

    @cached_property
    def model(self) -> Model:
        config = self.workload.config
        return Model.on_paper(lambda mesh: GPT(mesh, config).layers, self.layout.shortened())

    @cached_property
    def fullest(self) -> Memory:
        return max(map(self.memory, self.fullest_ranks), key=lambda memory: memory.total)

    def needed(self) -> int:
        return self.fullest.total + buffer_bytes(self.workload, self.layout)

    def nearly_needed(self) -> float:
        """The same but for uneven shards, and much quicker: the model is not laid out."""

        def need(at: Coords) -> float:
            load = Layers(*map(sum, zip(*self._own_stages(at[1]))))
            return least_state(self.workload, self.layout, load) + self._peak_activations(at)

        return max(map(need, self.fullest_ranks)) + buffer_bytes(self.workload, self.layout)

    def memory(self, at: Coords) -> Memory:
        return replace(
            model_state(self.model, at, self._slots), activations=self._peak_activations(at)
        )

    @cached_property
    def _slots(self) -> dict[Parameter, Slots]:
        return {each: _adamw_slots(each.shape, each.dtype) for each in self.model.weights.values()}

    def _costs(self, at: Coords, rows: int) -> Layers[Cost]:
        return layer_costs(self.workload, cut_of(self.layout, rows, at[2]))

    def _peak_activations(self, at: Coords) -> int:
        rows, held, peak = microbatch_rows(self.workload, self.layout, at[0]), 0, 0
        changes: dict[tuple[str, int, int], tuple[int, int]] = {}
        for kind, microbatch, stage in own_actions(self.layout, at[1], len(rows)):
            if (key := (kind, rows[microbatch], stage)) not in changes:
                costs, splits = self._costs(at, rows[microbatch]), self.stages.splits_backward
                changes[key] = _change(kind, self.stages.layers[stage], costs, splits)
            rise, change = changes[key]
            peak, held = max(peak, held + rise), held + change
        return peak

    def bytes_sent(self, at: Coords) -> dict[str, int]:
        """On each mesh axis."""
        sent = self._gradient_bytes(at)
        workload, owners = self.workload, self.stages.owners
        own = self._own_stages(at[1])
        borders = sum(a != b and at[1] in (a, b) for a, b in pairwise(owners))
        for rows, times in Counter(microbatch_rows(workload, self.layout, at[0])).items():
            each = [together(*cost.work).sent for cost in self._costs(at, rows)]
            sent["tp"] += times * sum(int(total(layers, each)) for layers in own)
            tokens = cut_of(self.layout, rows, at[2]).own_tokens(workload.seq_len)
            sent["pp"] += times * borders * tokens * workload.config.width * workload.itemsize
        return sent

    def _gradient_bytes(self, at: Coords) -> dict[str, int]:
        return bytes_for_weights(self.model, at, count_microbatches(self.workload, self.layout))


def own_actions(layout: Layout, rank: int, microbatches: int) -> Sequence[Action]:
    """A pipeline rank's actions on the first `microbatches`."""
    if isinstance(layout.schedule, Schedule):
        return [a for a in layout.schedule.actions[rank] if a.microbatch < microbatches]
    chunks = check_schedule(layout.schedule, layout.pp, 1, layout.chunks)
    asked = layout.asked_microbatches
    actions = actions_of(rank, layout.schedule, layout.pp, asked, chunks)
    return [a for a in actions if a.microbatch < microbatches] if microbatches < asked else actions


def _change(kind: str, layers: Layers[int], costs: Layers[Cost], splits: bool) -> tuple[int, int]:
    """How far an action raises the bytes that are held, at most and in the end."""
    if kind == "F":
        kept = int(total(layers, (cost.kept for cost in costs)))
        return kept, kept
    if kind == "W":
        return 0, -int(total(layers, (cost.postponed for cost in costs)))
    rise = held = 0
    for count, cost in reversed(list(zip(layers, costs))):
        for _ in range(count):
            rise = max(rise, held + cost.recomputed)
            held += cost.postponed * splits - cost.kept
            rise = max(rise, held)
    return rise, held


def buffer_bytes(workload: Workload, layout: Layout) -> int:
    """ZeRO 2 holds one layer's whole gradients for a moment, and ZeRO 3 its whole weights too."""
    if layout.dp == 1 or layout.zero < 2:
        return 0
    largest = max(shards(workload.config, layout.tp, 0).sizes)
    weights = workload.itemsize if layout.zero == 3 else 0
    return largest * (gradient_itemsize(workload, layout) + weights)


def gradient_itemsize(workload: Workload, layout: Layout) -> int:
    return layout.dtype_of_gradient(workload.dtype).itemsize


def least_state(workload: Workload, layout: Layout, load: Layers[int]) -> float:
    gradient = gradient_itemsize(workload, layout)
    each = sum(state_bytes(workload.config.dtype, gradient, layout.zero, layout.dp))
    return each * held_parameters(workload, layout.tp, load)


@lru_cache(maxsize=16384)
def held_parameters(workload: Workload, tp: int, load: Layers[int]) -> float:
    own, config = shards(workload.config, tp, 0), workload.config
    twice = config.tied * load.embedding * load.head * own.vocab * config.width
    return total(load, own.sizes) - twice


@lru_cache(maxsize=1024)
def _adamw_slots(shape: Shape, dtype: np.dtype) -> Slots:
    """AdamW asks nothing else about a weight, and a search meets the same few again and again."""
    return slots_of(Parameter.full(shape, 0, Mesh(), dtype=dtype), "", AdamW())


@lru_cache(maxsize=1024)
def state_bytes(dtype: str, gradient: int, zero: int, dp: int) -> tuple[float, float, float]:
    """For each parameter: of weights, of gradients of this size, and of optimizer state."""
    stored = as_dtype(dtype)
    state = (len(_adamw_slots((), stored)) + is_half(stored)) * wide_dtype(stored).itemsize
    share = [1 / dp if zero >= stage else 1 for stage in (3, 2, 1)]
    return stored.itemsize * share[0], gradient * share[1], state * share[2]
