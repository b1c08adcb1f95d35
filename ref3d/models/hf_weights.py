"""Hugging Face's weight names and shapes, to ours and back.

One table serves both ways. Each of our weights has a dim that ranks cut: heads, say. One index of
that dim stands for some consecutive rows, or columns, of each of its parts there:

    qkv[h]  =  q_proj[h·group·d : (h+1)·group·d],  k_proj[h·d : (h+1)·d],  v_proj[likewise]
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ref3d.arrays import Shape
from ref3d.models.gpt import GPT, GPTConfig
from ref3d.sharding.geometry import Slices, shape_of
from ref3d.sharding.placements import consecutive
from ref3d.tensor import Mesh

PREFIXES = {"gpt2": "transformer.", "llama": "model."}
OUTER = {
    "gpt2": {"embedding.tokens": "wte", "embedding": "wpe", "head.norm": "ln_f", "blocks": "h"},
    "llama": {"embedding.tokens": "embed_tokens", "head.norm": "norm", "blocks": "layers"},
}
IN_BLOCK = {
    "gpt2": {
        "attention_norm": ["ln_1"],
        "attention.qkv": ["attn.c_attn"] * 3,  # all queries, then all keys, then all values
        "attention.out": ["attn.c_proj"],
        "mlp_norm": ["ln_2"],
        "mlp.up": ["mlp.c_fc"],
        "mlp.down": ["mlp.c_proj"],
    },
    "llama": {
        "attention_norm": ["input_layernorm"],
        "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attention.out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.down": ["mlp.down_proj"],
    },
}


class Part(NamedTuple):
    key: str  # without its prefix
    start: int  # of its rows, where several parts share a tensor
    rows: int  # for one index of our cut dim


class Recipe(NamedTuple):
    shape: Shape
    cut: int  # our dim: 1 in a row-parallel weight, and else 0
    axis: int  # the same dim there; GPT-2 stores [in, out]
    other: Shape  # the dim that is not cut, if there is one
    parts: list[Part]

    def read(self, slices: Slices, fetch: Callable[[str, Slices], np.ndarray]) -> np.ndarray:
        held, blocks = slices[self.cut], []
        for key, start, rows in self.parts:
            where = [slice(0, length) for length in self.other]
            where.insert(self.axis, slice(start + held.start * rows, start + held.stop * rows))
            block = np.moveaxis(fetch(key, tuple(where)), self.axis, 0)
            blocks.append(block.reshape(held.stop - held.start, rows, *self.other))
        joined = np.concatenate(blocks, 1) if len(blocks) > 1 else blocks[0]
        return (np.moveaxis(joined, -1, 0) if self.cut else joined).reshape(shape_of(slices))

    def write(self, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        joined = np.moveaxis(weight, 0, -1) if self.cut else weight
        joined = joined.reshape(self.shape[self.cut], -1, *self.other)
        spans = consecutive(part.rows for part in self.parts)
        for key in self.shapes():
            own = [joined[:, span] for part, span in zip(self.parts, spans) if part.key == key]
            stacked = np.concatenate([block.reshape(-1, *self.other) for block in own])
            yield key, np.ascontiguousarray(np.moveaxis(stacked, 0, self.axis))

    def shapes(self) -> dict[str, Shape]:
        """Of the tensors there."""
        lengths = {key: start + rows * self.shape[self.cut] for key, start, rows in self.parts}
        before, after = self.other[: self.axis], self.other[self.axis :]
        return {key: (*before, length, *after) for key, length in lengths.items()}


def recipes(config: GPTConfig) -> dict[str, Recipe]:
    weights = GPT(Mesh(), config).named_parameters()
    return {name: _recipe(config.family, name, weight.shape) for name, weight in weights.items()}


def _recipe(family: str, name: str, shape: Shape) -> Recipe:
    module, _, leaf = name.rpartition(".")
    leaf, in_block = "bias" if leaf == "bias" else "weight", name.startswith("blocks.")
    if in_block:
        _, index, module = module.split(".", 2)
        stems = [f"{OUTER[family]['blocks']}.{index}.{each}" for each in IN_BLOCK[family][module]]
    else:
        stems = [OUTER[family].get(module, "lm_head")]
    is_matrix = leaf == "weight" and len(shape) > 1
    cut = int(is_matrix and module in ("attention.out", "mlp.down"))
    other = (shape[0] if cut else shape[-1],) if is_matrix else ()
    per_index = math.prod(shape) // shape[cut] // math.prod(other)
    rows = [per_index // len(stems)] * len(stems)
    if module == "attention.qkv":
        rows = [(shape[1] - 2) * shape[2], shape[2], shape[2]]
    starts = [
        shape[cut] * sum(n for s, n in zip(stems[:i], rows) if s == stem)
        for i, stem in enumerate(stems)
    ]
    parts = [Part(f"{stem}.{leaf}", *where) for stem, *where in zip(stems, starts, rows)]
    return Recipe(shape, cut, cut ^ (family == "gpt2" and in_block and is_matrix), other, parts)
