"""Tensor-parallel layers, after Megatron-LM (Shoeybi et al. 2019).

Every layer takes the mesh first. On `Mesh()` it is the dense layer, with the same weights.
"""

from ref3d.nn.attention import CausalSelfAttention
from ref3d.nn.dropout import Dropout
from ref3d.nn.embedding import VocabParallelEmbedding
from ref3d.nn.linear import ColumnParallelLinear, RowParallelLinear
from ref3d.nn.loss import cross_entropy
from ref3d.nn.mlp import MLP, gelu
from ref3d.nn.module import Module, Parameter
from ref3d.nn.moe import MoE
from ref3d.nn.norm import LayerNorm, RMSNorm
from ref3d.nn.running import add_loss

__all__ = [
    "MLP",
    "CausalSelfAttention",
    "ColumnParallelLinear",
    "Dropout",
    "LayerNorm",
    "MoE",
    "Module",
    "Parameter",
    "RMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "add_loss",
    "cross_entropy",
    "gelu",
]
