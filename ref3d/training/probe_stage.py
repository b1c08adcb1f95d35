"""A stage as probe.py needs it: it runs each layer in three ways, and compares the results."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ref3d.nn.layer_tape import detached, uniform_gradient
from ref3d.nn.trees import Tree, leaves, named_leaves, tree_map, with_leaves
from ref3d.pipeline.stage import Layer, Microbatch, call_layer
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.random import Field
from ref3d.training.batches import Batch
from ref3d.training.probe_compare import Rounding, dim_of_rows, distance, joined, magnitude
from ref3d.training.weights import Weights

NEARLY_ZERO = 0.01
LOSS_SCALE = 1024  # or float16 might flush the loss's gradient to zero

Named = dict[str, ParallelTensor]


class Ways(NamedTuple):
    first: Microbatch
    second: Microbatch
    both: Microbatch


class Finding(NamedTuple):
    evidence: str
    is_certain: bool  # or else it may be a near tie, which rounding has tipped


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial(Microbatch):
    """Its tree is a list, with a tree for each of the `ways`."""

    ways: Ways
    targets: Batch | None
    about: str
    # The evidence against each layer, by its name. None is the loss, or else the last outputs.
    findings: dict[str | None, Finding] = field(default_factory=dict)

    def find(self, layer: str | None, evidence: str, is_certain: bool = True) -> None:
        self.findings.setdefault(layer, Finding(f"for {self.about}, {evidence}", is_certain))


@dataclass
class ProbingStage:
    mesh: Mesh
    layers: Sequence[Layer]
    is_last: bool
    weights: Weights
    tests_layers: bool
    joins_outputs: bool  # as `predict` does

    def forward(self, trial: Trial, trees: list[Tree]) -> Tree:
        for layer in self.layers:
            with self.weights.gathered(layer), self._with_no_weight_at_zero(layer):
                trees = self._through(layer, trial, trees)
        if not self.is_last:
            return trees
        if len(trees) == len(trial.ways):
            if trial.targets is not None:
                self._compare_losses(trial, trees)
            elif self.joins_outputs:
                self._compare_outputs(trial, trees)
        return []

    def _through(self, layer: Layer, trial: Trial, inputs: list[Tree]) -> list[Tree]:
        """The third tree is dropped if the layer fails on it, as one made for one size does."""
        results = [self._call(layer, way, x) for way, x in zip(trial.ways[:2], inputs)]
        # The parts have a real step's shapes, and have passed. So no error of a step is lost here.
        if len(inputs) == len(trial.ways):
            with contextlib.suppress(Exception):
                results.append(self._call(layer, trial.ways.both, inputs[-1]))
        outputs = [y for y, _ in results]
        if len(results) < len(trial.ways):
            return outputs

        named = [named_leaves(y, "output") for y in outputs]
        count = len(named[-1])
        for name in {name: None for _, extra in results for name in extra}:
            for own, way, (_, extra) in zip(named, trial.ways, results):
                own[name] = extra.get(name, ParallelTensor.zeros(way.rows, self.mesh))
        rounding = Rounding.of([inputs, results, list(layer.weights)])
        firsts, seconds, wholes = named
        for name, whole in wholes.items():
            parts = firsts.get(name), seconds.get(name)
            dim = dim_of_rows(parts, whole, trial.ways.first.rows)
            if dim is None:  # a later layer, or the loss, will show what becomes of it
                continue
            wholes[name] = detached(joined(parts, whole, dim), whole.requires_grad)
            if self.tests_layers and (off := distance(wholes[name], whole)) > rounding.tolerance:
                trial.find(
                    layer.name, f"its {name} differs by {100 * off:.2g}%", rounding.has_no_ties
                )
        return [*outputs[:2], with_leaves(outputs[-1], list(wholes.values())[:count])]

    def _call(self, layer: Layer, way: Microbatch, x: Tree) -> tuple[Tree, Named]:
        """The outputs and the extra losses, on no tape."""
        y, tape = call_layer(layer, way, x, self.mesh)
        extra = {}
        terms: Counter[str] = Counter()
        for name, per_row in tape.extra_losses:
            terms[name] += 1
            extra[f"term {terms[name]} of the extra loss {name!r}"] = per_row.detach()
        return tree_map(lambda each: detached(each, each.requires_grad), y), extra

    @contextlib.contextmanager
    def _with_no_weight_at_zero(self, layer: Layer) -> Iterator[None]:
        """A gate or an adapter that starts from zero would hide what its branch does later on."""
        before = {}
        try:
            for parameter in layer.weights if self.tests_layers else ():
                local = parameter.local
                if parameter.requires_grad and local.size and abs(local).max() < NEARLY_ZERO:
                    weight = self.weights.of[parameter]
                    before[weight] = parameter.with_local(local)
                    std = 1 / math.sqrt(max(parameter.shape)) if parameter.ndim > 1 else 1
                    noise = Field(weight.name, parameter.shape, parameter.slices)
                    weight.show(parameter.with_local(noise.normal(self.mesh.xp, local.dtype, std)))
            yield
        finally:
            for weight, value in before.items():
                weight.show(value)

    # The end of the model

    def _compare_losses(self, trial: Trial, outputs: list[Tree]) -> None:
        results = [self._loss(way, y) for way, y in zip(trial.ways[:2], outputs)]
        try:
            results.append(self._loss(trial.ways.both, outputs[-1]))
        except Exception:  # as for a layer
            return
        losses, (firsts, seconds, wholes) = zip(*results)
        rounding = Rounding.of([outputs, losses, trial.targets])

        # The gradient shows a wrong share even while all rows have about the same loss.
        for name, whole in wholes.items():
            parts = firsts.get(name), seconds.get(name)
            dim = dim_of_rows(parts, whole, trial.ways.first.rows)
            off = 0 if dim is None else distance(joined(parts, whole, dim), whole)
            if off > rounding.tolerance:
                trial.find(None, f"its gradient differs by {100 * off:.2g}% when they are apart")

        *apart, together = (way.share * float(x.to_dense()) for way, x in zip(trial.ways, losses))
        # A loss may be near 0 because its terms cancel, which leaves their rounding errors.
        noise = 4 * rounding.eps * magnitude(leaves(outputs[-1]), self.mesh)
        if abs(sum(apart) - together) > rounding.tolerance * sum(map(abs, apart)) + noise:
            trial.find(None, f"it is {together:.9g} together, and {sum(apart):.9g} apart")

    def _loss(self, way: Microbatch, outputs: Tree) -> tuple[ParallelTensor, Named]:
        """With the gradients of those outputs that can have one."""
        assert way.loss is not None
        loss, tape = call_layer(way.loss, way, outputs, self.mesh)
        tape.start_backward([uniform_gradient(loss, LOSS_SCALE * way.share)], row_share=0).run()
        gradients = {}
        for (name, y), g in zip(named_leaves(outputs, "").items(), tape.input_gradients()):
            if y.requires_grad:
                gradients[name] = y.with_local(self.mesh.xp.zeros_like(y.local)) if g is None else g
        return loss.detach(), gradients

    def _compare_outputs(self, trial: Trial, outputs: list[Tree]) -> None:
        firsts, seconds, wholes = (named_leaves(each, "output") for each in outputs)
        tolerance = Rounding.of([outputs, list(self.weights.of)]).tolerance
        for name, whole in wholes.items():
            if name not in firsts or name not in seconds or whole.ndim == 0:
                continue  # `predict` refuses that anyway
            parts = firsts[name], seconds[name]
            fits = all(part.shape[1:] == whole.shape[1:] for part in parts)
            if not fits or sum(map(len, parts)) != len(whole):
                shapes = f"{whole.shape} together, and {parts[0].shape} for the first apart"
                trial.find(None, f"the {name} has shape {shapes}")
            elif (off := distance(joined(parts, whole, 0), whole)) > tolerance:
                trial.find(None, f"the {name} then differs by {100 * off:.2g}%")
