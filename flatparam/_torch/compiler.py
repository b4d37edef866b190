"""Steering ``torch.compile`` without importing it, which takes seconds.

No upstream request for public forms of these is known.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from logging import Logger
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule, Node, map_arg
from torch.fx.graph import CodeGen
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as torch_module

from .._changes import temporarily
from .cuda_graphs import written_arguments

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

_eval_frame: Any = torch._C._dynamo.eval_frame
# Set the callback to which this thread hands each new frame for compilation, or None. Return the one before.
set_compiler: Callable[[object], object] = _eval_frame.set_eval_frame


def compiling() -> bool:
    """Whether the compiler is tracing, or is reading real tensors to make fake ones from them."""
    if is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None:
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def outside_fake_mode() -> AbstractContextManager[object]:
    """Return a context in which operations give real tensors, even while the compiler is making fake ones."""
    return torch._C._DisableTorchDispatch() if compiling() and not is_dynamo_compiling() else nullcontext()


def run_while_compiling(function: FunctionT) -> FunctionT:
    """Have the compiler run ``function`` as it traces, as ``torch.compiler.assume_constant_result`` does."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


_one_node_functions: list[Callable[..., object]] = []


def one_node(function: FunctionT) -> FunctionT:
    """Have the compiler put ``function`` into its graph whole, once ``allow_nodes`` has run.

    It then runs as plain Python on fake tensors, so its Functions keep their derivatives of every order.
    """
    _one_node_functions.append(function)
    return function


@run_while_compiling
def allow_nodes() -> int:
    """Tell the compiler of the ``one_node`` functions. That imports it. Its rules demand some result."""
    return len([torch.compiler.allow_in_graph(function) for function in _one_node_functions])


def never_compiled(function: FunctionT, *, including_callees: bool) -> FunctionT:
    """Keep the compiler from taking on ``function`` after a graph break, as ``torch.compiler.disable`` does."""
    actions = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if including_callees else actions.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


# The state of torch.jit.trace in this thread, or None.
get_jit_trace: Callable[[], object] = torch._C._get_tracing_state
set_jit_trace: Callable[[object], None] = torch._C._set_tracing_state  # type: ignore[attr-defined]


# The rest is for code that is being compiled, and does import the compiler.


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


_DEEP_RECURSION = 5000  # by default, ten nested modules that have backward rules are too many


@run_while_compiling
def allow_deep_tracing() -> int:
    """Raise Python's recursion limit until this trace ends. Each call that it inlines takes a dozen frames."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    limit = sys.getrecursionlimit()
    if limit < _DEEP_RECURSION:
        InstructionTranslator.current_tx().output.add_cleanup_hook(partial(sys.setrecursionlimit, limit))
        sys.setrecursionlimit(_DEEP_RECURSION)
    return limit


def traced_nodes() -> list[Node]:
    """Return the operations that have been traced so far. Inputs are left out, since they are added at the front."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    nodes = InstructionTranslator.current_tx().output.current_tracer.graph.nodes
    return [node for node in nodes if node.op != "placeholder"]


@run_while_compiling
def traced_node_count() -> int:
    return len(traced_nodes())


