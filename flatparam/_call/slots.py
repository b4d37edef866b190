"""The places where a module keeps its tensors."""

from typing import Any

from torch import nn

from .._torch.computed_weights import computed_weights
from .._torch.modules import buffer_slots, join, parameter_slots
from .._undo import Attributes


class Slots:
    """One walk of ``module``, kept for as long as the module has the same parts.

    A slot is a registry and a key. A tied weight has several; a reused module has its slots once.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.layers: dict[str, nn.Module] = dict(module.named_modules())
        self.places: dict[str, tuple[Any, str]] = {}
        self.buffers: list[tuple[str, nn.Module]] = []
        # The paths of weights that are computed from parameters and kept as plain attributes.
        self.computed: list[str] = []
        self.recurrent: list[tuple[str, nn.RNNBase]] = []
        self.synchronised = {path: layer for path, layer in self.layers.items() if isinstance(layer, nn.SyncBatchNorm)}
        for path, layer in self.layers.items():
            for key in parameter_slots(layer):
                self.places[join(path, key)] = parameter_slots(layer), key
            for key in buffer_slots(layer):
                self.places[join(path, key)] = buffer_slots(layer), key
                self.buffers.append((join(path, key), layer))
            for key in computed_weights(layer):
                self.places[join(path, key)] = Attributes(layer), key
                self.computed.append(join(path, key))
            if isinstance(layer, nn.RNNBase):
                self.recurrent.append((path, layer))

    def read(self, path: str) -> Any:
        place, key = self.places[path]
        return place[key]

    def include(self, path: str) -> None:
        """Make a slot of a plain attribute, which is how a DataParallel replica keeps what it was given."""
        if path not in self.places:
            owner, _, key = path.rpartition(".")
            self.places[path] = Attributes(self.layers[owner]), key
