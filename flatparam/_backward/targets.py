"""Which weights a backward rule is for. Frozen ones count: errors travel through them too."""

from collections.abc import Sequence

from torch import Tensor, nn

from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._slices.names import NameIndex
from .._torch.modules import join, parameter_slots

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Targets:
    def __init__(self, net: FlatModule) -> None:
        self._net = net
        # By name: the parameter, and each slot that holds it.
        self.weights: dict[str, Tensor] = {}
        self._paths: dict[str, list[str]] = {}
        names: dict[int, str] = {}
        for path, owner in net.module.named_modules():
            for key in parameter_slots(owner):
                if (parameter := parameter_slots(owner)[key]) is not None:
                    name = names.setdefault(id(parameter), join(path, key))
                    self.weights[name] = parameter
                    self._paths.setdefault(name, []).append(join(path, key))
        everywhere = net.module.named_parameters(remove_duplicate=False)
        self._aliases = {alias: names[id(parameter)] for alias, parameter in everywhere}
        self._names = NameIndex(self._aliases, net.module)

    def selected(self, selectors: Sequence[object], *, direction: str) -> dict[str, list[str]]:
        """The slots of each parameter selected. Backward rules pass over those that no layer multiplies by."""
        if not selectors:
            raise ValueError("selectors is empty. Name at least one parameter or submodule, or give a glob.")
        chosen: dict[str, list[str]] = {}
        for selector in selectors:
            if not isinstance(selector, str):
                raise TypeError(
                    "a selector here must name whole parameters (a name, a submodule or a glob), got "
                    f"{describe(selector)}. To treat part of a weight differently, pass a function of the weight."
                )
            names = self._names.matching(selector)
            if direction == "backward":
                names = [
                    name for name in names if self.weights[name].dim() > 1 and self.weights[name].is_floating_point()
                ]
            if not names:
                raise ValueError(
                    f"{selector!r} matches no real linear or convolution weight, which a backward rule needs."
                )
            chosen.update({name: self._paths[name] for name in names})
        for hook in state_of(self._net).hooks:
            if getattr(hook, "direction", None) == direction:
                for name in chosen.keys() & hook.paths.keys():  # type: ignore[attr-defined]
                    raise ValueError(f"{name!r} already has a {direction} rule. Call remove() on its handle first.")
        return chosen

    def layer_weights(self) -> list[str]:
        """The weight of every linear and convolution module."""
        names = [join(path, "weight") for path, owner in self._net.module.named_modules() if isinstance(owner, _LAYERS)]
        if computed := [name for name in names if name not in self._aliases]:
            raise ValueError(
                f"{computed[0]!r} is computed from other parameters, so it cannot get a backward weight. Name the "
                "layers that should."
            )
        if not names:
            raise ValueError(
                "the model has no linear or convolution module. Name the weights that are to get feedback."
            )
        return names
