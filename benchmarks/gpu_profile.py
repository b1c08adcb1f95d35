"""Where the GPU's time goes in a step of GPT-2 124M. PyTorch's profiler sees CuPy's kernels too."""

import re
from collections import Counter

from common import batches, header, launch, make_trainer, row
from gpu import MODELS, STEPS, WARM_UP, timed

from ref3d.training import Layout

# A kernel belongs to the first kind whose pattern is in its name.
KINDS = {
    "Attention": "cudnn|softmax|move_heads",
    "Matmuls": "nvjet|gemm|cutlass|splitK",
    "The loss": "row_maxima|shifted_exponentials|cross_entropy",
    "The gradient's norm, and AdamW": "sum_of_squares|adamw",
    "GELU and LayerNorm": "gelu|norm_",
    "Biases and residuals": "^add$|cupy_add|column_sums",
    "The rest": "",
}


def profile_a_step(comm):
    import torch
    from torch.profiler import ProfilerActivity, profile

    config, batch_size = MODELS["GPT-2 124M"]
    data = batches(config, batch_size, WARM_UP + STEPS)
    trainer = make_trainer(comm, config, Layout())
    milliseconds, _ = timed(lambda *batch: trainer.step(*batch).loss, data)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for batch in data:
            trainer.step(*batch)
        torch.cuda.synchronize()

    busy, launches = Counter(), Counter()
    for event in profiler.key_averages():
        if event.device_time_total:
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
            busy[kind] += event.device_time_total / 1000 / len(data)
            launches[kind] += event.count / len(data)
    header(f"One {torch.cuda.get_device_name()}", "Kernels", "ms", "Launches")
    for kind, own in busy.most_common():
        row(kind, f"{own:.1f}", f"{launches[kind]:.0f}")
    row("None: the GPU waits for Python", f"{milliseconds - busy.total():.1f}", "")
    row("The step", f"{milliseconds:.1f}", f"{launches.total():.0f}")


def run():
    launch(profile_a_step, 1, device="cuda")
