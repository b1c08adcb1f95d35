"""The peer: the same GPT in eager PyTorch, with fused attention, a fused QKV and fused AdamW.

It runs alone, or under DistributedDataParallel, DTensor's tensor parallelism or Schedule1F1B.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def join(rank, size, store):
    """Start gloo among the ranks of this machine. `store` is a new file's path."""
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    dist.init_process_group("gloo", rank=rank, world_size=size, init_method=f"file://{store}")


class Embedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = None
        if config.family == "gpt2":
            self.positions = nn.Parameter(torch.zeros(config.seq_len, config.width))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, ids):
        x = self.tokens(ids)
        return self.dropout(x if self.positions is None else x + self.positions)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_dim = config.width, config.width // config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x):
        # Heads come first among the outputs, so that one column-parallel layer can cut them.
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (-1, 3, self.head_dim))
        q, k, v = (each.transpose(1, 2) for each in qkv.unbind(3))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout.p, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.dropout(self.down(hidden))


class LlamaBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_dim = config.width, config.width // config.heads
        self.group = config.heads // config.kv_heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config.eps) for _ in range(2))
        self.qkv = nn.Linear(width, width + 2 * config.kv_heads * self.head_dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, width, bias=False)
        frequencies = config.rope_theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(config.seq_len), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        return x * self.cos.to(x.dtype) + torch.cat([-second, first], -1) * self.sin.to(x.dtype)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.group + 2, self.head_dim))
        q, k, v = (each.flatten(2, 3).transpose(1, 2) for each in qkv.split([self.group, 1, 1], 3))
        q, k = self.rotate(q), self.rotate(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Head(nn.Module):
    def __init__(self, config, table):
        super().__init__()
        norm = nn.LayerNorm if config.family == "gpt2" else nn.RMSNorm
        self.norm, self.table = norm(config.width, config.eps), table

    def forward(self, x):
        return F.linear(self.norm(x), self.table)


def make_layers(config, weights):
    """`weights` is ref3d's `Trainer.dense_weights()`, or None for PyTorch's own."""
    embedding = Embedding(config)
    block = Block if config.family == "gpt2" else LlamaBlock
    blocks = [block(config) for _ in range(config.layers)]
    head = Head(config, embedding.tokens.weight)
    named = nn.ModuleDict({"embedding": embedding, "blocks": nn.ModuleList(blocks), "head": head})
    for name, array in (weights or {}).items():
        own = named.get_parameter(name.replace("attention.", "").replace("mlp.", ""))
        if config.family == "llama" and name.endswith("up.weight"):
            array = array.swapaxes(0, 1)  # ref3d keeps each gate beside what it gates
        own.data.copy_(torch.from_numpy(array.astype("float32")).reshape(own.shape))
    return [embedding, *blocks, head]


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Alone:
    def __init__(self, config, weights, device="cpu", microbatches=1):
        self.device, self.microbatches = device, microbatches
        self.model = self.arrange(make_layers(config, weights))
        groups = {}  # one fused call cannot take DTensors and plain tensors together
        for weight in self.model.parameters():
            groups.setdefault((weight.ndim > 1, type(weight)), []).append(weight)
        groups = [
            {"params": ws, "weight_decay": 0.1 * decays} for (decays, _), ws in groups.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)

    def arrange(self, layers):
        return nn.Sequential(*layers).to(self.device)

    def gradients(self, inputs, targets):
        """Run forward and backward. Return the batch's loss and its gradient's norm."""
        loss = loss_of(self.model(inputs), targets)
        loss.backward()
        return loss.detach(), norm_of(self.model.parameters())

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        batch = (torch.from_numpy(ids).to(self.device) for ids in (inputs, targets))
        loss, norm = self.gradients(*batch)
        grads = [local(weight.grad) for weight in self.model.parameters()]
        torch._foreach_mul_(grads, (1 / norm).clamp(max=1))
        self.optimizer.step()
        return loss.item()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def norm_of(weights):
    return nn.utils.get_total_norm([local(weight.grad) for weight in weights])


class DataParallel(Alone):
    def arrange(self, layers):
        model = nn.Sequential(*layers)
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def gradients(self, inputs, targets):
        rank, size = dist.get_rank(), dist.get_world_size()
        loss, norm = super().gradients(inputs.chunk(size)[rank], targets.chunk(size)[rank])
        dist.all_reduce(loss)
        return loss / size, norm


class TensorParallel(Alone):
    def arrange(self, layers):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in layers[1:-1]:
            plan = {name: ColwiseParallel() for name in ("qkv", "up")}
            parallelize_module(
                block, mesh, plan | {name: RowwiseParallel() for name in ("out", "down")}
            )
        return nn.Sequential(*layers)

    def gradients(self, inputs, targets):
        loss = loss_of(self.model(inputs), targets)
        loss.backward()
        cut, whole = [], []
        for weight in self.model.parameters():
            is_cut = isinstance(weight, DTensor) and weight.placements[0].is_shard()
            (cut if is_cut else whole).append(weight)
        squared = norm_of(cut) ** 2
        dist.all_reduce(squared)
        return loss.detach(), (squared + norm_of(whole) ** 2).sqrt()


class Pipeline(Alone):
    """On two ranks."""

    def arrange(self, layers):
        self.last, half = dist.get_rank() == 1, len(layers) // 2
        self.table = layers[-1].table
        model = nn.Sequential(*(layers[half:] if self.last else layers[:half]))
        stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, self.microbatches, loss_of)
        return model

    def gradients(self, inputs, targets):
        losses = []
        if self.last:
            self.schedule.step(target=targets, losses=losses, return_outputs=False)
        else:
            self.schedule.step(inputs)
        dist.all_reduce(self.table.grad)
        counted = [w for w in self.model.parameters() if not (self.last and w is self.table)]
        loss = sum(each.item() for each in losses) / self.microbatches
        totals = torch.tensor([loss, norm_of(counted) ** 2])
        dist.all_reduce(totals)
        return totals[0], totals[1].sqrt()


PEERS = {"one rank": Alone, "dp=2": DataParallel, "tp=2": TensorParallel, "pp=2": Pipeline}
