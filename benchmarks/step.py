"""One rank's training step beside PyTorch's: on one core and one thread, or on one GPU.

    pip install ".[bench]" && python benchmarks/step.py [--device cuda]

The two take turns, step by step, in one process, so that both meet the same allocator settings
and the same noise from the machine. They start from the same weights, and their losses must agree.
"""

import argparse
import os
import time

import numpy as np
from common import MODELS, machine, spread

import ref3d
from ref3d.models import GPT
from ref3d.training import AdamW, Trainer

STEPS = {"small": 60, "medium": 10}


def race(comm, config, batch_size, steps, device):
    import torch
    from torch_gpt import TorchTrainer

    def now():
        if device == "cuda":
            torch.cuda.synchronize()  # the whole GPU, so CuPy's work too
        return time.perf_counter()

    torch.set_num_threads(1)
    ours = Trainer(
        comm,
        lambda mesh: GPT(mesh, config).layers,
        ref3d.nn.cross_entropy,
        optimizer=AdamW(),
        clip=1,
    )
    peer = TorchTrainer(ours.dense_weights(), config, device)
    rng, seconds = np.random.default_rng(0), []
    for _ in range(steps + 2):
        tokens = rng.integers(0, config.vocab, (batch_size, config.seq_len + 1))
        batch = tokens[:, :-1].copy(), tokens[:, 1:].copy()
        start = now()
        our_loss = ours.step(*batch).loss
        middle = now()
        peer_loss = peer.step(*batch)
        seconds.append((middle - start, now() - middle))
        np.testing.assert_allclose(our_loss, peer_loss, rtol=1e-4)
    return np.array(seconds[2:]).T  # the first two steps warm up


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"{machine()}, on {device}; tokens per second, as median (lowest to highest)")
    for name, (config, batch_size) in MODELS.items():
        args = config, batch_size, STEPS[name], device
        [(ours, peer)] = ref3d.launch(race, 1, args=args, backend="shm", device=device)
        tokens = batch_size * config.seq_len
        print(f"{name:7} ref3d {spread(tokens / ours)}   PyTorch {spread(tokens / peer)}", end="")
        print(f"   ratio {spread(peer / ours, '.2f')}")
