"""An activation checkpoint that saves memory at every order.

torch's drops what a block saves in its forward pass. But an inner gradient is a graph itself, whose nodes save those
activations again, and their gradients too. Here a block is one node that holds only its inputs, and so is its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.transforms import (
    is_batched,
    outside_batched_gradients,
    tensors_in,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    version,
)
from .fingerprint import agree, fingerprint
from .forward_context import ForwardContext
from .function import (
    Gradients,
    Subgraph,
    VJPRequest,
    Watcher,
    captured_by,
    collapsed,
    differentiable,
    in_this_thread,
    put_in,
)


def checkpointed(function: Callable[..., Any], again: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``. ``again`` is the same, in the surroundings that it has now."""
    return _CheckpointedBlock(again, (args, kwargs)).as_one_node(function, (args, kwargs), attached=True)


class _CheckpointedBlock:
    def __init__(self, again: Callable[..., Any], inputs: Any) -> None:
        self._again, self._places = again, differentiable(tree_flatten(inputs)[0])
        self._inputs = tree_map_only(Tensor, lambda t: t.detach() if t.requires_grad else t, inputs)
        self._versions = list(map(version, tensors := tensors_in(inputs)))
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        self._conditions = ForwardContext(device, None)

    def _values(self, inputs: Any) -> list[Tensor]:
        leaves = tree_flatten(inputs)[0]
        return [leaves[place] for place in self._places]

    def _run(self, function: Callable[..., Any], sources: Sequence[Tensor] | None) -> tuple[Subgraph, Any]:
        torch.clear_autocast_cache()  # or the run would use the casts of another
        run = Subgraph()
        args, kwargs = put_in(iter(run.start(self._values(self._inputs), sources)), self._inputs, self._places)
        output = function(*args, **kwargs)
        run.finish([tensor for tensor in tensors_in(output) if tensor.requires_grad])
        return run, output

    def as_one_node(self, function: Callable[..., Any], inputs: Any, attached: bool) -> Any:
        """``attached`` is for a function that may put tensors aside, whose graph must then lead to ``inputs``."""
        sources = self._values(inputs)
        with Watcher() as watcher:
            run, output = self._run(function, sources if attached else None)
        leaves, nest = tree_flatten(output)
        places, found = differentiable(leaves), captured_by(run, watcher)
        if found is None or not places:
            return output if attached else self._run(function, sources)[1]
        values = [leaves[place].detach() for place in places]
        self._evidence = [(fingerprint(value)[None], value.dtype) for value in values if value.layout == torch.strided]
        tree = tree_unflatten([None if place in places else leaf for place, leaf in enumerate(leaves)], nest)
        del run, output, leaves
        self._held = list(watcher.seen.values())  # a captured tensor that has gone would be taken for the run's own
        outputs = iter(collapsed(values, sources, found[0], lambda request: self._answer(request)))
        return put_in(outputs, tree, places)

    def _is_as_before(self, output: Any) -> bool:
        found = [fingerprint(t)[None] for t in tensors_in(output) if t.requires_grad and t.layout == torch.strided]
        pairs = zip(found, self._evidence, strict=False)
        return len(found) == len(self._evidence) and all(agree(new, old, dtype) for new, (old, dtype) in pairs)

    def _answer(self, request: VJPRequest) -> Gradients:
        if list(map(version, tensors_in(self._inputs))) != self._versions:
            raise RuntimeError("an input of a checkpointed block was modified in place. Give the block a copy of it.")

        def vjp(sources: Sequence[Tensor] | None, grads: Gradients) -> Gradients:
            with self._conditions.restored(), outside_batched_gradients():
                run, output = self._run(self._again, sources)
            same = self._is_as_before(output)
            del output
            with in_this_thread():
                gradients = run.vjp(request._replace(gradients=grads)) if same else None
            if gradients is None:
                raise RuntimeError(
                    "a checkpointed block gave another result when it ran again, so the gradient would be wrong. "
                    "Nothing that it uses (a loop variable, a list, a generator, spectral norm's buffers) may change "
                    "until backward() is done. Pass such things as its arguments, or take the checkpoint away."
                )
            return gradients

        if not torch.is_grad_enabled():
            return vjp(None, request.gradients)
        inputs: Any = (Subgraph().start(self._values(self._inputs), request.sources), request.gradients), {}
        if any(map(is_batched, tensors_in(request.gradients))):
            return vjp(*inputs[0])
        return _CheckpointedBlock(vjp, inputs).as_one_node(vjp, inputs, attached=False)
