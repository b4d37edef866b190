"""What the autograd engine is doing now, facts about custom Functions, and backward passes through a part of the graph.

torch has public names for nodes and edges, but none for a node's age, for what it has saved, or for the running pass.
Upstream: pytorch/pytorch#76185 (double backward of custom Functions).
"""

import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from .compiler import break_graph, run_while_compiling
from .transforms import untransformed
from .trees import tensors_in
from .types import Context, Gradients

# Each graph node has a sequence number, which counts the nodes that its thread has made.
next_node_number = torch._C._autograd._get_sequence_nr
# A "pass" is one run of backward() or autograd.grad().
pass_number = torch._C._current_graph_task_id
pass_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def running_node_number() -> int | None:
    """Return the sequence number of the node whose backward, or hook, is running in this thread."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def in_plain_backward() -> bool:
    """Whether the running pass is a plain ``.backward()``: one that adds to every ``.grad`` and builds no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def is_last_pass() -> bool:
    """Whether the running pass frees the graph, so that no other can follow it."""
    return not (pass_keeps_graph() or torch.is_grad_enabled())


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` has been used on ``tensor``."""
    return bool(tensor._backward_hooks)


def has_any_gradient_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` or ``register_post_accumulate_grad_hook`` has been used on ``tensor``."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def register_post_accumulate_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """``register_post_accumulate_grad_hook``, also on a frozen parameter, which torch refuses."""
    requires_grad = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(requires_grad)
    return handle


def remove_gradient_hooks(tensor: Tensor) -> None:
    if tensor._backward_hooks:
        tensor._backward_hooks.clear()


def is_once_differentiable(gradient: Tensor) -> bool:
    """Whether the only history of ``gradient`` is the error node that ``once_differentiable`` gives it."""
    return gradient.grad_fn is not None and gradient.grad_fn.name() == "torch::autograd::Error"


def is_users_function(function: type[Function]) -> bool:
    """Whether the ``backward`` of ``function`` comes from neither torch nor flatparam."""
    is_custom_op = function.backward.__module__ == "torch._library.autograd"  # torch's wrapper of the user's formula
    return is_custom_op or not function.__module__.startswith(("torch.", "flatparam."))


def is_reentrant_checkpoint(function: type[Function]) -> bool:
    return issubclass(function, CheckpointFunction) and torch.is_grad_enabled()


def is_declared_once_differentiable(function: object) -> bool:
    code = getattr(getattr(function, "backward", None), "__code__", None)
    return code is once_differentiable(print).__code__  # every such wrapper has the same code object


def function_behind(generated: type[Function]) -> type[Function] | None:
    """If ``torch.func`` has made the Function ``generated`` from another, return that one."""
    if generated.__module__.startswith("torch._functorch"):
        for cell in generated.backward.__closure__ or ():
            if isinstance(cell.cell_contents, type) and issubclass(cell.cell_contents, Function):
                return cell.cell_contents
    return None


def tensors_kept_by(node: Context) -> list[Tensor]:
    """Return what ``forward`` saved or left on ``ctx``. Those behind saved-tensor hooks cannot be read twice."""
    has_hooks = any(saved is not None and saved.unpack_hook is not None for saved in node._raw_saved_tensors)
    return tensors_in([() if has_hooks else node.saved_tensors, vars(node)])


@run_while_compiling
def _compiler_frame_for_functions() -> str:
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "call_apply" if "call_apply" in names else ""


def break_graph_in_custom_function() -> None:
    """If the compiler is tracing a custom Function's ``forward``, have it leave that Function to ``apply``."""
    if _compiler_frame_for_functions():
        break_graph("a custom autograd Function takes a weight that fp.split has sliced")


Edge = tuple[Node, int]  # a node, and which of its outputs is meant


class GraphPart(NamedTuple):
    nodes: set[Node]
    exits: list[Edge]  # the edges that leave the part, in an order that depends on its structure alone


def walk(roots: Iterable[Node], is_inside: Callable[[Edge], bool]) -> GraphPart:
    """Return the ``roots`` and all that they lead to through edges for which ``is_inside`` holds."""
    pending = list(dict.fromkeys(roots))
    nodes = set(pending)
    exits: dict[Edge, None] = {}  # an ordered set
    while pending:
        for edge in edges_of(pending.pop()):
            if not is_inside(edge):
                exits[edge] = None
            elif edge[0] not in nodes:
                nodes.add(edge[0])
                pending.append(edge[0])
    return GraphPart(nodes, list(exits))


def edges_of(node: Node | Context) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]  # type: ignore[misc]


def edge_of(tensor: Tensor) -> Edge:
    node, output_number, *_ = get_gradient_edge(tensor)
    return node, output_number


def nodes_below_running_node() -> list[Node]:
    """Return the nodes to which the running one sends its gradients."""
    return [node for node, _ in edges_of(torch._C._current_autograd_node())]


def node_number(node: Node) -> int:
    """Return the sequence number of ``node``. A leaf's node has the largest possible one."""
    return node._sequence_nr()


def skip_node_number_zero() -> None:
    """Keep this thread's next node from getting the number 0, which ``grad_within`` needs for its barrier."""
    if next_node_number() == 0:
        with torch.enable_grad(), untransformed():
            _Barrier.apply(torch.empty(0, device="cpu", requires_grad=True))


def run_as_soon_as_ready(node: Node) -> None:
    """Give ``node`` nearly the highest number. Of the nodes that are ready, the engine runs the highest first."""
    node._set_sequence_nr(2**64 - 2)  # type: ignore[attr-defined]


