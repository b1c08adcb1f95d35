"""Fine-tune a pretrained model with LoRA (Hu et al. 2021), and save only the adapters.

    python examples/lora.py distilbert/distilgpt2 adapters.npz

Each frozen matrix W of a block gets a trained correction of low rank: y = x Wᵀ + x Aᵀ Bᵀ.
B starts at 0, so training starts from the pretrained model. The frozen weights are cut by tp, and
again by ZeRO 3, and have no gradients and no optimizer state.
"""

import argparse

import numpy as np

import ref3d
from ref3d import nn
from ref3d.inference import load_model
from ref3d.testing import assert_trains_like_dense
from ref3d.training import AdamW, Layout, Trainer

LAYOUT = Layout(tp=2, dp=2, zero=3, sequence_parallel=True)
RANK = 4
STEPS = 20
TEXT = "A rank holds a shard. The layout never changes the result. " * 3


class ColumnLoRA(nn.Module):
    """B is cut as W is, by its outputs. A is small, and every rank has all of it."""

    def __init__(self, mesh, base):
        *outputs, inputs = base.weight.shape
        self.base = base
        self.lora_a = nn.Parameter.normal((RANK, inputs), mesh, std=inputs**-0.5)
        self.lora_b = nn.ColumnParallelLinear(mesh, RANK, outputs, bias=False, std=0)

    def forward(self, x):
        return self.base(x) + self.lora_b(x @ self.lora_a.T)


class RowLoRA(nn.Module):
    """A is cut as W is, by its inputs, and every rank has all of B."""

    def __init__(self, mesh, base):
        outputs, *inputs = base.weight.shape
        self.base = base
        self.axis = base.axis
        self.lora_a = nn.RowParallelLinear(mesh, inputs, RANK, bias=False)
        self.lora_b = nn.Parameter.full((outputs, RANK), 0, mesh)

    def forward(self, x, output=None):
        return self.base(x, output) + self.lora_a(x, output) @ self.lora_b.T


def with_adapters(mesh, pretrained):
    model = pretrained.build(mesh, dtype="float32")
    for weight in model.parameters():
        weight.requires_grad = False
    for block in model.blocks:
        block.attention.qkv = ColumnLoRA(mesh, block.attention.qkv)
        block.attention.out = RowLoRA(mesh, block.attention.out)
        block.mlp.up = ColumnLoRA(mesh, block.mlp.up)
        block.mlp.down = RowLoRA(mesh, block.mlp.down)
    return model


def program(comm, make_layers, batch, path):
    trainer = Trainer(comm, make_layers, nn.cross_entropy, layout=LAYOUT, optimizer=AdamW(3e-3))
    before = trainer.evaluate(*batch)
    for _ in range(STEPS):
        trainer.step(*batch)
    after = trainer.evaluate(*batch)

    names = [
        f"{layer_name}.{name}"
        for layer_name, layer in trainer.layers.items()
        for name, weight in layer.named_parameters().items()
        if weight.requires_grad
    ]
    adapters = trainer.dense_weights(names)  # all ranks call it; the base stays where it is
    if comm.rank == 0:
        np.savez(path, **adapters)  # `trainer.load_weights(np.load(path))` brings them back
        print(f"loss {before:.4f} before, and {after:.4f} after {STEPS} steps")
        print(f"a rank holds {trainer.stats().memory.model_state:,} bytes of the model")
        print(f"saved {sum(each.nbytes for each in adapters.values()):,} bytes to {path}")


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a pretrained model with LoRA.")
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("adapters", help="the .npz file to write")
    flags = parser.parse_args()

    pretrained = load_model(flags.model)
    tokens = np.array(pretrained.tokenizer.encode(TEXT)[:36]).reshape(4, 9)
    batch = tokens[:, :-1], tokens[:, 1:]

    def make_layers(mesh):
        return with_adapters(mesh, pretrained).layers

    # Two steps, since A has no gradient until B has left 0.
    assert_trains_like_dense(make_layers, nn.cross_entropy, [batch, batch], LAYOUT)
    print(f"{LAYOUT} trains like the dense model")
    ref3d.launch(program, LAYOUT.world_size, args=(make_layers, batch, flags.adapters))


if __name__ == "__main__":
    main()
