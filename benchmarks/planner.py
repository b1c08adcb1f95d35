"""The planner's step times on this machine beside real ones, and how long a large search takes.

Measuring the machine and running the layout take turns, so that both meet the same noise.
"""

from functools import partial

from common import MODELS, header, row, seconds_of, verdict
from training import median_step

import ref3d
from ref3d.models import GPTConfig
from ref3d.planner import plan

ROUNDS = 9
PLAIN = {"zero": 0, "recompute": "none", "sequence_parallel": False, "microbatches": 1}
LAYOUTS = {
    "One rank, which has both cores": (1, {}),
    "dp=2": (2, {"dp": 2}),
    "tp=2": (2, {"tp": 2}),
    "pp=2, 8 micro-batches": (2, {"pp": 2, "microbatches": 8}),
    "dp=2, ZeRO 3, full recomputation": (2, {"dp": 2, "zero": 3, "recompute": "full"}),
}
LLAMA_405B = GPTConfig(
    family="llama",
    vocab=128256,
    layers=126,
    heads=128,
    kv_heads=8,
    width=16384,
    hidden=53248,
    seq_len=131072,
    tied=False,
    dtype="bfloat16",
)


def run():
    config, batch_size = MODELS["medium"]
    header("The planner, on the medium model", "Layout", "Predicted over measured", "Within 20%")
    for name, (ranks, fields) in LAYOUTS.items():
        ratios, fixed = [], PLAIN | fields | {"schedule": "1f1b"}
        for _ in range(ROUNDS):
            [best] = plan(config, gpus=ranks, batch_size=batch_size, hardware="local", **fixed).rows
            real = ref3d.launch(median_step, ranks, args=(config, batch_size, best.layout))[0]
            ratios.append(best.step_seconds / real)
        shown, met = verdict(ratios, 0.8, 1.2)
        row(name, shown, met.split()[-1])

    header("Searching the layouts of Llama 3 405B on 16,384 H100s", "Sequence", "Seconds")
    for seq_len in 8192, 131072:
        sizes = {"gpus": 16384, "batch_size": 2**24 // seq_len, "seq_len": seq_len}
        row(
            f"{seq_len:,}", f"{seconds_of(partial(plan, LLAMA_405B, hardware='h100', **sizes)):.1f}"
        )
