"""Your own layers, loss and batches in 3D: a small classifier that tells three spirals apart.

python examples/classifier.py
"""

import numpy as np

import ref3d
from ref3d import ParallelTensor, nn
from ref3d.testing import assert_trains_like_dense
from ref3d.training import AdamW, Layout, Trainer, WarmupCosine

LAYOUT = Layout(tp=2, pp=2, dp=2, microbatches=2)
STEPS = 150


def spirals(seed, count=64):
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(0, 3, count), rng.uniform(0.3, 3, count)
    angle = 2 * np.pi * labels / 3 + 1.5 * radius + rng.normal(0, 0.15, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return points.astype(np.float32), labels


def make_layers(mesh):
    """Every rank lists all the layers. It builds only its own shards of its own stage's."""
    return [
        nn.ColumnParallelLinear(mesh, 2, 64),
        ParallelTensor.relu,
        nn.RowParallelLinear(mesh, 64, 32),
        ParallelTensor.relu,
        nn.ColumnParallelLinear(mesh, 32, 3),  # the classes are cut 2 | 1 over tp
    ]


def program(comm):
    optimizer = AdamW(WarmupCosine(0.03, warmup=10, steps=STEPS))
    trainer = Trainer(
        comm, make_layers, nn.cross_entropy, layout=LAYOUT, optimizer=optimizer, clip=1
    )
    for step in range(1, STEPS + 1):
        result = trainer.step(*spirals(step))  # every rank passes the same, whole batch
        if comm.rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {result.loss:.3f}")
    points, labels = spirals(0, count=1000)
    return (trainer.predict(points).argmax(1) == labels).mean()


assert_trains_like_dense(make_layers, nn.cross_entropy, [spirals(1), spirals(2)], LAYOUT, clip=1)
print(f"{LAYOUT} trains like the dense model")
print(f"accuracy on new points: {ref3d.launch(program, LAYOUT.world_size)[0]:.1%}")
