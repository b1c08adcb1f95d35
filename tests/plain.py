"""The oracle: GPT-2 and Llama in plain NumPy, sharing no code with ref3d.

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


def blocks_of(weights):
    """The prefixes blocks.0, blocks.1 and so on."""
    indices = {int(name.split(".")[1]) for name in weights if name.startswith("blocks.")}
    return [f"blocks.{index}" for index in sorted(indices)]


def gpt(weights, ids):
    def of(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def affine(subscripts, x, name):
        return np.einsum(subscripts, x, of(name)[0]) + of(name)[1]

    table = weights["embedding.tokens.weight"]
    x = table[ids] + weights["embedding.positions"][: ids.shape[1]]
    for block in blocks_of(weights):
        h = layer_norm(x, *of(f"{block}.attention_norm"))
        h = attention(affine("bsw,htdw->bshtd", h, f"{block}.attention.qkv"))
        x = x + affine("bshd,whd->bsw", h, f"{block}.attention.out")
        h = affine("bsw,ow->bso", layer_norm(x, *of(f"{block}.mlp_norm")), f"{block}.mlp.up")
        x = x + affine("bsi,wi->bsw", gelu(h), f"{block}.mlp.down")
    return layer_norm(x, *of("head.norm")) @ table.T


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def rotation_matrices(seq, d, theta):
    """[seq d d]: at each position, a rotation in each plane of the elements i and i + d/2."""
    matrices = np.zeros((seq, d, d))
    for position in range(seq):
        for i in range(d // 2):
            angle = position / theta ** (2 * i / d)
            plane = np.ix_([i, i + d // 2], [i, i + d // 2])
            cos, sin = np.cos(angle), np.sin(angle)
            matrices[position][plane] = [[cos, -sin], [sin, cos]]
    return matrices


def llama(weights, ids, theta):
    """With a head of its own."""
    x = weights["embedding.tokens.weight"][ids]
    for block in blocks_of(weights):
        h = rms_norm(x, weights[f"{block}.attention_norm.weight"])
        qkv = np.einsum("bsw,htdw->bshtd", h, weights[f"{block}.attention.qkv.weight"])
        rotations = rotation_matrices(ids.shape[1], qkv.shape[-1], theta)
        queries_and_key = np.einsum("sij,bshtj->bshti", rotations, qkv[..., :-1, :])
        h = attention(np.concatenate([queries_and_key, qkv[..., -1:, :]], axis=-2))
        x = x + np.einsum("bshd,whd->bsw", h, weights[f"{block}.attention.out.weight"])

        h = rms_norm(x, weights[f"{block}.mlp_norm.weight"])
        gate = h @ weights[f"{block}.mlp.up.weight"][:, 0].T
        up = h @ weights[f"{block}.mlp.up.weight"][:, 1].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{block}.mlp.down.weight"].T
    return rms_norm(x, weights["head.norm.weight"]) @ weights["head.table"].T