def name_of(node: Node) -> str:
    """Return the name of the function or the method that ``node`` calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


_NAME = "flatparam_name"  # in a node's ``meta``


@run_while_compiling
def name_last_function(name: str) -> int:
    """Have ``refuse_custom_backwards_since`` use this name for the custom Function that has just been traced."""
    functions = [node for node in traced_nodes() if name_of(node) == "autograd_function_apply"]
    for node in functions[-1:]:
        node.meta[_NAME] = name
    return len(functions)


@run_while_compiling
def refuse_custom_backwards_since(node_count: int) -> None:
    """Raise if a later node is a custom Function or operator. The compiler takes its gradient for a constant."""
    for node in traced_nodes()[node_count:]:
        is_function = name_of(node) == "autograd_function_apply"
        if is_function or getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order"):
            name = "a custom autograd Function" if is_function else f"the custom operator {node.target}"
            if _NAME in node.meta:
                raise RuntimeError(
                    f"the loss uses {node.meta[_NAME]}, whose second derivative torch.compile would drop. Remove the "
                    'rule, use mode="first_order", or do not compile this loop'
                )
            raise RuntimeError(
                f"the loss uses {name}, whose second derivative torch.compile would drop. Write it in plain "
                "operations, or do not compile this loop"
            )


@run_while_compiling
def detach_data_since(node_count: int) -> None:
    """Turn each later ``x.data`` into ``x.detach()``. Under ``torch.func.grad`` it would keep its outer graph."""
    for node in traced_nodes()[node_count:]:
        if name_of(node) == "_get_data_attr":
            node.op, node.target = "call_method", "detach"


@run_while_compiling
def replace_since(node_count: int, function: Callable[..., object], replacement: Callable[..., object]) -> None:
    """Have each later call of ``function`` go to ``replacement``, for the few that the compiler shows to no mode."""
    for node in traced_nodes()[node_count:]:
        if node.target is function:
            node.target = replacement


def trace_operators(function: Callable[..., object], arguments: Sequence[Tensor]) -> GraphModule:
    """Return the ATen operators that ``function`` runs, those of its backward passes too. Nothing is computed."""
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments]
    return make_fx(lambda *tensors: function(*tensors), tracing_mode="fake", _allow_non_fake_inputs=True)(*leaves)


_INDUCTOR_OPTIONS = {
    # With eager mode's random numbers, a step and its VJP draw alike.
    "fallback_random": True,
    # With its own CUDA graphs, which the user may have turned on, Inductor would overwrite the outputs of a step.
    "triton.cudagraphs": False,
    # This fusion fails an assertion where sums of two sizes have been split alike, as in GroupNorm's second derivative.
    "triton.mix_order_reduction": False,
}


def compile_with_inductor(module: GraphModule, arguments: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile with torch's default backend."""
    from torch._inductor import compile

    _replace_views_with_reshapes(module)
    # Inductor would fuse a scalar power, such as Adam's beta**step, into the loop over the vector, and so compute it
    # again for each entry. An output of the graph is computed only once. So each scalar power is made an extra output,
    # which the returned function drops.
    output = module.graph.output_node()
    results = list(cast(Sequence[Node], output.args[0]))
    powers = [node for node in module.graph.nodes if node.name.startswith("pow") and not node.meta["val"].dim()]
    output.args = ([*results, *powers],)
    module.graph.set_codegen(CodeGen())  # the outputs are a plain list
    module.recompile()
    compiled = compile(module, list(arguments), _INDUCTOR_OPTIONS)
    return lambda *tensors: compiled(*tensors)[: len(results)]


def _storage_of(node: Any) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())


def _written_storages(module: GraphModule) -> set[StorageWeakRef]:
    writers: Any = [n for n in module.graph.nodes if hasattr(n.target, "_schema") and n.target._schema.is_mutable]
    written: list[Any] = []
    for node in writers:
        map_arg(written_arguments(node.target, node.args, node.kwargs), written.append)
    return set(map(_storage_of, written))


def writes_to_arguments(module: GraphModule) -> bool:
    """Whether a graph from ``trace_operators`` changes any of its arguments in place."""
    return not _written_storages(module).isdisjoint(map(_storage_of, module.graph.find_nodes(op="placeholder")))


def _replace_views_with_reshapes(module: GraphModule) -> None:
    """Inductor may give a tensor other strides than it had in the trace. Only a view that is written to must stay."""
    aten, written = torch.ops.aten, _written_storages(module)
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default) and _storage_of(node) not in written:
            node.target = aten.reshape.default


