"""One rank's training step on one core, beside PyTorch on one thread.

    pip install ".[bench]" && python benchmarks/step.py

The two take turns, step by step, in one process, so that both meet the same allocator settings
and the same noise from the machine. They start from the same weights, and their losses must agree.
"""

import os
import time

import numpy as np
from common import MODELS, machine, spread

import ref3d
from ref3d.models import GPT
from ref3d.training import AdamW, Trainer

STEPS = {"small": 60, "medium": 10}


def race(comm, config, batch_size, steps):
    import torch
    from torch_gpt import TorchTrainer

    torch.set_num_threads(1)
    ours = Trainer(
        comm,
        lambda mesh: GPT(mesh, config).layers,
        ref3d.nn.cross_entropy,
        optimizer=AdamW(),
        clip=1,
    )
    peer = TorchTrainer(ours.dense_weights(), config)
    rng, seconds = np.random.default_rng(0), []
    for _ in range(steps + 2):
        tokens = rng.integers(0, config.vocab, (batch_size, config.seq_len + 1))
        batch = tokens[:, :-1].copy(), tokens[:, 1:].copy()
        start = time.perf_counter()
        our_loss = ours.step(*batch).loss
        middle = time.perf_counter()
        peer_loss = peer.step(*batch)
        seconds.append((middle - start, time.perf_counter() - middle))
        np.testing.assert_allclose(our_loss, peer_loss, rtol=1e-4)
    return np.array(seconds[2:]).T  # the first two steps warm up


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"{machine()}; tokens per second, as median (lowest to highest)")
    for name, (config, batch_size) in MODELS.items():
        [(ours, peer)] = ref3d.launch(
            race, 1, args=(config, batch_size, STEPS[name]), backend="shm"
        )
        tokens = batch_size * config.seq_len
        print(f"{name:7} ref3d {spread(tokens / ours)}   PyTorch {spread(tokens / peer)}", end="")
        print(f"   ratio {spread(peer / ours, '.2f')}")
