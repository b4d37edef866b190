"""Every lasting change that flatparam makes to torch. Importing flatparam makes only the last one.

| What is changed | Installed by the first | Why |
|---|---|---|
| ``checkpoint._CheckpointFrame.__init__`` | call (3), or backward rule | A recomputation needs its weights |
| ``checkpoint._checkpoint_hook``, ``_NoopSaveInputs`` | call (3) | ``torch.func`` forbids saved-tensor hooks |
| ``checkpoint._checkpoint_impl`` (1) | ``unroll`` | torch's checkpoint saves no memory at second order |
| ``BackwardCFunction.__init__`` (2) | call (3) | A custom ``backward`` needs its weights |
| ``Function._register_hook`` | ``unroll`` | A hook on a step's node must not act in the outer pass |
| ``Function.apply`` | ``fp.split`` | A sliced weight must have its leaves' values |
| ``vmap._process_batched_inputs``, TorchScript's ``__call__`` | ``fp.split`` | The same |
| ``Optimizer.load_state_dict`` | ``net.split`` | Older releases listed its leaves in another order |
| A hook before and one after each optimizer step | ``flatten``, ``fp.split`` | Leaves and their weights must agree |
| A hook on registering a submodule | ``flatten``, ``fp.split`` | DDP, or a new parent, must find the parameters |
| A hook on registering a parameter | backward rule | A new weight must find its layer's rules |
| The classes that foreach optimizers take | backward rule | A weight with rules has a class of ours |
| The operator ``flatparam::sampled_product`` | scattered split | ``torch.compile`` cannot trace sparse tensors |
| The operator ``flatparam::blockwise`` | compiled long sequence | It would hold every score |
| ``Unrolled`` is a pytree node | import | ``vmap`` must be able to return it |

(1) Before torch 2.14: the attribute ``__dynamo_disable`` of ``checkpoint``, which holds the function that it calls.
(2) Only before torch 2.14, which has a public hook for this.
(3) Of a flat model, or of a model that has a backward rule.

The last seven use torch's own registries. The others wrap a function of torch's, call what was there before, and do
nothing for code that does not use flatparam. A new torch could stop going through such a function. Where the gradient
would then be wrong with no error, the wrapper is tried once on a tiny example, and raises if it is not reached.

Upstream: pytorch/pytorch#84864 (a checkpoint loses its forward pass's surroundings), #122729 (checkpoints under
``torch.func``) and #189898 (a proposal to stop calling the constructor of a Function's node).
"""

import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import vmap
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import _pytree
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.hooks import RemovableHandle

from .compiler import never_compiled
from .types import Args, Context, Kwargs, TorchFunction

Wrapper = Callable[[TorchFunction], TorchFunction]
# Runs a checkpointed function in torch's place. It gets the function, its arguments and its keyword arguments.
CheckpointImplementation = Callable[[TorchFunction, Args, Kwargs], object]

# Checking that a wrapper is reached.


class _Probe(threading.local):
    active = False  # this thread runs a check, so wrappers only report that they were reached
    reached = False


_probe = _Probe()


@cache
def _check(name: str, example: Callable[[], object]) -> None:
    """Raise unless ``example`` reaches the wrapper of ``name``. Only a success is cached."""
    reached: list[bool] = []
    errors: list[Exception] = []

    def run() -> None:
        _probe.active = True
        try:
            example()
        except Exception as error:
            errors.append(error)
        else:
            reached.append(_probe.reached)

    # A new thread has none of the caller's transforms, modes and hooks.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if not any(reached):
        raise _unsupported(name) from next(iter(errors), None)


def _unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"flatparam relies on {name}, which does not work as expected in torch {torch.__version__}, so gradients could "
        "be wrong. Upgrade flatparam, or install an earlier torch. Another library may also have replaced it."
    )


