"""Direct feedback alignment: the error at the model's output goes straight to each chosen layer.

``DirectFeedback`` is the backward rule, and draws the matrices. For each call of the model it makes a ``FeedbackCall``.

A forward hook on each chosen layer blocks the gradient that backpropagation would bring to its output, the *hidden*
tensor. The error then gets there in one of two ways:

- If the model returns a tensor, that goes through one ``_ProjectError`` for each hidden tensor, whose backward gives
  the hidden tensor ``error @ matrix``.
- A ``transformers`` model has already computed its loss from the logits, so no node can be put between them. A tensor
  hook on the logits notes the error, and each ``_BlockGradient`` projects it when the backward pass gets there.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from .._call.step_context import StepContext
from .._errors import describe, did_you_mean
from .._ops.handlers import refuse_backward
from .._selection.selectors import is_layer_class
from .._torch.autograd import after_this_pass, edge_of, is_wanted, nodes_below_running_node, walk
from .._torch.compiler import break_graph
from .._torch.modules import join, with_forward_hook
from .._torch.transforms import under_transform, untransformed, version
from .._torch.types import Args, Context, Gradients, PyTree
from .._torch.wrapper import ModuleWrapper
from .attachments import CallWithRules, backward_rule_applies, refuse_second_derivative
from .handle import Handle, check_generator, device_of, generators_for, module_of

# The entries of a mapping that count as the model's output, in order of preference.
_OUTPUT_KEYS = "logits", "last_hidden_state"


class MatrixSpec(NamedTuple):
    """All that a feedback matrix depends on, apart from its seed."""

    name: str
    hidden_features: int
    output_features: int
    dtype: torch.dtype
    device: torch.device


GetMatrix = Callable[[MatrixSpec], Tensor]


def _matrix_spec(name: str, hidden: Tensor, output: Tensor, *, first_dim: int) -> MatrixSpec:
    """Describe the matrix between the dimensions of ``output`` and of ``hidden`` from ``first_dim`` on."""
    features = hidden.shape[first_dim:].numel(), output.shape[first_dim:].numel()
    return MatrixSpec(name, *features, hidden.dtype, hidden.device)


class FeedbackCall:
    """Collects the chosen submodules' outputs during one call, and then connects them to the model's output."""

    def __init__(
        self, layers: Mapping[str, nn.Module], step_context: StepContext | None, get_matrix: GetMatrix
    ) -> None:
        # Read now, while the layers hold the weights of a flat model's call.
        self._weights = {name: _weights_in(layer) for name, layer in layers.items()}
        self._step_context = step_context
        self._get_matrix = get_matrix
        # None once the call has ended. An activation checkpoint runs the hooks again after that.
        self._hidden_outputs: list[tuple[str, Tensor]] | None = []
        # The graph keeps this part. Keeping the hidden outputs too would make a cycle that is never collected.
        self._logits_feedback = _LogitsFeedback(step_context, get_matrix)

    def block_gradient(self, name: str, module: nn.Module, args: Args, output: PyTree) -> PyTree:
        """The forward hook of the submodule ``name``."""
        if type(output) is tuple and output:  # as attention returns. Only the first item gets feedback
            others = tree_map_only(Tensor, self._block_without_feedback, output[1:])
            return self.block_gradient(name, module, args, output[0]), *others
        if not _is_batch(output):
            raise TypeError(
                f"direct_feedback needs submodule {name!r} to return one tensor of shape (batch, ...), or a plain "
                f"tuple that starts with one, got {describe(output)}."
            )
        blocked = _BlockGradient.apply(self._logits_feedback, name, output)
        if self._hidden_outputs is not None:
            self._hidden_outputs.append((name, output))
            if blocked.grad_fn is not None and not under_transform():
                self._logits_feedback.blocks.append((name, weakref.ref(blocked.grad_fn)))
        return blocked

    def _block_without_feedback(self, tensor: Tensor) -> Tensor:
        return _BlockGradient.apply(self._logits_feedback, None, tensor) if tensor.is_floating_point() else tensor

    def connect_output(self, output: PyTree) -> PyTree:
        """Return the model's ``output``, with a backward pass that also sends its error to the collected outputs."""
        hidden_outputs = self._hidden_outputs or []
        self._hidden_outputs = None
        logits = _logits_in(output)
        # A layer may be skipped, as by LayerDrop. Then its weights have no part in the output either.
        for name in self._weights.keys() - {name for name, _ in hidden_outputs}:
            if any(each.requires_grad and _leads_to(logits, each) for each in self._weights[name]):
                raise RuntimeError(
                    f"{name!r} was not called, so it cannot get direct feedback, but its weights were used, as "
                    "attention uses those of out_proj. Name the submodule that uses them."
                )
        self._weights = {}
        is_mapping = isinstance(output, Mapping)
        for name, hidden in hidden_outputs:
            _check_shapes(name, hidden, logits, per_token=is_mapping and _has_tokens(hidden))
        if not is_mapping:
            for name, hidden in hidden_outputs:
                matrix = self._get_matrix(_matrix_spec(name, hidden, output, first_dim=1))
                output = _ProjectError.apply(self._step_context, output, hidden, matrix)
        elif logits.requires_grad:
            logits.register_hook(self._logits_feedback.note_error)
        return output


