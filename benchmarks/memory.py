"""The fullest rank's peak memory, as the kernel measures it, beside what the formulas predict.

    python benchmarks/memory.py

Measured is the growth of the process's peak resident set (Linux's VmHWM) from before the model is
built until after two steps. It owes nothing to ref3d's counters, and it includes what the formulas
leave out: one layer's temporary arrays, and the pages of the inboxes that were used.
"""

from pathlib import Path

import numpy as np
from common import machine

import ref3d
from ref3d.models import GPT, GPTConfig
from ref3d.training import Layout, Trainer

WIDE = GPTConfig(layers=16, heads=8, width=640, seq_len=8), 4
LONG = GPTConfig(layers=16, heads=8, width=128, seq_len=512), 8
CASES = {
    "Mostly model state": (
        WIDE,
        [Layout(tp=2), Layout(tp=4), Layout(pp=2), Layout(pp=4)]
        + [Layout(dp=4, zero=zero) for zero in range(4)],
    ),
    "Mostly activations": (
        LONG,
        [
            Layout(tp=4),
            Layout(tp=4, sequence_parallel=True),
            Layout(pp=4, microbatches=8, schedule="gpipe"),
            Layout(pp=4, microbatches=8),
            Layout(recompute="selective"),
            Layout(recompute="full"),
        ],
    ),
}


def peak_resident():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def measure(comm, config, rows, layout):
    before = peak_resident()
    trainer = Trainer(comm, lambda m: GPT(m, config).layers, ref3d.nn.cross_entropy, layout=layout)
    tokens = np.random.default_rng(0).integers(0, config.vocab, (rows, config.seq_len))
    for _ in range(2):
        trainer.step(tokens, tokens)
    return peak_resident() - before


def predict(config, rows, layout):
    """The formulas of docs/training.md, in float32 with AdamW, for the blocks of the first rank."""
    h, s, t, n = config.width, config.seq_len, layout.tp, layout.dp
    layers = config.layers / layout.pp
    state = [16, 8 + 8 / n, 4 + 12 / n, 16 / n][layout.zero] * 12 * h * h * layers / t

    m = layout.make_schedule().microbatches
    tokens = rows * s / n * (1 if layout.schedule == "gpipe" else min(layout.pp, m) / m)
    scores = config.heads * (s + min(s, 64)) / 2 * (layout.recompute != "selective")
    unsharded = 2 if layout.sequence_parallel else 4
    layer = (unsharded + (16 - unsharded) / t) * h + scores / t
    kept = layers * h + layer if layout.recompute == "full" else layers * layer
    return state + 4 * tokens * kept


if __name__ == "__main__":
    print(machine())
    for title, ((config, rows), layouts) in CASES.items():
        print(f"\n{title}: width {config.width}, {rows} sequences of {config.seq_len}")
        print(f"{'':54}{'predicted':>16}{'measured':>18}")
        dense = None
        for layout in [Layout(), *layouts]:
            args = config, rows, layout
            peak = max(ref3d.launch(measure, layout.world_size, args=args, backend="shm"))
            figures = np.array([predict(*args), peak])
            dense = figures if dense is None else dense
            cells = (
                f"{size / 1e6:7,.0f} MB {share:5.2f}×"
                for size, share in zip(figures, figures / dense)
            )
            print(f"{layout!s:52}", *cells)
