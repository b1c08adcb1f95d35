"""Optimizers and learning rates.

Each element is updated on its own, so an optimizer knows nothing of ranks: it is handed flat
pieces of the weights, and it makes no difference which.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ref3d.arrays import Array, namespace
from ref3d.errors import check_number, whole_number

LearningRate: TypeAlias = float | Callable[[int], float]  # a function gets the step, from 1


@dataclass(frozen=True)
class WarmupCosine:
    """Rises in a line to `peak` at step `warmup`, then falls as a cosine to `floor` × `peak`."""

    peak: float
    warmup: int
    steps: int
    floor: float = 0.1

    def __post_init__(self) -> None:
        check_number("the learning rate", self.peak)
        check_number("floor", self.floor)
        whole_number("warmup", self.warmup, 0)
        whole_number("steps", self.steps, 1)

    def __call__(self, step: int) -> float:
        if step <= self.warmup:
            return self.peak * step / self.warmup
        progress = min(1, (step - self.warmup) / max(1, self.steps - self.warmup))
        return self.peak * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2)


@dataclass(frozen=True)
class SGD:
    """v = momentum v + g + decay w;  w -= lr v."""

    lr: LearningRate = 1e-2
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_shared(self)
        check_number("momentum", self.momentum, 0, 1)

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _update(
        self, w: Array, g: Array, state: list[Array], lr: float, decay: float, count: int
    ) -> None:
        """Change `w` and `state` in place, for the `count`-th time. `g` may be overwritten."""
        if decay:
            g += decay * w
        if state:
            state[0] *= self.momentum
            state[0] += g
        w -= lr * (state[0] if state else g)


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019). The defaults are nanoGPT's.

    m = β₁ m + (1 - β₁) g;  v = β₂ v + (1 - β₂) g²;  w -= lr (m̂ / (√v̂ + eps) + decay w),
    where m̂ = m / (1 - β₁ᵗ) and v̂ = v / (1 - β₂ᵗ).
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.1

    state_names = ("m", "v")

    def __post_init__(self) -> None:
        _check_shared(self)
        check_number("eps", self.eps, 1e-30)
        for beta in self.betas:
            check_number("a beta", beta, 0, 1)

    def _update(
        self, w: Array, g: Array, state: list[Array], lr: float, decay: float, count: int
    ) -> None:
        """Change `w` and `state` in place, for the `count`-th time. `g` may be overwritten."""
        xp, (m, v), (beta1, beta2) = namespace(w), state, self.betas
        m *= beta1
        m += (1 - beta1) * g
        g *= g
        g *= 1 - beta2
        v *= beta2
        v += g
        correction = math.sqrt(1 - beta2**count)
        change = xp.sqrt(v, out=g)
        change += self.eps * correction
        xp.divide(m, change, out=change)
        change *= lr * correction / (1 - beta1**count)
        if decay:
            w *= 1 - lr * decay
        w -= change


Optimizer: TypeAlias = SGD | AdamW


def _check_shared(optimizer: Optimizer) -> None:
    check_number("weight_decay", optimizer.weight_decay)
    if not callable(optimizer.lr):
        check_number("the learning rate", optimizer.lr)
