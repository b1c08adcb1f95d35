"""`view`: one self-contained page that replays a trace. page.html, .css and .js are its parts."""

import base64
import hashlib
import json
import math
from collections.abc import Mapping
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from ref3d.errors import Ref3dError, UsageError
from ref3d.files.reading import PathLike
from ref3d.files.writing import Kind, write_whole
from ref3d.sharding.drawing import Drawing, colour, format_size
from ref3d.trace import file
from ref3d.viewer import narration
from ref3d.viewer.steps import Step, story

PAGE = Kind("a page of ref3d's", rb"<!doctype html>.*script-src 'sha256-.*<title>ref3d</title>")


class Page:
    """`html` is the whole page. A notebook shows it inline."""

    def __init__(self, html: str) -> None:
        self.html = html

    def __repr__(self) -> str:
        return f"<a ref3d page of {format_size(len(self.html))}; save it with .save(path)>"

    def save(self, path: PathLike) -> None:
        write_whole(path, self.html, PAGE)

    def _repr_html_(self) -> str:
        style = "width:100%;height:760px;border:1px solid #ccc"
        source = escape(self.html)
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def view(trace: PathLike | Mapping[str, PathLike]) -> Page:
    """The page of a trace file. Several, by title, become its chapters."""
    traces = trace if isinstance(trace, Mapping) else {Path(trace).name: trace}
    if not traces:
        raise UsageError("view needs at least one trace")
    data = json.dumps(
        [_chapter(str(title), path) for title, path in traces.items()], separators=(",", ":")
    )
    html, style, script = (
        Path(__file__).with_name(f"page.{part}").read_text("utf-8")
        for part in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With no "<" left in the data, nothing in it can end its element.
    parts = {
        "style": style,
        "script": script,
        "digest": digest,
        "data": data.replace("<", "\\u003c"),
    }
    return Page(Template(html).substitute(parts))


def _chapter(title: str, path: PathLike) -> dict[str, Any]:
    trace = file.read(path)
    try:
        chapter = _Chapter(trace).describe(title)
        json.dumps(chapter, allow_nan=False)  # a browser could not parse that
        return chapter
    except (
        Ref3dError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(
            f"{path} is damaged: its events make no sense ({error!r}); record it again"
        ) from None


class _Chapter:
    def __init__(self, trace: dict[str, Any]) -> None:
        self.about, self.events = trace["otherData"], trace["traceEvents"]
        self.ranks = int(self.about["ranks"])
        if {event["pid"] for event in self.events} != set(
            range(min(self.ranks, len(self.events) + 1))
        ):
            raise ValueError("the ranks of the events are not those of the header")
        self.figures: dict[str, int] = {}  # each drawing's HTML, kept once

    def describe(self, title: str) -> dict[str, Any]:
        steps = [self._step(step) for step in story(self.events)]
        meshes = [e["args"]["result"]["mesh"] for e in self.events if "result" in e["args"]]
        mesh = [(str(name), int(size)) for name, size in next(iter(meshes), []) if size > 1]
        if math.prod(size for _, size in mesh) > self.ranks:
            raise ValueError("the mesh is larger than the run")
        return {
            "title": title,
            "cut": bool(self.about["cut"]),
            "colours": list(map(colour, range(self.ranks))),
            "mesh": mesh,
            "sources": {str(k): dict(lines) for k, lines in self.about["sources"].items()},
            "steps": steps,
            "figures": list(self.figures),
        }

    def _step(self, step: Step) -> dict[str, Any]:
        inputs, outputs = narration.drawings(step)
        args = step.first["args"]
        shown = {
            "kind": str(step.category),
            "title": narration.title(step),
            "sentence": narration.sentence(step, self.ranks),
            "ranks": sorted(
                {rank for each in narration.walk(step) for rank in (*each.events, *each.receives)}
            ),
            "lines": [[str(name), int(line)] for name, line in args.get("lines", [])],
            "inputs": list(map(self._figure, inputs)),
            "outputs": list(map(self._figure, outputs)),
            "arrows": [
                [*pair, n] for pair, n in narration.arrows(step).items() if pair[1] < self.ranks
            ],
            "memory": {
                r: {str(k): int(n) for k, n in e["memory"].items()} for r, e in step.events.items()
            },
            # These are their message, so that is no step of its own.
            "children": []
            if step.category in ("move", "handover")
            else list(map(self._step, step.children)),
        }
        if step.category == "action":
            times = {r: [float(e["ts"]), float(e["ts"] + e["dur"])] for r, e in step.events.items()}
            shown["action"] = {
                "name": str(step.first["name"]),
                "ideal": list(map(float, args["ideal"])),
                "measured": times,
            }
        return shown

    def _figure(self, drawing: Drawing) -> int:
        return self.figures.setdefault(drawing._repr_html_(), len(self.figures))
