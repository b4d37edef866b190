"""Find out whether a tensor that one run has left on a layer is a cache, or state that the next run goes on from.

Both begin as ``if self.x is None``. They differ only in a run that finds the tensor there. So until a tensor has proved
to be a cache, a run with other weights first gets to see it:

| That run | The tensor is | So |
|---|---|---|
| Overwrites it | A leftover, such as an auxiliary loss | The run's result stands |
| Leaves it | A cache, or unused | The run is done again without it |
| Uses it and replaces it | State, such as a neuron's potential | It raises: either choice may be the wrong one |
"""

import gc
import logging
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._ops.handlers import is_metadata_access, operation_name, reads_values
from .._torch.cuda_graphs import untraced
from .._torch.modes import FunctionMode, mode_on_top
from .._torch.settings import RandomState
from .._torch.transforms import under_transform, version, with_unwrapped
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .attribute_edits import AttributeIndex, Edits, Location, apply_edits, revert_edits
from .slots import Slots

Place = tuple[nn.Module, Location]
# What a call's arguments may refer to, and the call is not expected to change.
_OPAQUE = Tensor, nn.Module, type, ModuleType, FunctionType, logging.Logger


class Findings:
    """What the probes of one model have found."""

    def __init__(self) -> None:
        self.safe: set[Place] = set()  # to hide
        self.idle: set[Place] = set()  # a run without them has not filled them either


class _Kept(NamedTuple):
    """One tensor that an earlier run has left."""

    layer: nn.Module
    location: Location
    tensor: Tensor
    version: int

    @property
    def place(self) -> Place:
        return self.layer, self.location

    def successors(self) -> list[Tensor]:
        """Return the tensors that are in its place now."""
        return tensors_in(self.location.read(self.layer))

    def is_unchanged(self) -> bool:
        return version(self.tensor) == self.version and any(self.tensor is each for each in self.successors())

    def label(self) -> str:
        return f"{type(self.layer).__name__}.{self.location.attribute}"


class _UseFinder(FunctionMode):
    def __init__(self, kept: list[_Kept]) -> None:
        super().__init__()
        self._ids = {id(each.tensor) for each in kept}
        self.used: set[int] = set()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        for tensor in tensors_in((args, kwargs)):
            found = self._ids.intersection(map(id, with_unwrapped(tensor)))
            if found and not is_metadata_access(func) and reads_values(tensor, operation_name(func), args):
                self.used |= found
        return func(*args, **kwargs)


class Probe:
    """One run that gets to see the ``suspects``: cached attributes that are hidden, and may be unsafe to hide."""

    def __init__(
        self, suspects: dict[nn.Module, Edits], attributes: AttributeIndex, slots: Slots, findings: Findings
    ) -> None:
        # A run that uses them does not count, so their graphs need not take memory during this one.
        self._suspects = {
            layer: {location: edit._replace(after=_without_graphs(edit.after)) for location, edit in edits.items()}
            for layer, edits in suspects.items()
        }
        self._attributes = attributes
        self._slots = slots
        self._findings = findings
        self._kept = [
            _Kept(layer, location, tensor, version(tensor))
            for layer, edits in self._suspects.items()
            for location, edit in edits.items()
            for tensor in tensors_in(edit.after)
        ]

    def run(self, forward: Callable[[], PyTree], inputs: PyTree, device: torch.device) -> PyTree:
        """Return ``forward()``, as it is without the suspects."""
        attributes = self._attributes.copy()
        random_state = RandomState(device)
        with untraced():
            present = {path: self._slots.read(path) for path, _ in self._slots.buffers}
            buffers = {path: (buffer, buffer.clone()) for path, buffer in present.items() if buffer is not None}
        contents = list(_contents_of(inputs))

        output, used, unchanged = self._run_with_suspects(forward)
        # No function mode sees a use in TorchScript, so a tensor that seems unused gets one second run too.
        left = [kept for kept in unchanged if kept.place not in self._findings.safe | self._findings.idle]
        if not (used or left):
            return output
        if [(id(each), n) for each, n in contents] != [(id(each), n) for each, n in _contents_of(inputs)]:
            if not used:
                return output
            raise RuntimeError(
                f"{used[0].label()} is a cache from other weights. Without it the call would have to run again, but it "
                "has changed its arguments. Clear that cache before each call with a new vector."
            )

        del output
        for layer, edits in attributes.edits_since().items():
            revert_edits(layer, edits)
        for path, (buffer, values) in buffers.items():
            namespace, key = self._slots.places[path]
            namespace[key] = values if under_transform() or buffer.requires_grad else buffer.copy_(values)
        random_state.restore()
        output = forward()
        for kept in used:
            _check_refilled(kept, random_state)
        for kept in (*used, *left):
            (self._findings.safe if kept.successors() else self._findings.idle).add(kept.place)
        return output

    def _run_with_suspects(self, forward: Callable[[], PyTree]) -> tuple[PyTree, list[_Kept], list[_Kept]]:
        """Return the output, the suspects that the run was seen to use, and those that it has left as they were."""
        finder = _UseFinder(self._kept)
        output = None
        try:
            for layer, edits in self._suspects.items():
                apply_edits(layer, edits)
            try:
                with mode_on_top(finder):
                    output = forward()
            except RuntimeError:
                if not finder.used:  # otherwise the cause may be a cache from a transform that has ended
                    raise
            used_ids = finder.used | set(map(id, tensors_in(output)))
            used = [kept for kept in self._kept if id(kept.tensor) in used_ids]
            unchanged = [kept for kept in self._kept if kept.is_unchanged()]
            state = [kept for kept in used if not kept.is_unchanged()]
        finally:
            for layer, edits in self._suspects.items():
                revert_edits(layer, edits)
        if state:
            raise RuntimeError(
                f"{state[0].label()} holds state from a run with other weights, which this run uses and updates. To "
                "keep it, start it as a tensor of zeros, and not as None, and in unroll hand it on in carry=. "
                "Otherwise clear it before each call."
            )
        return output, used, unchanged


def _without_graphs(value: PyTree) -> PyTree:
    """A tensor from a transform that has ended allows no operation, so it stays as it is."""
    has_graph = any(tensor.grad_fn is not None and len(with_unwrapped(tensor)) == 1 for tensor in tensors_in(value))
    with untraced():
        return map_tensors(Tensor.detach, value) if has_graph else value


def _check_refilled(kept: _Kept, random_state: RandomState) -> None:
    """Raise unless the run without a cache has computed it again, and not by drawing random numbers."""
    successors = kept.successors()
    if successors and (under_transform() or any(each.requires_grad for each in successors)):
        return
    is_same = any(each.shape == kept.tensor.shape and torch.equal(each, kept.tensor.to(each)) for each in successors)
    if not successors or (random_state.has_advanced() and not is_same):
        raise RuntimeError(
            f"{kept.label()} may be a cache from other weights, but a run without it does not compute it again. If it "
            "is a constant, make it a buffer. If it is a cache, clear it before each call with a new vector."
        )


def _contents_of(inputs: PyTree) -> Iterator[tuple[object, int]]:
    """Yield what ``inputs`` refer to, such as a key-value cache's entries. A tensor comes with its version."""
    seen = set()
    waiting = [inputs]
    while waiting:
        value = waiting.pop()
        yield value, version(value) if isinstance(value, Tensor) else 0
        if id(value) not in seen and not isinstance(value, _OPAQUE):
            seen.add(id(value))
            waiting += gc.get_referents(value)
