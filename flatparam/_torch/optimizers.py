"""The private protocols that torch expects of an optimizer, and the quirks of its own optimizers.

Upstream: pytorch/pytorch#75224 (loading casts the state). No report of the others is known.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp import grad_scaler
from torch.optim import SGD, Optimizer

# The scalars that torch.optim keeps for each tensor.
COUNTERS = {"step", "mu_product", "eta", "mu"}


class ScalerAwareOptimizer(Optimizer):
    """Unscales gradients as it reads them, so that several such optimizers can share one ``.grad``.

    ``GradScaler.step`` then lends it ``found_inf`` and ``grad_scale``. The second is None if ``unscale_`` has
    already been called for this optimizer.
    """

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Lightning takes it to mean that unscale_ cannot be used, and so refuses to clip.
        return sys._getframe(1).f_globals is vars(grad_scaler)

    def _scaler_found_overflow(self, parameter: Tensor) -> bool:
        found_inf = getattr(self, "found_inf", None)
        if found_inf is None or parameter.grad is None:
            return False
        # By optimizer that has stepped on this gradient: whether it was unscaled in place for it.
        users = vars(parameter.grad).setdefault("_scaler_users", {})
        users[id(self)] = getattr(self, "grad_scale", None) is None
        if len(users) > 1 and any(users.values()):
            raise RuntimeError(
                "two MaskedOptimizers share flat_param.grad, so scaler.unscale_ unscales it for both and it ends "
                "up divided twice. Use one optimizer with two groups, or leaves from net.split."
            )
        return bool(found_inf)

    def _unscaled(self, grad: Tensor) -> Tensor:
        scale = getattr(self, "grad_scale", None)
        return grad if scale is None else grad / scale.to(grad.device)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    vars(parameter.grad).pop("_scaler_users", None)
        super().zero_grad(set_to_none)

    # A subclass that writes its own state_dict and load_state_dict runs the registered hooks through these.

    def _before_saving(self) -> None:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)

    def _after_saving(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def _before_loading(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        return state_dict

    def _after_loading(self) -> None:
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)


def inner_step(optimizer: Optimizer, *closure: Any) -> Any:
    """``optimizer.step``, without the global hooks, which the step around it runs."""
    step: Any = optimizer.step
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if getattr(step, "hooked", False) and not own_hooks and "step" not in vars(optimizer):
        return step.__wrapped__(optimizer, *closure)
    return step(*closure)


@contextmanager
def allowing_new_tensors(optimizer: Optimizer) -> Iterator[None]:
    """Fused SGD fails on a group in which only some tensors have a momentum, so such a step is not fused."""
    groups = optimizer.param_groups if isinstance(optimizer, SGD) else []
    mixed = [g for g in groups if g["fused"] and len({bool(optimizer.state.get(p)) for p in g["params"]}) > 1]
    try:
        for group in mixed:
            group["fused"] = False
        yield
    finally:
        for group in mixed:
            group["fused"] = True


def load_exactly(optimizer: Optimizer, state: dict[int, Any], groups: list[dict[str, Any]]) -> None:
    """``load_state_dict``, except that scalars such as NAdam's ``mu_product`` keep their dtype and so their value."""
    indices = [index for group in groups for index in group["params"]]
    tensors = dict(zip(indices, (p for group in optimizer.param_groups for p in group["params"]), strict=True))
    scalars = {
        index: {key: value for key, value in own.items() if key in COUNTERS - {"step"}} for index, own in state.items()
    }
    # Newer releases warn when they cast, so these go in already cast, and are put right afterwards.
    cast = {i: state[i] | {key: value.to(tensors[i].dtype) for key, value in own.items()} for i, own in scalars.items()}
    optimizer.load_state_dict({"state": cast, "param_groups": groups})
    for index, own in scalars.items():
        loaded = optimizer.state[tensors[index]]
        loaded.update({key: value.to(loaded[key].device, copy=True) for key, value in own.items()})


def with_groups(kind: Callable[..., Optimizer], groups: list[dict[str, Any]], options: dict[str, Any]) -> Optimizer:
    """``kind(groups, **options)``, for groups known to be disjoint. torch compares each with all before it."""
    if not isinstance(kind, type):
        return kind(groups, **options)
    optimizer: Any = object.__new__(kind)

    def add_alone(group: dict[str, Any]) -> None:
        earlier, optimizer.param_groups = optimizer.param_groups, []
        type(optimizer).add_param_group(optimizer, group)
        earlier += optimizer.param_groups
        optimizer.param_groups = earlier

    optimizer.add_param_group = add_alone
    optimizer.__init__(groups, **options)
    del optimizer.add_param_group
    return optimizer
