"""SGD, Adam, RMSprop and Muon as pure, differentiable rules that follow ``torch.optim``."""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import describe
from .._ranks import Shard
from .._torch.cuda_graphs import runs_for_capture
from .._torch.long_vectors import are_long_and_plain
from .._torch.transforms import batch_levels
from .._torch.types import PyTree
from .base import BuiltInRule, Rule
from .chunked_adam import AdamStep, Coefficients, safe_norm, safe_sqrt
from .schedules import FieldT, Hyperparameter, Value, check_hyperparameters, is_used
from .state import COUNT, RuleState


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
    check_hyperparameters(lr=lr, momentum=momentum, weight_decay=weight_decay)
    check_hyperparameters(at_least=-torch.inf, dampening=dampening)
    if nesterov and (not is_used(momentum) or is_used(dampening)):
        raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum=} and {dampening=}.")
    return SGD(lr, momentum, dampening, weight_decay, nesterov, maximize)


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
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise TypeError(
            f"betas must be a pair such as (0.9, 0.999), got {describe(betas)}. For a schedule, give each its own: "
            "betas=(lambda step: ..., 0.999)."
        ) from None
    check_hyperparameters(lr=lr, eps=eps, weight_decay=weight_decay, eps_root=eps_root)
    check_hyperparameters(at_least=0, below=1, **{"betas[0]": beta1, "betas[1]": beta2})
    return Adam(lr, beta1, beta2, eps, weight_decay, decoupled_weight_decay, maximize, eps_root, amsgrad)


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
    check_hyperparameters(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, eps_root=eps_root)
    return RMSprop(lr, alpha, eps, weight_decay, momentum, centered, maximize, eps_root)


