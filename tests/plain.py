"""The oracle: GPT-2 and Llama in plain NumPy, sharing no code with ref3d.

It also runs on complex weights. A tiny imaginary step then gives a derivative to full precision.
"""

import numpy as np


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attention(qkv, visible=None, scale=None):
    """[batch seq kv_heads group+2 d] to [batch seq kv_heads group×d]."""
    q, k, v = qkv[..., :-2, :], qkv[..., -2, :], qkv[..., -1, :]
    scale = 1 / np.sqrt(q.shape[-1]) if scale is None else scale
    odds = np.tril(np.exp(np.einsum("bqhgd,bkhd->bhgqk", q, k) * scale))
    if visible is not None:
        odds = odds * visible[..., None, None, :, :]
    mixed = np.einsum("bhgqk,bkhd->bqhgd", odds / odds.sum(-1, keepdims=True), v)
    return mixed.reshape(*mixed.shape[:3], q.shape[3] * q.shape[4])


def band(seq, window):
    """[queries keys]: whether the key is among the query's last `window` tokens."""
    return np.array([[i - window < j <= i for j in range(seq)] for i in range(seq)])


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


def stretched(frequency, factor, low, high, context):
    """Llama 3's scaling, by wavelengths."""
    wavelength = 2 * np.pi / frequency
    if wavelength < context / high:
        return frequency
    if wavelength > context / low:
        return frequency / factor
    blend = (context / wavelength - low) / (high - low)
    return blend * frequency + (1 - blend) * frequency / factor


def rotation_matrices(seq, d, theta, scaling=None):
    """[seq d d]: at each position, a rotation in each plane of the elements i and i + d/2."""
    matrices = np.zeros((seq, d, d))
    for position in range(seq):
        for i in range(d // 2):
            frequency = 1 / theta ** (2 * i / d)
            angle = position * (stretched(frequency, *scaling) if scaling else frequency)
            plane = np.ix_([i, i + d // 2], [i, i + d // 2])
            cos, sin = np.cos(angle), np.sin(angle)
            matrices[position][plane] = [[cos, -sin], [sin, cos]]
    return matrices


def llama(weights, ids, theta, scaling=None, windows=None, scale=None):
    """With a head of its own, and whichever biases and norms of attention `weights` has."""
    x = weights["embedding.tokens.weight"][ids]
    seq = ids.shape[1]
    for index, block in enumerate(blocks_of(weights)):
        h = rms_norm(x, weights[f"{block}.attention_norm.weight"])
        qkv = np.einsum("bsw,htdw->bshtd", h, weights[f"{block}.attention.qkv.weight"])
        qkv = qkv + weights.get(f"{block}.attention.qkv.bias", 0)
        q, k, v = np.split(qkv, [-2, -1], axis=-2)
        if f"{block}.attention.q_norm.weight" in weights:
            q = rms_norm(q, weights[f"{block}.attention.q_norm.weight"])
            k = rms_norm(k, weights[f"{block}.attention.k_norm.weight"])
        rotations = rotation_matrices(seq, qkv.shape[-1], theta, scaling)
        q, k = (np.einsum("sij,bshtj->bshti", rotations, each) for each in (q, k))
        visible = band(seq, windows[index] if windows else seq)
        h = attention(np.concatenate([q, k, v], axis=-2), visible, scale)
        x = x + np.einsum("bshd,whd->bsw", h, weights[f"{block}.attention.out.weight"])
        x = x + weights.get(f"{block}.attention.out.bias", 0)

        h = rms_norm(x, weights[f"{block}.mlp_norm.weight"])
        gate = h @ weights[f"{block}.mlp.up.weight"][:, 0].T
        up = h @ weights[f"{block}.mlp.up.weight"][:, 1].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{block}.mlp.down.weight"].T
    return rms_norm(x, weights["head.norm.weight"]) @ weights["head.table"].T