class _LogitsFeedback:
    """Carries the error from the logits to the blocking nodes, for the length of a backward pass."""

    def __init__(self, step_context: StepContext | None, get_matrix: GetMatrix) -> None:
        self.step_context = step_context
        self._get_matrix = get_matrix
        self._error: Tensor | None = None
        self.blocks: list[tuple[str, weakref.ref[Node]]] = []  # the nodes that need a gradient, by submodule
        self._unreached: set[str] = set()

    def note_error(self, error: Tensor | None) -> Tensor | None:
        if not backward_rule_applies(self.step_context):
            return None
        if self.step_context is None:
            self._check_reaches_blocks()
        else:  # a loop's own checkpoints drop the nodes. Its pass is for all weights, so it must come to each.
            self._unreached = {name for name, _ in self.blocks}
        self._error = error
        after_this_pass(self._forget_error)
        return refuse_second_derivative(error, self.step_context)

    def _check_reaches_blocks(self) -> None:
        """Raise if no gradient will come to a node, as after a ``detach``. A pass may also just have no use for it."""
        skipped = [(name, node) for name, block in self.blocks if (node := block()) is None or not is_wanted(node)]
        below = walk(nodes_below_running_node(), lambda edge: True).nodes if skipped else set()
        for name, node in skipped:
            if node not in below and not any(other == name and block() in below for other, block in self.blocks):
                raise _detached(name)

    def _forget_error(self) -> None:
        self._error = None
        if self._unreached:
            raise _detached(min(self._unreached))

    def project(self, name: str | None, hidden: Tensor, backpropagated: Tensor) -> Tensor | None:
        """Return the gradient for ``hidden``, the output of the submodule ``name``, if the logits have an error."""
        if name is None or self._error is None:
            return None
        error = self._error
        self._unreached.discard(name)
        if not _has_tokens(hidden):
            return _project(error, self._get_matrix(_matrix_spec(name, hidden, error, first_dim=1)), hidden)
        # All tokens share the matrix.
        feedback = error.to(hidden) @ self._get_matrix(_matrix_spec(name, hidden, error, first_dim=-1))
        if _has_tokens(error):
            return feedback
        # A classifier has one error for the whole sequence. Padding has no part in it, and no backpropagated gradient.
        return feedback[:, None] * backpropagated.ne(0).any(-1, keepdim=True)


def _detached(name: str) -> RuntimeError:
    return RuntimeError(
        f"the output of {name!r} is detached from the logits, or has no part in them, so the error cannot get there. "
        "Drop the detach, since direct feedback blocks that gradient anyway, or return the logits alone."
    )


def _weights_in(module: nn.Module) -> list[Tensor]:
    return [each for layer in module.modules() for each in layer._parameters.values() if each is not None]


def _leads_to(output: Tensor, weight: Tensor) -> bool:
    """Whether the graph of ``output`` has ``weight``."""
    if output.grad_fn is None:
        return False
    edge = edge_of(weight)
    return edge in walk([output.grad_fn], lambda each: each != edge).exits


def _project(error: Tensor, matrix: Tensor, hidden: Tensor) -> Tensor:
    """Return the gradient of ``hidden``, where ``matrix`` maps all of an example's errors to all of its entries."""
    return (error.flatten(1).to(hidden) @ matrix).view(hidden.shape)


def _has_tokens(tensor: Tensor) -> bool:
    """Whether the shape is ``(batch, tokens, features)``, as it is for a sequence in a ``transformers`` model."""
    return tensor.dim() == 3


