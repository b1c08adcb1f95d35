"""Named ways to cut an array. They are defined in sharding/partition.py."""

from ref3d.sharding.partition import (
    Partition,
    auto,
    by_batch,
    by_block,
    by_column,
    by_row,
    by_sequence,
    by_sizes,
)

__all__ = [
    "Partition",
    "auto",
    "by_batch",
    "by_block",
    "by_column",
    "by_row",
    "by_sequence",
    "by_sizes",
]
