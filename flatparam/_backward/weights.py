"""The public functions that give a model's existing layers substitute weights or custom gradients."""

import torch
from torch import Tensor

from .._call.call import CallHook
from .._messages import describe
from .._model.flat_module import FlatModule
from .call_hooks import BackwardWeights, CustomBackward, ForwardWeights, Substitute, check_shape
from .handle import Handle, check_generator, check_net
from .rule_handler import CustomBackwardFunction
from .targets import WeightFinder


def substitute(
    net: FlatModule, *selectors: str, forward: Substitute | None = None, backward: Substitute | None = None
) -> Handle:
    """Compute with ``forward(w)``, send errors back through ``backward``, and give ``w`` the weight gradient.

    Each is a function of the weight, or a tensor. A tensor is saved in the ``state_dict`` as
    ``<name>_forward`` or ``<name>_backward``, and follows ``.to()`` and DDP. ``backward`` defaults to the forward
    weight and is for linear and convolution weights; ``forward`` alone works for any parameter.

    A tensor is copied, and ``forward``'s result counts as a constant, so a learned scale in it gets no gradient. For
    that, use ``fp.straight_through`` in the layer.

    Args:
        net: A FlatModule.
        selectors: Names or globs of whole parameters.
        forward: What the layer computes with.
        backward: What the error travels back through.

    >>> net = fp.flatten(nn.Linear(2, 1, bias=False))
    >>> x = torch.ones(2, requires_grad=True)
    >>> with fp.substitute(net, "weight", backward=torch.tensor([[3.0, 4.0]])):
    ...     net(x).backward()
    >>> x.grad, net.flat_param.grad
    (tensor([3., 4.]), tensor([1., 1.]))
    """
    check_net(net)
    if forward is None and backward is None:
        raise ValueError("forward and backward are both None. Give at least one.")
    finder = WeightFinder(net)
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
                buffers[hook.buffer_name(name)] = source.detach().to(weight, copy=True)
    return Handle(net, hooks, buffers)


def custom_backward(net: FlatModule, *selectors: str, rule: CustomBackwardFunction) -> Handle:
    """Have ``rule`` compute the backward pass of the selected linear and convolution weights' layers.

    ``rule(native, grad_output, input, weight)`` returns ``(grad_input, grad_weight, grad_bias)``, any of which
    may be None. ``native(grad_output, input, weight)`` returns torch's own, with the layer's stride, padding,
    dilation and groups bound.

    Args:
        net: A FlatModule.
        selectors: Names or globs of whole parameters.
        rule: The function above.

    >>> def clipped(native, grad_output, input, weight):
    ...     return native(grad_output.clamp(-1, 1), input, weight)
    >>> net = fp.flatten(nn.Conv1d(1, 1, 2, stride=2))
    >>> handle = fp.custom_backward(net, "weight", rule=clipped)
    >>> (100 * net(torch.ones(1, 1, 4))).sum().backward()
    >>> net.flat_param.grad
    tensor([2., 2., 2.])
    """
    check_net(net)
    if not callable(rule):
        raise TypeError(f"rule must be a function of (native, grad_output, input, weight), got {describe(rule)}.")
    paths = WeightFinder(net).select(selectors, direction="backward")
    return Handle(net, [CustomBackward(paths, rule)], buffers={})


def feedback_alignment(net: FlatModule, *selectors: str, generator: torch.Generator | None = None) -> Handle:
    """Send errors back through fixed random weights (Lillicrap et al., 2016).

    Without selectors, the ``nn.Linear``, ``nn.Conv*`` and ``nn.ConvTranspose*`` modules get them. That leaves out
    attention's ``in_proj_weight``, the ``Conv1D`` of Hugging Face's GPT-2, RNNs and any other matrix, through which
    errors travel as usual. The first two can be selected by name. The random weights are normal, with the variance of
    torch's default initialisation, ``1 / (3 * fan_in)``, and are saved as ``<name>_backward``.

    Args:
        net: A FlatModule.
        selectors: Names or globs of whole parameters.
        generator: For the random numbers, in place of the global generator.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> handle = fp.feedback_alignment(net)
    >>> list(net.state_dict())
    ['weight', 'bias', 'weight_backward']
    """
    check_net(net)
    check_generator(generator)
    finder = WeightFinder(net)
    paths = finder.select(selectors or finder.linear_and_conv_weights(), direction="backward")
    hook = BackwardWeights(paths, source=None)
    buffers = {hook.buffer_name(name): _draw_feedback(finder.weights[name], generator) for name in paths}
    return Handle(net, [hook], buffers)


def _draw_feedback(weight: Tensor, generator: torch.Generator | None) -> Tensor:
    device = weight.device if generator is None else generator.device
    noise = torch.randn(weight.shape, generator=generator, device=device)
    fan_in = weight.shape[1:].numel()
    return (noise * (3 * fan_in) ** -0.5).to(weight)
