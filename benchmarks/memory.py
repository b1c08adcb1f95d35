"""The fullest rank's peak memory, as Linux measures it: beside PyTorch's, and beside the plan.

Measured is the growth of a process's peak resident set from before the model is built until after
three steps. It owes nothing to ref3d's counters, and leaves out what importing the library took.
"""

import multiprocessing
import tempfile

from common import MODELS, batches, header, make_trainer, one_thread, peak_resident, row, verdict
from training import PEER_NAMES, layouts

import ref3d
from ref3d.models import GPTConfig
from ref3d.planner.layers import Profiler
from ref3d.planner.memory import least_needed
from ref3d.planner.ranking import workload_of
from ref3d.training import Layout

WIDE = GPTConfig(layers=16, heads=8, width=640, seq_len=8), 4
LONG = GPTConfig(layers=16, heads=8, width=128, seq_len=512), 8
PLANNED = [
    (WIDE, [Layout(), Layout(tp=4), Layout(pp=4), *(Layout(dp=4, zero=z) for z in range(4))]),
    (
        LONG,
        [
            Layout(),
            Layout(tp=4),
            Layout(tp=4, sequence_parallel=True),
            Layout(pp=4, microbatches=8, schedule="gpipe"),
            Layout(pp=4, microbatches=8),
            Layout(recompute="selective"),
            Layout(recompute="full"),
        ],
    ),
]


def growth(make, config, batch_size, steps=3):
    data, before = batches(config, batch_size, steps), peak_resident()
    trainer = make()
    for batch in data:
        trainer.step(*batch)
    return peak_resident() - before


def ours(config, batch_size, layout):
    def rank(comm):
        return growth(lambda: make_trainer(comm, config, layout), config, batch_size)

    with one_thread():
        return max(ref3d.launch(rank, layout.world_size, backend="shm", device="cpu"))


def peer_rank(rank, name, layout, store):
    import torch._dynamo  # noqa: F401 (the optimizer would import it, and be charged for that)
    import torch_gpt

    torch_gpt.join(rank, layout.world_size, store)
    config, batch_size = MODELS["medium"]
    options = {"weights": None, "microbatches": layout.microbatches}
    return growth(lambda: torch_gpt.PEERS[name](config, **options), config, batch_size)


def peer(name, layout):
    """In processes of its own, with the allocator as it comes."""
    ranks = range(layout.world_size)
    with (
        tempfile.TemporaryDirectory() as folder,
        one_thread(),
        multiprocessing.get_context("spawn").Pool(len(ranks)) as pool,
    ):
        return max(pool.starmap(peer_rank, [(r, name, layout, f"{folder}/store") for r in ranks]))


def megabytes(*counts):
    return (f"{count / 1e6:,.0f}" for count in counts)


def run():
    header("Peak memory, medium, in MB", "Layout", "ref3d", "PyTorch", "Ratio", "Target")
    for name, layout in layouts("medium").items():
        own, other = ours(*MODELS["medium"], layout), peer(name, layout)
        met = verdict([own / other], at_most=1)[1]
        row(f"{name}; {PEER_NAMES[name]}", *megabytes(own, other), f"{own / other:.2f}", met)
    for (config, batch_size), cases in PLANNED:
        title = f"Width {config.width}, {batch_size} × {config.seq_len} tokens, in MB"
        header(title, "Layout", "Planned", "Measured")
        for layout in cases:
            profiler = Profiler(workload_of(config, batch_size, None).on("cpu", "plain"))
            planned = least_needed(profiler, layout)
            row(f"`{layout}`", *megabytes(planned, ours(config, batch_size, layout)))
