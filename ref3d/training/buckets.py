"""When each bucket gathers its weights and synchronises its gradients."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from ref3d.errors import UsageError
from ref3d.pipeline.stage import Layer
from ref3d.tensor import Mesh
from ref3d.training.model import Model
from ref3d.training.optimizers import Optimizer
from ref3d.training.zero import Bucket


class Buckets:
    """This rank's buckets. The stages tell it when a layer's weights and gradients are due."""

    def __init__(self, model: Model, mesh: Mesh, optimizer: Optimizer) -> None:
        self.optimizer, self._zero, pp = optimizer, model.layout.zero, mesh.group("pp")
        self.all: list[Bucket] = []
        self._of: dict[Layer, list[Bucket]] = {}
        self._layers: Counter[Bucket] = Counter()  # how many of this rank's layers use each
        groups = {
            ranks: pp.subgroup(ranks, "pp", "tied")
            for ranks in map(model.holders, model.local_sizes(mesh.position))
        }
        for weights in model.buckets(mesh.position):
            bucket = Bucket(weights, groups[model.holders(weights[0])], self._zero, optimizer)
            self.all.append(bucket)
            uses = dict.fromkeys(use for weight in weights for use in model.uses[weight])
            for stage, layer in uses:
                if model.schedule.owners[stage] == pp.rank:
                    self._of.setdefault(layer, []).append(bucket)
                    self._layers[bucket] += 1
        for name, weight in model.weights.items():
            if pp.rank not in model.holders(weight):
                vars(weight).pop("local", None)
                weight.source = partial(_elsewhere, name)
        self._due: Counter[Bucket] = Counter()
        self._syncing: list[Bucket] = []

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self.all)

    def zero_grad(self, microbatches: int) -> None:
        for bucket in self:
            bucket.zero_grad()
            self._due[bucket] = microbatches * self._layers[bucket]

    @contextlib.contextmanager
    def using(self, layer: Layer) -> Iterator[None]:
        for bucket in self._of.get(layer, ()):
            bucket.gather()
        yield
        for bucket in self._of.get(layer, ()):
            bucket.release()

    def gradients_done(self, layer: Layer) -> None:
        """A bucket starts its sync after its last gradient of the step, or of each micro-batch.

        It then has one layer's backward in which to finish. With more than that on their way,
        the buffers of the collectives would eat up what ZeRO saves.
        """
        while self._syncing:
            self._syncing.pop().settle()
        for bucket in self._of.get(layer, ()):
            bucket.release()
            self._due[bucket] -= 1
            due = self._due[bucket] % self._layers[bucket] if self._zero >= 2 else self._due[bucket]
            if not due:
                bucket.start_sync()
                self._syncing.append(bucket)


def _elsewhere(name: str) -> NoReturn:
    raise UsageError(f"weight {name} is on another pipeline stage; use trainer.dense_weights()")
