"""The base class of ``FlatModule``: a module that wraps another, and adds no prefix to the keys of its checkpoints.

Splits and backward rules work on ordinary modules, and lie below ``_flat``. They know a flat model by this class, and
go to its ``module``.

Upstream: pytorch/pytorch#49723.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._changes import temporarily

_Children = dict[str, nn.Module | None]


class ModuleWrapper(nn.Module):
    """Saves and loads its child ``module`` as if that child were in the wrapper's place.

    This class overrides torch's private methods. A subclass implements the members that come first.
    """

    @property
    def module(self) -> nn.Module:
        """The wrapped module."""
        raise NotImplementedError

    def _check_usable(self, action: str, allow_split: bool) -> None:
        """Raise if the wrapper has handed its module back or, unless that is allowed, is split."""
        raise NotImplementedError

    def _synced(self) -> AbstractContextManager[object]:
        """Return a context that brings the wrapped module up to date, and keeps other threads out of it."""
        raise NotImplementedError

    def _before_traversal(self) -> None:
        """Prepare for a traversal of the tree, as by ``parameters()`` on this module or on one above it."""
        raise NotImplementedError

    def _prepare_replica(self, replica: Self) -> None:
        """Finish the shallow copy that DataParallel has made. Runs in the calling thread."""
        raise NotImplementedError

    def _note_selection(self, owner: object, checksum: int) -> None:
        """Note the entries that the optimizer ``owner`` trains. Raise if the ranks of a DDP wrapper differ in them."""
        raise NotImplementedError

    def _manages(self, key: str) -> bool:
        """Return whether the wrapper's own parameter ``key`` holds weights of the wrapped module."""
        raise NotImplementedError

    def _migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return this module's part of a checkpoint, translated into the wrapped module's keys."""
        return state

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """As ``nn.Module.named_modules``."""
        self._before_traversal()
        return super().named_modules(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        self._prepare_replica(replica)
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._synced():
            # The wrapped module converts the managed parameters, so it is visited even without recurse.
            for child in self._modules.values():
                if child is not None:
                    child._apply(fn)
            with temporarily([(self._parameters, key, None) for key in self._parameters if self._manages(key)]):
                nn.Module._apply(self, fn, recurse=False)
        self.__sync()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return a checkpoint with the original model's keys, shapes and dtypes, as ``nn.Module.state_dict`` does."""
        with self._synced(), self.__keeping_children():
            return super().state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Load a checkpoint of the original model, as ``nn.Module.load_state_dict`` does."""
        with self._synced(), self.__keeping_children():
            return super().load_state_dict(state_dict, strict, assign)

    def __keeping_children(self) -> AbstractContextManager[None]:
        """Return a context that restores ``_modules``, where an exception could leave a ``_RedirectedChildren``."""
        return temporarily([(vars(self), "_modules", self._modules)])

    def __sync(self) -> None:
        with self._synced():
            pass

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        wrapped, other_children = self.__split_children()
        saved = wrapped.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if saved is not destination:  # a hook has returned a new dict
            entries = dict(saved)
            destination.clear()
            destination.update(entries)
        for key, tensor in self.__own_tensors().items():
            destination.setdefault(prefix + key, tensor if keep_vars else tensor.detach())
        # torch saves the children next, and would save the wrapped module again under "module.".
        vars(self)["_modules"] = _RedirectedChildren(self, other_children)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self.__sync()
        rest = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *rest)

        wrapped, other_children = self.__split_children()
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        entries = {name: state_dict.pop(prefix + name) for name in names if name.split(".")[0] not in other_children}
        for key, tensor in self.__own_tensors().items():
            if key in entries and not hasattr(wrapped, key):  # older checkpoints lack the wrapper's own tensors
                saved = entries.pop(key).detach()
                if saved.shape == tensor.shape:
                    tensor.detach().copy_(saved)
                else:
                    shapes = f"{tuple(saved.shape)} in the checkpoint and {tuple(tensor.shape)} in the model"
                    error_msgs.append(f"size mismatch for {prefix + key}: it has the shape {shapes}.")
        wrapped_state = {prefix + key: value for key, value in self._migrate(entries).items()}
        wrapped._load_from_state_dict(wrapped_state, prefix, *rest)
        state_dict.update(wrapped_state)

        # torch loads the children next. It gets the wrapped module's children, so that their paths match the keys.
        finish = partial(self._finish_loading, _IncompatibleKeys(missing_keys, unexpected_keys))
        vars(self)["_modules"] = _RedirectedChildren(self, {**wrapped._modules, **other_children}, finish)

    def _finish_loading(self, incompatible_keys: _IncompatibleKeys) -> None:
        """Run the wrapped module's post hooks, which torch misses because it never visits that module."""
        wrapped, _ = self.__split_children()
        for hook in wrapped._load_state_dict_post_hooks.values():
            hook(wrapped, incompatible_keys)
        self.__sync()

    def __split_children(self) -> tuple[nn.Module, _Children]:
        """Return the wrapped module, and the other children by name."""
        children = dict(dict.items(self._modules))
        wrapped = children.pop("module")
        assert wrapped is not None
        return wrapped, children

    def __own_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers that the user has registered on the wrapper itself."""
        skipped = {*self._non_persistent_buffers_set, *filter(self._manages, self._parameters)}
        tensors = self._parameters | self._buffers
        return {key: tensor for key, tensor in tensors.items() if tensor is not None and key not in skipped}


def check_usable(net: ModuleWrapper, action: str, *, allow_split: bool = True) -> None:
    net._check_usable(action, allow_split)


def note_selection(net: ModuleWrapper, owner: object, checksum: int) -> None:
    net._note_selection(owner, checksum)


class _RedirectedChildren(_Children):
    """A temporary ``_modules`` for ``wrapper``. Its first ``items()`` yields ``children``, and restores the real one.

    ``load_state_dict`` recurses in a closure that cannot be overridden. Renaming the checkpoint's keys would not do,
    because the closure looks up each layer's checkpoint version by its path.
    """

    def __init__(self, wrapper: ModuleWrapper, children: _Children, finish: Callable[[], None] | None = None) -> None:
        super().__init__(wrapper._modules)
        self._wrapper = wrapper
        self._original = wrapper._modules
        self._children = children
        self._finish = finish

    def items(self) -> Iterator[tuple[str, nn.Module | None]]:  # type: ignore[override]
        vars(self._wrapper)["_modules"] = self._original
        yield from self._children.items()
        if self._finish is not None:
            self._finish()
