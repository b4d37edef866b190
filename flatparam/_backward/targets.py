"""Find the weights that a substitute or a backward rule applies to."""

from collections.abc import Sequence

from torch import Tensor, nn

from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._slices.names import NameIndex
from .._torch.modules import join, parameter_slots
from .call_hooks import Direction, WeightHook

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class WeightFinder:
    """Looks up a model's parameters. Frozen ones are included, because errors travel back through them too."""

    def __init__(self, net: FlatModule) -> None:
        self._net = net
        # By name: each parameter, and the paths of all the slots that hold it. A tied one has its first path as name.
        self.weights: dict[str, Tensor] = {}
        self._paths: dict[str, list[str]] = {}
        name_by_id: dict[int, str] = {}
        for prefix, layer in net.module.named_modules():
            slots = parameter_slots(layer)
            for key in slots:
                parameter = slots[key]
                if parameter is not None:
                    path = join(prefix, key)
                    name = name_by_id.setdefault(id(parameter), path)
                    self.weights[name] = parameter
                    self._paths.setdefault(name, []).append(path)
        with_duplicates = net.module.named_parameters(remove_duplicate=False)
        self._aliases = {alias: name_by_id[id(parameter)] for alias, parameter in with_duplicates}
        self._index = NameIndex(self._aliases, net.module)

    def select(self, selectors: Sequence[object], *, direction: Direction) -> dict[str, list[str]]:
        """Return the slot paths of each selected parameter, by name. Raise if one has a hook for ``direction``."""
        if not selectors:
            raise ValueError("selectors is empty. Name at least one parameter or submodule, or give a glob.")
        selected = {name: self._paths[name] for selector in selectors for name in self._match(selector, direction)}
        for hook in state_of(self._net).call_hooks:
            if isinstance(hook, WeightHook) and hook.direction == direction:
                taken = [name for name in selected if name in hook.paths]
                if taken:
                    raise ValueError(f"{taken[0]!r} already has a {direction} rule. Call remove() on its handle first.")
        return selected

    def _match(self, selector: object, direction: Direction) -> list[str]:
        """Return the names that match. The backward direction skips vectors, such as biases, and non-floats."""
        if not isinstance(selector, str):
            raise TypeError(
                "a selector here must name whole parameters (a name, a submodule or a glob), got "
                f"{describe(selector)}. To treat part of a weight differently, pass a function of the weight."
            )
        names = self._index.matching(selector)
        if direction == "backward":
            names = [name for name in names if self.weights[name].dim() > 1 and self.weights[name].is_floating_point()]
        if not names:
            raise ValueError(f"{selector!r} matches no real linear or convolution weight, which a backward rule needs.")
        return names

    def linear_and_conv_weights(self) -> list[str]:
        """Return the name of the weight of every linear and convolution module."""
        names = [join(path, "weight") for path, layer in self._net.module.named_modules() if isinstance(layer, _LAYERS)]
        if not names:
            raise ValueError(
                "the model has no linear or convolution module. Name the weights that are to get feedback."
            )
        for name in names:
            if name not in self._aliases:
                raise ValueError(
                    f"{name!r} is computed from other parameters, so it cannot get a backward weight. Name the "
                    "layers that should."
                )
        return names
