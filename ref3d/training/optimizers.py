"""Optimizers and learning rates.

An optimizer knows nothing of ranks. It is given a weight, its gradient and its state as tensors
that all lie alike, sharded as ZeRO says, and it returns the new weight and the new state.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ref3d.arrays import Array, namespace
from ref3d.errors import check_number, whole_number
from ref3d.kernels import replaceable
from ref3d.nn.module import Parameter
from ref3d.tensor import ParallelTensor

State: TypeAlias = dict[str, ParallelTensor]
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


class Optimizer:
    lr: LearningRate

    @property
    def state_names(self) -> tuple[str, ...]:
        return ()

    def init(self, weight: Parameter) -> State:
        """The state before the first step: zeros that lie like the weight."""
        zeros = weight.mesh.xp.zeros_like
        return {name: weight.with_local(zeros(weight.local)) for name in self.state_names}

    def update(
        self, weight: Parameter, grad: ParallelTensor, state: State, lr: float, step: int
    ) -> tuple[ParallelTensor, State]:
        """The `step`-th update. It may reuse the memory of `weight` and `state`, but not `grad`."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as PyTorch has them."""

    lr: LearningRate = 1e-2
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_shared(self)
        check_number("momentum", self.momentum, 0, 1)

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(
        self, weight: Parameter, grad: ParallelTensor, state: State, lr: float, step: int
    ) -> tuple[ParallelTensor, State]:
        if self.weight_decay and weight.decays:
            grad = grad + float(self.weight_decay) * weight
        if not self.momentum:
            return weight - lr * grad, state
        velocity = float(self.momentum) * state["velocity"] + grad
        return weight - lr * velocity, {"velocity": velocity}


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019). The defaults are nanoGPT's."""

    lr: LearningRate = 1e-3
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        _check_shared(self)
        check_number("eps", self.eps, 1e-30)
        for beta in self.betas:
            check_number("a beta", beta, 0, 1)

    @property
    def state_names(self) -> tuple[str, ...]:
        return "m", "v"

    def update(
        self, weight: Parameter, grad: ParallelTensor, state: State, lr: float, step: int
    ) -> tuple[ParallelTensor, State]:
        # Each element is updated by itself, so a rank needs only its own arrays.
        new, m, v = adamw_update(
            weight.local,
            grad.local,
            state["m"].local,
            state["v"].local,
            lr=lr,
            betas=(float(self.betas[0]), float(self.betas[1])),
            eps=float(self.eps),
            decay=float(self.weight_decay) if weight.decays else 0.0,
            step=step,
        )
        return weight.with_local(new), {"m": weight.with_local(m), "v": weight.with_local(v)}


@replaceable
def adamw_update(
    weight: Array,
    grad: Array,
    m: Array,
    v: Array,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    step: int,
) -> tuple[Array, Array, Array]:
    beta1, beta2 = betas
    m = beta1 * m + (1 - beta1) * grad  # a running mean of the gradient
    v = beta2 * v + (1 - beta2) * grad * grad  # and of its square
    # Both start at zero, and so are too small in the first steps.
    m_hat = m / (1 - beta1**step)
    v_hat = v / (1 - beta2**step)
    direction = m_hat / (namespace(v).sqrt(v_hat) + eps)
    return weight - lr * (direction + decay * weight), m, v


def _check_shared(optimizer: SGD | AdamW) -> None:
    check_number("weight_decay", optimizer.weight_decay)
    if not callable(optimizer.lr):
        check_number("the learning rate", optimizer.lr)
