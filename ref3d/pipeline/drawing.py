"""Draw a timeline, for a terminal or as SVG. A rank's later chunks are drawn darker."""

import math
from html import escape

from rich.text import Text

from ref3d.files.writing import Kind
from ref3d.pipeline.actions import Span

FONT = 'font-family="sans-serif" font-size="12"'
PICTURE = Kind("a picture of a schedule", rb"<svg [^>]*" + FONT.encode() + rb">.*>peak held<")
COLOURS = {"F": (0x8E, 0xC5, 0xFC), "B": (0xFD, 0xB8, 0x7A), "W": (0x9B, 0xDE, 0xAC)}


def _chunks(spans: list[Span]) -> list[int]:
    """Each span's chunk: the place of its stage among its rank's."""
    stages = sorted({span.action.stage for span in spans})
    return [stages.index(span.action.stage) for span in spans]


def _colour(kind: str, chunk: int, chunks: int) -> str:
    shade = 1 - 0.3 * chunk / max(1, chunks - 1)
    return "#" + "".join(f"{round(channel * shade):02x}" for channel in COLOURS[kind])


def _label(span: Span, chunk: int) -> str:
    """Without colour too: the second chunk is in small letters, and later ones get primes."""
    label = f"{span.action.kind}{span.action.microbatch}"
    return label.lower() + "'" * (chunk - 1) if chunk else label


def as_text(ranks: list[list[Span]], makespan: float, width: int) -> Text:
    """A row per rank, cut into bands of `width` characters. Dots are idle time."""
    labelled = [
        [(span, chunk) for span, chunk in zip(spans, _chunks(spans)) if span.end > span.start]
        for spans in ranks
    ]
    everything = [pair for row in labelled for pair in row]
    room = 1 + max(len(_label(*pair)) for pair in everything)
    shortest = min(span.end - span.start for span, _ in everything)
    longest = max(span.end - span.start for span, _ in everything)
    per_unit = room / max(shortest, longest / 8)  # very unequal costs would need endless rows
    rows = []
    for row in labelled:
        text, chunks = Text(), 1 + max(chunk for _, chunk in row)
        for span, chunk in row:
            start, end = round(span.start * per_unit), round(span.end * per_unit)
            text.append("·" * (start - len(text)), "dim")
            colour = _colour(span.action.kind, chunk, chunks)
            text.append(_label(span, chunk).ljust(end - start)[: end - start], f"black on {colour}")
        text.append("·" * (round(makespan * per_unit) - len(text)), "dim")
        rows.append(text)
    margin = len(f"rank {len(rows) - 1}  ")
    band = max(room, (width - margin) // room * room)
    bands = [
        Text("\n").join(
            Text(f"rank {r}".ljust(margin)) + row[at : at + band] for r, row in enumerate(rows)
        )
        for at in range(0, len(rows[0]), band)
    ]
    return Text("\n\n").join(bands)


def as_svg(
    ranks: list[list[Span]], makespan: float, peaks: list[float], title: str, summary: str
) -> str:
    left, top, row_height = 64, 58, 32
    shortest = min(s.end - s.start for spans in ranks for s in spans if s.end > s.start)
    span_width = min(max(760, 22 * makespan / shortest), 4000)
    per_unit, bottom = span_width / makespan, top + row_height * len(ranks)
    parts = []

    def write(x: float, y: float, text: str, more: str = "") -> None:
        parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {more}>{escape(text)}</text>')

    def box(x: float, y: float, width: float, height: float, fill: str, tip: str) -> None:
        place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        parts.append(f'<rect {place} fill="{fill}" stroke="white"><title>{tip}</title></rect>')

    write(12, 22, title, 'font-size="15" font-weight="bold"')
    write(12, 42, summary)
    write(left + span_width + 10, top - 6, "peak held")
    for rank, spans in enumerate(ranks):
        y, chunks = top + rank * row_height, _chunks(spans)
        write(12, y + 19, f"rank {rank}")
        write(left + span_width + 10, y + 19, f"{peaks[rank]:.3g}")
        box(left, y, span_width, row_height - 3, "#e6e6e6", "idle")
        for span, chunk in zip(spans, chunks):
            x, width = left + span.start * per_unit, (span.end - span.start) * per_unit
            kind, microbatch, stage = span.action
            tip = f"{kind}{microbatch} on stage {stage}: {span.start:g} to {span.end:g}"
            box(x, y, width, row_height - 3, _colour(kind, chunk, max(chunks) + 1), tip)
            if width >= 7 * len(str(microbatch)):
                label = (
                    f"{kind}{microbatch}"
                    if width >= 8 * len(f"{kind}{microbatch}") + 2
                    else str(microbatch)
                )
                write(x + width / 2, y + 19, label, 'text-anchor="middle" pointer-events="none"')
    tick = 10 ** math.floor(math.log10(makespan / 3))
    tick *= next(factor for factor in (1, 2, 5) if makespan / (tick * factor) <= 12)
    for count in range(int(makespan / tick) + 1):
        write(
            left + count * tick * per_unit,
            bottom + 13,
            f"{count * tick:g}",
            'text-anchor="middle" fill="#555"',
        )
    split = any(span.action.kind == "W" for span in ranks[0])
    names = (
        {"F": "forward", "B": "input gradient", "W": "weight gradient"}
        if split
        else {"F": "forward", "B": "backward"}
    )
    key = [(_colour(kind, 0, 1), f"{kind}: {name}") for kind, name in names.items()]
    key.append(("#e6e6e6", "idle"))
    if any(any(_chunks(spans)) for spans in ranks):
        key.append((_colour("F", 1, 2), "darker: a later chunk"))
    for index, (colour, name) in enumerate(key):
        box(left + 150 * index, bottom + 26, 14, 14, colour, name)
        write(left + 150 * index + 19, bottom + 38, name)
    size = f'width="{left + span_width + 84:.0f}" height="{bottom + 52}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {FONT}>',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
