"""Find the fastest layouts that fit, among tens of thousands.

Simulating one takes up to a second. So all wait in a queue, in the order of a lower bound on their
time, and only the first is looked at more closely. It goes back in with a better figure:

    a series, of one layout with ever larger micro-batches  ->  each member's bound  ->  its time

When a simulated time comes out first, nothing that is left can beat it.
"""

import contextlib
import gc
import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ref3d.pipeline import Schedule
from ref3d.pipeline.schedules import MAX_SIZE, SCHEDULES
from ref3d.planner.bounds import average_state, least_memory
from ref3d.planner.counts import Counts, buffer_bytes, gradient_itemsize, state_bytes
from ref3d.planner.layers import Workload
from ref3d.planner.timing import Clock, Timing, step_flops
from ref3d.training import Layout
from ref3d.training.layout import RECOMPUTE, ZERO_STAGES
from ref3d.training.memory import Memory

AXES = ("tp", "pp", "dp")
CHOICES = (*AXES, "microbatches", "schedule", "chunks", "zero", "sequence_parallel", "recompute")
# The schedules that are tried unless one is asked for, the plainest first. DualPipeV is not among
# them: its gain is to hide messages behind compute, and the clock overlaps nothing.
SEARCHED = ("1f1b", "gpipe", "interleaved", "round-robin", "zb-h1", "zb-v")
CHUNKS = (2, 4)
SLACK = 1.01  # a layout that could be faster by less than this is not worth simulating


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One layout's figures. Memory is the fullest rank's, and traffic the busiest stage's."""

    layout: Layout
    fits: bool
    memory: Memory
    buffer_bytes: int  # must fit beside `memory`
    memory_saving: float  # one device's memory, for the same micro-batch, over this rank's
    bytes_sent: dict[str, int]  # in a step, on each mesh axis
    step_seconds: float
    tflops_per_gpu: float
    bubble: float  # as a share of the step
    communication_share: dict[str, float]  # of the step, on each mesh axis

    @property
    def flags(self) -> str:
        """The layout, for `ref3d train`. FILE stands for a schedule of one's own."""
        layout, words = self.layout, [f"--{axis} {getattr(self.layout, axis)}" for axis in AXES]
        name = layout.schedule if isinstance(layout.schedule, str) else "FILE"
        words += [f"--microbatches {layout.microbatches}", f"--schedule {name}"]
        if name in SCHEDULES and SCHEDULES[name][1] != 1:
            words.append(f"--chunks {layout.chunks}")
        words += [f"--zero {layout.zero}", f"--recompute {layout.recompute}"]
        if layout.gradient_dtype:
            words.append(f"--gradient-dtype {layout.gradient_dtype}")
        return " ".join(words + ["--sequence-parallel"] * layout.sequence_parallel)


