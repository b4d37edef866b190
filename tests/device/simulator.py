"""A device named "sim", which runs the CPU's kernels under a GPU's rules.

Importing this module installs it as torch's accelerator, for the rest of the process. As on a GPU:

- An operation refuses tensors from two devices, apart from CPU scalars and indices.
- The device has its own random generator, its own autocast, and its own thread for backward passes.
- Attention is one kernel that has no second derivative.
- A "CUDA graph" records operators, with their memory and their CPU scalars. A replay runs those, and no Python.
- Reading a value, and a copy to or from the host that is not both pinned and non-blocking, makes the host wait.

``counts`` has the launches and the waits. An ATen operator counts as one launch, and a view as none. There is one
stream, no cuDNN and no sparse tensor. The memory is the CPU's, under a storage that has the other device's name.
An exception from a hook or a checkpoint's recomputation, in a backward pass on this device, can abort the process.
"""

import types
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KEY = torch._C.DispatchKey.CPU
HOST = torch.device("cpu")
without_function_modes = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

counts = Counter()  # "launch", and the name of each operator that made the host wait
observers = []  # each is called with every operator that runs, and its tensors
# By operator: a function of CPU tensors to run in its place. bitwise_or is handed a number that it does not take back.
replaced_kernels = {torch.ops.aten.bitwise_or.Tensor: torch.bitwise_or}

# The host needs a result of these, or the size of one.
_SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "bincount",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

_generator = torch.Generator()
_pinned = weakref.WeakSet()  # of storages


class _Stream:
    def wait_stream(self, other):
        pass


class Graph:
    def __init__(self):
        self.operations = []  # each is a function, and the memory that gets its results

    def pool(self):
        return None

    def replay(self):
        counts["launch"] += 1
        with without_function_modes(), below_autograd(), torch.no_grad():
            for function, results in self.operations:
                for result, value in zip(results, _tensors_in(function()), strict=True):
                    result.copy_(value)


_captures = []  # the graph that is being captured, if any


@contextmanager
def _capturing(graph, **options):
    """A real capture computes nothing. This one does, and then spoils the results."""
    random_state = _generator.get_state()
    _captures.append(graph)
    try:
        yield
    finally:
        _captures.pop()
        _generator.set_state(random_state)
    for _, results in graph.operations:
        for result in results:
            if result.is_floating_point():
                result.fill_(torch.nan)


def _refuse_in_capture(name):
    if _captures:
        raise RuntimeError(f"operation not permitted when stream is capturing: {name}")


def _backend_module():
    module = types.ModuleType("sim")
    module.is_available = module.is_initialized = lambda: True
    module._initialized = True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.device = lambda index: nullcontext()
    module.synchronize = lambda device=None: None
    module.manual_seed_all = _generator.manual_seed
    module.get_rng_state = lambda device=None: _refuse_in_capture("get_rng_state") or _generator.get_state()
    module.set_rng_state = lambda state, device=None: _generator.set_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.CUDAGraph, module.graph = Graph, _capturing
    module.is_current_stream_capturing = lambda: bool(_captures)
    stream = _Stream()
    module.Stream = module.current_stream = lambda device=None: stream
    module.stream = lambda stream: nullcontext()
    return module


_setup_privateuseone_for_python_backend("sim", _backend_module())
DEVICE = torch.device("sim", 0)


# The same memory, under either device's name.


