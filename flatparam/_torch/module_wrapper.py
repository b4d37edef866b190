"""A base class for a module that wraps another and stays out of its checkpoints.

Upstream: pytorch/pytorch#49723.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._undo import UndoStack, run_with_undo


class ModuleWrapper(nn.Module):
    """Saves and loads the child ``module`` as if it stood in this module's place.

    Subclasses learn of torch's private protocols through the methods that are left open.
    """

    def _settle(self, undo: UndoStack) -> None:
        """Bring the wrapped module up to date, and keep other threads out of it until ``undo`` is unwound."""
        raise NotImplementedError

    def _walking(self) -> None:
        """Learn that the tree is being walked, as it is for ``parameters()`` on this module or on one above it."""
        raise NotImplementedError

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """As ``nn.Module.named_modules``."""
        self._walking()
        return super().named_modules(*args, **kwargs)

    def _prepare_replica(self, replica: Self) -> None:
        """Finish a shallow copy for DataParallel. Runs in the calling thread."""
        raise NotImplementedError

    def _migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        """Translate this module's part of a checkpoint into the wrapped module's keys."""
        return state

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        self._prepare_replica(replica)
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def apply(undo: UndoStack) -> None:
            self._settle(undo)
            for child in self._modules.values():  # the wrapped module converts the vector, so even without recurse
                child._apply(fn)  # type: ignore[union-attr]
            managed = [key for key in self._parameters if self._manages(key)]
            undo.set([(self._parameters, key, None) for key in managed])
            nn.Module._apply(self, fn, False)

        run_with_undo(apply)
        return self

    def _manages(self, key: str) -> bool:
        """Whether the parameter ``key`` stands for weights of the wrapped module."""
        raise NotImplementedError

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original model's keys, shapes and dtypes, as ``nn.Module.state_dict`` gives them."""
        return run_with_undo(self.__settled, nn.Module.state_dict, args, kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a checkpoint of the original model, as ``nn.Module.load_state_dict`` does."""
        return run_with_undo(self.__settled, nn.Module.load_state_dict, (state_dict, strict, assign), {})

    def __settled(self, undo: UndoStack, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._settle(undo)
        undo.set([(vars(self), "_modules", self._modules)])  # in case an interrupt leaves a detour open
        return method(self, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        inner, others = self.__children()
        saved = inner.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if saved is not destination:  # a hook has made a new one
            entries = dict(saved)
            destination.clear()
            destination.update(entries)
        for key, tensor in self.__own_tensors().items():
            destination.setdefault(prefix + key, tensor if keep_vars else tensor.detach())
        _Detour(self, others, lambda: None)

    def __own_tensors(self) -> dict[str, Any]:
        """What the user has registered here, beside the wrapped module."""
        skipped = {*self._non_persistent_buffers_set, *filter(self._manages, self._parameters)}
        return {key: t for key, t in (self._parameters | self._buffers).items() if t is not None and key not in skipped}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *report: Any) -> None:
        run_with_undo(self._settle)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *report)
        inner, others = self.__children()
        keys = [key for key in state_dict if key.startswith(prefix)]
        own = {
            key[len(prefix) :]: state_dict.pop(key) for key in keys if key[len(prefix) :].split(".")[0] not in others
        }
        for key, tensor in self.__own_tensors().items():
            if key in own and not hasattr(inner, key):  # older checkpoints lack them
                tensor.detach().copy_(own.pop(key).detach())
        inner_state = {prefix + key: value for key, value in self._migrate(own).items()}
        inner._load_from_state_dict(inner_state, prefix, *report)
        state_dict.update(inner_state)
        _Detour(self, {**inner._modules, **others}, partial(self._finish_loading, _IncompatibleKeys(*report[2:4])))

    def __children(self) -> tuple[Any, dict[str, Any]]:
        others = dict(dict.items(self._modules))
        return others.pop("module"), others

    def _finish_loading(self, incompatible_keys: Any) -> None:
        inner, _ = self.__children()
        for hook in inner._load_state_dict_post_hooks.values():
            hook(inner, incompatible_keys)
        run_with_undo(self._settle)


class _Detour(dict[str, Any]):
    """Takes the place of a shell's children until torch asks for them once, which it is just about to do.

    Loading walks the tree in a closure that no method can steer. Renaming the keys would not do, because the
    closure looks each layer's checkpoint version up by its path.
    """

    def __init__(self, wrapper: ModuleWrapper, children: dict[str, Any], finish: Callable[[], None]) -> None:
        super().__init__(wrapper._modules)
        self._way = wrapper, wrapper._modules, children, finish
        vars(wrapper)["_modules"] = self

    def items(self) -> Any:
        wrapper, usual, children, finish = self._way
        vars(wrapper)["_modules"] = usual
        yield from children.items()
        finish()
