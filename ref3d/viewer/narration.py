"""What the page shows for a step: a title, one sentence, drawings, and what moved."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from ref3d.sharding.drawing import Drawing, format_ranks, format_size
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import Partial, Replicate, Shard
from ref3d.viewer.steps import Step

CALLS = {
    "all_reduce": "combine their arrays, and each gets the whole result",
    "reduce_scatter": "combine their arrays, and each keeps one piece of the result",
    "all_gather": "each send their piece to all the others",
    "all_to_all": "each send a different piece to each of the others",
    "broadcast": "get the root's array",
    "scatter": "each get one piece of the root's array",
    "gather": "send their arrays to the root",
    "barrier": "wait until all have arrived",
    "split": "form sub-groups",
    "recv": "wait for an array",
}
MOVES = {
    "slice": "Each rank on {axis} keeps only its own piece, which sends nothing",
    "keep": "One rank on {axis} keeps the value and the others hold zeros, which sends nothing",
    "pad": "Each rank on {axis} pads its piece with zeros, which sends nothing",
    "all_reduce": "The ranks on {axis} add up their terms, and each gets the sum",
    "reduce_scatter": "The ranks on {axis} add up their terms, and each keeps a piece of the sum",
    "all_gather": "The ranks on {axis} gather each other's pieces",
    "all_to_all": "The ranks on {axis} trade pieces, to cut the tensor another way",
}
ACTIONS = {
    "F": "the forward pass",
    "B": "the backward pass",
    "W": "the weights' gradients",
}


def walk(step: Step) -> Iterator[Step]:
    yield step
    for child in step.children:
        yield from walk(child)


def arrows(step: Step) -> Counter[tuple[int, int]]:
    """The bytes from each rank to each other, in this step and all inside it."""
    moved: Counter[tuple[int, int]] = Counter()
    for each in walk(step):
        for rank, event in each.events.items():
            for peer, count in event["args"].get("sent", {}).items():
                moved[rank, int(peer)] += int(count)
    return moved


def title(step: Step) -> str:
    name, args = str(step.first["name"]), step.first["args"]
    match step.category:
        case "action":
            return f"{name} on stage {args['stage']}"
        case "handover":
            return f"send {name[1:]} to stage {args['stage']}"
        case "gradient":
            return f"∂ {'.'.join(args['about'].split('.')[-2:])} of {name}"
        case "move" | "message" if args["about"] != "world":
            return f"{name} on {args['about']}"
        case "tensor":
            return f"{name} {args['result']['name']}".strip()
    return name


def sentence(step: Step, ranks: int) -> str:
    name, args = step.first["name"], step.first["args"]
    who = "All ranks" if len(step.events) == ranks > 1 else format_ranks(step.events).capitalize()
    each, sent = (
        "each of " + who.lower() if len(step.events) > 1 else who.lower(),
        sum(arrows(step).values()),
    )
    each = "each rank" if who == "All ranks" else each
    cost = f" ({format_size(sent)} sent in all)." if sent else "."
    because = f", because {args['why']}" if "why" in args else ""
    match step.category:
        case "tensor":
            return f"{each.capitalize()} makes its part of a tensor, and nothing is sent."
        case "op":
            pending = "Partial" in _real(args["result"])
            why = ", which gives one term of a sum that is still to be taken" if pending else ""
            return f"{each.capitalize()} computes {name} on what it holds{why}."
        case "gradient":
            pending = "Partial" in _real(args["result"])
            why = "; it saw only part of the work, so this is one term of a sum" if pending else ""
            return f"Backward: {each} finds the gradient of {name}'s operand {args['about']}{why}."
        case "move":
            return f"{MOVES[name].format(axis=args['about'])}{because}{cost}"
        case "message" if name == "send":
            pairs = [f"{rank} → {event['args']['pair'][2]}" for rank, event in step.events.items()]
            listed = ", ".join(pairs[:8]) + ", …" * (len(pairs) > 8)
            return f"An array goes from rank to rank: {listed}{because}{cost}"
        case "message":
            groups = "" if args["about"] == "world" else f", in their groups on {args['about']},"
            options = f" with {args['options']}" if args["options"] else ""
            subject = who if len(step.events) > 1 else f"The ranks ({who.lower()})"
            return f"{subject}{groups} {CALLS.get(name, 'meet')}: {name}{options}{because}{cost}"
        case "action":
            what = f"{ACTIONS[name[0]]} of micro-batch {name[1:]} on stage {args['stage']}"
            return f"{each.capitalize()} computes {what}{_calls(step)}{cost}"
        case "handover":
            what = "activations" if name[0] == "F" else "gradients"
            return f"The {what} of micro-batch {name[1:]} go to stage {args['stage']}{cost}"
        case "layer":
            return f"{each.capitalize()} runs the layer {name} {args['about']}{_calls(step)}{cost}"
    return f"{args['about']}{_calls(step)}{cost}"


def _real(tensor: Mapping[str, Any]) -> list[Any]:
    return [p for (_, ranks), p in zip(tensor["mesh"], tensor["placements"]) if ranks > 1]


def _calls(step: Step) -> str:
    counts = Counter(title(each) for each in walk(step) if each.category == "message")
    parts = [f"{count} × {call}" for call, count in counts.most_common()]
    return f", with {', '.join(parts)}" if 0 < len(parts) <= 3 else ""


def drawings(step: Step) -> tuple[list[Drawing], list[Drawing]]:
    """What goes in and what comes out. A fold shows the last tensor that was made inside it."""
    args = step.first["args"]
    if step.category == "handover" and step.children:
        return drawings(step.children[0])
    if step.category == "message":
        given = {rank: event["args"].get("input") for rank, event in step.events.items()}
        got = {
            rank: event["args"].get("output")
            for rank, event in (step.receives or step.events).items()
        }
        return _arrays("before" if not step.receives else "sent", given), _arrays(
            "after" if not step.receives else "received", got
        )
    if "result" in args:
        held = {
            rank: event["args"] for rank, event in step.events.items() if "result" in event["args"]
        }
        operands = range(len(args.get("operands", [])))
        inputs = [_tensor({r: own["operands"][i] for r, own in held.items()}) for i in operands]
        return inputs, [_tensor({rank: own["result"] for rank, own in held.items()})]
    inner = [each for each in walk(step) if "result" in each.first["args"]]
    if step.category not in ("action", "layer") or not inner:
        return [], []
    return drawings(inner[0])[0][:1], drawings(inner[-1])[1]


def _arrays(name: str, held: Mapping[int, Any]) -> list[Drawing]:
    arrays = {rank: (list(map(int, x["shape"])), x["values"]) for rank, x in held.items() if x}
    return [Drawing.of_arrays(name, arrays)] if arrays else []


def _tensor(held: Mapping[int, Mapping[str, Any]]) -> Drawing:
    return _draw(json.dumps(list(held.items())))  # training shows the same few again and again


def _shard(dim: int, sizes: list[int] | None, level: int = 0) -> Shard:
    return Shard(dim, sizes, level=level)


@lru_cache(maxsize=4096)
def _draw(pairs: str) -> Drawing:
    held = dict(json.loads(pairs))
    first = next(iter(held.values()))
    axes = tuple((str(name), int(ranks)) for name, ranks in first["mesh"])
    kinds: dict[str, Any] = {"Replicate": Replicate(), "Partial": Partial()}
    placements = (kinds[p] if isinstance(p, str) else _shard(*p) for p in first["placements"])
    sharding = Sharding.of(tuple(map(int, first["shape"])), axes, dict(zip(dict(axes), placements)))
    alike = all(
        own[key] == first[key] for own in held.values() for key in ("shape", "mesh", "placements")
    )
    if alike and all(own["at"] == rank for rank, own in held.items()):
        return Drawing.of_tensor(
            str(first["name"]), sharding, {r: own["values"] for r, own in held.items()}
        )
    # The ranks hold different tensors, or the mesh is of a sub-group: show the local arrays.
    return _arrays(
        str(first["name"]), {r: {**own, "shape": own["local_shape"]} for r, own in held.items()}
    )[0]