def _original(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unsupported(name)
    return getattr(owner, name)


def _report_reached(*_: object) -> None:
    _probe.reached = True


def _example_input() -> Tensor:
    return torch.ones(1, device="cpu", requires_grad=True)


# Activation checkpoints.


@cache
def wrap_checkpoint_recomputation(wrap: Wrapper) -> None:
    """Have every non-reentrant checkpoint recompute with ``wrap(function)``. ``wrap`` runs in the forward pass."""
    # The frame's own method, because the functions that make frames differ between releases.
    frame_class = _original(torch_checkpoint, "_CheckpointFrame")
    original = frame_class.__init__

    def init(frame: object, recompute_fn: TorchFunction, *args: object, **kwargs: object) -> None:
        original(frame, _reporting(recompute_fn) if _probe.active else wrap(recompute_fn), *args, **kwargs)

    frame_class.__init__ = init


@cache
def wrap_earlier_recomputations(wrap: Wrapper) -> None:
    """The same for the checkpoints whose forward pass has run already. torch keeps no list of them."""
    for frame in gc.get_objects():
        if type(frame) is torch_checkpoint._CheckpointFrame:
            frame.recompute_fn = wrap(frame.recompute_fn)


def _reporting(function: TorchFunction) -> TorchFunction:
    def report_and_run(*args: object, **kwargs: object) -> object:
        _report_reached()
        return function(*args, **kwargs)

    return report_and_run


@cache
def keep_checkpoint_activations(condition: Callable[[], bool]) -> None:
    """Have checkpoints keep their activations while ``condition()`` holds, which gives the same gradient.

    It needs no check: where it is not reached, ``torch.func`` raises.
    """

    class CheckpointHook(_original(torch_checkpoint, "_checkpoint_hook")):  # type: ignore[misc]
        # Not __enter__ and __exit__, where Ctrl-C could leave the hook on for good.
        def __new__(cls, *args: object, **kwargs: object) -> Any:
            return nullcontext() if condition() else super().__new__(cls)

    vars(torch_checkpoint)["_checkpoint_hook"] = CheckpointHook
    # torch 2.11 first passes the inputs to a Function that has no rules for torch.func. If its result has no
    # history, torch skips the checkpoint.
    if (save_inputs := getattr(torch_checkpoint, "_NoopSaveInputs", None)) is not None:
        original = save_inputs.apply
        save_inputs.apply = staticmethod(lambda *args: torch.empty(0) if condition() else original(*args))


@cache
def replace_checkpoints(choose: Callable[[], CheckpointImplementation | None]) -> None:
    """Have each non-reentrant checkpoint without special options run ``choose()`` instead, unless that is None.

    Models import ``checkpoint`` by name, so this wraps the function that it calls in turn.
    """

    def run(
        original: Callable[[], object], function: TorchFunction, args: Args, kwargs: Kwargs, options: Kwargs
    ) -> object:
        if _probe.active:
            _report_reached()
            return original()
        special = options.get("debug") or options.get("context_fn") not in (None, torch_checkpoint.noop_context_fn)
        implementation = None if special or options.get("use_reentrant") is not False else choose()
        return original() if implementation is None else implementation(function, args, kwargs)

    if hasattr(torch_checkpoint, "_checkpoint_impl"):  # from torch 2.14
        inner = torch_checkpoint._checkpoint_impl

        def checkpoint_impl(function: TorchFunction, args: Args, kwargs: Kwargs, **options: object) -> object:
            return run(partial(inner, function, args, kwargs, **options), function, args, kwargs, options)

        torch_checkpoint._checkpoint_impl = never_compiled(checkpoint_impl, including_callees=True)
        return

    # Before that, ``checkpoint`` is a decorated function, and calls what this attribute of the bare one holds.
    bare = _bare_checkpoint()
    if bare is None:  # torch's own then runs, which gives the same gradient
        return
    previous = getattr(bare, "__dynamo_disable", None)
    # torch's default for the attribute imports the compiler, so it waits until a checkpoint needs it.
    get_inner = cache(lambda: previous or torch.compiler.disable(bare))

    def checkpoint(function: TorchFunction, *args: object, **keywords: object) -> object:
        kwargs = {key: value for key, value in keywords.items() if key not in _CHECKPOINT_OPTIONS}
        return run(lambda: get_inner()(function, *args, **keywords), function, args, kwargs, keywords)

    vars(bare)["__dynamo_disable"] = never_compiled(checkpoint, including_callees=True)


_CHECKPOINT_OPTIONS = {"use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state"}


def _bare_checkpoint() -> TorchFunction | None:
    """Return torch's ``checkpoint`` without decorators, or None if a program has put a function of its own there."""
    function: TorchFunction = torch_checkpoint.checkpoint
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    return function if getattr(function, "__globals__", None) is vars(torch_checkpoint) else None


def check_checkpoint_patches() -> None:
    """Check the wrappers above, if a checkpoint may have run. Call it between a forward and a backward pass."""
    # Every checkpoint imports the compiler, which takes seconds. A program that has none need not wait for that.
    if "torch._dynamo" not in sys.modules:
        return
    _check("torch.utils.checkpoint._CheckpointFrame", _recompute_a_checkpoint)
    if replace_checkpoints.cache_info().currsize:
        _check("the function behind torch.utils.checkpoint.checkpoint", _run_a_checkpoint)


def _recompute_a_checkpoint() -> None:
    output = _checkpointed_exp()
    _probe.reached = False
    output.grad_fn._saved_result  # type: ignore[union-attr]  # noqa: B018  (reading it recomputes it)


def _run_a_checkpoint() -> None:
    if hasattr(torch_checkpoint, "_checkpoint_impl") or _bare_checkpoint() is not None:
        _checkpointed_exp()
    else:  # nothing was wrapped, so there is nothing to check
        _report_reached()


def _checkpointed_exp() -> Tensor:
    return torch_checkpoint.checkpoint(torch.exp, _example_input(), use_reentrant=False, preserve_rng_state=False)


# Custom autograd Functions.


class _Identity(Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return grad


def _apply_a_function() -> Tensor:
    return _Identity.apply(_example_input())


def observing_functions(observer: Callable[[Context], None]) -> AbstractContextManager[object]:
    """Return a context in which ``observer(ctx)`` runs for each custom Function that this thread applies.

    Before torch 2.14, it goes on running after the context, and in other threads.
    """
    if not hasattr(torch.autograd.graph, "node_creation_hook"):
        _observe_functions_globally(observer)
        return nullcontext()
    _check("torch.autograd.graph.node_creation_hook", _observe_a_node)
    return _node_creation_hook(observer)


@cache
def _node_creation_hook(observer: Callable[[Context], None]) -> Any:
    def observe(node: Any) -> None:
        if isinstance(node, BackwardCFunction):
            observer(node)  # type: ignore[arg-type]

    return vars(torch.autograd.graph)["node_creation_hook"](never_compiled(observe, including_callees=True))


def _observe_a_node() -> None:
    with _node_creation_hook(_report_reached):
        _apply_a_function()


def _observe_functions_globally(observer: Callable[[Context], None]) -> None:
    """Run ``observer(ctx)`` before the ``forward`` of every custom Function, in any thread, from now on."""
    _wrap_node_constructor(observer)
    _check("torch.autograd.function.BackwardCFunction.__init__", _apply_a_function)


@cache
def _wrap_node_constructor(observer: Callable[[Context], None]) -> None:
    original = BackwardCFunction.__init__

    def init(node: Any, *args: object, **kwargs: object) -> None:
        original(node, *args, **kwargs)
        (_report_reached if _probe.active else observer)(node)

    BackwardCFunction.__init__ = never_compiled(init, including_callees=True)  # type: ignore[method-assign,assignment]


def wrap_backward(node: Context, wrap: Wrapper) -> None:
    """Have the engine run ``wrap(backward)`` for this one node of a custom Function."""
    _check("the method through which autograd runs a custom backward", _run_a_wrapped_backward)
    _wrap_backward(node, wrap)


def _wrap_backward(node: Context, wrap: Wrapper) -> None:
    # The engine looks the method up on the node, so an attribute of the node takes its place.
    name = "apply_boxed" if getattr(node._forward_cls, "boxed_grads_call", False) else "apply"
    if name not in vars(node):  # two threads' observers may both see a node
        method = getattr(type(node), name)
        reference = weakref.ref(node)  # a cycle would keep the graph until the next collection
        setattr(node, name, wrap(lambda *grads: method(reference(), *grads)))


def _run_a_wrapped_backward() -> None:
    output = _apply_a_function()
    _wrap_backward(output.grad_fn, _reporting)  # type: ignore[arg-type]
    _probe.reached = False
    with torch.autograd.set_multithreading_enabled(False):
        output.backward()


def substitute_function_inputs(kind: type, substitute: Callable[[Any], Tensor]) -> None:
    """Have every custom Function take ``substitute(tensor)`` in place of an input whose type is ``kind``."""
    _wrap_function_apply(kind, substitute)
    _check("torch.autograd.Function.apply", _reach_function_apply)


@cache
def _wrap_function_apply(kind: type, substitute: Callable[[Any], Tensor]) -> None:
    # Before torch 2.14, Function.apply calls _SingleLevelFunction.apply. Wrapping that one also catches an alias, such
    # as ``square = Square.apply``, that was made before the patch.
    owner = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
    original = inspect.getattr_static(owner, "apply")

    def apply(cls: type, /, *args: object, **kwargs: object) -> object:
        if kind in map(type, args):
            args = tuple(substitute(value) if type(value) is kind else value for value in args)
        result = original.__get__(None, cls)(*args, **kwargs)
        if cls is _Identity:
            vars(result)["went_through_apply"] = True
        return result

    owner.apply = classmethod(never_compiled(apply, including_callees=False))  # type: ignore[attr-defined]


def _reach_function_apply() -> None:
    _probe.reached = hasattr(_apply_a_function(), "went_through_apply")


@cache
def substitute_unseen_inputs(kind: type, substitute: Callable[[Any], Tensor]) -> None:
    """The same for ``vmap`` and TorchScript, which ask no ``__torch_function__``.

    It needs no check: where it is not reached, the weight's own ``grad_fn`` gives the gradient or raises.
    """

    def substituted(values: Iterable[object]) -> list[object]:
        return [substitute(value) if type(value) is kind else value for value in values]

    def process_batched_inputs(*args: object) -> object:
        batch_size, in_dims, inputs, *rest = process(*args)
        return batch_size, in_dims, substituted(inputs), *rest

    def wrap_call(original: TorchFunction) -> TorchFunction:
        return lambda *args, **kwargs: original(*substituted(args), **kwargs)

    process = _original(vmap, "_process_batched_inputs")
    vars(vmap)["_process_batched_inputs"] = process_batched_inputs
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        script.__call__ = wrap_call(script.__call__)  # type: ignore[method-assign]


# Hooks on graph nodes.


def observe_node_hooks(observer: Callable[[TorchFunction, RemovableHandle], None]) -> None:
    """Run ``observer(hook, handle)`` for each hook that is put on a graph node, as a module's backward hooks are."""
    _wrap_hook_registration(observer)
    _check("torch.autograd.Function._register_hook", _hook_a_node)


@cache
def _wrap_hook_registration(observer: Callable[[TorchFunction, RemovableHandle], None]) -> None:
    original = _original(Function, "_register_hook")

    def register(hooks: object, hook: TorchFunction) -> object:
        hooks, handle = original(hooks, hook)
        (_report_reached if _probe.active else observer)(hook, handle)
        return hooks, handle

    Function._register_hook = staticmethod(never_compiled(register, including_callees=True))  # type: ignore[method-assign]


def _hook_a_node() -> None:
    _example_input().exp().grad_fn.register_hook(print)  # type: ignore[union-attr]


# Entries in torch's own registries.


@cache
def hook_ddp_construction(hook: Callable[[DistributedDataParallel, nn.Module], None]) -> None:
    """Run ``hook(ddp, module)`` whenever DDP takes a module, before it lists that module's parameters.

    This is torch's public hook, so it is not checked. Without it, DDP would raise that a flat model's parameters got
    no gradient, but the ranks' selections would not be compared.
    """

    def on_registration(parent: nn.Module, name: str, module: nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            hook(parent, module)

    register_module_module_registration_hook(on_registration)


@cache
def hook_submodule_registration(hook: Callable[[nn.Module, nn.Module], None]) -> None:
    """Run ``hook(parent, child)`` whenever a module gets a submodule."""
    register_module_module_registration_hook(lambda parent, _, child: None if child is None else hook(parent, child))


@cache
def hook_parameter_registration(hook: Callable[[nn.Module, str, Tensor], None]) -> None:
    """Run ``hook(layer, key, parameter)`` whenever a module gets a parameter."""
    register_module_parameter_registration_hook(hook)


@cache
def allow_foreach(kind: type) -> None:
    """Have optimizers and clipping use their foreach kernels for parameters of this class too."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        vars(sys.modules[module])["_foreach_supported_types"].append(kind)


@cache
def hook_optimizer_steps(before: Callable[..., None], after: Callable[..., None]) -> None:
    """Run ``before(optimizer, args, kwargs)`` and ``after(optimizer, args, kwargs)`` around every optimizer's step."""
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


@cache
def translate_optimizer_states(translate: Callable[[Optimizer, StateDict], StateDict]) -> None:
    """Have every optimizer load ``translate(optimizer, state_dict)``. torch has such a hook only for one optimizer."""
    original = Optimizer.load_state_dict

    @wraps(original)
    def load_state_dict(optimizer: Optimizer, state_dict: StateDict) -> None:
        original(optimizer, translate(optimizer, state_dict))

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign,assignment]


@cache  # the operator lasts for as long as the library object
def define_operator(schema: str, kernel: TorchFunction, meta_kernel: TorchFunction) -> torch.library.Library:
    """Add an operator without a derivative to ``torch.ops.flatparam``."""
    library = torch.library.Library("flatparam", "FRAGMENT")
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, meta_kernel, "Meta")
    return library


def register_pytree_dataclass(cls: type, fields: tuple[str, ...]) -> None:
    """Let transforms take and return instances of ``cls``. They reject None, so such fields are left out."""

    def flatten(instance: object) -> tuple[list[object], tuple[str, ...]]:
        present = tuple(field for field in fields if getattr(instance, field) is not None)
        return [getattr(instance, field) for field in present], present

    def unflatten(values: Iterable[object], present: tuple[str, ...]) -> object:
        return cls(**dict.fromkeys(fields) | dict(zip(present, values, strict=True)))

    _pytree.register_pytree_node(cls, flatten, unflatten)