def _alias_on(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.keeps_alive = storage
    return alias


def _set_storage_from(tensor, host_tensor):
    storage = _alias_on(host_tensor.untyped_storage(), DEVICE)
    geometry = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(CPU_KEY, tensor, storage, *geometry)


def _as_device(host_tensor):
    return _set_storage_from(torch._C._acc.create_empty_tensor((0,), host_tensor.dtype), host_tensor)


def _as_host(tensor):
    if tensor.is_cpu:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    storage = _alias_on(tensor.untyped_storage(), HOST)
    host_tensor = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return host_tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _map_tensors(function, value):
    """torch's pytree functions would take most of the simulator's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


def _tensors_in(value):
    tensors = []
    _map_tensors(tensors.append, value)
    return tensors


# Kernels.


def run_operator(operator, *args, **kwargs):
    aliases = {}  # by id: each tensor argument, and its alias on the host

    def as_host(tensor):
        if id(tensor) not in aliases:
            aliases[id(tensor)] = tensor, _as_host(tensor)
        return aliases[id(tensor)][1]

    with without_function_modes(), below_autograd():
        host_args, host_kwargs = _map_tensors(as_host, (args, kwargs))
        tensors = [tensor for tensor, _ in aliases.values()]
        _check_and_count(operator, args, tensors)
        for observe in observers:
            observe(operator, tensors)

        if "device" in host_kwargs:
            host_kwargs["device"] = HOST
        result = _run_kernel(operator, host_args, host_kwargs)
        if _captures:
            from_host = {id(tensor) for tensor in tensors if tensor.is_cpu}
            recorded = _map_tensors(lambda t: t.clone() if id(t) in from_host else t, (host_args, host_kwargs))
            _captures[0].operations.append((partial(_run_kernel, operator, *recorded), _tensors_in(result)))

        for tensor, alias in aliases.values():
            if alias.shape != tensor.shape:  # the kernel has resized an out= argument
                _set_storage_from(tensor, alias)
        given = {id(alias): tensor for tensor, alias in aliases.values()}
        return _map_tensors(lambda t: given[id(t)] if id(t) in given else _as_device(t), result)


def _run_kernel(operator, args, kwargs):
    with _device_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        return replaced_kernels.get(operator, operator)(*args, **kwargs)


def _check_and_count(operator, args, tensors):
    name = operator._opname
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    for tensor in tensors:
        is_index = any(tensor is index for index in indices)
        is_written = name.endswith("_") and tensor is args[0]
        if tensor.is_cpu and (tensor.dim() or is_written) and not is_index:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got sim:0 and cpu")
        if is_index and (tensor.is_cpu or tensor.dtype == torch.bool):  # it is copied, or its True entries counted
            _refuse_in_capture(name)
            counts[name] += 1
    if name in _SYNCHRONIZING_OPERATORS:
        _refuse_in_capture(name)
    if not name.startswith("empty"):
        counts[name if name in _SYNCHRONIZING_OPERATORS else "launch"] += 1


@contextmanager
def _device_generator():
    host_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def is_pinned(tensor):
    return tensor.untyped_storage() in _pinned


def _copy(source, target, non_blocking=False):
    with without_function_modes(), below_autograd():
        host_side = next((tensor for tensor in (source, target) if tensor.is_cpu), None)
        waits = host_side is not None and not (non_blocking and is_pinned(host_side)) and source.numel() > 0
        counts[("copy to host" if target.is_cpu else "copy to device") if waits else "launch"] += 1
        for observe in observers:
            observe(aten.copy_.default, [source, target])
        if host_side is not None and source.numel():
            _refuse_in_capture("a copy to or from the host")
        host_source, host_target = _as_host(source), _as_host(target)
        host_target.copy_(host_source)
        if _captures:
            _captures[0].operations.append((lambda: host_source, [host_target]))
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """As for CUDA, a copy to the host that must not block gets pinned memory."""
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if target.is_cpu and non_blocking:
        _pinned.add(target.untyped_storage())
    return target.copy_(source, non_blocking)


def _resize(tensor, size, memory_format=None):
    if torch.Size(size).numel() <= tensor.numel():
        return aten.resize_.default._op_dk(CPU_KEY, tensor, size)
    return _set_storage_from(tensor, torch.empty(size, dtype=tensor.dtype, device=HOST))


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if query.dim() == 4 and not (dropout_p or enable_gqa):
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]
    unfused = torch._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """The forward pass alone, which is all that ``higher_order`` asks of it."""
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _autocast(operator, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(dtype or torch.get_autocast_dtype("sim")) if is_eligible else tensor

    with without_function_modes(), torch.autocast("sim", enabled=False):
        args, kwargs = _map_tensors(cast, (args, kwargs))
        return operator(*args, **kwargs)


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels():
    own = {
        aten._copy_from.default: _copy,
        aten._to_copy.default: _to_copy,
        aten.resize_.default: _resize,
        aten._efficientzerotensor.default: torch.zeros,
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
    }
    # torch would split these into other operators before they reach a device. Module.to keeps a Parameter object only
    # if _has_compatible_shallow_copy_type says yes, as it does for CUDA.
    composite = {
        aten.scaled_dot_product_attention.default: _attention,
        aten._has_compatible_shallow_copy_type.default: lambda a, b: not (a.is_meta or b.is_meta),
    }
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name for name in with_cpu_kernel if name.startswith("aten::")}
    # torch's generic versions of these would take more launches than a GPU does.
    names |= {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}
    all_names = torch._C._dispatch_get_all_op_names()
    names |= {name for name in all_names if name.startswith("aten::_foreach_") and "out" not in name}
    for operator in set(map(_operator, names)) - own.keys():
        if operator.is_view or operator._opname in ("set_", "is_set_to"):  # they touch no values
            _aten.impl(operator, partial(operator._op_dk, CPU_KEY), "PrivateUse1")
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            _aten.impl(operator, partial(run_operator, operator), "PrivateUse1")
    for operator, kernel in (own | composite).items():
        _aten.impl(operator, kernel, "PrivateUse1")
    for operator, kernel in composite.items():
        _aten.impl(operator, kernel, "AutogradPrivateUse1")
    _any_namespace.fallback(run_operator, "PrivateUse1")


def _register_autocast():
    in_half = "linear addmm mm bmm matmul conv1d conv2d convolution scaled_dot_product_attention"
    in_float = "layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss mse_loss"
    for names, dtype in ((in_half, None), (in_float, torch.float32)):
        for operator in map(_operator, names.split()):
            _aten.impl(operator, partial(_autocast, operator, dtype), "AutocastPrivateUse1")
    _any_namespace.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _register_sampled_product():
    """flatparam's operator uses sparse tensors, so it runs whole on the CPU."""
    from flatparam._selection.regions import define_sampled_product

    define_sampled_product()
    operator = torch.ops.flatparam.sampled_product.default
    _flatparam.impl(operator, partial(run_operator, operator), "PrivateUse1")


def _patch_storages():
    """A Python backend has no allocator, so its storages are copied by way of the host."""
    storage_class = torch.UntypedStorage
    clone, to_cpu, to = storage_class.clone, storage_class.cpu, storage_class.to
    swap = getattr(storage_class, "_swap_data_ptr_", None)

    def copy_to(storage, *, device, **options):
        if torch.device(device).type == DEVICE.type:
            return _alias_on(storage.cpu().clone(), DEVICE)
        return to(storage, device=device, **options)

    def swap_memory(storage, other):
        swap(storage, other)
        if storage.device == DEVICE:
            storage.keeps_alive = other.keeps_alive

    storage_class.cpu = lambda s: clone(_alias_on(s, HOST)) if s.device == DEVICE else to_cpu(s)
    storage_class.clone = lambda s: _alias_on(s.cpu(), DEVICE) if s.device == DEVICE else clone(s)
    storage_class.to = copy_to
    if swap is not None:  # torch 2.11 lacks it
        storage_class._swap_data_ptr_ = swap_memory


def _patch_collectives():
    """Let gloo carry this device's tensors."""

    def through_host(collective, *tensors, **options):
        counts["launch"] += not tensors[0].is_cpu
        with without_function_modes(), below_autograd():
            return collective(*map(_as_host, tensors), **options)

    for name in ("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"):
        if hasattr(dist, name):
            setattr(dist, name, partial(through_host, getattr(dist, name)))
    dist.all_reduce = partial(through_host, dist.all_reduce)


# Kernels stay registered for as long as their library lives.
_aten = torch.library.Library("aten", "IMPL")
_flatparam = torch.library.Library("flatparam", "IMPL")
_any_namespace = torch.library.Library("_", "IMPL")
_register_kernels()
_register_autocast()
_register_sampled_product()
_patch_storages()
_patch_collectives()