def metadata_of(node: Node) -> dict[object, object]:
    return node.metadata  # type: ignore[return-value]


def accumulated_tensor(node: Node | None) -> Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_wanted(node: Node) -> bool:
    """Whether the running pass has any use for a gradient that is sent to ``node``."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch does not answer for a leaf that autograd.grad was asked for
        return True


def accumulates_into(leaf: Tensor) -> bool:
    """Whether the running pass adds to ``leaf.grad``."""
    if not leaf.requires_grad:
        return False
    # Finding a leaf's node takes an operation, and it is usually the next one.
    node = next((node for node in nodes_below_running_node() if accumulated_tensor(node) is leaf), None)
    try:
        with untransformed():
            return torch._C._will_engine_execute_node(node or get_gradient_edge(leaf).node)
    except RuntimeError:  # autograd.grad was asked for it
        return False


def has_graph(tensor: Tensor) -> bool:
    """Whether a gradient can go on from ``tensor``. A view that was made under ``no_grad`` only claims so."""
    if tensor.grad_fn is not None:
        return True
    return tensor.requires_grad and not (tensor._base is not None and tensor._base.requires_grad)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which ``tensor`` is a view, if it is one."""
    return tensor._base


class SavedValues(NamedTuple):
    numbers: list[object]  # sizes, indices and scalars
    tensors: list[Tensor]


def saved_by(node: Node) -> SavedValues:
    """Return what ``node`` has saved for its backward. Nothing is unpacked, since unpacking could run any code."""
    number_names, tensor_names = _saved_attributes(type(node))
    values = [getattr(node, name) for name in number_names]
    tensors = []
    for name in tensor_names:
        saved = getattr(node, name)
        for each in saved if isinstance(saved, tuple) else [saved]:
            if each is not None and isinstance(each.data, Tensor):
                tensors.append(each.data)
    return SavedValues([value for value in values if isinstance(value, int | float | complex | tuple)], tensors)


@cache
def _saved_attributes(node_class: type) -> tuple[list[str], list[str]]:
    names = dir(node_class)
    tensors = [name for name in names if name.startswith("_raw_saved_")]
    numbers = [name for name in names if name.startswith("_saved_") and f"_raw{name}" not in tensors]
    return numbers, [name for name in tensors if not _is_workspace(node_class, name.removeprefix("_raw_saved_"))]


def _is_workspace(node_class: type, name: str) -> bool:
    """Whether this saved tensor is a fused kernel's own memory, parts of which may be uninitialised."""
    if name == "result3":
        return node_class.__name__.startswith(("Cudnn", "Miopen", "Mkldnn"))
    return name in ("philox_seed", "philox_offset", "rng_state", "unused", "dropout_state", "reserveSpace")


def grad_within(
    nodes: Collection[Node],
    outputs: Sequence[GradientEdge],
    grad_outputs: Sequence[Tensor],
    inputs: Sequence[Edge],
    boundary: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return the gradients of ``outputs`` at ``inputs``, and run only ``nodes``, whose exits lead to ``boundary``.

    ``autograd.grad`` does not stop at its inputs. If one was computed from another, it goes on through the nodes
    between them, runs their hooks and custom backwards, and adds those paths to the result. So here a barrier node
    gets an edge to each tensor of the ``boundary``, whose node must then wait for it. The barrier runs last and ends
    the pass. The gradients are collected on their way out of ``nodes``.
    """
    gradients: dict[Edge, Tensor | None] = dict.fromkeys(inputs)

    def collect(edges: Sequence[tuple[Node | None, int]], grads: Gradients, _: Gradients) -> Gradients:
        passed_on = list(grads)
        for i, (edge, grad) in enumerate(zip(edges, grads, strict=True)):
            if grad is not None and edge in gradients:
                earlier = gradients[edge]
                gradients[edge] = grad if earlier is None else earlier + grad
                passed_on[i] = None
        return tuple(passed_on)

    exit_nodes = [node for node in nodes if not gradients.keys().isdisjoint(node.next_functions)]
    handles = [node.register_hook(partial(collect, node.next_functions)) for node in exit_nodes]
    with torch.enable_grad(), untransformed():
        barrier = _Barrier.apply(*boundary)
    barrier.grad_fn._set_sequence_nr(0)  # the engine runs the highest numbers first
    anomaly_mode = torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    try:
        with suppress(_BarrierReached), anomaly_mode:
            torch.autograd.grad(
                [*outputs, barrier],
                [GradientEdge(*edge) for edge in inputs],
                [*grad_outputs, barrier.detach()],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
    finally:
        for handle in handles:
            handle.remove()
    return [gradients[edge] for edge in inputs]


class _BarrierReached(Exception):
    pass


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *boundary: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> NoReturn:
        torch.set_anomaly_enabled(False)  # it would report this exception; grad_within puts the setting back
        raise _BarrierReached


# In this context, reading a tensor's attributes calls no function mode and no subclass.
without_overrides = torch._C.DisableTorchFunction


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_saved_tensor_hooks() -> AbstractContextManager[object]:
    """Return a context in which nodes save their tensors as they are, whatever hooks are active around it."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def autograd_in_operator() -> AbstractContextManager[object]:
    """Return a context in which an operator's kernel can use autograd. The dispatcher has turned that off for it."""
    key = torch._C.DispatchKey
    stack = ExitStack()
    for each in key.AutogradFunctionality, key.ADInplaceOrView:
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(each, False))
    return stack


def function_of(node: Node) -> type[Function] | None:
    """Return the custom Function that has made ``node``, if any."""
    return getattr(node, "_forward_cls", None)