def _is_batch(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() >= 2


def _logits_in(output: PyTree) -> Tensor:
    """Return the tensor whose error is fed back."""
    logits = output
    if isinstance(output, Mapping):
        logits = next((output[key] for key in _OUTPUT_KEYS if key in output), output)
    if not _is_batch(logits):
        fix = "For a transformers model, use return_dict=True."
        if isinstance(logits, Tensor):
            fix = "Give it a second dimension, as with unsqueeze(1)."
        elif isinstance(logits, Mapping):
            fix = f"Its keys are {list(logits)}. Add the rule to the base model below the head."
        raise TypeError(
            "direct_feedback needs the model to return one tensor of shape (batch, ...), or a mapping that has it as "
            f"'logits' or 'last_hidden_state', got {describe(logits)}. {fix}"
        )
    return logits


def _check_shapes(name: str, hidden: Tensor, logits: Tensor, *, per_token: bool) -> None:
    shapes = f"{name!r} gives shape {tuple(hidden.shape)} and the model {tuple(logits.shape)}"
    if hidden.shape[0] != logits.shape[0]:
        raise ValueError(
            f"direct_feedback needs the batch first, but {shapes}. Name a submodule whose output has the batch as its "
            "first dimension."
        )
    if per_token and logits.dim() > 2 and hidden.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"direct_feedback sends each token's error to the same token, but {shapes}. Name a submodule whose output "
            "has the logits' tokens, such as a block of the decoder."
        )


class _BlockGradient(torch.autograd.Function):
    """The identity. While the rule applies, it passes back only the feedback from the logits, if there is any."""

    generate_vmap_rule = True

    @staticmethod
    def forward(feedback: _LogitsFeedback, name: str | None, hidden: Tensor) -> Tensor:
        return hidden.clone()  # the next layer may work in place

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[_LogitsFeedback, str | None, Tensor], output: Tensor) -> None:
        ctx.feedback, ctx.layer_name, hidden = inputs
        ctx.save_for_backward(hidden)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        feedback: _LogitsFeedback = ctx.feedback
        if not backward_rule_applies(feedback.step_context):
            return None, None, grad
        (hidden,) = ctx.saved_tensors
        grad_hidden = feedback.project(ctx.layer_name, hidden, grad)
        return None, None, refuse_second_derivative(grad_hidden, feedback.step_context, hidden)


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
        feedback = _project(error, ctx.matrix, hidden)
        grad_output = refuse_second_derivative(error, ctx.step_context, hidden)
        grad_hidden = refuse_second_derivative(feedback, ctx.step_context, hidden)
        return None, grad_output, grad_hidden, None


_SEED_BUFFER = "feedback_seed"


def direct_feedback(
    net: nn.Module, *module_names: str | type[nn.Module], generator: torch.Generator | None = None
) -> Handle:
    """Send the model's output error to each named submodule's output through a fixed random matrix (Nøkland, 2016).

    This replaces the backpropagated error there; below that point, backpropagation goes on as usual. A matrix is
    uniform with variance ``1 / outputs``. Its size is known only in a call, so the ``state_dict`` holds its seed, as
    ``<name>.feedback_seed``. That depends on ``torch.initial_seed()`` and the name.

    The model returns one tensor, or a mapping such as a ``transformers`` output. Then the error is that of its
    ``logits``, or else its ``last_hidden_state``, and all the tokens of a sequence share one matrix. Each submodule
    returns a tensor, or a tuple that starts with one. All these tensors have the batch first.

    Args:
        net: Any module, ordinary or flat.
        module_names: The submodules' classes, or their names as in ``named_modules()`` of the ordinary model.
        generator: For the random numbers, in place of the initial seed.

    Returns:
        A handle, as from ``substitute``.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> handle = fp.direct_feedback(model, "1")
    >>> model(torch.randn(5, 4)).square().sum().backward()
    """
    module = module_of(net)
    check_generator(generator)
    names = _resolve_submodules(module, module_names)
    buffers = {}
    for name, (path, each) in zip(
        names, generators_for(module, [join(name, _SEED_BUFFER) for name in names], generator), strict=True
    ):
        seed = torch.randint(2**31, (), generator=each, device=each.device)
        buffers[path] = seed.to(device_of(module.get_submodule(name), module))
    return Handle(net, [DirectFeedback(names)], buffers)


def _names_of(selector: str | type[nn.Module], modules: Mapping[str, nn.Module]) -> list[str]:
    if not is_layer_class(selector):
        return [cast(str, selector)]
    if not (names := [name for name, module in modules.items() if isinstance(module, selector)]):
        raise ValueError(f"the model has no submodule of the class {selector.__name__}.")
    return names


