"""A model that takes a dict, and passes every awkward kind of tree from layer to layer."""

from collections import namedtuple

import numpy as np

import ref3d
from ref3d import nn
from ref3d.testing import assert_trains_like_dense
from ref3d.training import Trainer

LAYERS = 6
VOCAB, SEQ, WIDTH = 7, 3, 4


def tree_batch(rows, seed):
    """Dim 1 is the sequence in only some entries. No target counts in the first third of it."""
    rng = np.random.default_rng([rows, seed])
    inputs = {
        "ids": rng.integers(0, VOCAB, (rows, SEQ)).astype(np.int16),
        "visible": rng.random((rows, SEQ)) < 0.7,
        "gain": rng.uniform(0.5, 2, rows),
        "features": rng.standard_normal((rows, WIDTH)),
    }
    weights = rng.integers(0, 3, (rows, SEQ)) / 2
    weights[: rows // 3] = 0
    return inputs, {"labels": rng.integers(0, VOCAB, (rows, SEQ)), "weights": weights}


@ref3d.custom_op("..., ... -> ...")
def masked(x, mask):
    """It has no gradient for its mask, so it fails if that is taken to need one."""
    return x * mask


@masked.gradient("x")
def _(g, mask):
    return g * mask


def linear(mesh, kind, outputs=WIDTH):
    return kind(mesh, WIDTH, outputs, dtype="float64")


class Embed(nn.Module):
    def __init__(self, mesh):
        self.tokens = nn.VocabParallelEmbedding(mesh, VOCAB, WIDTH, dtype="float64")
        self.side = linear(mesh, nn.ColumnParallelLinear)

    def forward(self, batch):
        x = self.tokens(batch.pop("ids")) * batch["gain"][:, None, None]
        mask = batch["visible"].astype("float64")[:, :, None]
        side = self.side(batch["features"])
        return {"x": x, "masks": (batch["visible"], mask), "side": side}


class Mix(nn.Module):
    """Returns a weight's view that it also uses, one tensor twice, and one that nobody uses."""

    def __init__(self, mesh):
        self.w = nn.Parameter.normal((WIDTH, WIDTH), mesh, std=0.5, dtype="float64")
        self.dropout = nn.Dropout(0.2)

    def forward(self, tree):
        w = self.w.T
        x = self.dropout(masked(tree["x"] @ w, tree["masks"][1]).tanh())
        nn.add_loss("activity", (x * x).mean((1, 2)))
        state = namedtuple("State", "x again unused nothing")  # which no rank can import
        return state(x, x, x.exp(), None), [w, tree["masks"], tree["side"]]


class Route(nn.Module):
    """Its router's only gradient is from an extra loss, which is Partial on tp."""

    def __init__(self, mesh):
        self.router = linear(mesh, nn.ColumnParallelLinear, 3)
        self.mlp = nn.MLP(mesh, WIDTH, 5, dtype="float64")

    def forward(self, tree):
        state, [w, masks, side] = tree
        nn.add_loss("balance", self.router(state.x).tanh().sum((1, 2)))
        return self.mlp(state.x) + state.again @ w, masks, side, side.sum(1, keepdims=True)


def pool(tree):
    x, masks, side, total = tree
    nn.add_loss("activity", side[:, 0] ** 2)
    x = masked(x, masks[1]) + side[:, None]
    return {"x": x, "visible": masks[0], "total": total, "strided": x[:, 0, 0]}


class Head(nn.Module):
    def __init__(self, mesh):
        self.out = linear(mesh, nn.ColumnParallelLinear, VOCAB)

    def forward(self, tree):
        pooled = tree["x"][:, 0] * tree["total"]
        return {"logits": self.out(tree["x"]), "visible": tree["visible"], "pooled": pooled}


def tree_layers(mesh):
    return [Embed(mesh), Mix(mesh), lambda tree: tree, Route(mesh), pool, Head(mesh)]


def weighted_loss(outputs, targets):
    losses = nn.cross_entropy(outputs["logits"], targets["labels"], reduction="none")
    losses = losses + outputs["visible"] * outputs["pooled"][:, :1] ** 2 / 10
    return (losses * targets["weights"]).sum() / targets["weights"].sum()


def total_weight(targets):
    return targets["weights"].sum()


def tree_trainer(comm, layout):
    return Trainer(comm, tree_layers, weighted_loss, layout=layout, count=total_weight)


def check_trees(layout, rows=7, **options):
    batches = [tree_batch(rows, seed) for seed in range(2)]
    options = {"clip": 0.1, "count": total_weight} | options
    assert_trains_like_dense(tree_layers, weighted_loss, batches, layout, **options)
