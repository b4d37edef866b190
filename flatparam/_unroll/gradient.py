"""The gradient of an inner loss: by ``torch.func.grad`` under a transform or the compiler, and else by autograd."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map

from .._call.call import Scope, current_scope, note_node_hook
from .._call.second_order import has_traced_half_layer
from .._call.step_context import EDITS_WEIGHTS_IN_STEP, StepContext, Unpack, refusing_data_assignment
from .._errors import describe, raise_with_explanation
from .._optim.schedules import Value
from .._recompute.checkpoint import choose_checkpoint
from .._selection.layout import Layout
from .._torch import patches
from .._torch.autograd import edges_of, has_any_gradient_hooks, walk
from .._torch.compiler import refuse_custom_backwards_since, traced_node_count
from .._torch.transforms import compiling_or_transformed, in_forward_mode, version
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import PyTree
from .._torch.usage import traced_used_spans, used_spans
from .step import LossAndGradient

# Gives the names of a layout's tensors that have an entry in the mask.
NamesInMask = Callable[[Layout], Collection[str]]


def names_in_mask(mask: Tensor) -> NamesInMask:
    @cache
    def names(layout: Layout) -> list[str]:
        in_mask = torch.stack([part.any() for part in layout.unpack(mask).values()]).tolist()
        return [name for name, is_touched in zip(layout.shapes, in_mask, strict=True) if is_touched]

    return names


class _Aliases(NamedTuple):
    in_mask: Tensor
    outside_mask: Tensor


class MaskShortcut:
    """Keeps the inner gradient of one loss at ``vector`` out of the layers that have no entry in the mask.

    All of a call's weights are normally views from one graph node, so asking for any gradient computes them all. Here
    the tensors that the mask touches are cut from one alias of the vector, and the others from a second. The inner
    gradient is then asked of the first alias alone. The meta-gradient still goes through both.
    """

    def __init__(self, vector: Tensor, in_mask: NamesInMask) -> None:
        self._vector = vector
        self._names_in_mask = in_mask
        self._aliases: list[_Aliases] = []  # for each call

    def unpack(self, layout: Layout, default_unpack: Unpack) -> dict[str, Tensor]:
        """Return the weights for one call."""
        aliases = _Aliases(self._vector.view_as(self._vector), self._vector.view_as(self._vector))
        self._aliases.append(aliases)
        in_mask = default_unpack(aliases.in_mask)
        return default_unpack(aliases.outside_mask) | {name: in_mask[name] for name in self._names_in_mask(layout)}

    def inputs_for(self, loss: Tensor) -> list[Tensor]:
        """Return the aliases whose gradients add up to the masked one, or none if ``loss`` has another path."""
        if not self._aliases or has_any_gradient_hooks(self._vector) or self._vector.retains_grad:
            return []
        vector_node = get_gradient_edge(self._vector).node
        nodes = walk([get_gradient_edge(loss).node], lambda edge: edge[0] is not vector_node).nodes
        others = nodes - {alias.grad_fn for aliases in self._aliases for alias in aliases}
        if vector_node in nodes or any(below is vector_node for node in others for below, _ in edges_of(node)):
            return []
        return [aliases.in_mask for aliases in self._aliases if aliases.in_mask.grad_fn in nodes]


LossFunction = Callable[[Tensor, PyTree], PyTree]

_IGNORES_VECTOR = (
    "loss_fn's result does not depend on the vector that it is given. Compute it with "
    "fp.call(net, vector, ...), not net(...), and do not detach it."
)


class Objective(NamedTuple):
    """An inner loss, and how its gradient is to be taken."""

    loss_fn: LossFunction
    differentiable: bool  # whether the gradient will itself be differentiated
    has_aux: bool = False
    in_mask: NamesInMask | None = None  # under a mask: the tensors that need a gradient
    notes_usage: bool = False  # whether the step's context gets ``used_spans``


def check_loss_and_vector(loss_fn: object, vector: object) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (vector, batch), got {describe(loss_fn)}.")
    if not isinstance(vector, Tensor) or not (vector.is_floating_point() or vector.is_complex()):
        raise TypeError(f"vector must be a floating-point tensor, such as net.flat_param, got {describe(vector)}.")


def loss_and_gradient(
    objective: Objective, vector: Tensor, batch: PyTree, scale: Value | None, step_context: StepContext | None
) -> LossAndGradient:
    """Return the loss at ``vector``, times any ``scale``, and its gradient by the loss's first argument alone."""
    # Plain autograd is used where it can be, because torch.func refuses saved-tensor hooks, and so checkpoints.
    needs_func = compiling_or_transformed() or (in_forward_mode() and (objective.differentiable or objective.has_aux))
    take_gradient = _with_func_grad if needs_func else _with_autograd
    if is_dynamo_compiling():
        loss, grad, aux = take_gradient(objective, vector, batch, scale, step_context)
    else:
        try:
            loss, grad, aux = take_gradient(objective, vector, batch, scale, step_context)
        except RuntimeError as error:
            raise_with_explanation(error)
            raise
    if step_context is not None:
        step_context.is_inner_pass = False
        step_context.vector = None
        step_context.remove_hooks()
    return LossAndGradient(loss.detach(), grad if objective.differentiable else grad.detach(), aux)


