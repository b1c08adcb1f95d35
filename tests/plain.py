"""The oracle: GPT-2 in plain NumPy, sharing no code with ref3d.

It also runs on complex weights. A tiny imaginary step then gives a derivative to full precision.
"""

import numpy as np


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attention(qkv):
    """[batch seq kv_heads group+2 d] to [batch seq kv_heads group×d]."""
    q, k, v = qkv[..., :-2, :], qkv[..., -2, :], qkv[..., -1, :]
    odds = np.tril(np.exp(np.einsum("bqhgd,bkhd->bhgqk", q, k) / np.sqrt(q.shape[-1])))
    mixed = np.einsum("bhgqk,bkhd->bqhgd", odds / odds.sum(-1, keepdims=True), v)
    return mixed.reshape(*mixed.shape[:3], -1)


def cross_entropy(logits, targets):
    kept = targets != -100
    z = logits[kept]
    return (np.log(np.exp(z).sum(-1)) - z[np.arange(len(z)), targets[kept]]).sum() / max(1, len(z))


def gpt(weights, ids):
    def of(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def affine(subscripts, x, name):
        return np.einsum(subscripts, x, of(name)[0]) + of(name)[1]

    table = weights["embedding.tokens.weight"]
    x = table[ids] + weights["embedding.positions"][: ids.shape[1]]
    for block in sorted({name[: name.index(".", 7)] for name in weights if "blocks" in name}):
        h = layer_norm(x, *of(f"{block}.attention_norm"))
        h = attention(affine("bsw,htdw->bshtd", h, f"{block}.attention.qkv"))
        x = x + affine("bshd,whd->bsw", h, f"{block}.attention.out")
        h = affine("bsw,ow->bso", layer_norm(x, *of(f"{block}.mlp_norm")), f"{block}.mlp.up")
        x = x + affine("bsi,wi->bsw", gelu(h), f"{block}.mlp.down")
    return layer_norm(x, *of("head.norm")) @ table.T