@contextmanager
def settings_for_steps() -> Iterator[None]:
    """A context in which one compiled function can serve any number of models.

    By default a function may have eight graphs, a model with a hook would get the graph of a model without, and an RNN
    is refused.
    """
    from torch._dynamo import config, utils

    # transformers gives loggers these methods, and GPT-2 uses one whenever it gets labels.
    once = {getattr(Logger, name) for name in ("warning_once", "info_once") if hasattr(Logger, name)}
    settings = config.patch(
        recompile_limit=2**30,
        accumulated_recompile_limit=2**30,
        skip_nnmodule_hook_guards=False,
        allow_rnn=True,
        ignore_logger_methods=config.ignore_logger_methods | once,
    )
    # Earlier releases cannot write those methods into their metrics, and would log a traceback at each compilation.
    no_metrics = [(vars(utils), "_get_dynamo_config_for_logging", lambda: None)] if torch.__version__ < "2.13" else []
    with settings, temporarily(no_metrics):
        yield


@contextmanager
def as_operations(*functions: object) -> Iterator[None]:
    """A context in which the compiler takes ``functions`` for ordinary operations, which function modes can see.

    Otherwise it looks into ``F.linear_cross_entropy``. And it refuses ``torch.autograd.grad`` or, with
    ``trace_autograd_ops``, fails on it under ``torch.func``.
    """
    from torch._dynamo.trace_rules import _allowed_callable_ids as allowed
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    with ExitStack() as stack:
        for function in filter(None, functions):
            if function in handlers:
                stack.enter_context(temporarily([(handlers, cast(Any, function), None)]))
            elif id(function) not in allowed:
                stack.callback(allowed.remove, id(function))
                allowed.add(id(function))
        yield


def stance_is_eager() -> bool:
    """Whether ``torch.compiler.set_stance`` has asked that some or all compiled functions run eagerly."""
    from torch._dynamo import eval_frame

    return "eager" in eval_frame._stance.stance


def global_hooks_key() -> str:
    """Return a string that changes with the forward hooks for all modules. The compiler has no guard on those."""
    return repr([*torch_module._global_forward_pre_hooks, *torch_module._global_forward_hooks])


@run_while_compiling
def guard_on(key: str) -> int:
    """Have the compiler trace the caller again for another ``key``. The result is unused, but it demands one."""
    return len(key)


def compiler_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def example_of(node: Node) -> Any:
    """Return the fake tensor, or other value, that the compiler got for ``node`` as it traced."""
    return node.meta.get("example_value")


def has_checkpoint(module: GraphModule) -> bool:
    return any(name_of(node) == "tag_activation_checkpoint" for node in module.graph.nodes)


class SideEffects:
    """What the code that has just been traced changes in Python's objects. A backend makes one.

    The compiler lists each object that the code writes to, even if it puts the old value back, as ``functional_call``
    does. So the contents of dicts and modules are compared, before and after the graph's first run.
    """

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
        from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

        output = InstructionTranslator.current_tx().output
        effects = output.side_effects
        objects = {id(each): each for each in effects.keepalive}
        written = [
            _contents(objects.get(key))
            for key, variable in effects.id_to_variable.items()
            if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
            and effects.is_modified(variable)
            and not isinstance(variable, TorchFunctionModeStackVariable)  # each ``with mode:`` writes to that
        ]
        self._are_lasting = bool(output.random_calls) or None in written
        self._before = [(contents, dict.copy(contents)) for contents in written if contents is not None]

    def outlive_the_run(self) -> bool:
        """Whether a run may leave any object changed. Ask this first after the first run."""
        while self._before:
            now, before = self._before.pop()
            self._are_lasting |= list(now) != list(before) or any(now[key] is not before[key] for key in now)
        return self._are_lasting


def _contents(value: object) -> dict[Any, object] | None:
    """Return the dict that holds all that a write to ``value`` can change, or None if there may be no such dict."""
    if isinstance(value, dict):
        return value
    is_plain = isinstance(value, torch.nn.Module) or type(value).__module__.startswith("flatparam.")
    return getattr(value, "__dict__", None) if is_plain else None


# A context in which no autocast is on. It takes a tenth of the time of ``torch.autocast(enabled=False)``.
without_autocast = torch._C._DisableAutocast
