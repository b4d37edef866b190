"""Capturing a CUDA graph, and watching the operators of code that is to be captured."""

import gc
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from .._changes import temporarily
from .trees import tensors_in
from .types import Args, Kwargs

T = TypeVar("T")
aten = torch.ops.aten


class _ThisThread(threading.local):
    runs_for_capture = False


_thread = _ThisThread()
_patch_lock = threading.RLock()


def runs_for_capture() -> bool:
    """Whether the running code is being captured or rehearsed, and so must do all its arithmetic on the device."""
    return not is_dynamo_compiling() and _thread.runs_for_capture


def untraced() -> AbstractContextManager[object]:
    """Return a context for flatparam's own checks, which an ``OperatorTrace`` is not to see."""
    return _disable_current_modes() if runs_for_capture() else nullcontext()


def note_in_trace(*settings: object) -> None:
    """Tell the active ``OperatorTrace``, if there is one, of numbers that go to a kernel which is no operator."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, OperatorTrace):
            mode.note(settings)


def precision_settings() -> tuple[str, ...]:
    """Return where TF32 is allowed. That changes the kernels, but no operator."""
    return tuple(torch._C._get_fp32_precision_getter("cuda", operation) for operation in ("matmul", "conv", "rnn"))


@contextmanager
def as_in_capture() -> Iterator[None]:
    """A context in which this thread's code takes the branches that it takes in a capture.

    transformers, for one, asks torch whether it is in a capture. If not, it reads a mask's values, to leave it out.
    """
    with _patch_lock:
        really_captures = torch.cuda.is_current_stream_capturing

        def captures() -> bool:
            return _thread.runs_for_capture or really_captures()

        patch = vars(torch.cuda), "is_current_stream_capturing", captures
        vars(_thread).setdefault("runs_for_capture", False)
        with temporarily([patch, (vars(_thread), "runs_for_capture", True)]):
            yield


def can_capture(device: torch.device) -> bool:
    """Whether ``device`` has CUDA graphs, and no capture is under way, which would take in all that runs anyway."""
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "CUDAGraph"):
        return False
    return not (runs_for_capture() or module.is_current_stream_capturing())


@cache
def _capture_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def capture(function: Callable[[], T], device: torch.device, pool: object = None) -> tuple[Any, T]:
    """Return a CUDA graph of ``function``, and the tensors that each replay fills. It also runs once before."""
    module, stream = torch.get_device_module(device), _capture_stream(device)
    callers_stream = module.current_stream(device)
    stream.wait_stream(callers_stream)
    # After a failed capture, torch would leave the thread on that stream but for this block.
    with module.device(device), module.stream(stream), ExitStack() as stack:
        stack.callback(callers_stream.wait_stream, stream)
        function()  # libraries set themselves up at their first use on a stream, which a capture forbids
        if device.type == "cuda":
            # cuBLAS's workspace must lie in the graph's own memory. torch frees any other when it drops a graph of this
            # stream (pytorch/pytorch#193402). Inductor's CUDA graphs clear the workspaces in the same way.
            torch._C._cuda_clearCublasWorkspaces()
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
        if gc.isenabled():  # the collector could drop another graph, which is forbidden during a capture
            gc.disable()
            stack.callback(gc.enable)
        graph = module.CUDAGraph()
        # By default, another thread's allocation, such as a DataLoader's of pinned memory, would break the capture.
        with module.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            return graph, function()


class CannotCapture(RuntimeError):
    """Code has done what a replay would not repeat."""


class OperatorTrace(TorchDispatchMode):
    """Notes each operator, with its numbers and with where its tensors come from.

    Two runs that have the same ``digest`` launch the same kernels, if their ``preexisting`` tensors lie at the same
    addresses. It raises ``CannotCapture`` before an operator that a CUDA graph cannot hold. In a capture CUDA would
    raise too, but can then leave torch's generator unusable.

    Args:
        inputs: The tensors that the code is given. It may write to them.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # One tensor for each storage that the code uses, but has neither got nor made.
        self.preexisting: list[Tensor] = []
        self.uses_rng = False
        self.has_half_precision = False
        self._names: dict[StorageWeakRef, str] = {}
        self._hash = hashlib.sha256()
        self.continued(inputs).note(inputs)

    def digest(self) -> str:
        return self._hash.hexdigest()

    def continued(self, inputs: Sequence[Tensor]) -> Self:
        """Return this trace, for more code, which is given ``inputs`` too."""
        for tensor in inputs:
            self._name(tensor, "own")
        return self

    def note(self, value: object) -> None:
        """Add ``value`` to the digest."""
        self._hash.update(repr(self._describe(value)).encode())

    def is_preexisting(self, tensor: Tensor) -> bool:
        return self._name(tensor, "preexisting").startswith("preexisting")

    def _name(self, tensor: Tensor, origin: str) -> str:
        """Return the name of the storage of ``tensor``. If that is new here, it comes from ``origin``."""
        if tensor.layout != torch.strided:
            raise CannotCapture("uses a sparse tensor")
        key = StorageWeakRef(tensor.untyped_storage())
        if key not in self._names:
            self._names[key] = f"{origin} {len(self._names)}"
            if origin == "preexisting":
                self.preexisting.append(tensor)
        return self._names[key]

    def _describe(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.Generator):
            raise CannotCapture("draws from a generator of its own. Leave generator= out")
        if isinstance(value, torch.UntypedStorage):  # its repr would read every byte
            return value.nbytes()
        if not isinstance(value, Tensor):
            return value
        place = self._name(value, "preexisting"), value.storage_offset(), value.shape, value.stride(), value.dtype
        is_number = value.is_cpu and not value.dim() and self.is_preexisting(value)  # a kernel gets it by value
        return (place, value.item()) if is_number else place

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # torch.tensor makes its result before any dispatch mode sees it
            self._name(args[0], "own")
            self.note(args[0].tolist() if args[0].is_cpu else None)
        self.note([str(func), args, list(kwargs.items())])
        if (
            func.overloadpacket in _INDEX_PUTS
            and args[2].is_cpu
            and not (args[2].dim() or args[0].is_cpu or _has_mask(args))
        ):
            # In x[indices] = 1.0, the kernel would copy that number from the host.
            args = *args[:2], args[0].new_full((), args[2].item()), *args[3:]
        self._check(func, args, kwargs)
        result = func(*args, **kwargs)
        self.uses_rng |= torch.Tag.nondeterministic_seeded in func.tags
        for tensor in tensors_in(result):
            self._name(tensor, "own")
            self.has_half_precision |= tensor.is_floating_point() and tensor.element_size() <= 2
        return result

    def _check(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.numel()]
        on_device = [tensor for tensor in tensors if not tensor.is_cpu]
        if on_device and (_reads_values(func, args, kwargs) or getattr(kwargs.get("device"), "type", None) == "cpu"):
            raise CannotCapture(
                f"reads a tensor's values on the host, in {func}, as a branch, .item() or a bool index does. Use "
                "torch.where, and return what is to be logged with has_aux=True"
            )
        is_for_device = on_device or getattr(kwargs.get("device"), "type", "cpu") != "cpu"
        is_copy = func in (aten.copy_.default, aten._to_copy.default)
        from_host = any(tensor.is_cpu and (tensor.dim() or is_copy) for tensor in tensors)
        if is_for_device and (from_host or (on_device and func is aten.lift_fresh.default)):
            raise CannotCapture(
                f"copies between the host and the device, in {func}, as torch.tensor(...) or a list of indices does. "
                "Make that tensor on the device beforehand, or with torch.full"
            )
        if any(map(self.is_preexisting, tensors_in(written_arguments(func, args, kwargs)))):
            raise CannotCapture(
                f"changes a tensor from outside in place, in {func}, which each replay would do again. Pass that "
                "tensor, or a model's buffers, in carry="
            )


