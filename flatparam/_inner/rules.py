"""Pure, differentiable update rules that follow ``torch.optim``."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from .._messages import describe
from .._stored.names import stored

Hyperparameter = float | Tensor
State = dict[str, Tensor]


@runtime_checkable
class Rule(Protocol):
    """An update rule for ``unroll``. Both methods are pure: they return new tensors and change none."""

    def init(self, vector: Tensor, /) -> Any:
        """The state before the first step: tensors in any nest of tuples, lists and dicts."""

    def step(self, vector: Tensor, grad: Tensor, state: Any, /) -> tuple[Tensor, Any]:
        """The next vector and the next state."""


def sgd(
    lr: Hyperparameter = 1e-3,
    momentum: Hyperparameter = 0,
    dampening: Hyperparameter = 0,
    weight_decay: Hyperparameter = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """``torch.optim.SGD``. Here as in every rule, a number may be a tensor that broadcasts against the vector.

    With ``g = grad + weight_decay * w``: ``b = momentum * b + (1 - dampening) * g``, starting from ``b = g``,
    and ``w = w - lr * b``, or ``w - lr * (g + momentum * b)`` with ``nesterov``.
    """
    _check(lr=lr, momentum=momentum, weight_decay=weight_decay)
    if nesterov and (not _used(momentum) or _used(dampening)):
        raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum=} and {dampening=}.")
    return _SGD(lr, momentum, dampening, weight_decay, nesterov, maximize)


def adam(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Rule:
    """``torch.optim.Adam``: ``w = w - lr * m / (sqrt(v) + eps)``, with the bias-corrected means of g and g**2."""
    beta1, beta2 = betas
    _check(lr=lr, eps=eps, weight_decay=weight_decay)
    _check(below=1, **{"betas[0]": beta1, "betas[1]": beta2})
    return _Adam(lr, beta1, beta2, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay)


def adamw(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """``torch.optim.AdamW``: ``w = (1 - lr * weight_decay) * w``, then Adam's step."""
    return adam(lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)


def rmsprop(
    lr: Hyperparameter = 1e-2,
    alpha: Hyperparameter = 0.99,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    momentum: Hyperparameter = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """``torch.optim.RMSprop``: ``v = alpha * v + (1 - alpha) * g**2`` and ``w = w - lr * g / (sqrt(v) + eps)``."""
    _check(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
    return _RMSprop(lr, alpha, eps, weight_decay, momentum, centered, maximize)


@stored("sgd")
@dataclass(frozen=True, eq=False)
class _SGD:
    lr: Hyperparameter
    momentum: Hyperparameter
    dampening: Hyperparameter
    weight_decay: Hyperparameter
    nesterov: bool
    maximize: bool

    def init(self, vector: Tensor) -> State:
        return {}

    def step(self, vector: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        grad = _descent_gradient(vector, grad, self.weight_decay, self.maximize)
        if _used(self.momentum):
            buffer = grad
            if "momentum_buffer" in state:
                buffer = self.momentum * state["momentum_buffer"] + (1 - self.dampening) * grad
            state = {"momentum_buffer": buffer}
            grad = grad + self.momentum * buffer if self.nesterov else buffer
        return _descend(vector, self.lr, grad), state


@stored("adam")
@dataclass(frozen=True, eq=False)
class _Adam:
    lr: Hyperparameter
    beta1: Hyperparameter
    beta2: Hyperparameter
    eps: Hyperparameter
    weight_decay: Hyperparameter
    amsgrad: bool
    maximize: bool
    decoupled: bool

    def init(self, vector: Tensor) -> State:
        # In double precision, as torch.optim computes the bias corrections.
        return {"step": torch.zeros((), dtype=torch.float64, device="cpu")} | _zeros(vector, "exp_avg", "exp_avg_sq")

    def step(self, vector: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        grad = _descent_gradient(vector, grad, 0 if self.decoupled else self.weight_decay, self.maximize)
        if self.decoupled and _used(self.weight_decay):
            vector = vector * (1 - self.lr * self.weight_decay)
        step = state["step"] + 1
        mean = self.beta1 * state["exp_avg"] + (1 - self.beta1) * grad
        square = self.beta2 * state["exp_avg_sq"] + (1 - self.beta2) * grad * grad
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", square), square)
        first, second = ((1 - beta**step).to(vector) for beta in (self.beta1, self.beta2))
        return _descend(vector, self.lr, mean / first / (_root(square) / second.sqrt() + self.eps)), new


@stored("rmsprop")
@dataclass(frozen=True, eq=False)
class _RMSprop:
    lr: Hyperparameter
    alpha: Hyperparameter
    eps: Hyperparameter
    weight_decay: Hyperparameter
    momentum: Hyperparameter
    centered: bool
    maximize: bool

    def init(self, vector: Tensor) -> State:
        return _zeros(vector, "square_avg")

    def step(self, vector: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        grad = _descent_gradient(vector, grad, self.weight_decay, self.maximize)
        spread = self.alpha * state["square_avg"] + (1 - self.alpha) * grad * grad
        new = {"square_avg": spread}
        if self.centered:
            mean = new["grad_avg"] = self.alpha * state.get("grad_avg", 0.0) + (1 - self.alpha) * grad
            spread = spread - mean * mean
        direction = grad / (_root(spread) + self.eps)
        if _used(self.momentum):
            direction = new["momentum_buffer"] = self.momentum * state.get("momentum_buffer", 0.0) + direction
        return _descend(vector, self.lr, direction), new


def _check(*, below: float = torch.inf, **hyperparameters: object) -> None:
    for name, value in hyperparameters.items():
        if isinstance(value, Tensor):
            continue  # a learned value may go anywhere
        if not isinstance(value, int | float):
            raise TypeError(
                f"{name} must be a number or a tensor, got {describe(value)}. For one value per step, give "
                "unroll one rule per step."
            )
        if not 0 <= value < below:
            raise ValueError(f"{name} must be in [0, {below}), got {value}.")


def _used(hyperparameter: Hyperparameter) -> bool:
    """A tensor counts even at zero, where its gradient need not be."""
    return isinstance(hyperparameter, Tensor) or hyperparameter != 0


def _zeros(vector: Tensor, *names: str) -> State:
    if vector.is_complex():
        raise TypeError(f"adaptive rules need a real vector, got {describe(vector)}. Use fp.sgd.")
    return {name: torch.zeros_like(vector) for name in names}


def _descent_gradient(vector: Tensor, grad: Tensor, weight_decay: Hyperparameter, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * vector if _used(weight_decay) else grad


def _descend(vector: Tensor, lr: Hyperparameter, direction: Tensor) -> Tensor:
    return vector - lr * direction if isinstance(lr, Tensor) else vector.add(direction, alpha=-lr)


def _root(value: Tensor) -> Tensor:
    """The square root, with slope 0 at 0. Its infinite slope there would make the whole meta-gradient NaN."""
    zero = value == 0
    return value.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