@dataclass(frozen=True, eq=False)
class SGD(BuiltInRule[FieldT]):
    lr: FieldT
    momentum: FieldT
    dampening: FieldT
    weight_decay: FieldT
    nesterov: bool
    maximize: bool
    is_adaptive = False

    def initial_state(self, vector: Tensor) -> RuleState:
        return {}

    def update(
        self: "SGD[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        if is_used(self.momentum):
            _check_momentum_state(state)
            buffer = grad
            if "momentum_buffer" in state:
                buffer = self.momentum * state["momentum_buffer"] + (1 - self.dampening) * grad
            state = {"momentum_buffer": buffer}
            grad = grad + self.momentum * buffer if self.nesterov else buffer
        return descend(vector, self.lr, grad), state


@dataclass(frozen=True, eq=False)
class AdamBase(BuiltInRule[FieldT]):
    """The options, the state and the two kinds of weight decay that Adam, NAdam and RAdam share."""

    lr: FieldT
    beta1: FieldT
    beta2: FieldT
    eps: FieldT
    weight_decay: FieldT
    decoupled: bool
    maximize: bool
    eps_root: FieldT
    state_keys = "step", "exp_avg", "exp_avg_sq"

    def initial_state(self, vector: Tensor) -> RuleState:
        return step_zero() | zeros_for(vector, "exp_avg", "exp_avg_sq")

    def _gradient(self: "AdamBase[Value]", vector: Tensor, grad: Tensor) -> Tensor:
        return descent_gradient(vector, grad, 0 if self.decoupled else self.weight_decay, self.maximize)

    def _decayed(self: "AdamBase[Value]", vector: Tensor) -> Tensor:
        return vector * (1 - self.lr * self.weight_decay) if self.decoupled and is_used(self.weight_decay) else vector


@dataclass(frozen=True, eq=False)
class Adam(AdamBase[FieldT]):
    amsgrad: bool

    def update(
        self: "Adam[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = self._gradient(vector, grad)
        has_tensors = any(isinstance(value, Tensor) for value in (self.beta1, self.beta2, self.eps, self.eps_root))
        if not (has_tensors or self.amsgrad or runs_for_capture()) and are_long_and_plain(
            vector, grad, state["exp_avg"], state["exp_avg_sq"]
        ):
            return self._update_in_chunks(vector, grad, state, inplace)
        # torch.load may have put the count on a GPU. It stays there only for a graph, which cannot wait for a copy.
        step = (state["step"] if is_dynamo_compiling() or runs_for_capture() else state["step"].cpu()) + 1
        mean = self.beta1 * state["exp_avg"] + (1 - self.beta1) * grad
        square = self.beta2 * state["exp_avg_sq"] + (1 - self.beta2) * grad * grad
        new_state = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new_state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", square), square)
        correction1 = _as_factor(_bias_correction(self.beta1, step), vector)
        correction2 = _as_factor(_bias_correction(self.beta2, step), vector)
        if is_used(self.eps_root):
            root = safe_sqrt(square / correction2 + self.eps_root)
        else:
            root = safe_sqrt(square) / correction2.sqrt()  # it rounds as torch.optim does
        return descend(self._decayed(vector), self.lr, mean / correction1 / (root + self.eps)), new_state

    def _update_in_chunks(
        self: "Adam[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        step = state["step"].cpu() + 1
        beta1, beta2 = float(self.beta1), float(self.beta2)
        correction1 = 1 - beta1 ** float(step)
        correction2 = 1 - beta2 ** float(step)
        # These give the direction alone, with the bias corrections folded in.
        coefficients = Coefficients(
            beta1,
            beta2,
            eps_root=float(self.eps_root) * correction2,
            eps=float(self.eps) * correction2**0.5,
            rate=correction2**0.5 / correction1,
            keep=0,
        )
        moments = state["exp_avg"], state["exp_avg_sq"]
        decay = self.weight_decay if self.decoupled else 0
        if isinstance(self.lr, Tensor) or isinstance(decay, Tensor):  # autograd must see them
            direction, mean, square = AdamStep.apply(None, grad, *moments, coefficients, inplace)
            moved = descend(self._decayed(vector), self.lr, direction)
        else:
            coefficients = coefficients._replace(rate=-self.lr * coefficients.rate, keep=1 - self.lr * decay)
            moved, mean, square = AdamStep.apply(vector, grad, *moments, coefficients, inplace)
        return moved, {"step": step, "exp_avg": mean, "exp_avg_sq": square}


@dataclass(frozen=True, eq=False)
class RMSprop(BuiltInRule[FieldT]):
    lr: FieldT
    alpha: FieldT
    eps: FieldT
    weight_decay: FieldT
    momentum: FieldT
    centered: bool
    maximize: bool
    eps_root: FieldT
    state_keys = ("square_avg",)

    def initial_state(self, vector: Tensor) -> RuleState:
        return zeros_for(vector, "square_avg")

    def update(
        self: "RMSprop[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        square = self.alpha * state["square_avg"] + (1 - self.alpha) * grad * grad
        new_state = {**state, "square_avg": square}  # a momentum that a schedule has set to 0 keeps its buffer
        if self.centered:
            mean = new_state["grad_avg"] = self.alpha * state.get("grad_avg", 0.0) + (1 - self.alpha) * grad
            square = square - mean * mean
        if is_used(self.eps_root):
            square = square + self.eps_root
        direction = grad / (safe_sqrt(square) + self.eps)
        if is_used(self.momentum):
            direction = new_state["momentum_buffer"] = self.momentum * state.get("momentum_buffer", 0.0) + direction
        return descend(vector, self.lr, direction), new_state


def _check_momentum_state(state: PyTree) -> None:
    """SGD's state is empty at first, so another rule's would pass for a new one."""
    if not isinstance(state, Mapping) or any(key not in ("momentum_buffer", COUNT) for key in state):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else describe(state)
        raise ValueError(
            f"state must be a dict with 'momentum_buffer', or an empty one, got {found}. Leave it out to start a new "
            "momentum. To go on from a torch.optim optimizer, use fp.from_optimizer."
        )


def _bias_correction(beta: Value, step: Tensor) -> Tensor:
    """Return ``1 - beta**step``."""
    if not isinstance(beta, Tensor) or beta.is_cpu:
        return 1 - beta**step
    beta = beta.to(torch.promote_types(beta.dtype, torch.float32))  # some devices have no float64
    step = beta.new_ones(()) * step.to(beta.dtype)  # unlike a copy to the device, this does not block
    # In float32, the subtraction would lose most digits of a beta that is near 1. The clamp keeps the unused branch's
    # gradient finite at beta = 0.
    return torch.where(beta > 0.5, -torch.expm1(step * beta.clamp(min=0.5).log()), 1 - beta**step)


def _as_factor(value: Tensor, vector: Tensor) -> Tensor:
    """Cast ``value`` for use with ``vector``. A scalar stays on the CPU, as a copy to a GPU would block."""
    is_scalar = value.dim() == 0 and not is_dynamo_compiling() and not batch_levels(value)
    return value.to(vector.dtype) if is_scalar else value.to(vector)


def step_zero() -> RuleState:
    """Return the count of a new state. It has double precision, in which torch.optim computes bias corrections."""
    return {"step": torch.zeros((), dtype=torch.float64, device="cpu")}


def zeros_for(vector: Tensor, *names: str) -> RuleState:
    return {name: torch.zeros_like(vector) for name in names}


def descent_gradient(vector: Tensor, grad: Tensor, weight_decay: Value, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * vector if is_used(weight_decay) else grad


def descend(vector: Tensor, lr: Value, direction: Tensor) -> Tensor:
    return vector - lr * direction if isinstance(lr, Tensor) else vector.add(direction, alpha=-lr)


ADJUSTMENTS = None, "original", "match_rms_adamw", "spectral_unclamped"


def muon(
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Hyperparameter, Hyperparameter, Hyperparameter] = (3.4445, -4.775, 2.0315),
    eps: Hyperparameter = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Rule:
    """``torch.optim.Muon``, for the matrices that ``grouped`` gives it.

    A tensor with more dimensions, such as a convolution's weight, counts as a matrix with one row for each filter.
    Its Newton-Schulz iteration runs in the vector's precision. torch's runs in bfloat16, which would drown the
    meta-gradient in rounding, so the two differ by a percent or two of a step.

    Args:
        lr: The learning rate.
        weight_decay: How fast the matrix shrinks, as in ``adamw``.
        momentum: How much of the mean gradient each step keeps.
        nesterov: Look one step ahead along the momentum.
        ns_coefficients: The iteration's linear, cubic and quintic coefficients.
        eps: The least norm that the matrix is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: How the rate follows the matrix's shape: ``"original"``, the default, ``"match_rms_adamw"``
            or ``"spectral_unclamped"``.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> rule = fp.grouped(net, [("weight", fp.muon(0.02)), ("bias", fp.adamw(0.01))])
    """
    check_hyperparameters(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    if adjust_lr_fn not in ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn must be one of {ADJUSTMENTS}, got {adjust_lr_fn!r}.")
    has_three = isinstance(ns_coefficients, Sized) and len(ns_coefficients) == 3
    if not has_three or not isinstance(ns_steps, int) or ns_steps < 0:
        raise ValueError(f"muon needs three ns_coefficients and ns_steps >= 0, got {ns_coefficients} and {ns_steps=}.")
    for coefficient in ns_coefficients:
        check_hyperparameters(at_least=-torch.inf, ns_coefficients=coefficient)
    return Muon(lr, weight_decay, momentum, nesterov, *ns_coefficients, eps, ns_steps, adjust_lr_fn)


@dataclass(frozen=True, eq=False)
class Muon(BuiltInRule[FieldT]):
    lr: FieldT
    weight_decay: FieldT
    momentum: FieldT
    nesterov: bool
    linear: FieldT
    cubic: FieldT
    quintic: FieldT
    eps: FieldT
    ns_steps: int
    adjust_lr_fn: str | None
    shard: Shard | None = None  # if it is given only this rank's rows of the matrix
    state_keys = ("momentum_buffer",)
    needs_matrix = True

    @property
    def elementwise(self) -> bool:
        return False

    def sharded(self, shard: Shard) -> Self:
        return replace(super().sharded(shard), shard=shard)

    def initial_state(self, vector: Tensor) -> RuleState:
        if vector.dim() < 2:
            raise ValueError(
                f"muon works on matrices, got {describe(vector)}. Select those for it with "
                "fp.grouped(net, [(matrices, fp.muon(lr)), (others, fp.adamw(lr))])."
            )
        return {"momentum_buffer": torch.zeros_like(vector)}

    def update(
        self: "Muon[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        mean = self.momentum * state["momentum_buffer"] + (1 - self.momentum) * grad
        direction = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
        if self.shard is not None:
            direction = self.shard.all_gather(direction)
        matrix = direction.flatten(1)
        rows, columns = matrix.shape
        matrix = self._orthogonalise(matrix.T).T if rows > columns else self._orthogonalise(matrix)
        direction = matrix.reshape(direction.shape)
        if self.shard is not None:
            direction = self.shard.local_rows(direction)
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        elif self.adjust_lr_fn == "spectral_unclamped":
            scale = math.sqrt(rows / columns)
        else:
            scale = math.sqrt(max(1, rows / columns))
        decayed = vector * (1 - self.lr * self.weight_decay)
        return descend(decayed, self.lr * scale, direction), {"momentum_buffer": mean}

    def _orthogonalise(self: "Muon[Value]", matrix: Tensor) -> Tensor:
        """Run the Newton-Schulz iteration on a ``matrix`` that has no more rows than columns."""
        matrix = matrix / safe_norm(matrix).to(matrix.real.dtype).clamp(min=self.eps)
        for _ in range(self.ns_steps):
            gram = matrix @ matrix.T
            matrix = self.linear * matrix + (self.cubic * gram + self.quintic * (gram @ gram)) @ matrix
        return matrix
