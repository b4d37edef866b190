"""The public functions that give a model's existing layers substitute weights or custom gradients."""

import warnings

import torch
from torch import Tensor, nn

from .._call.hooks import CallHook
from .._messages import describe
from .custom_rule import CustomBackwardFunction
from .draws import check_generator, warn_if_redrawn
from .handle import Handle, module_of
from .targets import WeightFinder
from .weight_hooks import BackwardWeights, CustomBackward, ForwardWeights, Substitute, check_shape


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
    hooks: list[CallHook] = []
    buffers = {}
    for hook_class, source in ((ForwardWeights, forward), (BackwardWeights, backward)):
        if source is None:
            continue
        direction = hook_class.direction
        if not (isinstance(source, Tensor) or callable(source)):
            raise TypeError(f"{direction} must be a tensor or a function of the weight, got {describe(source)}.")
        paths = finder.select(selectors, direction=direction)
        hook = hook_class(paths, None if isinstance(source, Tensor) else source)
        hooks.append(hook)
        if isinstance(source, Tensor):
            for name in paths:
                weight = finder.weights[name]
                check_shape(source, weight.shape, direction, name)
                buffers[hook.buffer_path(name)] = source.detach().to(weight.device, weight.dtype, copy=True)
    return Handle(net, hooks, buffers)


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
            warnings.warn(
                f"without selectors, feedback_alignment covers only the nn.Linear and nn.Conv* modules. {advice} With "
                "any selectors, this warning is not given.",
                stacklevel=2,
            )
    paths = finder.select(selectors, direction="backward")
    hook = BackwardWeights(paths, source=None)
    buffers = {hook.buffer_path(name): _draw_feedback(finder.weights[name], generator) for name in paths}
    handle = Handle(net, [hook], buffers)
    warn_if_redrawn("feedback_alignment", module, buffers, generator)
    return handle


def _draw_feedback(weight: Tensor, generator: torch.Generator | None) -> Tensor:
    device = weight.device if generator is None else generator.device
    noise = torch.randn(weight.shape, generator=generator, device=device)
    fan_in = weight.shape[1:].numel()
    return (noise * (3 * fan_in) ** -0.5).to(weight.device, weight.dtype)
