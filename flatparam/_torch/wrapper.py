"""A base class for a module that wraps another and stays out of its checkpoints."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from torch import Tensor, nn

_INNER = "module."


class Wrapper(nn.Module):
    """Saves and loads the child ``module`` under that module's own keys, and nothing else.

    Subclasses learn of torch's private protocols through the methods that are left open.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._modules["module"] = module
        self.training = module.training
        self.register_state_dict_post_hook(_drop_inner_prefix)
        self.register_load_state_dict_post_hook(_finish_loading)

    def _refresh(self) -> None:
        """Bring the wrapped module up to date. Runs before saving, and before and after loading."""
        raise NotImplementedError

    def _convert(self, convert: Callable[[Tensor], Tensor], convert_all: Callable[[], Any]) -> None:
        """Follow ``.to()`` and its kin: ``convert_all`` applies ``convert`` to the registered tensors."""
        raise NotImplementedError

    def _prepare_replica(self, replica: Self) -> None:
        """Finish a shallow copy for DataParallel. Runs in the calling thread."""
        raise NotImplementedError

    def _locked(self) -> AbstractContextManager[Any]:
        """A context in which no other thread has its weights in the wrapped module."""
        raise NotImplementedError

    def _migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        """Translate this module's part of a checkpoint into the wrapped module's keys."""
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(fn, lambda: nn.Module._apply(self, fn, recurse))
        return self

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        self._prepare_replica(replica)
        return replica

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original model's keys, shapes and dtypes, as ``nn.Module.state_dict`` gives them."""
        with self._locked():
            return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._refresh()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a checkpoint of the original model, as ``nn.Module.load_state_dict`` does."""
        if versions := getattr(state_dict, "_metadata", None):  # torch looks these up by module path
            state_dict = OrderedDict(state_dict)
            vars(state_dict)["_metadata"] = {(_INNER + k).rstrip("."): v for k, v in versions.items()}
        with self._locked():
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *report: Any) -> None:
        self._refresh()
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *report)
        own = self._migrate(_take(state_dict, prefix))
        state_dict.update({prefix + _INNER + key: value for key, value in own.items()})
        # The missing keys, unexpected keys and errors from here on are the wrapped module's.
        vars(self)["_loading"] = prefix, [(lines, len(lines)) for lines in report[-3:]]


def _take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def _drop_inner_prefix(wrapper: Wrapper, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state.update({prefix + key: value for key, value in _take(state, prefix + _INNER).items()})
    # The inner paths stay too: a parent module that loads this checkpoint looks for those.
    versions = getattr(state, "_metadata", {})
    for path, entry in list(versions.items()):
        if (path + ".").startswith(prefix + _INNER):
            versions[(prefix + path[len(prefix + _INNER) :]).rstrip(".")] = entry


def _finish_loading(wrapper: Wrapper, incompatible_keys: Any) -> None:
    prefix, reports = vars(wrapper).pop("_loading")
    for lines, start in reports:
        lines[start:] = [line.replace(prefix + _INNER, prefix, 1) for line in lines[start:]]
    wrapper._refresh()
