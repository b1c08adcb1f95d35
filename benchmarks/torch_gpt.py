"""The peer: the same GPT in eager PyTorch, with fused attention and fused AdamW."""

import torch
import torch.nn.functional as F


class TorchTrainer:
    def __init__(self, weights, config, device):
        """`weights` is ref3d's `Trainer.dense_weights()`."""
        self.config, self.device = config, device
        self.weights = {
            name: torch.tensor(self._flatten(name, array), device=device, requires_grad=True)
            for name, array in weights.items()
        }
        groups = [
            {"params": [w for w in self.weights.values() if w.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((2, 0.1), (1, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)

    def _flatten(self, name, array):
        width = self.config.width
        if ".qkv." in name:  # (heads, 3, d, ...) becomes all queries, all keys, all values
            return array.swapaxes(0, 1).reshape(3 * width, *array.shape[3:])
        return array.reshape(width, width) if name.endswith("out.weight") else array

    def _of(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _logits(self, ids):
        (batch, seq), width, heads = ids.shape, self.config.width, self.config.heads
        table = self.weights["embedding.tokens.weight"]
        x = F.embedding(ids, table) + self.weights["embedding.positions"][:seq]
        for block in (f"blocks.{index}" for index in range(self.config.layers)):
            h = F.layer_norm(x, [width], *self._of(f"{block}.attention_norm"))
            qkv = F.linear(h, *self._of(f"{block}.attention.qkv")).split(width, 2)
            q, k, v = (each.view(batch, seq, heads, -1).transpose(1, 2) for each in qkv)
            h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + F.linear(h.transpose(1, 2).flatten(2), *self._of(f"{block}.attention.out"))
            h = F.layer_norm(x, [width], *self._of(f"{block}.mlp_norm"))
            h = F.gelu(F.linear(h, *self._of(f"{block}.mlp.up")), approximate="tanh")
            x = x + F.linear(h, *self._of(f"{block}.mlp.down"))
        return F.linear(F.layer_norm(x, [width], *self._of("head.norm")), table)

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        inputs, targets = (torch.from_numpy(ids).to(self.device) for ids in (inputs, targets))
        loss = F.cross_entropy(self._logits(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()
        return loss.item()
