"""The private protocols that torch expects of an optimizer, and workarounds for torch's own optimizers and schedulers.

``MaskedOptimizer`` needs the first three parts, and ``from_optimizer`` the last.

Upstream: pytorch/pytorch#75224 (loading casts the state). No report of the others is known.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import StateDict, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves

from .autograd import register_post_accumulate_hook

Loss = TypeVar("Loss")
# A parameter group, or only its options. An optimizer may keep values of any type there.
Options = dict[str, Any]

# The keys of the scalars that torch.optim keeps for each tensor.
SCALAR_STATE_KEYS = {"step", "mu_product", "eta", "mu"}


# Two optimizers on one gradient, under a GradScaler.
#
# Two MaskedOptimizers may train different entries of ``flat_param``, and so share its ``.grad``. ``scaler.step(a)``
# divides that whole gradient by the scale, in place. ``scaler.step(b)`` would divide it again, and ``b`` would silently
# take far too small a step. So each gradient gets a record of who has stepped on it, and an optimizer that finds
# another's record tells the scaler not to divide.


class _StepRecord:
    """The optimizers that have stepped on a parameter's current gradient.

    The record must end when the next backward pass writes a new, scaled gradient. Comparing the tensor's identity would
    not show that, because ``zero_grad(set_to_none=False)`` and DDP's bucket views reuse the tensor. So the record is a
    post-accumulate-grad hook of the parameter, which removes itself when it runs.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.grad = weakref.ref(parameter.grad)
        self.optimizers: set[weakref.ref[Optimizer]] = set()
        self.handle = register_post_accumulate_hook(parameter, self)

    def __call__(self, parameter: Tensor) -> None:
        self.handle.remove()

    @staticmethod
    def find(parameter: Tensor | None) -> "_StepRecord | None":
        hooks = {} if parameter is None else parameter._post_accumulate_grad_hooks or {}
        return next((hook for hook in hooks.values() if isinstance(hook, _StepRecord)), None)


class SharedGradOptimizer(Optimizer):
    """An optimizer of one parameter, whose ``.grad`` it can share with others of its class under one ``GradScaler``.

    The first one to step on a gradient lets the scaler unscale it. Later ones claim to unscale it themselves, as fused
    optimizers do, and then use it as it is. The first cannot claim that too, because Lightning refuses to clip the
    gradients of such an optimizer.

    A subclass's ``step`` starts with ``_should_skip_step`` and ends with ``_record_step``.
    """

    @property
    def _parameter(self) -> Tensor | None:
        """The parameter, or None if this optimizer shares no gradient after all."""
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If True, ``GradScaler.step`` does not unscale, and sets ``found_inf`` and ``grad_scale`` for the step."""
        return self._record_of_others() is not None

    def _record_of_others(self) -> _StepRecord | None:
        """Return the record of the current gradient, if other optimizers have stepped on it and this one has not."""
        grad = None if self._parameter is None else self._parameter.grad
        record = _StepRecord.find(self._parameter)
        if grad is None or record is None or record.grad() is not grad:
            return None
        # A scaler steps each optimizer once per gradient. If this one is in the record already, the user has written a
        # new gradient without a backward pass, and that one is still scaled.
        return None if weakref.ref(self) in record.optimizers else record

    def _should_skip_step(self) -> bool:
        """Return whether the scaler has found an overflow and left the skipping to this optimizer."""
        attributes = vars(self)
        if "found_inf" not in attributes:
            return False
        # The scaler passes no scale if the user has called scaler.unscale_ for this optimizer as well as for the first.
        if attributes.get("grad_scale") is None:
            # The scaler deletes its two attributes only if the step returns. Left here, they would break the next step.
            attributes.pop("grad_scale", None)
            del attributes["found_inf"]
            raise RuntimeError(
                "two MaskedOptimizers share flat_param.grad, and it was unscaled for both, so it has been divided "
                "twice. Call scaler.unscale_ only for the optimizer that steps first, or use one with two groups."
            )
        return bool(attributes["found_inf"])

    def _record_step(self) -> None:
        """Note that this optimizer has stepped on the current gradient, which is therefore unscaled."""
        if self._parameter is None or self._parameter.grad is None:
            return
        record = self._record_of_others()
        if record is None:
            self._forget_steps()
            record = _StepRecord(self._parameter)
        record.optimizers.add(weakref.ref(self))

    def _forget_steps(self) -> None:
        if (record := _StepRecord.find(self._parameter)) is not None:
            record.handle.remove()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._forget_steps()
        super().zero_grad(set_to_none)


# Hooks. An optimizer that overrides state_dict and load_state_dict must run the user's hooks for those itself.


def run_state_dict_pre_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_state_dict_pre_hooks.values():
        hook(optimizer)


def run_state_dict_post_hooks(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    for hook in optimizer._optimizer_state_dict_post_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def run_load_pre_hooks(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, dict(state_dict)) or state_dict
    return state_dict


def run_load_post_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether ``optimizer.step()`` runs more than its class's method, flatparam's hooks and a scheduler's counter."""
    global_hooks = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
    are_ours = all(getattr(hook, "__module__", "").startswith("flatparam.") for hook in global_hooks)
    # A scheduler puts its counter on the instance, as a wrapper of whatever method was there.
    step = vars(optimizer).get("step")
    is_replaced = step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
    return has_step_hooks(optimizer) or not are_ours or is_replaced


