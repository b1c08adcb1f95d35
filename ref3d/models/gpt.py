"""One transformer, in GPT-2's shape (Radford et al. 2019) or Llama's, sharded as in Megatron-LM.

    weight              shape                          a rank's collectives on tp
    token table         [vocab/tp width]               forward: all-reduce
    attention.qkv       [kv_heads/tp group+2 d width]  backward: all-reduce
    attention.out       [width kv_heads/tp group×d]    forward: all-reduce
    mlp.up              [hidden/tp (2) width]          backward: all-reduce
    mlp.down            [width hidden/tp]              forward: all-reduce
    head                [vocab/tp width]               backward: all-reduce
    positions, norms    replicated

Between layers, activations are [batch/dp seq width]; or [batch/dp seq/tp width], if that is how
the token ids come. Every forward runs under `explicit()`, so each collective is a `redistribute`
that someone wrote.
"""

from dataclasses import dataclass
from typing import Any

from ref3d import nn
from ref3d.errors import UsageError, check_choice, check_number
from ref3d.limits import check_size
from ref3d.nn.attention import head_shape
from ref3d.nn.cache import KVCache
from ref3d.nn.embedding import embed
from ref3d.nn.linear import as_tensor, project
from ref3d.sharding.placements import Replicate, Shard
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import explicit
from ref3d.tensor.random import Key

DTYPES = ("float64", "float32", "bfloat16", "float16")
FAMILIES = ("gpt2", "llama")
STD = 0.02


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """The family "gpt2" has LayerNorm, learned positions, GELU and biases. The family "llama" has
    RMSNorm, rotary positions, a gated MLP and no biases.
    """

    vocab: int = 256
    layers: int = 4
    heads: int = 4
    width: int = 64
    seq_len: int = 64  # the longest sequence
    dropout: float = 0.0
    dtype: str = "float32"
    family: str = "gpt2"
    kv_heads: int | None = None  # by default, as many as heads
    head_dim: int | None = None  # by default, width / heads
    hidden: int | None = None  # of the MLP; by default, 4 × width
    tied: bool = True  # whether the head is the token table
    eps: float = 1e-5
    rope_theta: float = 10000.0  # for "llama"

    def __post_init__(self) -> None:
        for name in ("vocab", "layers", "seq_len", "width", "heads"):
            check_size(name, getattr(self, name))
        for name in ("kv_heads", "head_dim", "hidden"):
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))
        check_choice("family", self.family, FAMILIES)
        head_shape(self.width, self.heads, self.kv_heads, self.head_dim, self._theta)
        check_number("dropout", self.dropout, 0, 1)
        check_number("eps", self.eps)
        check_choice("dtype", self.dtype, DTYPES)

    def check_seq_len(self, seq_len: int) -> None:
        if seq_len > self.seq_len:
            raise UsageError(
                f"the model's context is {self.seq_len}; use a --seq-len of that or less"
            )

    @property
    def _theta(self) -> float | None:
        return self.rope_theta if self.family == "llama" else None


def _norm(mesh: Mesh, config: GPTConfig) -> nn.Module:
    kind = nn.RMSNorm if config.family == "llama" else nn.LayerNorm
    return kind(mesh, config.width, eps=config.eps, dtype=config.dtype)


class Embedding(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh: Mesh, config: GPTConfig, seed: Key) -> None:
        self.config = config
        kind: dict[str, Any] = {"std": STD, "dtype": config.dtype}
        vocab, width, self.longest = config.vocab, config.width, config.seq_len
        self.tokens = nn.VocabParallelEmbedding(mesh, vocab, width, seed=(seed, "tokens"), **kind)
        self.positions = None
        if config.family == "gpt2":
            shape = self.longest, width
            self.positions = nn.Parameter.normal(shape, mesh, seed=(seed, "positions"), **kind)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, ids: Any, cache: KVCache | None = None) -> ParallelTensor:
        ids = as_tensor(ids, self.tokens.weight.mesh)
        if ids.ndim != 2 or (ids.shape[1] > self.longest and not cache):
            raise UsageError(
                f"this GPT takes token ids of shape [batch, seq] with seq up to {self.longest}, "
                f"not {ids.shape}"
            )
        with explicit():
            x = self.tokens(ids)
            if (table := self.positions) is not None:
                x = x + (embed(cache.positions, table) if cache else table[: ids.shape[1]])
            return self.dropout(x)


class Block(nn.Module):
    def __init__(self, mesh: Mesh, config: GPTConfig, seed: Key) -> None:
        # Each block adds two terms to the residual stream, so they start smaller in a deep model.
        kind: dict[str, Any] = {"std": STD, "out_std": STD / (2 * config.layers) ** 0.5}
        kind |= {"dtype": config.dtype, "seed": seed, "bias": config.family == "gpt2"}
        self.attention_norm = _norm(mesh, config)
        self.attention = nn.CausalSelfAttention(
            mesh,
            config.width,
            config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope_theta=config._theta,
            dropout=config.dropout,
            **kind,
        )
        self.mlp_norm = _norm(mesh, config)
        self.mlp = nn.MLP(mesh, config.width, config.hidden, gated=config.family == "llama", **kind)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: ParallelTensor, cache: KVCache | None = None) -> ParallelTensor:
        with explicit():
            x = x + self.dropout(self.attention(self.attention_norm(x), cache))
            return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Head(nn.Module):
    counts_as_layer = False

    def __init__(self, mesh: Mesh, config: GPTConfig, tokens: nn.Parameter, seed: Key) -> None:
        self.norm, self.table = _norm(mesh, config), tokens
        if not config.tied:
            kind: dict[str, Any] = {"std": STD, "seed": (seed, "head"), "dtype": config.dtype}
            self.table = nn.Parameter.normal(tokens.shape, mesh, {"tp": Shard(0)}, **kind)

    def forward(self, x: ParallelTensor, cache: KVCache | None = None) -> ParallelTensor:
        """With a cache, only each sequence's last token gets logits: [sequences vocab/tp]."""
        with explicit():
            if cache:
                x = embed([span.stop - 1 for span in cache.spans.values()], x[0])
            return project(self.norm(x).redistribute({"tp": Replicate()}), self.table)


class GPT(nn.Module):
    """Token ids [batch seq] to logits [batch seq vocab/tp]. Give `layers` to a `Trainer`."""

    def __init__(self, mesh: Mesh, config: GPTConfig, *, seed: Key = 0) -> None:
        self.config = config
        self.embedding = Embedding(mesh, config, seed)
        self.blocks = [Block(mesh, config, (seed, index)) for index in range(config.layers)]
        self.head = Head(mesh, config, self.embedding.tokens.weight, seed)

    @property
    def layers(self) -> dict[str, nn.Module]:
        blocks = {f"blocks.{index}": block for index, block in enumerate(self.blocks)}
        return {"embedding": self.embedding, **blocks, "head": self.head}

    def forward(self, x: Any) -> ParallelTensor:
        for layer in self.layers.values():
            x = layer(x)
        return x