def estimate(clock: Clock, layout: Layout, timing: Timing | None = None) -> Estimate:
    workload, counts = clock.workload, Counts(clock.workload, layout)
    seconds, busy = timing or clock.simulate(layout)
    memory, sent = counts.fullest, list(map(counts.bytes_sent, counts.fullest_ranks))
    rows = -(-workload.batch_size // (layout.dp * layout.asked_microbatches))
    alone = least_memory(replace(workload, batch_size=rows), Layout(microbatches=1))
    return Estimate(
        layout=layout,
        fits=counts.needed() <= clock.hardware.memory,
        memory=memory,
        buffer_bytes=buffer_bytes(workload, layout),
        memory_saving=alone / memory.total,
        bytes_sent={axis: max(each[axis] for each in sent) for axis in AXES},
        step_seconds=seconds,
        tflops_per_gpu=step_flops(workload, layout.recompute) / layout.world_size / seconds / 1e12,
        bubble=max(0, 1 - sum(busy) / seconds),
        communication_share={axis: getattr(busy, axis) / seconds for axis in AXES},
    )


def meshes(workload: Workload, gpus: int, fixed: Mapping[str, Any]) -> list[dict[str, int]]:
    """The ways to arrange `gpus`. Those that leave ranks idle count only if there are no others."""
    small = [n for n in range(1, math.isqrt(gpus) + 1) if gpus % n == 0]
    divisors = sorted({*small, *(gpus // n for n in small)})
    found = [
        {"tp": tp, "pp": pp, "dp": gpus // tp // pp}
        for pp in divisors
        for tp in divisors
        if gpus % (tp * pp) == 0 and pp * _fewest_chunks(fixed) <= workload.config.layers
    ]
    found = [mesh for mesh in found if all(fixed.get(a, mesh[a]) == mesh[a] for a in AXES)]
    most = limits(workload)
    return [m for m in found if all(m[a] <= most[a] or a in fixed for a in AXES)] or found


def limits(workload: Workload) -> dict[str, int]:
    """The most ranks that each axis has work for."""
    return {"tp": workload.config.heads, "pp": workload.config.layers, "dp": workload.batch_size}


def _fewest_chunks(fixed: Mapping[str, Any]) -> int:
    return fixed.get("chunks") or SCHEDULES.get(fixed.get("schedule", ""), (None, 1))[1] or 1


def layouts(workload: Workload, mesh: dict[str, int], fixed: Mapping[str, Any]) -> Iterator[Layout]:
    """The layouts on this mesh that agree with `fixed`, the plainest first.

    They have the smallest micro-batches, and so need the least memory. `enlarged` gives the rest.
    """
    tp, pp, dp = mesh.values()
    options: dict[str, Any] = {
        "recompute": RECOMPUTE,
        "zero": ZERO_STAGES if dp > 1 else [0],
        "sequence_parallel": [False, True] if tp > 1 else [False],
    }
    options = {name: [fixed[name]] if name in fixed else own for name, own in options.items()}
    for schedule, chunks in _pipelines(workload, pp, fixed):
        most = min(-(-workload.batch_size // dp), MAX_SIZE // (pp * (chunks or 1)))
        pipeline: Any = {"schedule": schedule, "chunks": chunks, "microbatches": most, **fixed}
        if pp * pipeline["microbatches"] * (chunks or 1) <= MAX_SIZE:
            for values in itertools.product(*options.values()):
                yield Layout(**pipeline | mesh | dict(zip(options, values)))


def enlarged(layout: Layout) -> Iterator[Layout]:
    """This layout, and then with micro-batches twice as large each time."""
    yield layout
    while (count := layout.microbatches or 1) > 1:
        yield (layout := replace(layout, microbatches=-(-count // 2)))


def with_whole_batches(
    workload: Workload, leanest: list[Layout], fixed: Mapping[str, Any]
) -> list[Layout]:
    """With one micro-batch, 16-bit gradients need no sum in float32. That may need less still."""
    if "microbatches" in fixed or "gradient_dtype" in fixed:
        return leanest
    widened = [each for each in leanest if gradient_itemsize(workload, each) > workload.itemsize]
    return leanest + [replace(each, microbatches=1) for each in widened]


def _pipelines(workload: Workload, pp: int, fixed: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if isinstance(fixed.get("schedule"), Schedule):
        return [(fixed["schedule"], fixed.get("chunks"))]
    names = [fixed["schedule"]] if "schedule" in fixed else SEARCHED
    found = []
    for name in names:
        asked = [fixed["chunks"]] if "chunks" in fixed else None
        for chunks in [only] if (only := SCHEDULES[name][1]) else asked or CHUNKS:
            if fixed.get("chunks", chunks) == chunks and pp * chunks <= workload.config.layers:
                found.append((name, chunks))
    return found[:1] if pp == 1 else found  # one rank has no bubble to shrink


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A search makes millions of tuples. Scanning them for cycles would add half to its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def fastest(clock: Clock, leanest: list[Layout], enlarge: bool, top: int) -> list[Estimate]:
    """The best layout of each mesh; or, with only one mesh, for each value of the next choice."""
    workload, capacity = clock.workload, clock.hardware.memory
    kinds = [AXES, ("zero",), ("schedule", "chunks"), ("recompute",)]
    getters = (attrgetter(*names) for names in kinds)
    row_of = next((get for get in getters if len(set(map(get, leanest))) > 1), attrgetter(*CHOICES))

    # An entry is a time, a number that puts the plainest first, a layout, and what the time is.
    queue: list[tuple[float, tuple[int, int], Layout, Timing | str]] = [
        (clock.at_least(first, enlarge), (number, 0), first, "series")
        for number, first in enumerate(leanest)
        if average_state(workload, first) <= capacity
    ]
    heapq.heapify(queue)
    rows: dict[Any, Estimate] = {}
    while queue and len(rows) < top:
        _, place, layout, known = heapq.heappop(queue)
        if row_of(layout) in rows:
            continue
        if isinstance(known, Timing):
            if (row := estimate(clock, layout, known)).fits:
                rows[row_of(layout)] = row
        elif known == "series":
            for size, each in enumerate(enlarged(layout) if enlarge else [layout]):
                if least_memory(workload, each) <= capacity:
                    heapq.heappush(queue, (clock.at_least(each), (place[0], -size), each, "bound"))
        elif Counts(workload, layout).nearly_needed() <= capacity:
            timing = clock.simulate(layout)
            heapq.heappush(queue, (timing.seconds / SLACK, place, layout, timing))
    return sorted(rows.values(), key=lambda row: row.step_seconds)


def smallest(workload: Workload, candidates: list[Layout]) -> Layout:
    """The layout that needs the least memory."""
    bounds = sorted((least_memory(workload, each), index) for index, each in enumerate(candidates))
    best, least = candidates[0], math.inf
    for bound, index in bounds:
        if bound * SLACK >= least:
            break
        if (need := Counts(workload, candidates[index]).nearly_needed()) < least:
            best, least = candidates[index], need
    return best


def fewest_gpus(workload: Workload, capacity: float, fixed: Mapping[str, Any]) -> int | None:
    """The fewest on which a layout fits. For given tp and pp, more replicas never need more."""
    lean = {"recompute": "full", "sequence_parallel": True, **fixed}
    lean |= {} if "chunks" in fixed else {"schedule": fixed.get("schedule", "1f1b")}
    tps, pps, dps = (
        range(fixed.get(axis, 1), fixed.get(axis, most) + 1)
        for axis, most in limits(workload).items()
    )

    def promising(tp: int, pp: int, dp: int) -> list[Layout]:
        leanest = list(layouts(workload, {"tp": tp, "pp": pp, "dp": dp}, lean))
        leanest = with_whole_batches(workload, leanest, fixed)
        return [layout for layout in leanest if least_memory(workload, layout) <= capacity]

    # An entry has the fewest GPUs that its tp and pp may still do with: at first, for the state.
    floor = workload.parameters * sum(state_bytes(workload.config.dtype, 2, 0, 1)) / capacity
    queue = [
        (tp * pp * max(dps[0], math.ceil(floor / (tp * pp))), tp, pp)
        for pp in pps
        if promising(tps[-1], pp, dps[-1])
        for tp in tps
    ]
    heapq.heapify(queue)
    while queue:
        gpus, tp, pp = heapq.heappop(queue)
        rest = range(gpus // (tp * pp), dps.stop)
        if not rest or not promising(tp, pp, rest[-1]):
            continue
        counts = (Counts(workload, each) for each in promising(tp, pp, rest[0]))
        if any(each.nearly_needed() <= capacity and each.needed() <= capacity for each in counts):
            return gpus
        step = bisect_left(rest, True, 1, key=lambda dp: bool(promising(tp, pp, dp)))
        heapq.heappush(queue, (gpus + step * tp * pp, tp, pp))
    return None
