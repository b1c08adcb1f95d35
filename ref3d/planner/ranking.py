"""`plan`: the ranked layouts, and one sentence on what limits the best."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ref3d import limits
from ref3d.errors import UsageError, UsageTypeError, check_choice, whole_number
from ref3d.models import GPTConfig
from ref3d.pipeline.assignment import layers_per_stage
from ref3d.planner import search
from ref3d.planner.hardware import DATA_SHEETS, Hardware, from_data_sheet, from_file
from ref3d.planner.layers import Workload
from ref3d.planner.local import measure
from ref3d.planner.search import AXES, CHOICES, Estimate
from ref3d.planner.timing import Clock, step_flops
from ref3d.sharding.drawing import format_size
from ref3d.training import Layout

MINOR = 0.1  # a share of the step that is too small to be called its limit


@dataclass(frozen=True)
class Ranking:
    """`rows` has the layouts that fit, the fastest first; or else the one that comes nearest."""

    rows: list[Estimate]
    verdict: str
    parameters: int
    hardware: Hardware
    fewest_gpus: int | None = None  # if nothing fits, and some number would do


def plan(
    config: GPTConfig,
    *,
    gpus: int,
    batch_size: int,
    hardware: str | os.PathLike[str] | Hardware = "a100",
    seq_len: int | None = None,
    top: int = 10,
    **fixed: Any,
) -> Ranking:
    """Rank the layouts for training this model with AdamW on `gpus` ranks.

    `hardware` is "a100", "h100", "local", a TOML file or a `Hardware`. Fields of `Layout` that
    are given, such as `tp=8`, stay fixed, and the rest are searched.
    """
    if not isinstance(config, GPTConfig):
        raise UsageTypeError(f"plan takes a GPTConfig, such as load_config(name), not {config!r}")
    seq_len = config.seq_len if seq_len is None else seq_len
    if whole_number("gpus", gpus, 1) > limits.CLUSTER_RANKS:
        raise UsageError(f"cannot plan for {gpus:,} GPUs; use {limits.CLUSTER_RANKS:,} or fewer")
    for name, size in {"batch_size": batch_size, "seq_len": seq_len, "top": top}.items():
        limits.check_size(name, size)
    config.check_seq_len(seq_len)
    fixed = _check_fixed(fixed, config, gpus)
    if config.experts is not None:
        raise UsageError(
            "the planner has no model of experts, and would count this one as dense; "
            "`ref3d train` shows each rank's share of the weights before it starts"
        )
    cluster = _cluster(hardware, config.dtype, gpus)
    # The two 16-bit floats take the same room, and bfloat16 is slow to load.
    config = replace(config, dtype=config.dtype.replace("bfloat", "float"))
    workload = Workload(config, batch_size, seq_len, cluster.device)
    meshes = search.meshes(workload, gpus, fixed)
    candidates = [layout for mesh in meshes for layout in search.layouts(workload, mesh, fixed)]
    if not candidates:
        raise UsageError(
            f"with these layout flags, {gpus} GPUs make more stages than the {config.layers} "
            "layers, or too long a schedule; fix fewer flags, or change --gpus"
        )

    clock = Clock(workload, cluster)
    if rows := search.fastest(clock, candidates, "microbatches" not in fixed, top):
        return Ranking(rows, _what_limits(rows[0], clock), workload.parameters, cluster)
    candidates = search.with_whole_batches(workload, candidates, fixed)
    nearest = search.estimate(clock, search.smallest(workload, candidates))
    fewest, advice = None, "More ranks would share the same memory; use a smaller model or batch."
    if hardware != "local":
        fewest, advice = _what_would_do(clock, gpus, fixed)
    needs, has = nearest.memory.total + nearest.buffer_bytes, cluster.memory
    verdict = (
        f"Nothing fits: the fullest rank needs {format_size(needs)} at best, which is "
        f"{format_size(needs - has)} more than its {format_size(has)}. {advice}"
    )
    return Ranking([nearest], verdict, workload.parameters, cluster, fewest)


def _check_fixed(given: Mapping[str, Any], config: GPTConfig, gpus: int) -> dict[str, Any]:
    fixed = {name: value for name, value in given.items() if value is not None}
    for name in fixed:
        check_choice("layout field to fix", name, (*CHOICES, "gradient_dtype"))
    some: dict[str, Any] = {"schedule": "interleaved" if "chunks" in fixed else "1f1b"}
    layout = Layout(**some | fixed)
    if not isinstance(layout.schedule, str):  # one's own schedule settles these
        fixed |= {"schedule": layout.schedule, "pp": layout.pp}
        fixed["microbatches"] = layout.schedule.microbatches
    layers_per_stage(config.layers, layout.shortened().make_schedule().stages, layout.pp)
    axes = {axis: fixed[axis] for axis in AXES if axis in fixed}
    if gpus % (ranks := math.prod(axes.values())) or (len(axes) == 3 and ranks != gpus):
        named = " × ".join(f"{axis}={size}" for axis, size in axes.items())
        raise UsageError(
            f"cannot arrange {gpus} GPUs with {named}; tp × pp × dp must equal --gpus, "
            f"so use {'' if len(axes) == 3 else 'a multiple of '}{ranks} GPUs, or change those"
        )
    return fixed


def _cluster(hardware: Any, dtype: str, gpus: int) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str | os.PathLike):
        raise UsageTypeError(f"hardware is a name, a TOML file or a Hardware, not {hardware!r}")
    if hardware == "local":
        return measure(gpus, dtype)
    name = str(hardware).lower()
    return from_data_sheet(name, dtype) if name in DATA_SHEETS else from_file(hardware)


def _what_limits(best: Estimate, clock: Clock) -> str:
    layout, hardware = best.layout, clock.hardware
    flops = [step_flops(clock.workload, kind) for kind in ("none", layout.recompute)]
    computing = 1 - best.bubble - sum(best.communication_share.values())
    losses = {
        "the pipeline's bubble": best.bubble,
        "recomputation": computing * (1 - flops[0] / flops[1]),
    }
    groups = {"tp": layout.tp, "pp": layout.tp * layout.pp, "dp": layout.world_size}
    for axis, share in best.communication_share.items():
        crosses = hardware._spans_nodes(groups[axis], layout.world_size)
        losses[f"communication on {axis}{', between nodes' * crosses}"] = share
    what, idle = max(losses, key=losses.__getitem__), _idle_ranks(layout, clock.workload)
    if idle:
        return f"The best layout is limited by {idle}; use fewer GPUs, or give them more work."
    if losses[what] < MINOR:
        return f"The best layout is limited by arithmetic, which takes {computing:.0%} of the step."
    return f"The best layout is limited by {what}: it takes {losses[what]:.0%} of the step."


def _idle_ranks(layout: Layout, workload: Workload) -> str | None:
    config, rows = workload.config, workload.batch_size
    if layout.dp > rows:
        return f"its batch: {layout.dp} replicas have only {rows} sequences to share"
    if layout.tp > (heads := config.kv_heads or config.heads):
        return f"its heads: {layout.tp} tensor ranks have only {heads} key-value heads to share"
    return None


def _what_would_do(clock: Clock, gpus: int, fixed: dict[str, Any]) -> tuple[int | None, str]:
    workload, capacity = clock.workload, clock.hardware.memory
    batch = f"a batch of {workload.batch_size:,}"
    if fewest := search.fewest_gpus(workload, capacity, fixed):
        return fewest, f"The fewest GPUs that would do for {batch} is {fewest:,}."
    if fixed and (fewest := search.fewest_gpus(workload, capacity, {})):
        advice = "Fix fewer layout flags" + " and add GPUs" * (fewest > gpus)
        return fewest, f"{advice}: the fewest that would then do for {batch} is {fewest:,} GPUs."
    return None, "No number of GPUs would do; use a smaller model or --seq-len."
