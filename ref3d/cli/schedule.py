"""Simulate a pipeline schedule, and draw it."""

import argparse

from ref3d.cli.flags import add_pipeline_flags, adder, at_least
from ref3d.cli.outputs import check_outputs
from ref3d.cli.schedule_files import read_pipeline
from ref3d.cli.terminal import console, printable, table, to_json
from ref3d.files.writing import write_whole
from ref3d.pipeline import simulate
from ref3d.pipeline.drawing import PICTURE, as_svg, as_text
from ref3d.pipeline.torch_csv import SCHEDULE_CSV, as_csv
from ref3d.training import Layout


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = adder(parser, "schedule")
    add_pipeline_flags(add)
    about = (
        "times of forward, input gradient and weight gradient in a rank's layers (default: 1 1 1)"
    )
    add("--costs", None, about, type=at_least(0, float), nargs=3, metavar=("F", "B", "W"))
    add = adder(parser, "output")
    add("--svg", None, "write the picture to a file", type=str, metavar="FILE")
    add("--csv", None, "write the schedule to a file, for PyTorch", type=str, metavar="FILE")
    add("--json", False, "print the figures for programs", action="store_true")


def main(flags: argparse.Namespace) -> int:
    check_outputs([(flags.svg, PICTURE), (flags.csv, SCHEDULE_CSV)], [flags.schedule])
    layout = Layout(**read_pipeline(flags))
    schedule, (f, b, w) = layout.make_schedule(), flags.costs or (1, 1, 1)
    timeline = simulate(schedule, f, b, w)
    title = f"{flags.schedule}: pp={layout.pp}, microbatches={schedule.microbatches}"
    title += f", chunks={schedule.stages / layout.pp:g}" * (schedule.stages != layout.pp)
    title += f", F={f:g} B={b:g} W={w:g}"
    summary = (
        f"The step takes {timeline.makespan:g}. The bubble is {timeline.bubble:.1%} of that time."
    )
    if flags.csv is not None:
        write_whole(flags.csv, as_csv(schedule), SCHEDULE_CSV)
    if flags.svg is not None:
        picture = as_svg(
            timeline.spans, timeline.makespan, timeline.peak_activations, printable(title), summary
        )
        write_whole(flags.svg, picture, PICTURE)
    if flags.json:
        idle, peaks = (
            list(map(_plain, each)) for each in (timeline.idle, timeline.peak_activations)
        )
        print(
            to_json(
                {"makespan": _plain(timeline.makespan), "idle": idle, "peak_activations": peaks}
            )
        )
        return 0
    out = console()
    out.print(title + "\n", style="bold")
    out.print(as_text(timeline.spans, timeline.makespan, out.width), soft_wrap=True)
    key = "B input gradient, W weight gradient" if schedule.splits_backward else "B backward"
    later = "; small letters are later chunks" * (schedule.stages != layout.pp)
    out.print(f"\nF forward, {key}, · idle{later}\n", style="dim")
    figures = enumerate(zip(timeline.idle, timeline.peak_activations))
    out.print(
        table(
            ["rank", "idle", "peak activations"], ((r, f"{i:g}", f"{p:g}") for r, (i, p) in figures)
        )
    )
    out.print(f"\n{summary}")
    return 0


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number