def _with_func_grad(
    objective: Objective, vector: Tensor, batch: PyTree, scale: Value | None, step_context: StepContext | None
) -> LossAndGradient:
    evaluate = _evaluate_while_compiling if is_dynamo_compiling() else _evaluate
    node_count = traced_node_count() if is_dynamo_compiling() else 0
    grad, (loss, aux) = torch.func.grad_and_value(
        lambda w: evaluate(objective, w, batch, scale, step_context), has_aux=True
    )(vector)
    if is_dynamo_compiling() and objective.differentiable:
        refuse_custom_backwards_since(node_count)
    return LossAndGradient(loss, grad, aux)


def _evaluate_while_compiling(
    objective: Objective, vector: Tensor, batch: PyTree, scale: Value | None, step_context: StepContext | None
) -> tuple[Tensor, PyTree]:
    """``_evaluate``. The step's context learns what the loss has done from the traced graph."""
    node_count = traced_node_count()
    # The compiler takes the vector itself for a constant, and would skip the backward of a Function that gets it.
    loss, aux = _evaluate(objective, vector.view_as(vector), batch, scale, None)
    if step_context is not None:
        step_context.half_precision = has_traced_half_layer(node_count)
        if objective.notes_usage:
            loss = loss.view_as(loss)  # so that it is the last node
            step_context.used_spans = traced_used_spans(node_count)
    return loss, aux


def _with_autograd(
    objective: Objective, vector: Tensor, batch: PyTree, scale: Value | None, step_context: StepContext | None
) -> LossAndGradient:
    keeps_graph = objective.differentiable or (objective.has_aux and torch.is_grad_enabled())
    if step_context is not None and step_context.differentiable:
        patches.replace_checkpoints(choose_checkpoint)
        patches.observe_node_hooks(note_node_hook)
    with torch.enable_grad():
        # The loss gets an alias, so that its uses of the original, as in a closure, get no inner gradient.
        if keeps_graph and vector.requires_grad:
            vector = vector.view_as(vector)
            batch = _with_new_nodes(batch)
        else:
            vector = vector.detach().requires_grad_()
        shortcut = None if objective.in_mask is None else MaskShortcut(vector, objective.in_mask)
        if step_context is not None:
            step_context.vector = vector
            step_context.unpack = None if shortcut is None else shortcut.unpack
        with _stopping_gradients_at(vector), refusing_data_assignment([vector]):
            loss, aux = _evaluate(objective, vector, batch, scale, step_context)
        if step_context is not None:
            step_context.unpack = None
        patches.check_checkpoint_patches()

        aliases = [] if shortcut is None else shortcut.inputs_for(loss)
        grads = torch.autograd.grad(
            loss, aliases or vector, retain_graph=keeps_graph, create_graph=objective.differentiable, allow_unused=True
        )
        found = [grad for grad in grads if grad is not None]
        if not (found or aliases):
            raise ValueError(_IGNORES_VECTOR)
        grad = sum(found[1:], found[0]) if found else torch.zeros_like(vector)
    return LossAndGradient(loss, grad, aux if keeps_graph else map_tensors(Tensor.detach, aux))


def _evaluate(
    objective: Objective, vector: Tensor, batch: PyTree, scale: Value | None, step_context: StepContext | None
) -> tuple[Tensor, PyTree]:
    """Return the scalar loss and ``aux``, computed in the scope of this step."""
    outer = current_scope()
    with Scope(objective.differentiable or outer.higher_order, step_context, outer.calls).entered():
        loss, aux = _split_result(objective.loss_fn(vector, batch), objective.has_aux)
    if not loss.requires_grad:
        raise ValueError(_IGNORES_VECTOR)
    if step_context is not None:
        if any(map(version, step_context.data_copies)):
            raise RuntimeError(EDITS_WEIGHTS_IN_STEP)
        step_context.data_copies.clear()
        if objective.notes_usage:
            step_context.used_spans = used_spans(loss, vector)
    if loss.dim():
        loss = loss.reshape(())
    return loss if scale is None else _scaled(loss, scale, vector), aux


def _scaled(loss: Tensor, scale: float | Tensor, vector: Tensor) -> Tensor:
    if isinstance(scale, Tensor) or scale != 0:
        return loss * scale
    # A batch with no tokens has a mean loss of NaN, which a factor would not remove. This zero has a graph, as the
    # other ranks' losses do.
    return vector.flatten()[:0].abs().square().sum().to(loss.dtype)


def _stopping_gradients_at(vector: Tensor) -> AbstractContextManager[object]:
    """A gradient that the loss takes itself, as for a penalty, must not go on through the earlier steps."""
    return nullcontext() if vector.grad_fn is None else vector.grad_fn.register_prehook(lambda _: (None,))


def _with_new_nodes(batch: PyTree) -> PyTree:
    """Return aliases of the batch's tensors, so that a gradient penalty on them does not walk the earlier steps."""
    if not any(tensor.requires_grad for tensor in tensors_in(batch)):
        return batch
    return map_tensors(lambda tensor: tensor.view_as(tensor) if tensor.requires_grad else tensor, batch)


def _split_result(result: PyTree, has_aux: bool) -> tuple[Tensor, PyTree]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise ValueError(f"with has_aux=True, loss_fn must return (loss, aux), got {describe(result)}.")
    loss, aux = result if has_aux else (result, ())
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        fix = "Leave out .item()." if isinstance(loss, float) else "Reduce it with .mean()."
        if is_pair and not has_aux:
            fix = "To return more than the loss, give unroll has_aux=True."
        raise ValueError(f"loss_fn must return a scalar tensor, got {describe(loss)}. {fix}")
    return loss, tree_map(_as_tensor, aux)


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float):
        raise TypeError(f"aux must hold tensors or numbers, in tuples, lists and dicts, got {describe(value)}.")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
