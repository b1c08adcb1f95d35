"""The fullest rank's peak activation memory for one long sequence, with and without `cp`.

Measured is the most that a step allocates beyond what the rank held before it, by `tracemalloc`,
to which NumPy reports its arrays. So it counts temporaries and arriving messages too, and owes
nothing to ref3d's counters. Beside it stands what those counters say is kept for backward.
"""

import tracemalloc

from common import batches, header, make_trainer, one_thread, row, verdict

import ref3d
from ref3d.models import GPTConfig
from ref3d.training import Layout

CONFIG = GPTConfig(layers=4, heads=4, width=128, seq_len=4096)
CP = 4
TARGET = 0.35


def peaks(layout):
    """In bytes: what is measured, and what is counted."""

    def rank(comm):
        trainer = make_trainer(comm, CONFIG, layout)
        first, second = batches(CONFIG, 1, 2)
        trainer.step(*first)  # which makes the optimizer's state
        tracemalloc.start()
        trainer.step(*second)
        _, measured = tracemalloc.get_traced_memory()
        return measured, trainer.stats().memory.activations

    with one_thread():
        ranks = ref3d.launch(rank, layout.world_size, backend="shm", device="cpu")
    return [max(each) for each in zip(*ranks)]


def run():
    title = f"Peak activations of a rank, for {CONFIG.seq_len:,} tokens, in MB"
    header(title, "Recompute", "cp", "Kept for backward", "Measured", "Ratio", "Target")
    for recompute in "none", "selective", "full":
        alone, kept = peaks(Layout(recompute=recompute))
        row(recompute, 1, f"{kept / 1e6:,.1f}", f"{alone / 1e6:,.1f}", "", "")
        for method in "ring", "ulysses":
            measured, kept = peaks(Layout(cp=CP, cp_method=method, recompute=recompute))
            ratio = measured / alone
            met = verdict([ratio], at_most=TARGET)[1]
            megabytes = f"{kept / 1e6:,.1f}", f"{measured / 1e6:,.1f}"
            row(recompute, f"{CP}, {method}", *megabytes, f"{ratio:.2f}", met)
