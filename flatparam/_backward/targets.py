"""Find the weights that a substitute or a backward rule applies to."""

import re
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from .._call.hooks import attachments_in
from .._messages import describe
from .._model.flat_module import FlatModule
from .._slices.names import NameIndex
from .._slices.split_parameter import SplitParameter, split_of
from .._torch.modules import join, parameter_slots, place_of
from .weight_hooks import Direction, HookedSlot, hooked_slots

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Their weights may have several dimensions, but are not matrices that errors travel back through.
_WITHOUT_MATRIX = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# They have such matrices, but make no linear or convolution call that could be intercepted.
_NOT_INTERCEPTED = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear, torch.jit.ScriptModule)


class WeightFinder:
    """Looks up a model's parameters. Frozen ones are included, because errors travel back through them too."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # By name: each parameter, and the paths of all the slots that hold it. A tied one has its first path as name.
        self.weights: dict[str, Tensor] = {}
        self._paths: dict[str, list[str]] = {}
        name_by_id: dict[int, str] = {}
        for prefix, layer in module.named_modules():
            if isinstance(layer, FlatModule):
                raise TypeError(f"submodule {prefix!r} is a FlatModule. Add its rules to that FlatModule itself.")
            for key, parameter in _own_weights(layer).items():
                path = join(prefix, key)
                if nn.parameter.is_lazy(parameter):
                    raise ValueError(f"{path!r} is lazy and has no shape yet. Run one batch through the model first.")
                name = name_by_id.setdefault(id(parameter), path)
                self.weights[name] = parameter
                self._paths.setdefault(name, []).append(path)
        with_duplicates = module.named_parameters(remove_duplicate=False)
        self._aliases = {alias: name_by_id[id(each)] for alias, each in with_duplicates if id(each) in name_by_id}
        self._index = NameIndex(self._aliases, module, "named_parameters()")

    def select(self, selectors: Sequence[object], *, direction: Direction) -> dict[str, list[str]]:
        """Return the slot paths of each selected parameter, by name."""
        if not selectors:
            raise ValueError("selectors is empty. Name at least one parameter or submodule, or give a glob.")
        return {name: self._paths[name] for selector in selectors for name in self._match(selector, direction)}

    def _match(self, selector: object, direction: Direction) -> list[str]:
        """Return the names that match. The backward direction skips vectors, such as biases, and non-floats."""
        if isinstance(selector, list | tuple):
            raise TypeError(f"each selector must be a string, got {describe(selector)}. Unpack it, as in *names.")
        if not isinstance(selector, str):
            raise TypeError(
                "a selector here must name whole parameters (a name, a submodule or a glob), got "
                f"{describe(selector)}. To treat part of a weight differently, pass a function of the weight."
            )
        names = self._index.matching(selector)
        if direction == "backward":
            names = [name for name in names if _is_matrix(self.weights[name])]
            if not names:
                raise ValueError(
                    f"{selector!r} matches no real linear or convolution weight. A backward rule needs a "
                    "floating-point parameter of two or more dimensions."
                )
        return names

    def linear_and_conv_weights(self) -> list[str]:
        """Return the name of the weight of every linear and convolution module."""
        names = [join(path, "weight") for path, layer in self._module.named_modules() if isinstance(layer, _LAYERS)]
        if not names:
            advice = self.advice_on_left_out([]) or "Name the weights that are to get feedback."
            raise ValueError(f"the model has no linear or convolution module. {advice}")
        for name in names:
            if name not in self._aliases:
                raise ValueError(
                    f"{name!r} is computed from other parameters, so it cannot get a backward weight. Name the "
                    "layers that should."
                )
        return names

    def advice_on_left_out(self, selected: Sequence[str]) -> str:
        """Return sentences on the matrices that are not ``selected`` and have no backward rule, or "" if none is."""
        covered = {self._aliases[alias] for alias in selected}
        taken = hooked_slots(attachments_in(self._module))
        selectable: list[str] = []
        others: list[str] = []
        for name, weight in self.weights.items():
            layer, key = place_of(self._module, name)
            is_done = name in covered or HookedSlot(layer, key, "backward") in taken
            if _is_matrix(weight) and not is_done and not isinstance(layer, _WITHOUT_MATRIX):
                (others if isinstance(layer, _NOT_INTERCEPTED) else selectable).append(name)
        sentences = []
        if selectable:
            sentences.append(
                f"Errors travel back through {self._as_selectors(selectable)} as usual. To include those that go into "
                "linear or convolution calls, write this call instead: "
                f"fp.feedback_alignment(model, {self._as_selectors([*selected, *selectable])})."
            )
        if others:
            sentences.append(
                f"Errors travel back through {self._as_selectors(others)} as usual, and no selector can change that."
            )
        return " ".join(sentences)

    def _as_selectors(self, aliases: Collection[str]) -> str:
        """Return a short list, as Python code, of selectors that match these parameters and no others."""
        names = {self._aliases[alias] for alias in aliases}
        by_glob: dict[str, list[str]] = {}
        for alias in aliases:
            by_glob.setdefault(re.sub(r"\b\d+\b", "*", alias), []).append(alias)
        selectors = []
        for glob, members in by_glob.items():
            is_exact = len(members) > 1 and names.issuperset(self._match(glob, "backward"))
            selectors += [glob] if is_exact else members
        return ", ".join(map(repr, selectors))


def _own_weights(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's own parameters by key, without the leaves that ``fp.split`` has added."""
    slots = parameter_slots(layer)
    # A flat model's layers hide their weights from items(), and TorchScript's dict cannot be iterated over.
    weights = {key: slots[key] for key in slots.keys() if slots[key] is not None}  # noqa: SIM118
    leaf_keys = {key for weight in weights.values() if type(weight) is SplitParameter for key in split_of(weight).keys}
    return {key: weight for key, weight in weights.items() if key not in leaf_keys}


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.is_floating_point()
