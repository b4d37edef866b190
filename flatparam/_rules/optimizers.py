"""Pure, differentiable update rules that follow ``torch.optim``."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._messages import describe
from .._stored.names import stored
from .._torch.transforms import batch_levels
from .chunked_adam import AdamStep, Coefficients, suits
from .safe_math import root
from .schedules import Hyperparameter, RuleState, Scheduled, check, used


@runtime_checkable
class Rule(Protocol):
    """An update rule for ``unroll``. Both methods are pure: they return new tensors and change none.

    >>> class Signs:
    ...     def init(self, vector):
    ...         return ()
    ...
    ...     def step(self, vector, grad, state):
    ...         return vector - grad.sign(), state
    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), Signs()).vector
    tensor([-2.])
    """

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
    """``torch.optim.SGD``. Here as in every rule, a number may be a tensor that broadcasts against the vector,
    or a function of the number of steps taken.

    With ``g = grad + weight_decay * w``: ``b = momentum * b + (1 - dampening) * g``, starting from ``b = g``,
    and ``w = w - lr * b``, or ``w - lr * (g + momentum * b)`` with ``nesterov``.

    Args:
        lr: The learning rate.
        momentum: How much of ``b`` each step keeps.
        dampening: How much of ``g`` is left out of ``b``.
        weight_decay: This times the vector is added to the gradient.
        nesterov: Look one step ahead along the momentum.
        maximize: Go up the gradient.

    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.sgd(1.0, momentum=0.5)).vector
    tensor([-2.5000])
    """
    check(lr=lr, momentum=momentum, weight_decay=weight_decay)
    if nesterov and (not used(momentum) or used(dampening)):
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
    eps_root: Hyperparameter = 0,
) -> Rule:
    """``torch.optim.Adam``: ``w = w - lr * m / (sqrt(v + eps_root) + eps)``.

    ``m`` and ``v`` are the bias-corrected means of ``g`` and ``g**2``. An ``eps_root`` such as 1e-8 keeps the step
    smooth where ``g`` is near zero, and so keeps the meta-gradient useful.

    Args:
        lr: The learning rate.
        betas: How much of ``m`` and of ``v`` each step keeps.
        eps: Added to the root.
        weight_decay: This times the vector is added to the gradient.
        amsgrad: Use the largest ``v`` so far.
        maximize: Go up the gradient.
        decoupled_weight_decay: Decay as ``adamw`` does.
        eps_root: Added under the root. torch has no such argument.

    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.adam(0.1)).vector
    tensor([-0.2000])
    """
    if callable(betas):
        raise TypeError(
            "betas must be a pair, got a function. Schedule each on its own: betas=(lambda step: ..., 0.999)."
        )
    beta1, beta2 = betas
    check(lr=lr, eps=eps, weight_decay=weight_decay, eps_root=eps_root)
    check(below=1, **{"betas[0]": beta1, "betas[1]": beta2})
    return _Adam(lr, beta1, beta2, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay, eps_root)


def adamw(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    eps_root: Hyperparameter = 0,
) -> Rule:
    """``torch.optim.AdamW``: ``w = (1 - lr * weight_decay) * w``, then Adam's step.

    Args:
        lr: The learning rate.
        betas: How much of ``m`` and of ``v`` each step keeps.
        eps: Added to the root.
        weight_decay: How fast the vector shrinks.
        amsgrad: Use the largest ``v`` so far.
        maximize: Go up the gradient.
        eps_root: Added under the root. torch has no such argument.

    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.adamw(0.1, weight_decay=1.0)).vector
    tensor([-0.1900])
    """
    return adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True, eps_root=eps_root
    )


def rmsprop(
    lr: Hyperparameter = 1e-2,
    alpha: Hyperparameter = 0.99,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    momentum: Hyperparameter = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
    eps_root: Hyperparameter = 0,
) -> Rule:
    """``torch.optim.RMSprop``: ``w = w - lr * g / (sqrt(v + eps_root) + eps)``, where ``v`` is a mean of ``g**2``.

    Args:
        lr: The learning rate.
        alpha: How much of ``v`` each step keeps.
        eps: Added to the root.
        weight_decay: This times the vector is added to the gradient.
        momentum: How much of the previous step each step keeps.
        centered: Take the squared mean of ``g`` away from ``v``.
        maximize: Go up the gradient.
        eps_root: Added under the root. torch has no such argument.

    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.rmsprop(0.1, alpha=0)).vector
    tensor([-0.2000])
    """
    check(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, eps_root=eps_root)
    return _RMSprop(lr, alpha, eps, weight_decay, momentum, centered, maximize, eps_root)


@stored("sgd")
@dataclass(frozen=True, eq=False)
class _SGD(Scheduled):
    lr: Any
    momentum: Any
    dampening: Any
    weight_decay: Any
    nesterov: bool
    maximize: bool

    def start(self, vector: Tensor) -> RuleState:
        return {}

    def update(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        grad = _descent_gradient(vector, grad, self.weight_decay, self.maximize)
        if used(self.momentum):
            buffer = grad
            if "momentum_buffer" in state:
                buffer = self.momentum * state["momentum_buffer"] + (1 - self.dampening) * grad
            state = {"momentum_buffer": buffer}
            grad = grad + self.momentum * buffer if self.nesterov else buffer
        return descend(vector, self.lr, grad), state


@stored("adam")
@dataclass(frozen=True, eq=False)
class _Adam(Scheduled):
    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    weight_decay: Any
    amsgrad: bool
    maximize: bool
    decoupled: bool
    eps_root: Any = 0
    needs = "step", "exp_avg", "exp_avg_sq"

    def start(self, vector: Tensor) -> RuleState:
        # In double precision, as torch.optim computes the bias corrections.
        return {"step": torch.zeros((), dtype=torch.float64, device="cpu")} | _zeros(vector, "exp_avg", "exp_avg_sq")

    def update(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        grad = _descent_gradient(vector, grad, 0 if self.decoupled else self.weight_decay, self.maximize)
        step, moments = state["step"] + 1, (state["exp_avg"], state["exp_avg_sq"])
        constant = not any(isinstance(value, Tensor) for value in (self.beta1, self.beta2, self.eps, self.eps_root))
        if constant and not self.amsgrad and suits(vector, grad, *moments):
            return self._in_chunks(vector, grad, step, moments)
        mean = self.beta1 * state["exp_avg"] + (1 - self.beta1) * grad
        square = self.beta2 * state["exp_avg_sq"] + (1 - self.beta2) * grad * grad
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", square), square)
        first, second = (_as_factor(1 - beta**step, vector) for beta in (self.beta1, self.beta2))
        spread = root(square / second + self.eps_root) if used(self.eps_root) else root(square) / second.sqrt()
        return descend(self._decayed(vector), self.lr, mean / first / (spread + self.eps)), new

    def _decayed(self, vector: Tensor) -> Tensor:
        return vector * (1 - self.lr * self.weight_decay) if self.decoupled and used(self.weight_decay) else vector

    def _in_chunks(self, vector: Tensor, grad: Tensor, step: Tensor, moments: Any) -> tuple[Tensor, RuleState]:
        first, second = (1 - beta ** float(step) for beta in (self.beta1, self.beta2))
        decay = self.weight_decay if self.decoupled else 0
        shared = self.beta1, self.beta2, self.eps_root * second, self.eps * second**0.5
        scale = second**0.5 / first
        if isinstance(self.lr, Tensor) or isinstance(decay, Tensor):
            direction, mean, square = AdamStep.apply(None, grad, *moments, Coefficients(*shared, scale, 0))
            moved = descend(self._decayed(vector), self.lr, direction)
        else:
            coefficients = Coefficients(*shared, -self.lr * scale, 1 - self.lr * decay)
            moved, mean, square = AdamStep.apply(vector, grad, *moments, coefficients)
        return moved, {"step": step, "exp_avg": mean, "exp_avg_sq": square}


@stored("rmsprop")
@dataclass(frozen=True, eq=False)
class _RMSprop(Scheduled):
    lr: Any
    alpha: Any
    eps: Any
    weight_decay: Any
    momentum: Any
    centered: bool
    maximize: bool
    eps_root: Any = 0
    needs = ("square_avg",)

    def start(self, vector: Tensor) -> RuleState:
        return _zeros(vector, "square_avg")

    def update(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        grad = _descent_gradient(vector, grad, self.weight_decay, self.maximize)
        spread = self.alpha * state["square_avg"] + (1 - self.alpha) * grad * grad
        new = {"square_avg": spread}
        if self.centered:
            mean = new["grad_avg"] = self.alpha * state.get("grad_avg", 0.0) + (1 - self.alpha) * grad
            spread = spread - mean * mean
        direction = grad / (root(spread + self.eps_root if used(self.eps_root) else spread) + self.eps)
        if used(self.momentum):
            direction = new["momentum_buffer"] = self.momentum * state.get("momentum_buffer", 0.0) + direction
        return descend(vector, self.lr, direction), new


def _as_factor(value: Tensor, vector: Tensor) -> Tensor:
    """A scalar stays on the CPU, from where it reaches a GPU with the kernel and not by a blocking copy."""
    is_scalar = value.dim() == 0 and not is_dynamo_compiling() and not batch_levels(value)
    return value.to(vector.dtype) if is_scalar else value.to(vector)


def _zeros(vector: Tensor, *names: str) -> RuleState:
    if vector.is_complex():
        raise TypeError(f"adaptive rules need a real vector, got {describe(vector)}. Use fp.sgd.")
    return {name: torch.zeros_like(vector) for name in names}


def _descent_gradient(vector: Tensor, grad: Tensor, weight_decay: float | Tensor, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * vector if used(weight_decay) else grad


def descend(vector: Tensor, lr: float | Tensor, direction: Tensor) -> Tensor:
    return vector - lr * direction if isinstance(lr, Tensor) else vector.add(direction, alpha=-lr)


def is_rule(rule: object) -> bool:
    return hasattr(rule, "init") and hasattr(rule, "step")


def check_rule(rule: object, argument: str) -> None:
    if not is_rule(rule):
        raise TypeError(f"{argument} must be a rule such as fp.sgd(0.1), got {describe(rule)}.")
