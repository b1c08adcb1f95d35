"""Train a GPT on text, over tensor, pipeline and data parallelism."""

import argparse
import contextlib
import contextvars
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ref3d.cli import summary
from ref3d.cli.flags import add_run_flags, adder, at_least, read_run
from ref3d.cli.terminal import console, printable, to_json, writer
from ref3d.comm.communicator import Communicator
from ref3d.models import GPT
from ref3d.training.batches import cut_inputs
from ref3d.training.run import Run, progress, train
from ref3d.training.text import read_corpus


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, steps=200, dtype="float32")
    add = adder(parser, "output")
    add("--metrics", None, "write each step's figures as JSON Lines", type=str, metavar="FILE")
    add("--eval-every", 500, "steps between validations; the last step always has one")
    add("--sample", 160, "bytes of text to generate at the end", type=at_least(0))
    add("--show-plan", False, "list each layer's placements and collectives", action="store_true")


def run(flags: argparse.Namespace) -> int:
    job = read_run(flags)
    model = job.check()
    corpus = read_corpus(flags.files, job.config.seq_len, flags.encoding)
    out = console(stderr=flags.json)

    with writer(flags.metrics if flags.speaks else None, [*flags.files, flags.schedule]) as write:
        summary.show_layout(out, job, corpus, model)
        if flags.show_plan:
            out.print(job.launch(_plan, job)[0] + "\n", soft_wrap=True)
        with _following(job, write) as last:
            reports = job.launch(
                train, job, corpus, flags.eval_every, flags.sample, trace=flags.trace
            )

    stats, sample = [each.stats for each in reports], reports[0].sample.decode(errors="replace")
    speed = job.steps * job.batch_size * job.config.seq_len / stats[0].seconds
    if not last:  # under mpiexec, only rank 0's process has followed the run
        return 0
    if flags.json:
        figures = {name: last[name] for name in ("step", "loss", "val_loss")}
        ranks_json = list(map(summary.rank_figures, stats))
        print(
            to_json(figures | {"tokens_per_second": speed, "sample": sample, "ranks": ranks_json})
        )
        return 0
    out.print(
        f"After {job.steps} steps: loss {last['loss']:.4f}, "
        f"validation loss {last['val_loss']:.4f}, {speed:,.0f} tokens/s\n",
        style="bold",
    )
    if sample:
        out.print("Sample", style="bold")
        out.print(printable(sample) + "\n", soft_wrap=True)
    summary.show_stats(out, stats, job.steps)
    return 0


def _plan(comm: Communicator, job: Run) -> str:
    mesh = job.layout.make_mesh(comm)
    ids = np.zeros((job.batch_size, job.config.seq_len), np.int32)
    first = cut_inputs(ids, mesh, job.layout, job.seed)[0].inputs
    return GPT(mesh, job.config).plan(first) if mesh.coords["pp"] == 0 else ""


@contextlib.contextmanager
def _following(job: Run, write: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Show and write the steps as rank 0 reports them. The dict holds the latest."""
    screen, last = console(stderr=True), dict[str, Any]()
    recent: deque[float] = deque(maxlen=20)
    figures = TextColumn("{task.description}", markup=False)
    columns = BarColumn(24), MofNCompleteColumn(), figures, TimeRemainingColumn()
    bar = Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal)
    task = bar.add_task("starting the ranks", total=job.steps)

    class Follower(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # On `threads` this runs inside rank 0, where our output would get that rank's label.
            contextvars.Context().run(self.show, vars(record)["metrics"])

        def show(self, metrics: dict[str, Any]) -> None:
            write(to_json(metrics) + "\n")
            last.update(metrics)
            recent.append(metrics["seconds"])
            speed = job.batch_size * job.config.seq_len * len(recent) / sum(recent)
            step, text = metrics["step"], f"loss {metrics['loss']:.4f}  {speed:,.0f} tokens/s"
            text += f"  validation {metrics['val_loss']:.4f}" if "val_loss" in metrics else ""
            bar.update(task, completed=step, description=text)
            if bar.disable and (step % max(1, job.steps // 10) == 0 or "val_loss" in metrics):
                screen.print(f"step {step}/{job.steps}  {text}")

    follower = Follower()
    progress.setLevel(logging.INFO)
    progress.propagate = False
    progress.addHandler(follower)
    try:
        with contextlib.nullcontext() if bar.disable else bar:
            yield last
    finally:
        progress.removeHandler(follower)