def without_accelerates_wrapper(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's wrapper, which Trainer uses and which does not change its steps."""
    while f"{type(optimizer).__module__}.{type(optimizer).__name__}" == "accelerate.optimizer.AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def step_without_global_hooks(optimizer: Optimizer, closure: Callable[[], Loss] | None) -> Loss | None:
    """Run ``optimizer.step`` inside another optimizer's step, which already runs the global step hooks.

    torch wraps each class's ``step`` in a function that runs all hooks, and marks that wrapper as ``hooked``. This goes
    round the wrapper, unless ``optimizer`` has hooks of its own, or a scheduler has patched its ``step``.
    """
    args = () if closure is None else (closure,)
    step: Callable[..., Loss | None] = optimizer.step
    if getattr(step, "hooked", False) and not has_step_hooks(optimizer) and "step" not in vars(optimizer):
        return step.__wrapped__(optimizer, *args)  # type: ignore[attr-defined]
    return step(*args)


# Workarounds for torch's own optimizers.


@contextmanager
def unfuse_mixed_sgd_groups(optimizer: Optimizer) -> Iterator[None]:
    """Turn ``fused`` off for SGD groups in which only some tensors have a momentum yet. Fused SGD fails on those."""

    def is_mixed(group: Options) -> bool:
        has_state = [bool(optimizer.state.get(tensor)) for tensor in group["params"]]
        return any(has_state) and not all(has_state)

    sgd_groups = optimizer.param_groups if isinstance(optimizer, SGD) else []
    mixed = [group for group in sgd_groups if group["fused"] and is_mixed(group)]
    try:
        for group in mixed:
            group["fused"] = False
        yield
    finally:
        for group in mixed:
            group["fused"] = True


def load_state_exactly(optimizer: Optimizer, state: Mapping[int, dict[str, Tensor]], groups: list[Options]) -> None:
    """Load ``state`` and ``groups``, and keep the dtype of scalars such as NAdam's ``mu_product``.

    ``load_state_dict`` casts every scalar but ``step`` to its parameter's dtype, so a resumed run would differ.
    """
    indices = [index for group in groups for index in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    parameter_at = dict(zip(indices, parameters, strict=True))
    cast_keys = SCALAR_STATE_KEYS - {"step"}
    # Newer releases of torch warn when they cast. So the state goes in already cast, and the scalars get their exact
    # values back afterwards.
    cast_state = {index: dict(saved) for index, saved in state.items()}
    for index, saved in state.items():
        for key, value in saved.items():
            if key != "step" and isinstance(value, Tensor) and parameter_at[index].is_floating_point():
                cast_state[index][key] = value.to(parameter_at[index].dtype)
    optimizer.load_state_dict({"state": cast_state, "param_groups": groups})
    for index, saved in state.items():
        loaded = optimizer.state[parameter_at[index]]
        for key in cast_keys & saved.keys():
            loaded[key] = saved[key].to(loaded[key].device, copy=True)


def build_with_disjoint_groups(
    optimizer_class: Callable[..., Optimizer], groups: list[Options], defaults: Options
) -> Optimizer:
    """Return ``optimizer_class(groups, **defaults)``, for groups that are known to share no tensor.

    ``add_param_group`` compares each group with all earlier ones, which takes quadratic time. So while the constructor
    runs, that method is shown an optimizer with no groups yet.
    """
    if not isinstance(optimizer_class, type):
        return optimizer_class(groups, **defaults)
    optimizer: Optimizer = object.__new__(optimizer_class)

    def add_without_comparing(group: Options) -> None:
        all_groups = optimizer.param_groups
        optimizer.param_groups = []
        type(optimizer).add_param_group(optimizer, group)
        all_groups.extend(optimizer.param_groups)
        optimizer.param_groups = all_groups

    vars(optimizer)["add_param_group"] = add_without_comparing
    type(optimizer).__init__(optimizer, groups, **defaults)
    del vars(optimizer)["add_param_group"]
    return optimizer


# Schedulers. They have no public way to tell a later step's values, so copies of them are stepped ahead.


def copy_without_parameters(schedulers: Sequence[LRScheduler], groups: list[Options]) -> list[LRScheduler]:
    """Return copies of one optimizer's ``schedulers``, which write into ``groups`` instead."""
    stand_in = _GroupsOnly()
    stand_in.param_groups = groups
    stand_in.defaults = dict(schedulers[0].optimizer.defaults)
    memo: dict[int, object] = {}
    seen: list[LRScheduler] = []
    waiting: list[object] = list(schedulers)
    while waiting:
        value = waiting.pop()
        if isinstance(value, Optimizer):
            memo[id(value)] = stand_in
        elif isinstance(value, LRScheduler) and not any(value is each for each in seen):
            seen.append(value)
            waiting += tree_leaves(vars(value))
        elif isinstance(value, MethodType | partial) and not isinstance(getattr(value, "__self__", None), LRScheduler):
            memo[id(value)] = value  # its owner may be a whole experiment, with its model and its data
    return copy.deepcopy(list(schedulers), memo)


class _GroupsOnly:
    """All that a scheduler reads of its optimizer. The private flags tell it that steps are taken as it expects."""

    param_groups: list[Options]
    defaults: Options
    _opt_called = True

    def step(self) -> None:
        pass

    vars(step)["_wrapped_by_lr_sched"] = True
