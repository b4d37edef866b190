"""The public functions that give a model's layers substitute weights or custom gradients, and finding those weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import describe
from .._selection.selectors import NameIndex, is_layer_class
from .._split.sliced_weight import SlicedParameter, sliced_weight_of
from .._torch.modules import join, key_of, place_of
from .._torch.wrapper import ModuleWrapper
from .attachments import BackwardRule
from .handle import Handle, check_generator, generators_for, module_of
from .handlers import CustomBackwardFunction
from .weight_rules import (
    BackwardWeights,
    CustomBackward,
    Direction,
    ForwardWeights,
    Substitute,
    Uncovered,
    check_shape,
)

Selector = str | type[nn.Module]


def substitute(
    net: nn.Module, *selectors: Selector, forward: Substitute | None = None, backward: Substitute | None = None
) -> Handle:
    """Compute with ``forward(w)``, send errors back through ``backward``, and give ``w`` the weight gradient.

    Each is a function of the weight, or a tensor. A tensor is copied, is saved in the ``state_dict`` as
    ``<name>_forward`` or ``<name>_backward``, and follows ``.to()`` and DDP. ``backward`` defaults to the forward
    weight and is for linear and convolution weights; ``forward`` alone works for any parameter.

    A learned tensor that ``forward`` uses, such as a scale, gets its true gradient.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names, globs or layers' classes.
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
    if forward is not None and backward is not None:
        finder.check_only_matrices_and_biases(selectors)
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


def custom_backward(net: nn.Module, *selectors: Selector, rule: CustomBackwardFunction) -> Handle:
    """Have ``rule`` compute the backward pass of the selected linear and convolution weights' layers.

    ``rule(native, grad_output, input, weight)`` returns ``(grad_input, grad_weight, grad_bias)``, any of which
    may be None. ``native(grad_output, input, weight)`` returns torch's own, with the layer's stride, padding,
    dilation and groups bound. A result that autograd does not need is computed only if the rule reads or keeps it.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names, globs or layers' classes.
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


def feedback_alignment(net: nn.Module, *selectors: Selector, generator: torch.Generator | None = None) -> Handle:
    """Send errors back through fixed random weights (Lillicrap et al., 2016).

    They are normal, with the variance of torch's default initialisation, ``1 / (3 * fan_in)``, and are saved as
    ``<name>_backward``. Each depends on ``torch.initial_seed()`` and its name, so a program draws the same ones again.

    Without selectors, torch's linear, convolution and attention layers get them, and GPT-2's ``Conv1D``. It raises if
    any other matrix is used as a layer's weight.

    Args:
        net: Any module, ordinary or flat.
        selectors: Names, globs or layers' classes.
        generator: For the random numbers, in place of the initial seed.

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
    paths, others = (finder.select(selectors, direction="backward"), {}) if selectors else finder.layers_and_others()
    rule = BackwardWeights(paths, source=None)
    generators = generators_for(module, [rule.buffer_path(name) for name in paths], generator)
    buffers = {
        path: _draw_feedback(finder.weights[name], each) for name, (path, each) in zip(paths, generators, strict=True)
    }
    return Handle(net, [rule, Uncovered(others, source=None)] if others else [rule], buffers)


def _draw_feedback(weight: Tensor, generator: torch.Generator) -> Tensor:
    if weight.is_meta:
        raise ValueError(
            "the model is on the meta device, where feedback cannot be drawn. Add the rule after loading it."
        )
    noise = torch.randn(weight.shape, generator=generator, device=generator.device)
    fan_in = weight.shape[1:].numel()
    return (noise * (3 * fan_in) ** -0.5).to(weight.device, weight.dtype)


_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ATTENTION_KEYS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
# They have matrices, but make no linear or convolution call that could be intercepted.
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
            raise TypeError(
                f"each selector must be an argument of its own, got {describe(selector)}. Unpack it, as in *names."
            )
        if not (isinstance(selector, str) or is_layer_class(selector)):
            raise TypeError(
                "a selector here must name whole parameters (a name, a glob or a layer's class), got "
                f"{describe(selector)}. To treat part of a weight differently, pass a function of the weight."
            )
        names = self._index.matching(selector) if isinstance(selector, str) else self._index.within(selector)
        if direction == "backward":
            names = [name for name in names if _is_matrix(self.weights[name])]
            if not names:
                raise ValueError(
                    f"{selector!r} matches no real linear or convolution weight. A backward rule needs a "
                    "floating-point parameter of two or more dimensions."
                )
        return names

    def check_only_matrices_and_biases(self, selectors: Sequence[object]) -> None:
        """Errors travel back through a norm's scale too, but no backward weight can take its place."""
        for name in self.select(selectors, direction="forward"):
            if not _is_matrix(self.weights[name]) and "bias" not in key_of(name).split("_"):
                raise ValueError(
                    f"{name!r} is selected but is no matrix, so errors would travel back through its forward "
                    "substitute, and not through backward. Select the layers alone, as with nn.Linear, or give it "
                    "forward alone."
                )

    def layers_and_others(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Return the slot paths, by name, of the known layers' weights and of all other matrices."""
        known: dict[str, list[str]] = {}
        for path, layer in self._module.named_modules():
            keys = ["weight"] if isinstance(layer, _LAYERS) or type(layer).__name__ == "Conv1D" else []
            if isinstance(layer, nn.MultiheadAttention):
                keys = [key for key in _ATTENTION_KEYS if getattr(layer, key) is not None]
            for alias in [join(path, key) for key in keys]:
                if alias not in self._aliases:
                    raise ValueError(
                        f"{alias!r} is computed from other parameters, so it cannot get a backward weight. Name the "
                        "layers that should."
                    )
                (name,) = self._match(alias, "backward")
                known[name] = self._paths[name]
        others = {
            name: self._paths[name] for name, weight in self.weights.items() if _is_matrix(weight) and name not in known
        }
        for name in others:
            if isinstance(layer := place_of(self._module, name)[0], _NOT_INTERCEPTED):
                raise ValueError(
                    f"{name!r} cannot get feedback, because {type(layer).__name__} makes no linear or convolution "
                    "call. To leave it out, name the other layers, as in fp.feedback_alignment(model, nn.Linear)."
                )
        if not known:
            example = f", as in fp.feedback_alignment(model, {next(iter(others))!r})" if others else ""
            raise ValueError(
                f"the model has no linear or convolution module. Name the weights that are to get feedback{example}."
            )
        return known, others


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
