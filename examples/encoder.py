"""An encoder on padded sequences: a dict batch, a mask that crosses stages, and `count=`.

    python examples/encoder.py

The task is to say, for each token, whether it is the largest of its sequence. Padding has random
ids, so a model that could not tell it from real tokens would often be misled.
"""

import numpy as np

import ref3d
from ref3d import nn
from ref3d.testing import assert_trains_like_dense
from ref3d.training import AdamW, Layout, Trainer, WarmupCosine

LAYOUT = Layout(tp=2, pp=2, dp=2, microbatches=2)
VOCAB, LONGEST, WIDTH, HEADS, HEAD_DIM = 5, 6, 16, 3, 4
STEPS = 40


def padded_batch(seed, rows=64):
    rng = np.random.default_rng(seed)
    is_real = np.arange(LONGEST) < rng.integers(1, LONGEST + 1, (rows, 1))  # [batch seq]
    ids = rng.integers(0, VOCAB, is_real.shape)
    largest = np.where(is_real, ids, 0).max(axis=1, keepdims=True)
    labels = (ids == largest).astype(int)
    return {"ids": ids, "is_real": is_real}, {"labels": labels, "is_real": is_real}


class Embedding(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh):
        self.tokens = nn.VocabParallelEmbedding(mesh, VOCAB, WIDTH)

    def forward(self, inputs):
        return self.tokens(inputs["ids"]), inputs["is_real"]


class Block(nn.Module):
    """Every token attends to every real token. The mask goes on to the next layer as it came."""

    def __init__(self, mesh):
        self.attention_norm = nn.LayerNorm(mesh, WIDTH)
        self.qkv = nn.ColumnParallelLinear(mesh, WIDTH, (HEADS, 3, HEAD_DIM))
        self.out = nn.RowParallelLinear(mesh, (HEADS, HEAD_DIM), WIDTH)
        self.mlp_norm = nn.LayerNorm(mesh, WIDTH)
        self.mlp = nn.MLP(mesh, WIDTH)

    def forward(self, pair):
        x, is_real = pair
        qkv = self.qkv(self.attention_norm(x))  # [batch seq heads/tp 3 d]
        q, k, v = np.moveaxis(qkv, 3, 0)
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_DIM**0.5
        scores = np.where(is_real[:, None, None, :], scores, -np.inf)
        x = x + self.out(np.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v))
        return x + self.mlp(self.mlp_norm(x)), is_real


class Head(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh):
        self.norm = nn.LayerNorm(mesh, WIDTH)
        self.out = nn.ColumnParallelLinear(mesh, WIDTH, 2)

    def forward(self, pair):
        x, _ = pair
        return self.out(self.norm(x))


def make_layers(mesh):
    return [Embedding(mesh), Block(mesh), Block(mesh), Head(mesh)]


def loss(logits, targets):
    """The mean over real tokens."""
    losses = nn.cross_entropy(logits, targets["labels"], reduction="none")
    return np.where(targets["is_real"], losses, 0).sum() / targets["is_real"].sum()


def count(targets):
    """What `loss` divides by. Micro-batches differ in it, so the trainer weighs them by it."""
    return targets["is_real"].sum()


def program(comm):
    optimizer = AdamW(WarmupCosine(0.01, warmup=5, steps=STEPS))
    trainer = Trainer(comm, make_layers, loss, layout=LAYOUT, optimizer=optimizer, count=count)
    for step in range(1, STEPS + 1):
        result = trainer.step(*padded_batch(step))
        if comm.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {result.loss:.3f}")
    inputs, targets = padded_batch(0, rows=500)
    is_right = trainer.predict(inputs).argmax(axis=2) == targets["labels"]
    return is_right[targets["is_real"]].mean()


def main():
    batches = [padded_batch(1), padded_batch(2)]
    assert_trains_like_dense(make_layers, loss, batches, LAYOUT, count=count)
    print(f"{LAYOUT} trains like the dense model")
    print(f"accuracy on new sequences: {ref3d.launch(program, LAYOUT.world_size)[0]:.1%}")


if __name__ == "__main__":
    main()
