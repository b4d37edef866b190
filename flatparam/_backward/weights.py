"""The public functions that give a model's layers substitute weights or custom gradients, and finding those weights."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import describe, warn
from .._selection.selectors import NameIndex
from .._split.sliced_weight import SlicedParameter, sliced_weight_of
from .._torch.modules import join, place_of
from .._torch.wrapper import ModuleWrapper
from .attachments import BackwardRule, attachments_in
from .handle import Handle, check_generator, module_of, warn_if_redrawn
from .weight_rules import (
    BackwardWeights,
    CustomBackward,
    CustomBackwardFunction,
    Direction,
    ForwardWeights,
    RuledSlot,
    Substitute,
    check_shape,
    ruled_slots,
)


def substitute(
    net: nn.Module, *selectors: str, forward: Substitute | None = None, backward: Substitute | None = None
) -> Handle:
    """Compute with ``forward(w)``, send errors back through ``backward``, and give ``w`` the weight gradient.

    Each is a function of the weight, or a tensor. A tensor is copied, is saved in the ``state_dict`` as
    ``<name>_forward`` or ``<name>_backward``, and follows ``.to()`` and DDP. ``backward`` defaults to the forward
    weight and is for linear and convolution weights; ``forward`` alone works for any parameter.

    ``forward``'s result counts as a constant, so a learned scale in it gets no gradient. For that, use
    ``fp.straight_through`` in the layer.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names or globs of whole parameters.
        forward: What the layer computes with.
        backward: What the error travels back through.

    Returns:
        A handle. Its ``remove()`` undoes the change, and so does the end of a ``with`` block on it.

    >>> model = nn.Linear(2, 1)
    >>> handle = fp.substitute(model, "weight", backward=torch.tensor([[3.0, 4.0]]))
    >>> x = torch.ones(2, requires_grad=True)
    >>> model(x).backward()
    >>> x.grad, model.weight.grad
    (tensor([3., 4.]), tensor([[1., 1.]]))
    """
    finder = WeightFinder(module_of(net))
    if forward is None and backward is None:
        raise ValueError("forward and backward are both None. Give at least one.")
    rules: list[BackwardRule] = []
    buffers = {}
    for rule_class, source in ((ForwardWeights, forward), (BackwardWeights, backward)):
        if source is None:
            continue
        direction = rule_class.direction
        if not (isinstance(source, Tensor) or callable(source)):
            raise TypeError(f"{direction} must be a tensor or a function of the weight, got {describe(source)}.")
        paths = finder.select(selectors, direction=direction)
        rule = rule_class(paths, None if isinstance(source, Tensor) else source)
        rules.append(rule)
        if isinstance(source, Tensor):
            for name in paths:
                weight = finder.weights[name]
                check_shape(source, weight.shape, direction, name)
                buffers[rule.buffer_path(name)] = source.detach().to(weight.device, weight.dtype, copy=True)
    return Handle(net, rules, buffers)


def custom_backward(net: nn.Module, *selectors: str, rule: CustomBackwardFunction) -> Handle:
    """Have ``rule`` compute the backward pass of the selected linear and convolution weights' layers.

    ``rule(native, grad_output, input, weight)`` returns ``(grad_input, grad_weight, grad_bias)``, any of which
    may be None. ``native(grad_output, input, weight)`` returns torch's own, with the layer's stride, padding,
    dilation and groups bound. A result that autograd does not need is computed only if the rule reads or keeps it.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names or globs of whole parameters.
        rule: The function above.

    Returns:
        A handle, as from ``substitute``.

    >>> def clipped(native, grad_output, input, weight):
    ...     return native(grad_output.clamp(-1, 1), input, weight)
    >>> model = nn.Conv1d(1, 1, 2, stride=2)
    >>> handle = fp.custom_backward(model, "weight", rule=clipped)
    >>> (100 * model(torch.ones(1, 1, 4))).sum().backward()
    >>> model.weight.grad
    tensor([[[2., 2.]]])
    """
    finder = WeightFinder(module_of(net))
    if not callable(rule):
        raise TypeError(f"rule must be a function of (native, grad_output, input, weight), got {describe(rule)}.")
    paths = finder.select(selectors, direction="backward")
    return Handle(net, [CustomBackward(paths, rule)], buffers={})


def feedback_alignment(net: nn.Module, *selectors: str, generator: torch.Generator | None = None) -> Handle:
    """Send errors back through fixed random weights (Lillicrap et al., 2016).

    Call it once, before the training loop: each call draws new weights. They are normal, with the variance of torch's
    default initialisation, ``1 / (3 * fan_in)``, and are saved as ``<name>_backward``.

    Without selectors, the ``nn.Linear``, ``nn.Conv*`` and ``nn.ConvTranspose*`` modules get them. If the model has
    other matrices, such as attention's ``in_proj_weight``, a warning gives the selectors that include them.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names or globs of whole parameters.
        generator: For the random numbers, in place of the global generator.

    Returns:
        A handle, as from ``substitute``.

    >>> model = nn.Linear(2, 3)
    >>> handle = fp.feedback_alignment(model)
    >>> list(model.state_dict())
    ['weight', 'bias', 'weight_backward']
    """
    module = module_of(net)
    check_generator(generator)
    finder = WeightFinder(module)
    if not selectors:
        selectors = tuple(finder.linear_and_conv_weights())
        if advice := finder.advice_on_left_out(selectors):
            warn(
                f"without selectors, feedback_alignment covers only the nn.Linear and nn.Conv* modules. {advice} With "
                "any selectors, this warning is not given."
            )
    paths = finder.select(selectors, direction="backward")
    rule = BackwardWeights(paths, source=None)
    buffers = {rule.buffer_path(name): _draw_feedback(finder.weights[name], generator) for name in paths}
    handle = Handle(net, [rule], buffers)
    warn_if_redrawn("feedback_alignment", module, buffers, generator)
    return handle


def _draw_feedback(weight: Tensor, generator: torch.Generator | None) -> Tensor:
    device = weight.device if generator is None else generator.device
    noise = torch.randn(weight.shape, generator=generator, device=device)
    fan_in = weight.shape[1:].numel()
    return (noise * (3 * fan_in) ** -0.5).to(weight.device, weight.dtype)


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
            if isinstance(layer, ModuleWrapper):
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
        taken = ruled_slots(attachments_in(self._module))
        selectable: list[str] = []
        others: list[str] = []
        for name, weight in self.weights.items():
            layer, key = place_of(self._module, name)
            is_done = name in covered or RuledSlot(layer, key, "backward") in taken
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
    slots: dict[str, Any] = layer._parameters
    # A flat model's layers hide their weights from items(), and TorchScript's dict cannot be iterated over.
    weights = {key: slots[key] for key in slots.keys() if slots[key] is not None}  # noqa: SIM118
    leaf_keys = {
        key
        for weight in weights.values()
        if type(weight) is SlicedParameter
        for key in sliced_weight_of(weight).leaf_keys
    }
    return {key: weight for key, weight in weights.items() if key not in leaf_keys}


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.is_floating_point()
