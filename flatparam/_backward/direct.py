"""Direct feedback alignment: the error at the model's output goes straight to each chosen layer.

A forward hook on each chosen layer blocks the gradient that backpropagation would bring to its output. When the call
ends, the model's output is connected to each of those outputs by a node that projects the error onto it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._call.call import Call
from .._call.step_context import StepContext
from .._messages import describe, did_you_mean
from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import join, with_forward_hook
from .._torch.transforms import untransformed, version
from .._torch.types import Args, Context, Gradients
from .._undo import Assignment
from .handle import Handle, check_generator, check_net
from .second_order import backward_rule_applies, refuse_second_derivative

_SEED_BUFFER = "feedback_seed"


def direct_feedback(net: FlatModule, *module_names: str, generator: torch.Generator | None = None) -> Handle:
    """Send the model's output error to each named submodule's output through a fixed random matrix (Nøkland, 2016).

    This replaces the backpropagated error there; below that point, backpropagation goes on as usual. The
    model and these submodules must each return one tensor, with the batch first. A matrix is uniform with
    variance ``1 / outputs``. Its size is known only in a call, so the ``state_dict`` holds its seed, as
    ``<name>.feedback_seed``.

    Args:
        net: A FlatModule.
        module_names: The submodules' names, as in ``net.module.named_modules()``.
        generator: For the random numbers, in place of the global generator.

    >>> net = fp.flatten(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    >>> handle = fp.direct_feedback(net, "1")
    >>> net(torch.randn(5, 4)).square().sum().backward()
    """
    check_net(net)
    check_generator(generator)
    hook = _DirectFeedback(_resolve_submodules(net.module, module_names))
    seed_device = "cpu" if generator is None else generator.device
    seeds = torch.randint(2**31, (len(hook.names),), generator=generator, device=seed_device)
    device = state_of(net).storage.vector.device
    buffers = {name: seed.to(device, copy=True) for name, seed in zip(hook.constants, seeds, strict=True)}
    return Handle(net, [hook], buffers)


def _resolve_submodules(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Check ``names``, and return one for each distinct submodule."""
    if not names:
        raise ValueError(
            "module_names is empty. Name the submodules whose outputs get feedback, such as the activations."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    for name in names:
        if not isinstance(name, str) or name not in modules:
            raise ValueError(f"no submodule is named {describe(name)}.{did_you_mean(str(name), modules)}")
    # A submodule that is named twice keeps its first name and its last position.
    name_of = {modules[name]: name for name in reversed(names)}
    distinct = list(reversed(name_of.values()))
    for name in distinct:
        if hasattr(modules[name], _SEED_BUFFER):
            raise ValueError(f"{name!r} already gets direct feedback. Call remove() on its handle first.")
    return distinct


class _MatrixSpec(NamedTuple):
    """All that a feedback matrix depends on, apart from its seed."""

    name: str
    hidden_features: int
    output_features: int
    dtype: torch.dtype
    device: torch.device


class _DrawnMatrix(NamedTuple):
    matrix: Tensor
    seed: int
    seed_buffer: Tensor  # where the seed was last read
    seed_version: int

    def is_from(self, seed_buffer: Tensor) -> bool:
        return seed_buffer is self.seed_buffer and version(seed_buffer) == self.seed_version


@stored("direct feedback")
class _DirectFeedback:
    """The call hook of ``direct_feedback``.

    Pickles hold its attributes' names. Old ones also name this module and class, so do not move it.
    """

    priority = 2

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.constants = [join(name, _SEED_BUFFER) for name in names]
        self._matrices: dict[_MatrixSpec, _DrawnMatrix] = {}

    def bind(self, call: Call) -> None:
        if torch.is_grad_enabled():
            feedback_call = _FeedbackCall(self, call)
            call.extra_assignments += [partial(feedback_call.hook_assignment, name) for name in self.names]
            call.finishers.append(feedback_call.connect_output)

    def matrix(self, spec: _MatrixSpec, seed_buffer: Tensor) -> Tensor:
        """Return the feedback matrix. It is cached until its seed changes, as when a ``state_dict`` is loaded."""
        drawn = self._matrices.get(spec)
        # Reading a seed from a GPU makes the host wait, so there it is read only after a write.
        if drawn is not None and not seed_buffer.is_cpu and drawn.is_from(seed_buffer):
            return drawn.matrix
        with untransformed():
            seed = int(seed_buffer)
            matrix = drawn.matrix if drawn is not None and drawn.seed == seed else _draw_matrix(spec, seed)
        self._matrices[spec] = _DrawnMatrix(matrix, seed, seed_buffer, version(seed_buffer))
        return matrix

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_matrices": {}}


def _draw_matrix(spec: _MatrixSpec, seed: int) -> Tensor:
    # Integers from the CPU generator are the same on every rank, device and release.
    generator = torch.Generator().manual_seed(seed)
    integers = torch.randint(2**24, (spec.output_features, spec.hidden_features), generator=generator, device="cpu")
    uniform = (integers.double() + 0.5) / 2**23 - 1  # in (-1, 1), so with variance 1/3
    return (uniform * (3 / spec.output_features) ** 0.5).to(spec.device, spec.dtype)


class _FeedbackCall:
    """Collects the chosen submodules' outputs during one call, and then connects them to the model's output."""

    def __init__(self, feedback: _DirectFeedback, call: Call) -> None:
        self._feedback = feedback
        self._module = call.slots.module
        self._step_context = call.step_context
        self._seeds = {name: call.lookup(path) for name, path in zip(feedback.names, feedback.constants, strict=True)}
        # None once the call has ended. An activation checkpoint runs the hooks again after that.
        self._hidden_outputs: list[tuple[str, Tensor]] | None = []

    def hook_assignment(self, name: str) -> Assignment:
        """Return the assignment that adds the forward hook to the submodule ``name``."""
        return with_forward_hook(self._module.get_submodule(name), partial(self._forward_hook, name))

    def _forward_hook(self, name: str, module: nn.Module, args: Args, output: Tensor) -> Tensor:
        _check_output(output, f"submodule {name!r}")
        if self._hidden_outputs is not None:
            self._hidden_outputs.append((name, output))
        return _BlockGradient.apply(self._step_context, output)

    def connect_output(self, output: Tensor) -> Tensor:
        """Return the model's ``output``, with a backward pass that also sends its error to the collected outputs."""
        hidden_outputs = self._hidden_outputs or []
        self._hidden_outputs = None
        _check_output(output, "the model")
        for name, hidden in hidden_outputs:
            if hidden.shape[0] != output.shape[0]:
                raise ValueError(
                    f"direct_feedback needs the batch first, but {name!r} gives shape {tuple(hidden.shape)} and the "
                    f"model {tuple(output.shape)}. Name a submodule whose output has the batch as its first dimension."
                )
            spec = _MatrixSpec(name, hidden.shape[1:].numel(), output.shape[1:].numel(), hidden.dtype, hidden.device)
            matrix = self._feedback.matrix(spec, self._seeds[name])
            output = _ProjectError.apply(self._step_context, output, hidden, matrix)
        return output


def _check_output(output: object, source: str) -> None:
    if not isinstance(output, Tensor) or output.dim() < 2:
        raise TypeError(
            f"direct_feedback needs {source} to return one tensor of shape (batch, ...), got {describe(output)}."
        )


class _BlockGradient(torch.autograd.Function):
    """The identity. It passes no gradient back while the rule applies."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step_context: StepContext | None, hidden: Tensor) -> Tensor:
        return hidden.clone()  # the next layer may work in place

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[StepContext | None, Tensor], output: Tensor) -> None:
        ctx.step_context, _ = inputs

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if backward_rule_applies(ctx.step_context):
            return None, None
        return None, grad


class _ProjectError(torch.autograd.Function):
    """The identity on ``output``. While the rule applies, it gives ``hidden`` the gradient ``error @ matrix``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step_context: StepContext | None, output: Tensor, hidden: Tensor, matrix: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[StepContext | None, Tensor, Tensor, Tensor], output: Tensor) -> None:
        ctx.step_context, _, hidden, ctx.matrix = inputs
        ctx.save_for_backward(hidden)

    @staticmethod
    def backward(ctx: Context, error: Tensor) -> Gradients:
        if not backward_rule_applies(ctx.step_context):
            return None, error, None, None
        (hidden,) = ctx.saved_tensors
        feedback = (error.flatten(1).to(hidden.dtype) @ ctx.matrix).view(hidden.shape)
        grad_output = refuse_second_derivative(error, ctx.step_context, hidden)
        grad_hidden = refuse_second_derivative(feedback, ctx.step_context, hidden)
        return None, grad_output, grad_hidden, None
