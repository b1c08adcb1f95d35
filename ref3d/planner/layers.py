"""What one layer of a GPT costs one rank, for one micro-batch.

The shards are the real model's. The formulas restate what its ops keep and send, and a property
test holds them to the counts of real runs.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ref3d.arrays import as_dtype, wide_dtype
from ref3d.comm.direct import all_gather_bytes, all_reduce_bytes, reduce_scatter_bytes
from ref3d.kernels.cpu import TILE
from ref3d.models import GPT, GPTConfig
from ref3d.nn import Parameter
from ref3d.sharding.placements import Replicate, even_sizes
from ref3d.training import Layout
from ref3d.training.model import Model

ID_BYTES = 4  # `ref3d train` passes token ids as int32

T = TypeVar("T")


class Layers(NamedTuple, Generic[T]):
    """One value for each kind of layer. The head includes the loss."""

    embedding: T
    block: T
    head: T


class Work(NamedTuple):
    """Of one action in one layer."""

    flops: int = 0  # in matmuls
    activations: int = 0  # bytes that the kernels make, or go through again
    weights: int = 0  # bytes of weights and their gradients that are read or written
    sent: int = 0  # bytes, on tp
    rounds: int = 0  # an all-reduce has two


def together(*parts: Work) -> Work:
    return Work(*map(sum, zip(*parts)))


class Cost(NamedTuple):
    work: tuple[Work, Work, Work]  # F, B and W
    kept: int  # bytes, from F to B
    recomputed: int  # more bytes, during B
    postponed: int  # bytes, from B to W


@dataclass(frozen=True)
class Workload:
    """A step of AdamW on `batch_size` sequences."""

    config: GPTConfig
    batch_size: int
    seq_len: int
    device: str

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A search looks its workload up in caches a million times."""
        return hash((self.config, self.batch_size, self.seq_len, self.device))

    @cached_property
    def dtype(self) -> np.dtype:
        return as_dtype(self.config.dtype)

    @cached_property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def parameters(self) -> int:
        embedding, block, head = shards(self.config, 1, 0).sizes
        tied = self.config.tied * self.config.vocab * self.config.width
        return embedding + self.config.layers * block + head - tied


class Shards(NamedTuple):
    """The lengths of one tensor rank's shards."""

    kv_heads: int
    group: int
    head_dim: int
    hidden: int
    vocab: int
    sizes: Layers[int]  # parameters; a tied table counts in both of its layers
    replicated: Layers[int]  # those of them that every tensor rank has


@lru_cache(maxsize=1024)
def shards(config: GPTConfig, tp: int, rank: int) -> Shards:
    one_block = replace(config, layers=1, unwindowed_layers=(), dense_layers=())
    model = Model.on_paper(lambda mesh: GPT(mesh, one_block).layers, Layout(tp=tp))

    def shape(name: str) -> tuple[int, ...]:
        return model.weights[name].sharding.local_shape((0, 0, rank))

    def count(weights: list[Parameter]) -> int:
        return sum(weight.sharding.local_size((0, 0, rank)) for weight in weights)

    weights = [list(layer.weights) for layer in model.stages[0]]
    kv_heads, slots, head_dim, _ = shape("blocks.0.attention.qkv.weight")
    return Shards(
        kv_heads,
        slots - 2,
        head_dim,
        shape("blocks.0.mlp.down.weight")[1],
        shape("embedding.tokens.weight")[0],
        Layers(*map(count, weights)),
        Layers(*(count([w for w in own if w.placements["tp"] == Replicate()]) for own in weights)),
    )


class Cut(NamedTuple):
    """All that a layer's cost depends on, of the layout and of the rank."""

    rows: int  # sequences in the micro-batch
    tp: int
    tp_rank: int
    sequence_parallel: bool
    recompute: str

    def own_tokens(self, seq_len: int) -> int:
        """Those that this rank holds between layers."""
        if not self.sequence_parallel:
            return self.rows * seq_len
        return self.rows * even_sizes(seq_len, self.tp)[self.tp_rank]


