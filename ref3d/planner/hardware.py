"""A cluster of like devices, in nodes: a data sheet's figures, or a file of the user's."""

import codecs
import math
import os
import tomllib
from dataclasses import MISSING, dataclass, fields
from typing import NamedTuple

from ref3d import limits
from ref3d.backends.registry import DEVICES
from ref3d.errors import Ref3dError, UsageError, check_choice, check_number, whole_number
from ref3d.files.reading import read_bytes


class Wire(NamedTuple):
    """What it takes to send among one group of ranks."""

    latency: float  # of one round: an all-gather, a reduce-scatter or a message
    bandwidth: float

    def seconds(self, sent: float, rounds: float) -> float:
        return rounds * self.latency + sent / self.bandwidth


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """In bytes and seconds, for one GPU. Bandwidths are for one direction."""

    memory: float
    flops: float  # of a large matmul, in the dtype of the run
    gpus_per_node: int
    intra_node_bandwidth: float
    intra_node_latency: float
    inter_node_bandwidth: float
    inter_node_latency: float
    memory_bandwidth: float | None = None  # by default, a byte for 150 FLOPs, as on an A100
    efficiency: float = 0.82  # the share of all these speeds that real work reaches
    layer_overhead: float = 1e-4  # to start one layer's kernels, forward or backward
    device: str = "cuda"  # on "cpu", attention skips its masked half

    def __post_init__(self) -> None:
        whole_number("gpus_per_node", self.gpus_per_node, 1)
        check_choice("device", self.device, DEVICES)
        if self.memory_bandwidth is None:
            check_number("flops", self.flops)
            object.__setattr__(self, "memory_bandwidth", self.flops / 150)
        # No real device is outside these limits, so a figure beyond them is in another unit.
        for name, unit in _UNITS.items():
            check_number(name, value := getattr(self, name))
            least, most, example = _LIMITS[unit]
            if isinstance(value, bool) or not least <= value <= most:
                raise UsageError(f"{name} is {value}; give it {unit}, as in {example}")

    def _among(self, ranks: int, stride: int, world_size: int) -> Wire:
        """For collectives among `ranks` that lie `stride` apart. Consecutive ranks share a node.

        A group that spans nodes goes in two levels, and each of its members in a node carries its
        own share across. A round's latency is that of a tree.
        """
        together = ranks  # in one node
        if self._spans_nodes(ranks * stride, world_size):
            together = math.gcd(ranks, self.gpus_per_node // math.gcd(stride, self.gpus_per_node))
        nodes = ranks // together
        latency = math.ceil(math.log2(together)) * self.intra_node_latency
        latency += math.ceil(math.log2(nodes)) * self.inter_node_latency
        inside = (together - 1) * nodes / self.intra_node_bandwidth
        across = (nodes - 1) / self.inter_node_bandwidth
        bandwidth = (ranks - 1) / (inside + across) if ranks > 1 else math.inf
        return Wire(latency, self.efficiency * bandwidth)

    def _between(self, ranks: int, stride: int, world_size: int) -> Wire:
        """For messages between neighbours in such a group. The slowest pair sets the pace."""
        if self._spans_nodes(ranks * stride, world_size):
            return Wire(self.inter_node_latency, self.efficiency * self.inter_node_bandwidth)
        return Wire(self.intra_node_latency, self.efficiency * self.intra_node_bandwidth)

    def _spans_nodes(self, span: int, world_size: int) -> bool:
        """Whether some run of `span` ranks lies in two nodes."""
        return world_size > self.gpus_per_node and self.gpus_per_node % span > 0


_UNITS = {
    "memory": "in bytes",
    "flops": "in FLOP/s",
    **dict.fromkeys(("intra_node_bandwidth", "inter_node_bandwidth"), "in bytes per second"),
    "memory_bandwidth": "in bytes per second",
    **dict.fromkeys(("intra_node_latency", "inter_node_latency", "layer_overhead"), "in seconds"),
    "efficiency": "as a share",
}
_LIMITS = {
    "in bytes": (1e6, 1e18, "80e9"),
    "in FLOP/s": (1e6, 1e24, "312e12"),
    "in bytes per second": (1e4, 1e21, "25e9"),
    "in seconds": (0, 0.5, "5e-6"),
    "as a share": (0.01, 1, "0.7"),
}

# The SXM cards with 80 GB, eight to a node on NVLink, with an InfiniBand card each.
#           FLOP/s in 16 bits, and in more   memory    NVLink   InfiniBand
DATA_SHEETS = {
    "a100": (312e12, 19.5e12, 2.039e12, 300e9, 25e9),
    "h100": (989e12, 67e12, 3.35e12, 450e9, 50e9),
}


def from_data_sheet(name: str, dtype: str) -> Hardware:
    half, full, memory_bandwidth, nvlink, network = DATA_SHEETS[name]
    return Hardware(
        memory=80e9,
        flops=half if dtype.endswith("16") else full,
        memory_bandwidth=memory_bandwidth,
        gpus_per_node=8,
        intra_node_bandwidth=nvlink,
        intra_node_latency=3e-6,
        inter_node_bandwidth=network,
        inter_node_latency=1e-5,
    )


def from_file(path: str | os.PathLike[str]) -> Hardware:
    fix = f"give a TOML file of hardware, or one of {', '.join(DATA_SHEETS)} and local"
    content = read_bytes(path, limits.SETTINGS_FILE, fix)
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:  # keys and numbers are ASCII, so only a comment can be in another encoding
        given = tomllib.loads(content.decode("utf-16" if wide else "utf-8-sig", "replace"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}; write lines like memory = 80e9") from None
    try:
        for name in given:
            check_choice("key", name, [field.name for field in fields(Hardware)])
        needed = [field.name for field in fields(Hardware) if field.default is MISSING]
        if missing := [name for name in needed if name not in given]:
            raise UsageError(f"add {', '.join(missing)}")
        return Hardware(**given)
    except Ref3dError as error:
        raise UsageError(f"{path}: {error}") from None