def _resolve_submodules(model: nn.Module, selectors: Sequence[str | type[nn.Module]]) -> list[str]:
    """Check ``selectors``, and return one name for each distinct submodule."""
    if not selectors:
        raise ValueError(
            "module_names is empty. Name the submodules whose outputs get feedback, such as the activations."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    names = [name for selector in selectors for name in _names_of(selector, modules)]
    flat_prefixes = tuple(f"{path}." for path, module in modules.items() if isinstance(module, ModuleWrapper))
    for name in names:
        if not isinstance(name, str) or name not in modules:
            raise ValueError(
                f"no submodule is named {describe(name)}.{did_you_mean(str(name), modules)} Give each name in full, "
                "as an argument of its own."
            )
        if (
            isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
            and type(modules[name]).forward is nn.Module.forward
        ):
            raise ValueError(f"{name!r} is a container, which has no output. Name the submodules in it.")
        if f"{name}.".startswith(flat_prefixes):
            raise TypeError(f"{name!r} is a FlatModule, or is in one. Flatten the whole model, or none of it.")
    # A submodule named twice keeps its first name and its last position, which decides its seed in every release.
    name_of = {modules[name]: name for name in reversed(names)}
    distinct = list(reversed(name_of.values()))
    for name in distinct:
        if hasattr(modules[name], _SEED_BUFFER):
            raise ValueError(f"{name!r} already gets direct feedback. Call remove() on its handle first.")
    return distinct


class _DrawnMatrix(NamedTuple):
    matrix: Tensor
    seed: int
    seed_buffer: Tensor  # where the seed was last read
    seed_version: int

    def is_from(self, seed_buffer: Tensor) -> bool:
        return seed_buffer is self.seed_buffer and version(seed_buffer) == self.seed_version


class DirectFeedback:
    """The backward rule of ``direct_feedback``."""

    priority = 3
    needs_output = True
    ends_with_unflatten = False

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._matrices: dict[MatrixSpec, _DrawnMatrix] = {}

    def buffers_by_layer(self) -> dict[str, list[str]]:
        return {name: [join(name, _SEED_BUFFER)] for name in self.names}

    def bind(self, call: CallWithRules, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        if is_dynamo_compiling():
            break_graph("direct_feedback cannot be compiled, so a model that has it runs eagerly")
        root_is_running = "" in layers
        if not root_is_running:
            call.finishers.append(_refuse_backward_from_part)
            return
        for name in self.names:
            if name not in layers:
                raise RuntimeError(
                    f"{name!r} gets direct feedback, but the model's output cannot reach it. It has been replaced, or "
                    "it is or lies in a module that has its own fully_shard, DataParallel or direct_feedback. Undo "
                    "that, or call remove() on the handle."
                )
        feedback_call = FeedbackCall(
            {name: layers[name] for name in self.names}, call.step_context, partial(self._matrix, buffers)
        )
        for name in self.names:
            forward_hook = partial(feedback_call.block_gradient, name)
            call.extra_assignments.append(partial(with_forward_hook, layers[name], forward_hook))
        call.finishers.append(feedback_call.connect_output)

    def _matrix(self, buffers: Mapping[str, Tensor], spec: MatrixSpec) -> Tensor:
        """Return the feedback matrix. It is cached until its seed changes, as when a ``state_dict`` is loaded."""
        seed_buffer = buffers[join(spec.name, _SEED_BUFFER)]
        drawn = self._matrices.get(spec)
        # Reading a seed from a GPU makes the host wait, so there it is read only after a write.
        if drawn is not None and not seed_buffer.is_cpu and drawn.is_from(seed_buffer):
            return drawn.matrix
        with untransformed():
            seed = int(seed_buffer)
            matrix = drawn.matrix if drawn is not None and drawn.seed == seed else _draw_matrix(spec, seed)
        self._matrices[spec] = _DrawnMatrix(matrix, seed, seed_buffer, version(seed_buffer))
        return matrix


def _refuse_backward_from_part(output: PyTree) -> PyTree:
    message = (
        "direct_feedback needs the output of the module that it was given, but only a part of that module was called. "
        "Call the whole module, or give direct_feedback the part whose output has the error."
    )
    return tree_map_only(Tensor, lambda each: refuse_backward(each, message) if each.requires_grad else each, output)


def _draw_matrix(spec: MatrixSpec, seed: int) -> Tensor:
    # Integers from the CPU generator are the same on every rank, device and release.
    generator = torch.Generator().manual_seed(seed)
    integers = torch.randint(2**24, (spec.output_features, spec.hidden_features), generator=generator, device="cpu")
    uniform = (integers.double() + 0.5) / 2**23 - 1  # in (-1, 1), so with variance 1/3
    return (uniform * (3 / spec.output_features) ** 0.5).to(spec.device, spec.dtype)