@lru_cache(maxsize=16384)
def layer_costs(workload: Workload, cut: Cut) -> Layers[Cost]:
    config, seq, size = workload.config, workload.seq_len, workload.itemsize
    own, width = shards(config, cut.tp, cut.tp_rank), config.width
    tokens, own_tokens = cut.rows * seq, cut.own_tokens(seq)
    wide = wide_dtype(as_dtype(config.dtype)).itemsize

    # Bytes of activations. `stream` is what passes from layer to layer, and `whole` is the same
    # with all its tokens, as a matmul needs it.
    stream, whole = own_tokens * width * size, tokens * width * size
    norm, mask = stream + own_tokens * size, own_tokens * width * bool(config.dropout)
    embedding_weights, block_weights, head_weights = (count * size for count in own.sizes)

    def all_reduce(count: int, itemsize: int) -> Work:
        return Work(sent=all_reduce_bytes(count, itemsize, cut.tp, cut.tp_rank), rounds=2)

    # Where a pair of column- and row-parallel layers begins and ends. Backward swaps the two.
    enter, leave, enter_ids = Work(), all_reduce(tokens * width, size), Work()
    if cut.sequence_parallel:
        enter = Work(sent=all_gather_bytes(stream, cut.tp), rounds=1)
        leave = Work(sent=reduce_scatter_bytes(whole, stream), rounds=1)
        enter_ids = Work(sent=all_gather_bytes(own_tokens * ID_BYTES, cut.tp), rounds=1)

    ids = tokens * ID_BYTES
    embedding = Cost(
        (
            together(enter_ids, Work(activations=whole), leave),
            together(Work(activations=stream), enter),
            Work(weights=3 * embedding_weights),
        ),
        kept=ids + mask,
        recomputed=0,
        postponed=ids + whole + (config.family == "gpt2") * stream // max(1, cut.rows),
    )

    heads, gated = own.kv_heads * own.group, config.family == "llama"
    qkv, mixed = own.kv_heads * (own.group + 2) * own.head_dim, heads * own.head_dim
    inner = qkv + mixed + (2 + gated) * own.hidden  # the features on the far side of its 4 matmuls
    scores = cut.rows * heads * _scores(seq, workload.device)
    matmuls, product = 2 * tokens * width * inner, 2 * scores * own.head_dim
    # Under sequence parallelism a matmul's gathered input is not kept: W gathers it again.
    operands = 2 * stream + tokens * inner * size
    probabilities = scores * (size + bool(config.dropout))
    made = 2 * (norm + mask) + operands + probabilities + gated * seq * 8  # rotary positions

    pairs = enter, leave, enter, leave
    forward = together(Work(matmuls + 2 * product, made, block_weights), *pairs)
    backward = together(Work(matmuls + 4 * product, made, block_weights), *pairs)
    again, kept = {
        "none": (Work(), made),
        "selective": (Work(product, probabilities), made - probabilities),
        "full": (forward, stream),
    }[cut.recompute]
    block = Cost(
        (
            forward,
            together(again, backward),
            together(Work(matmuls, weights=3 * block_weights), enter, enter),
        ),
        kept,
        recomputed=made - probabilities if cut.recompute == "full" else 0,
        postponed=operands + 2 * whole,
    )

    matmul, logits = 2 * tokens * width * own.vocab, tokens * own.vocab
    # For each token the loss also keeps a total, its target's column and two flags.
    made = norm + stream + logits * wide + tokens * (wide + 8 + 2)
    loss = all_reduce(tokens, wide), all_reduce(2 * tokens, wide)
    head = Cost(
        (
            together(enter, Work(matmul, made, head_weights), *loss),
            together(Work(matmul, made, head_weights), leave),
            together(Work(matmul, weights=3 * head_weights), enter),
        ),
        kept=made,
        recomputed=0,
        postponed=stream + logits * size,
    )
    return Layers(embedding, block, head)


def _scores(seq_len: int, device: str) -> int:
    """The pairs of a query and a key that attention computes, for one head of one sequence."""
    if device != "cpu":
        return seq_len**2
    tiles, rest = divmod(seq_len, TILE)
    return TILE**2 * math.comb(tiles + 1, 2) + rest * seq_len
