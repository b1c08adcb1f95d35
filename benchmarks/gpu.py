"""A training step on one GPU, beside eager PyTorch's with its fused attention and fused AdamW.

PyTorch runs twice. Under autocast it has float32 master weights, as ref3d has. With the model
itself in 16 bits it is faster and smaller, but an update that is too small for 16 bits is lost.
All start from the same weights and get the same batches, and their losses must agree.
"""

import gc
import time
from dataclasses import replace

import numpy as np
from common import batches, header, launch, make_trainer, row

from ref3d.models import GPTConfig
from ref3d.training import Layout

GPT2 = GPTConfig(vocab=50257, layers=12, heads=12, width=768, seq_len=1024, dtype="bfloat16")
LLAMA_1B = GPTConfig(
    family="llama",
    vocab=128256,
    layers=16,
    heads=32,
    kv_heads=8,
    width=2048,
    hidden=8192,
    seq_len=2048,
    dtype="bfloat16",
)
SMOLLM2 = replace(LLAMA_1B, vocab=49152, layers=30, heads=9, kv_heads=3, width=576, hidden=1536)
# Each with its batch size.
MODELS = {
    "GPT-2 124M": (GPT2, 8),
    "GPT-2 124M, dropout 0.1": (replace(GPT2, dropout=0.1), 8),
    "GPT-2 124M, float16": (replace(GPT2, dtype="float16"), 8),
    "GPT-2 124M, float32": (replace(GPT2, dtype="float32"), 8),
    "GPT-2 124M, 50,304 ids": (replace(GPT2, vocab=50304), 8),
    "SmolLM2-135M": (replace(SMOLLM2, seq_len=1024), 8),
    "Llama 3.2 1B": (LLAMA_1B, 4),
}
WARM_UP = 3
STEPS = 12


def timed(step, data):
    """The mean milliseconds of a step, and the first losses. Each step reads its loss."""
    import torch

    losses = [step(*batch) for batch in data[:WARM_UP]]
    torch.cuda.synchronize()  # which waits for the whole GPU, so for CuPy's work too
    began = time.perf_counter()
    for batch in data[WARM_UP:]:
        step(*batch)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / STEPS, losses


def ours(comm, config, data):
    trainer = make_trainer(comm, config, Layout())
    weights = trainer.dense_weights()
    pool = comm.xp.get_default_memory_pool()
    pool.free_all_blocks()  # of drawing the weights
    milliseconds, losses = timed(lambda *batch: trainer.step(*batch).loss, data)
    return weights, (milliseconds, pool.total_bytes(), losses)


def peer(config, weights, data, autocast):
    import torch
    from torch_gpt import Alone

    dtype = getattr(torch, config.dtype)
    with torch.device("cuda"):
        trainer = Alone(config, weights, "cuda")
    if not autocast:
        trainer.model.to(dtype)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    def step(*batch):
        with torch.autocast("cuda", dtype, enabled=autocast):
            return trainer.step(*batch)

    milliseconds, losses = timed(step, data)
    return milliseconds, torch.cuda.max_memory_reserved(), losses


def race(comm, names):
    import torch

    columns = (
        "ref3d, ms",
        "GB",
        "Autocast, ms",
        "GB",
        "Time ratio",
        "16-bit model, ms",
        "GB",
        "Time ratio",
    )
    header(f"One {torch.cuda.get_device_name()}, PyTorch {torch.__version__}", "Model", *columns)
    for name in names:
        config, batch_size = MODELS[name]
        data = batches(config, batch_size, WARM_UP + STEPS)
        weights, (our_time, our_bytes, our_losses) = ours(comm, config, data)
        cells = [f"{our_time:.1f}", f"{our_bytes / 1e9:.1f}"]
        # AdamW's epsilon is 0 in float16, so PyTorch cannot train a model that is all in that.
        for autocast in {"bfloat16": [True, False], "float16": [True], "float32": [False]}[
            config.dtype
        ]:
            gc.collect()
            comm.xp.get_default_memory_pool().free_all_blocks()
            milliseconds, held, losses = peer(config, weights, data, autocast)
            # A 16-bit model's loss is itself rounded to 8 bits.
            np.testing.assert_allclose(our_losses, losses, rtol=2e-3 if autocast else 1e-2)
            cells += f"{milliseconds:.1f}", f"{held / 1e9:.1f}", f"{our_time / milliseconds:.2f}"
        row(name, *cells)
        gc.collect()
        torch.cuda.empty_cache()


def run(names=tuple(MODELS)):
    launch(race, 1, names, device="cuda")
