"""Rank the layouts for training a model on a cluster, and say whether it fits."""

import argparse
import math
import shlex
from dataclasses import asdict, replace
from typing import Any

from rich.console import Console

from ref3d.cli.flags import (
    SHAPE,
    add_layout_flags,
    add_model_flags,
    adder,
    adopt,
    taken,
)
from ref3d.cli.schedule_files import read_pipeline
from ref3d.cli.summary import FEW_ROWS, describe_model
from ref3d.cli.terminal import console, table, to_json
from ref3d.errors import UsageError
from ref3d.inference import load_config
from ref3d.models import GPTConfig
from ref3d.planner import plan
from ref3d.planner.ranking import Ranking
from ref3d.planner.search import AXES, CHOICES, Estimate
from ref3d.sharding.drawing import format_size

LONGEST_SEQUENCE = 4096  # by default, whatever a model's context


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = adder(parser, "cluster")
    add("--gpus", None, "ranks in all (default: --tp × --pp × --dp)")
    about = "a100, h100, local (this machine, measured now) or a TOML file"
    add("--hardware", "a100", about, type=str, metavar="NAME")
    add = adder(parser, "model")
    about = "a config.json, a Hub name, a model's folder or a checkpoint. "
    about += f"--seq-len is then its context, up to {LONGEST_SEQUENCE}"
    add_model_flags(
        add, about, dtype=None, default_dtype="bfloat16; float32 for local", vocab=GPTConfig.vocab
    )
    add("--batch-size", None, "sequences per step (default: one for each GPU, and at least 16)")
    add_layout_flags(
        adder(parser, "layout: what is given stays fixed, and the rest is searched", False)
    )
    add = adder(parser, "output")
    add("--top", 10, "rows at most")
    add("--json", False, "print the rows for programs", action="store_true")


def main(flags: argparse.Namespace) -> int:
    flags.dtype = flags.dtype or ("float32" if flags.hardware == "local" else "bfloat16")
    config, fixed = _config(flags), _fixed(flags)
    if flags.gpus is None and not fixed.keys() & AXES:
        raise UsageError("plan needs the size of the cluster; add --gpus N")
    gpus = flags.gpus or math.prod(fixed.get(axis, 1) for axis in AXES)
    flags.batch_size = flags.batch_size or max(16, gpus)
    ranking = plan(
        config, gpus=gpus, **taken(flags, "batch_size", "hardware", "seq_len", "top"), **fixed
    )
    best = ranking.rows[0].layout
    if flags.batch_size < best.dp * (best.microbatches or 1) and "microbatches" in fixed:
        console(stderr=True).print(FEW_ROWS)
    if flags.json:
        print(to_json([_figures(row, ranking, flags) for row in ranking.rows]))
        console(stderr=True).print(ranking.verdict, soft_wrap=True)
        return 0
    out, hardware = console(), ranking.hardware
    out.print(
        f"Model    {describe_model(config, ranking.parameters)}\n"
        f"Batch    {flags.batch_size:,} × {flags.seq_len:,} tokens, with AdamW\n"
        f"Cluster  {gpus:,} × {flags.hardware}, {hardware.gpus_per_node} to a node, each with "
        f"{format_size(hardware.memory)} and {hardware.flops / 1e12:.3g} TFLOP/s\n",
        soft_wrap=True,
    )
    _show(out, ranking.rows, flags)
    out.print(ranking.verdict, style="bold", soft_wrap=True)
    return 0


def _config(flags: argparse.Namespace) -> GPTConfig:
    if flags.model is None:
        return GPTConfig(**taken(flags, *SHAPE, "vocab", "seq_len", "dropout", "dtype"))
    config = load_config(flags.model)
    adopt(flags, {name: getattr(config, name) for name in (*SHAPE, "vocab")}, flags.model)
    if "seq_len" not in flags.given:
        flags.seq_len = min(config.seq_len, LONGEST_SEQUENCE)
    return replace(config, **taken(flags, "dropout", "dtype"))


def _fixed(flags: argparse.Namespace) -> dict[str, Any]:
    given = taken(flags, *CHOICES, "gradient_dtype")
    fixed = {name: value for name, value in given.items() if value is not None}
    if "schedule" in fixed and not isinstance((own := read_pipeline(flags))["schedule"], str):
        fixed |= {"schedule": own["schedule"], "pp": own["pp"]}
        fixed.setdefault("microbatches", own["schedule"].microbatches)
    # A whole layout means what it does to `train`, where a switch that is left out is off.
    mesh_is_given = len(fixed.keys() & AXES) >= 2 or flags.gpus is None
    pipeline_is_given = "schedule" in fixed or fixed.get("pp", 1 if flags.gpus is None else 0) == 1
    if (
        mesh_is_given
        and pipeline_is_given
        and fixed.keys() >= {"microbatches", "zero", "recompute"}
    ):
        fixed.setdefault("sequence_parallel", False)
    return fixed


def _show(out: Console, rows: list[Estimate], flags: argparse.Namespace) -> None:
    for title, figures in {
        "A step, and the bytes that a rank sends in it": _time_cells,
        "Memory on the fullest rank, and the saving over one device": _memory_cells,
    }.items():
        cells = [{"": number, **figures(row)} for number, row in enumerate(rows, 1)]
        out.print(title, style="bold")
        out.print(table(list(cells[0]), [list(each.values()) for each in cells]))
        out.print()
    out.print("Flags", style="bold")
    for number, row in enumerate(rows, 1):
        out.print(f"{number:{len(str(len(rows)))}}  {_flags_of(row, flags)}", soft_wrap=True)
    out.print()


def _flags_of(row: Estimate, flags: argparse.Namespace) -> str:
    return row.flags.replace("FILE", shlex.quote(flags.schedule or ""))


def _time_cells(row: Estimate) -> dict[str, Any]:
    seconds = format(row.step_seconds, "#.4g" if row.step_seconds < 999 else ",.0f")
    return {
        **taken(row.layout, *AXES),
        "seconds": seconds,
        "TFLOP/s": f"{row.tflops_per_gpu:.3g}",
        "bubble": f"{row.bubble:.1%}",
        "comm.": f"{sum(row.communication_share.values()):.1%}",
        **{f"on {axis}": format_size(count) for axis, count in row.bytes_sent.items()},
    }


def _memory_cells(row: Estimate) -> dict[str, Any]:
    sizes = dict(zip(("weights", "grads", "optimizer", "activations"), asdict(row.memory).values()))
    sizes |= {"total": row.memory.total, "+ buffers": row.buffer_bytes}
    verdict = {"saving": f"{row.memory_saving:,.1f}×", "fits": "yes" if row.fits else "no"}
    return {name: format_size(count) for name, count in sizes.items()} | verdict


def _figures(row: Estimate, ranking: Ranking, flags: argparse.Namespace) -> dict[str, Any]:
    layout = {name: getattr(row.layout, name) for name in CHOICES}
    return {
        **layout,
        "schedule": flags.schedule or row.layout.schedule,
        "parameters": ranking.parameters,
        **{f"{name}_bytes": count for name, count in asdict(row.memory).items()},
        "model_state_bytes": row.memory.model_state,
        "memory_bytes": row.memory.total,
        **taken(row, "buffer_bytes", "memory_saving", "fits", "bytes_sent", "step_seconds"),
        **taken(row, "tflops_per_gpu", "bubble", "communication_share"),
        "flags": _flags_of(row, flags),
        "fewest_gpus": ranking.fewest_gpus,
    }
