"""How ``state_dict``, ``load_state_dict``, ``to`` and copying reach the vector when they are called on a layer."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from .._call.caches import revert_supplied_caches
from .._torch.modules import join
from .._torch.overrides import HiddenParameter, hidden_in
from .._undo import UndoStack
from .storage import VectorStorage
from .weight import name_and_storage


class VectorParameterOwner:
    """The ``ParameterOwner`` of a flat model's layers. That protocol documents the methods."""

    def __init__(self, storage: VectorStorage) -> None:
        self._storage = storage
        self._converting = False

    def state_dict_entry(self, parameter: HiddenParameter) -> Tensor:
        name, storage = name_and_storage(parameter)
        return storage.for_state_dict(name)

    def check_assignable(self, layer: nn.Module, state_dict: Mapping[str, object], prefix: str) -> None:
        for path, submodule in layer.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            for key, weight in hidden_in(submodule).items():
                label = join(path, key)
                loaded = state_dict.get(label)
                name, _ = name_and_storage(weight)
                dtype = self._storage.specs.by_name[name].dtype
                if isinstance(loaded, Tensor) and (loaded.dtype != dtype or loaded.device != weight.device):
                    raise RuntimeError(
                        f"assign=True cannot make {label!r} {loaded.dtype} on {loaded.device}, because it is part of a "
                        f"vector of {dtype} on {weight.device}. Load before flatten, or first call net.to(...) or "
                        "net.to_empty(device=...)."
                    )

    def convert(self, undo: UndoStack, parameters: Iterable[HiddenParameter], fn: Callable[[Tensor], Tensor]) -> None:
        if self._converting:  # _apply is recursing into layers whose weights have been converted already
            return
        names = {name for name, _ in map(name_and_storage, parameters)}
        if names:
            self._storage.convert(names, fn)
            undo.set([(vars(self), "_converting", True)])

    def before_copy(self, layer: nn.Module) -> None:
        revert_supplied_caches(layer)  # what calls with other vectors have cached on it
