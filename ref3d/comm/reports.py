"""The parts that the messages of a mismatch and of a deadlock have in common."""

import linecache
from collections.abc import Mapping

from ref3d.comm.calls import Call
from ref3d.sharding.drawing import format_ranks

MOST_SEPARATE_ROWS = 8


def call_and_site(call: Call) -> str:
    """The call, and under it the line of code that made it."""
    file, line = call.site
    source = linecache.getline(file, line).strip()
    site = f"{file}:{line}: {source}" if source else f"{file}:{line}"
    return f"{call}\nat {site}"


def rank_table(texts: Mapping[int, str]) -> str:
    """One row per rank. Where there are many, those that say the same share a row."""
    if len(texts) <= MOST_SEPARATE_ROWS:
        return "\n".join(_row([rank], texts[rank]) for rank in sorted(texts))
    ranks_by_text: dict[str, list[int]] = {}
    for rank in sorted(texts):
        ranks_by_text.setdefault(texts[rank], []).append(rank)
    return "\n".join(_row(ranks, text) for text, ranks in ranks_by_text.items())


def _row(ranks: list[int], text: str) -> str:
    indented = text.replace("\n", "\n      ")
    return f"  {format_ranks(ranks)}: {indented}"
