"""The rest of ``torch.optim`` as rules, for ``from_optimizer``. Each has the state keys of torch's class.

torch's own ``differentiable=True`` will not do. Where a gradient is exactly zero, its square roots have an infinite
slope, which makes the whole meta-gradient NaN. Numbers that torch keeps for a whole tensor, such as ``step``, are
double-precision scalars on the CPU here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import BuiltInRule
from .chunked_adam import safe_sqrt
from .optimizers import AdamBase, descend, descent_gradient, step_zero, zeros_for
from .schedules import FieldT, Value
from .state import RuleState


@dataclass(frozen=True, eq=False)
class Adadelta(BuiltInRule[FieldT]):
    lr: FieldT
    rho: FieldT
    eps: FieldT
    weight_decay: FieldT
    maximize: bool
    state_keys = "square_avg", "acc_delta"

    def initial_state(self, vector: Tensor) -> RuleState:
        return zeros_for(vector, *self.state_keys)

    def update(
        self: "Adadelta[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        square = _moving_mean(self.rho, state["square_avg"], grad * grad)
        delta = safe_sqrt(state["acc_delta"] + self.eps) / safe_sqrt(square + self.eps) * grad
        new_state = {"square_avg": square, "acc_delta": _moving_mean(self.rho, state["acc_delta"], delta * delta)}
        return descend(vector, self.lr, delta), new_state


@dataclass(frozen=True, eq=False)
class Adagrad(BuiltInRule[FieldT]):
    lr: FieldT
    lr_decay: FieldT
    weight_decay: FieldT
    initial_accumulator_value: FieldT
    eps: FieldT
    maximize: bool
    eps_root: FieldT
    state_keys = "step", "sum"

    def initial_state(self, vector: Tensor) -> RuleState:
        initial = self.at_step(0).hyperparameters()["initial_accumulator_value"]
        return step_zero() | {"sum": zeros_for(vector, "sum")["sum"] + initial}

    def update(
        self: "Adagrad[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        total = state["sum"] + grad * grad
        lr = self.lr / (1 + state["step"] * self.lr_decay)
        direction = grad / (safe_sqrt(total + self.eps_root) + self.eps)
        return descend(vector, lr, direction), {"step": state["step"] + 1, "sum": total}


@dataclass(frozen=True, eq=False)
class Adamax(BuiltInRule[FieldT]):
    lr: FieldT
    beta1: FieldT
    beta2: FieldT
    eps: FieldT
    weight_decay: FieldT
    maximize: bool
    state_keys = "step", "exp_avg", "exp_inf"

    def initial_state(self, vector: Tensor) -> RuleState:
        return step_zero() | zeros_for(vector, "exp_avg", "exp_inf")

    def update(
        self: "Adamax[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        step = state["step"] + 1
        mean = _moving_mean(self.beta1, state["exp_avg"], grad)
        largest = torch.maximum(self.beta2 * state["exp_inf"], grad.abs() + self.eps)
        moved = descend(vector, self.lr / (1 - self.beta1**step), mean / largest)
        return moved, {"step": step, "exp_avg": mean, "exp_inf": largest}


@dataclass(frozen=True, eq=False)
class ASGD(BuiltInRule[FieldT]):
    """``eta`` is the rate for the next step, and ``mu`` the next vector's share in the average ``ax``."""

    lr: FieldT
    lambd: FieldT
    alpha: FieldT
    t0: FieldT
    weight_decay: FieldT
    maximize: bool
    state_keys = "step", "ax"
    is_adaptive = False

    def initial_state(self, vector: Tensor) -> RuleState:
        return step_zero() | {"ax": torch.zeros_like(vector)}

    def update(
        self: "ASGD[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, self.weight_decay, self.maximize)
        step = state["step"] + 1
        eta = state.get("eta", self.lr)
        moved = descend(vector * (1 - self.lambd * eta), eta, grad)
        return moved, {
            "step": step,
            "ax": state["ax"] + state.get("mu", 1) * (moved - state["ax"]),
            "eta": self.lr / (1 + self.lambd * self.lr * step) ** self.alpha,
            "mu": 1 / (step - self.t0).clamp(min=1),
        }


@dataclass(frozen=True, eq=False)
class _AdamVariant(AdamBase[FieldT]):
    def update(
        self: "_AdamVariant[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = self._gradient(vector, grad)
        new_state = {key: state[key] for key in ("mu_product",) if key in state} | {
            "step": state["step"] + 1,
            "exp_avg": _moving_mean(self.beta1, state["exp_avg"], grad),
            "exp_avg_sq": _moving_mean(self.beta2, state["exp_avg_sq"], grad * grad),
        }
        return self._move(self._decayed(vector), grad, new_state)

    def _move(self: "_AdamVariant[Value]", vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        """Finish the step. ``state`` has the new count and the new moments."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class NAdam(_AdamVariant[FieldT]):
    momentum_decay: FieldT

    def _move(self: "NAdam[Value]", vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        step = state["step"]
        mu, next_mu = (self.beta1 * (1 - 0.5 * 0.96 ** (each * self.momentum_decay)) for each in (step, step + 1))
        product = mu * state.get("mu_product", 1)
        mean = (1 - mu) / (1 - product) * grad + next_mu / (1 - product * next_mu) * state["exp_avg"]
        root = safe_sqrt(state["exp_avg_sq"] / (1 - self.beta2**step) + self.eps_root)
        return descend(vector, self.lr, mean / (root + self.eps)), state | {"mu_product": product}


@dataclass(frozen=True, eq=False)
class RAdam(_AdamVariant[FieldT]):
    def _move(self: "RAdam[Value]", vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        step = state["step"]
        beta2 = self.beta2
        correction2 = 1 - beta2**step
        direction = state["exp_avg"] / (1 - self.beta1**step)
        # The lengths of the simple moving averages that the second moment resembles: in the limit, and at this step.
        rho_inf = 2 / (1 - beta2) - 1
        rho = rho_inf - 2 * step * beta2**step / correction2
        # The first steps are not adaptive. That is a mask, because a compiled step cannot branch on the count.
        is_early = (rho <= 5).to(vector.real.dtype)
        rectifier = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
        factor = torch.where(rho > 5, rectifier * correction2, 0).sqrt()
        root = safe_sqrt(state["exp_avg_sq"] + self.eps_root * correction2)
        scale = factor / (root + self.eps + is_early) + is_early
        return descend(vector, self.lr, direction * scale), state


@dataclass(frozen=True, eq=False)
class Rprop(BuiltInRule[FieldT]):
    """It uses only the gradient's signs, so no meta-gradient passes through the loss."""

    lr: FieldT
    shrink: FieldT
    grow: FieldT
    smallest: FieldT
    largest: FieldT
    maximize: bool
    state_keys = ("prev",)

    def initial_state(self, vector: Tensor) -> RuleState:
        return zeros_for(vector, "prev")

    def update(
        self: "Rprop[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        grad = descent_gradient(vector, grad, 0, self.maximize)
        agreement = grad * state["prev"]
        size = state["step_size"] if "step_size" in state else torch.zeros_like(vector) + self.lr
        size = torch.where(agreement > 0, size * self.grow, torch.where(agreement < 0, size * self.shrink, size))
        size = size.clamp(min=self.smallest).clamp(max=self.largest)
        grad = grad.masked_fill(agreement < 0, 0)
        return vector - grad.sign() * size, {"prev": grad, "step_size": size}


def _moving_mean(keep: Value, mean: Tensor, value: Tensor) -> Tensor:
    return keep * mean + (1 - keep) * value
