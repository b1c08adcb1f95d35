"""What `ref3d train` runs on each rank: a GPT on a text, with validation and a sample."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ref3d.arrays import as_dtype
from ref3d.comm.communicator import Communicator
from ref3d.comm.launch import launch
from ref3d.errors import UsageError
from ref3d.models import GPT, GPTConfig
from ref3d.nn import cross_entropy
from ref3d.pipeline.stage import check_stages
from ref3d.tensor import Mesh
from ref3d.tensor.random import Field
from ref3d.training.layout import Layout
from ref3d.training.model import Layers, Model, check_memory
from ref3d.training.optimizers import Optimizer
from ref3d.training.text import Corpus
from ref3d.training.trainer import Stats, Trainer

# Rank 0 logs each step's figures here, as the record's `metrics`. Logs are the one way from a rank
# to its caller that every backend has.
progress = logging.getLogger("ref3d.progress")

SAMPLE_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Run:
    config: GPTConfig
    layout: Layout
    optimizer: Optimizer
    steps: int
    batch_size: int
    clip: float | None
    seed: int
    backend: str
    device: str

    def make_layers(self, mesh: Mesh) -> Layers:
        return GPT(mesh, self.config, seed=self.seed).layers

    @property
    def trainer_options(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "clip": self.clip, "seed": self.seed}

    def launch(self, fn: Callable[..., Any], *args: Any, trace: str | None = None) -> list[Any]:
        ranks = self.layout.world_size
        return launch(fn, ranks, args=args, backend=self.backend, device=self.device, trace=trace)

    def check(self) -> Model:
        """Find, with no rank and no weight, what would stop this run. Return who holds what."""
        config, layout = self.config, self.layout
        schedule = layout.make_schedule()
        check_stages(config.layers, schedule.stages, layout.pp)
        if self.backend not in ("shm", "threads") or self.device != "cpu":
            return Model.on_paper(self.make_layers, layout)  # this machine's memory is not theirs
        # Low estimates first: even describing an absurd model would take long.
        itemsize = as_dtype(config.dtype).itemsize
        weights = (12 * config.layers * config.width + config.seq_len) * config.width
        check_memory(2 * weights * itemsize, "its weights and gradients")
        kept = 1 if layout.recompute == "full" else config.layers
        scores = config.heads * config.seq_len // 2 * (layout.recompute != "selective")
        tokens = self.batch_size * config.seq_len // schedule.microbatches
        check_memory(tokens * kept * (16 * config.width + scores) * itemsize, "its activations")
        model = Model.on_paper(self.make_layers, layout)
        model.check_fits(self.optimizer)
        return model


@dataclass(frozen=True)
class RankReport:
    stats: Stats
    sample: bytes


def train(comm: Communicator, run: Run, corpus: Corpus, eval_every: int, sample: int) -> RankReport:
    trainer = Trainer(
        comm, run.make_layers, cross_entropy, layout=run.layout, **run.trainer_options
    )
    for step in range(1, run.steps + 1):
        with np.errstate(all="ignore"):  # a run that diverges gets one message, below
            result = trainer.step(*corpus.batch(run.seed, step, run.batch_size))
        if not math.isfinite(result.loss if trainer.loss_scale else result.grad_norm):
            raise UsageError(
                f"training diverged at step {step}, with loss {result.loss}; lower --lr"
            )
        metrics = asdict(result)
        if step == run.steps or step % eval_every == 0:
            metrics["val_loss"] = validate(trainer, corpus, run.batch_size)
        if comm.rank == 0:
            progress.info("step %d", step, extra={"metrics": metrics})
    return RankReport(trainer.stats(), generate(trainer, corpus, sample, run.seed))


def validate(trainer: Trainer, corpus: Corpus, batch_size: int) -> float:
    # With no tape to hold, larger batches fit, and they spend less of their time on messages.
    batches = list(corpus.validation_batches(4 * batch_size))
    losses = [trainer.evaluate(inputs, targets) for inputs, targets in batches]
    return float(np.average(losses, weights=[len(inputs) for inputs, _ in batches]))


def generate(trainer: Trainer, corpus: Corpus, count: int, seed: int) -> bytes:
    """Carry on from the start of the validation text. Every rank draws the same bytes."""
    tokens = corpus.validation[: corpus.seq_len].tolist()
    for draw in Field((seed, "sample"), (count,), (slice(0, count),)).uniform(np):
        logits = trainer.predict(np.array([tokens[-corpus.seq_len :]]))[0, -1].astype(np.float64)
        odds = np.exp((logits - logits.max()) / SAMPLE_TEMPERATURE).cumsum()
        tokens.append(int((odds < draw * odds[-1]).sum()))
    return bytes(tokens[corpus.seq_len :])