_INDEX_PUTS = aten.index_put, aten.index_put_, aten._index_put_impl_
# These read a value or an error code on the host, and have no tag that says so.
_UNTAGGED_READS = {aten._linalg_check_errors.default, aten._linalg_eigh.default, aten._linalg_svd.default}
_UNTAGGED_READS |= {aten.masked_fill.Tensor, aten.masked_fill_.Tensor, aten.index_fill.int_Tensor}
_UNTAGGED_READS |= {aten.index_fill_.int_Tensor, aten.normal.Tensor_Tensor, aten.normal.float_Tensor}


def _has_mask(args: Args) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))


def _reads_values(func: Any, args: Args, kwargs: Kwargs) -> bool:
    if func.overloadpacket is aten.index:
        return _has_mask(args)
    if func.overloadpacket in _INDEX_PUTS:  # with one mask and a number, torch makes it a masked_fill
        return _has_mask(args) and not (args[2].is_cpu and args[2].numel() == len(tensors_in(args[1])) == 1)
    if func in _UNTAGGED_READS:
        return not (tensors_in(args)[-1].is_cpu and "fill" in str(func))
    if kwargs.get("output_size") is not None:  # as repeat_interleave takes, so that it need not read the counts
        return False
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)


def written_arguments(func: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """Return the arguments that the operator ``func`` writes to."""
    schema = func._schema.arguments
    given = dict(zip([argument.name for argument in schema], args, strict=False)) | dict(kwargs)
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    if given.get("training") and "backward" not in str(func):  # batch norm's schema leaves these out
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of ``sources`` into its target, in one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        positions = [i for i, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[i] for i in positions], [sources[i] for i in positions])
