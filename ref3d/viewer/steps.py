"""From each rank's events to one story: a tree of steps, each taken by some ranks together.

Ranks run the same program, so the n-th time that one line does one thing on one rank belongs with
the n-th time on the others. Scopes, such as a pipeline action or a layer, become folds.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from ref3d.trace.recorder import Event

# Calls that move no array, and would only interrupt the story.
_HEADERS_ALONE = (
    "Mesh checksum draw from_local names outputs local_map requires_grad lengths tallies"
)
BOOKKEEPING = {("message", name) for name in _HEADERS_ALONE.split()}


@dataclass(eq=False)
class Step:
    events: dict[int, Event] = field(default_factory=dict)  # by rank
    children: list["Step"] = field(default_factory=list)
    receives: dict[int, Event] = field(default_factory=dict)  # that meet these sends, by rank

    @property
    def first(self) -> Event:
        return next(iter(self.events.values()))

    @property
    def category(self) -> str:
        return self.first["cat"]


def story(events: list[Event]) -> list[Step]:
    """Every event gets `memory`: its rank's, as last recorded before the event's end."""
    inside: dict[tuple[int, Any], list[Event]] = {}
    memory: dict[int, Any] = {}
    receives: dict[Any, Event] = {}
    sends = {
        _pairing(event)
        for event in events
        if event.get("cat") == "message" and event["name"] == "send"
    }
    for event in events:
        rank = event["pid"]
        if event["ph"] == "C":
            memory[rank] = event["args"]
        elif event["ph"] == "X" and (event["cat"], event["name"]) not in BOOKKEEPING:
            event["memory"] = memory.get(rank, {})
            if event["cat"] == "message" and event["name"] == "recv" and _pairing(event) in sends:
                receives[_pairing(event)] = event
            else:
                inside.setdefault((rank, event["args"]["parent"]), []).append(event)

    def steps_in(scopes: dict[int, Any]) -> list[Step]:
        steps = _merge({rank: inside.pop((rank, scope), []) for rank, scope in scopes.items()})
        for step in steps:
            step.children = steps_in({rank: e["args"]["id"] for rank, e in step.events.items()})
            if step.category == "message" and step.first["name"] == "send":
                met = filter(None, (receives.get(_pairing(e)) for e in step.events.values()))
                step.receives = {event["pid"]: event for event in met}
        return steps

    return steps_in(dict.fromkeys(sorted({rank for rank, _ in inside})))


def _pairing(event: Event) -> Any:
    return tuple(event["args"]["pair"])


def _merge(by_rank: dict[int, list[Event]]) -> list[Step]:
    """Join the ranks' events into steps, in an order that agrees with every rank's own."""
    steps: dict[Any, Step] = {}
    queues: dict[int, deque[Step]] = {}
    for rank, events in by_rank.items():
        seen: Counter[Any] = Counter()
        for event in events:
            args = event["args"]
            kind = event["cat"], event["name"], repr(args.get("lines")), args.get("about")
            seen[kind] += 1
            step = steps.setdefault((kind, seen[kind]), Step())
            step.events[rank] = event
            queues.setdefault(rank, deque()).append(step)

    def urgency(step: Step) -> tuple[bool, int, float]:
        """Best is a step that is next for all its ranks; then the one that is due first."""
        blocked = any(queues[rank][0] is not step for rank in step.events)
        own = step.events.values()
        if "ideal" in step.first["args"]:  # as scheduled, which a busy machine would jumble
            return blocked, 1, step.first["args"]["ideal"][0] - 1e-9 * (step.category != "action")
        return blocked, 2 * (step.category == "phase"), min(event["ts"] for event in own)

    ordered = []
    while heads := dict.fromkeys(queue[0] for queue in queues.values() if queue):
        ordered.append(step := min(heads, key=urgency))
        for rank in step.events:
            queues[rank].remove(step)
    return ordered
