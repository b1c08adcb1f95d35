"""GPT-2's shape (Radford et al. 2019), sharded as in Megatron-LM.

    weight              shape                   a rank's collectives on tp
    token table         [vocab/tp width]        forward: all-reduce
    attention.qkv       [heads/tp 3 d width]    backward: all-reduce
    attention.out       [width heads/tp d]      forward: all-reduce
    mlp.up              [hidden/tp width]       backward: all-reduce
    mlp.down            [width hidden/tp]       forward: all-reduce
    head                the token table again   backward: all-reduce
    positions, norms    replicated

Between layers, activations are [batch/dp seq width]; or [batch/dp seq/tp width], if that is how
the token ids come. Every forward runs under `explicit()`, so each collective is a `redistribute`
that someone wrote.
"""

from dataclasses import dataclass
from typing import Any

from ref3d import nn
from ref3d.errors import UsageError, check_choice, check_number, whole_number
from ref3d.layout.placements import Replicate
from ref3d.nn.attention import head_dim
from ref3d.nn.linear import as_tensor, project
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import explicit
from ref3d.tensor.random import Key

DTYPES = ("float64", "float32", "bfloat16", "float16")
STD = 0.02


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    vocab: int = 256
    layers: int = 4
    heads: int = 4
    width: int = 64
    seq_len: int = 64
    dropout: float = 0.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name in ("vocab", "layers", "seq_len"):
            whole_number(name, getattr(self, name), 1)
        head_dim(self.width, self.heads)
        check_number("dropout", self.dropout, 0, 1)
        check_choice("dtype", self.dtype, DTYPES)


class Embedding(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh: Mesh, config: GPTConfig, seed: Key) -> None:
        kind: dict[str, Any] = {"std": STD, "dtype": config.dtype}
        self.tokens = nn.VocabParallelEmbedding(
            mesh, config.vocab, config.width, seed=(seed, "tokens"), **kind
        )
        self.positions = nn.Parameter.normal(
            (config.seq_len, config.width), mesh, seed=(seed, "positions"), **kind
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, ids: Any) -> ParallelTensor:
        ids, longest = as_tensor(ids, self.positions.mesh), self.positions.shape[0]
        if ids.ndim != 2 or ids.shape[1] > longest:
            raise UsageError(
                f"this GPT takes token ids of shape [batch, seq] with seq up to {longest}, "
                f"not {ids.shape}"
            )
        with explicit():
            return self.dropout(self.tokens(ids) + self.positions[: ids.shape[1]])


class Block(nn.Module):
    def __init__(self, mesh: Mesh, config: GPTConfig, seed: Key) -> None:
        # Each block adds two terms to the residual stream, so they start smaller in a deep model.
        kind: dict[str, Any] = {"std": STD, "out_std": STD / (2 * config.layers) ** 0.5}
        kind |= {"dtype": config.dtype, "seed": seed}
        width = config.width
        self.attention_norm = nn.LayerNorm(mesh, width, dtype=config.dtype)
        self.attention = nn.CausalSelfAttention(
            mesh, width, config.heads, dropout=config.dropout, **kind
        )
        self.mlp_norm = nn.LayerNorm(mesh, width, dtype=config.dtype)
        self.mlp = nn.MLP(mesh, width, **kind)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: ParallelTensor) -> ParallelTensor:
        with explicit():
            x = x + self.dropout(self.attention(self.attention_norm(x)))
            return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Head(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh: Mesh, config: GPTConfig, table: nn.Parameter) -> None:
        self.norm = nn.LayerNorm(mesh, config.width, dtype=config.dtype)
        self.table = table

    def forward(self, x: ParallelTensor) -> ParallelTensor:
        with explicit():
            return project(self.norm(x).redistribute({"tp": Replicate()}), self.table)


class GPT(nn.Module):
    """Token ids [batch seq] to logits [batch seq vocab/tp]. Give `layers` to a `Trainer`."""

    def __init__(self, mesh: Mesh, config: GPTConfig, *, seed: Key = 0) -> None:
        self.config = config
        self.embedding = Embedding(mesh, config, seed)
        self.blocks = [Block(mesh, config, (seed, index)) for index in range(config.layers)]
        self.head = Head(mesh, config, self.embedding.tokens.weight)

    @property
    def layers(self) -> dict[str, nn.Module]:
        blocks = {f"blocks.{index}": block for index, block in enumerate(self.blocks)}
        return {"embedding": self.embedding, **blocks, "head": self.head}

    def forward(self, x: Any) -> ParallelTensor:
        for layer in self.layers.values():
            x = layer(x)
        return x
