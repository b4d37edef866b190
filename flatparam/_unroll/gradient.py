"""The gradient of an inner loss: by ``torch.func.grad`` under a transform or the compiler, and else by autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map

from .._call.buffers import refuse_if_adapted
from .._call.call import Scope, current_scope, note_node_hook
from .._call.carried_buffers import CarriedBuffers, carried_buffers, carrying
from .._call.second_order import has_traced_half_layer
from .._call.step_context import EDITS_WEIGHTS_IN_STEP, StepContext, refusing_data_assignment
from .._errors import describe, raise_with_explanation
from .._ops.higher_order import hardsigmoid
from .._recompute.checkpoint import choose_checkpoint
from .._torch import patches
from .._torch.compiler import detach_data_since, refuse_custom_backwards_since, replace_since, traced_node_count
from .._torch.cuda_graphs import runs_for_capture
from .._torch.transforms import compiling_or_transformed, in_forward_mode, version
from .._torch.trees import is_inexact, map_tensors, tensors_in
from .._torch.types import PyTree
from .._torch.usage import traced_used_spans, used_spans
from .carry import check_carry, copy_carry, nodes_of
from .graphed.traced_loss import TracedBatch, allowing_gradients
from .mask_shortcut import MaskShortcut, NamesInMask
from .step import LossAndGradient, LossInputs

# It gets the vector and a batch, and the carry if the loop has one.
LossFunction = Callable[..., PyTree]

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
    carries_buffers: bool = False  # whether ``buffers=`` may go from step to step only in the carry


def check_loss_and_vector(loss_fn: object, vector: object) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (vector, batch), got {describe(loss_fn)}.")
    if not isinstance(vector, Tensor) or not is_inexact(vector):
        raise TypeError(f"vector must be a floating-point tensor, such as net.flat_param, got {describe(vector)}.")


def loss_and_gradient(
    objective: Objective, vector: Tensor, inputs: LossInputs, step_context: StepContext | None
) -> LossAndGradient:
    """Return the loss at ``vector``, times any scale, and its gradient by the loss's first argument alone."""
    # Plain autograd is used where it can be, because torch.func refuses saved-tensor hooks, and so checkpoints.
    needs_func = compiling_or_transformed() or (in_forward_mode() and _has_differentiable_results(objective, inputs))
    take_gradient = _with_func_grad if needs_func else _with_autograd
    if is_dynamo_compiling():
        loss, grad, carry, aux = take_gradient(objective, vector, inputs, step_context)
    else:
        try:
            loss, grad, carry, aux = take_gradient(objective, vector, inputs, step_context)
        except RuntimeError as error:
            raise_with_explanation(error)
            raise
        except TypeError as error:
            if "positional argument" in str(error):
                arguments = "vector, batch), because carry is None" if inputs.carry is None else "vector, batch, carry)"
                error.add_note(f"The loop calls loss_fn({arguments}. A carry that starts empty is (), or [None].")
            raise
    if step_context is not None:
        step_context.is_inner_pass = False
        step_context.vector = None
        step_context.remove_hooks()
    return LossAndGradient(loss.detach(), grad if objective.differentiable else grad.detach(), carry, aux)


def _has_differentiable_results(objective: Objective, inputs: LossInputs) -> bool:
    return objective.differentiable or objective.has_aux or inputs.carry is not None


def _with_func_grad(
    objective: Objective, vector: Tensor, inputs: LossInputs, step_context: StepContext | None
) -> LossAndGradient:
    evaluate = _evaluate_while_compiling if is_dynamo_compiling() else _evaluate
    node_count = traced_node_count() if is_dynamo_compiling() else 0
    carries = []  # torch.func returns tensors alone, and a carry may hold numbers and None too

    def loss_and_tensors(w: Tensor) -> tuple[Tensor, tuple[list[Tensor], PyTree]]:
        loss, carry, aux = evaluate(objective, w, inputs, step_context)
        carries.append(carry)
        return loss, (tensors_in(carry), aux)

    grad, (loss, (carried, aux)) = torch.func.grad_and_value(loss_and_tensors, has_aux=True)(vector)
    if is_dynamo_compiling():
        detach_data_since(node_count)
        replace_since(node_count, torch.nn.functional.hardsigmoid, hardsigmoid)
    if is_dynamo_compiling() and objective.differentiable:
        refuse_custom_backwards_since(node_count)
    unwrapped = iter(carried)
    return LossAndGradient(loss, grad, map_tensors(lambda _: next(unwrapped), carries.pop()), aux)


def _evaluate_while_compiling(
    objective: Objective, vector: Tensor, inputs: LossInputs, step_context: StepContext | None
) -> tuple[Tensor, PyTree, PyTree]:
    """``_evaluate``. The step's context learns what the loss has done from the traced graph."""
    node_count = traced_node_count()
    # The compiler takes the vector itself for a constant, and would skip the backward of a Function that gets it.
    vector = vector.view_as(vector)
    if isinstance(inputs.batch, TracedBatch):
        with allowing_gradients(inputs) as inputs:
            loss, carry, aux = _evaluate(objective, vector, inputs, None)
    else:
        loss, carry, aux = _evaluate(objective, vector, inputs, None)
    if step_context is not None:
        step_context.half_precision = has_traced_half_layer(node_count)
        if objective.notes_usage:
            loss = loss.view_as(loss)  # so that it is the last node
            step_context.used_spans = traced_used_spans(node_count)
    return loss, carry, aux


def _with_autograd(
    objective: Objective, vector: Tensor, inputs: LossInputs, step_context: StepContext | None
) -> LossAndGradient:
    keeps_graph = objective.differentiable or (
        _has_differentiable_results(objective, inputs) and torch.is_grad_enabled()
    )
    if step_context is not None and (step_context.differentiable or runs_for_capture()):
        patches.replace_checkpoints(choose_checkpoint)
        patches.observe_node_hooks(note_node_hook)
    has_history = vector.requires_grad and (keeps_graph or torch.is_grad_enabled())
    with torch.enable_grad():
        # The loss gets an alias, so that its uses of the original, as in a closure, get no inner gradient. At first
        # order too, or a tensor that the loss puts aside would lead to no earlier step, with no error.
        if has_history:
            vector = vector.view_as(vector)
            inputs = inputs._replace(batch=_with_new_nodes(inputs.batch))
        else:
            vector = vector.detach().requires_grad_()
        shortcut = None if objective.in_mask is None else MaskShortcut(vector, objective.in_mask)
        if step_context is not None:
            step_context.vector = vector
            step_context.unpack = None if shortcut is None else shortcut.unpack
        with _stopping_gradients_at(vector), refusing_data_assignment([vector]):
            loss, carry, aux = _evaluate(objective, vector, inputs, step_context)
        if step_context is not None:
            step_context.unpack = None
        patches.check_checkpoint_patches()

        aliases = [] if shortcut is None else shortcut.inputs_for(loss, inputs.carry)
        grads = torch.autograd.grad(
            loss, aliases or vector, retain_graph=keeps_graph, create_graph=objective.differentiable, allow_unused=True
        )
        found = [grad for grad in grads if grad is not None]
        if not (found or aliases):
            raise ValueError(_IGNORES_VECTOR)
        grad = sum(found[1:], found[0]) if found else torch.zeros_like(vector)
    if not keeps_graph:
        carry, aux = map_tensors(Tensor.detach, (carry, aux))
    return LossAndGradient(loss, grad, carry, aux)


def _evaluate(
    objective: Objective, vector: Tensor, inputs: LossInputs, step_context: StepContext | None
) -> tuple[Tensor, PyTree, PyTree]:
    """Return the scalar loss, the new carry and ``aux``, computed in the scope of this step."""
    outer = current_scope()
    has_carry = inputs.carry is not None
    arguments = loss_arguments(vector, inputs)
    with Scope(objective.differentiable or outer.higher_order, step_context, outer.calls).entered():
        if objective.carries_buffers or carried_buffers() is not None:  # a loop inside this one has its own
            with carrying(CarriedBuffers(arguments[2:]) if objective.carries_buffers else None) as carried:
                result = objective.loss_fn(*arguments)
        else:
            result, carried = objective.loss_fn(*arguments), None
    loss, carry, aux = _split_result(result, has_carry, objective.has_aux)
    if carried is not None:
        carry = carried.up_to_date(carry)
        refuse_if_adapted(carry)
    if not loss.requires_grad:
        raise ValueError(_IGNORES_VECTOR)
    if step_context is not None:
        if any(map(version, step_context.data_copies)):
            raise RuntimeError(EDITS_WEIGHTS_IN_STEP)
        step_context.data_copies.clear()
        if objective.notes_usage:
            step_context.used_spans = used_spans(loss, vector, nodes_of(inputs.carry))
    if loss.dim():
        loss = loss.reshape(())
    return loss if inputs.scale is None else _scaled(loss, inputs.scale, vector), carry, aux


def loss_arguments(vector: Tensor, inputs: LossInputs) -> tuple[PyTree, ...]:
    return (vector, inputs.batch) if inputs.carry is None else (vector, inputs.batch, copy_carry(inputs.carry))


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


def _split_result(result: PyTree, has_carry: bool, has_aux: bool) -> tuple[Tensor, PyTree, PyTree]:
    """Return the loss, the carry and ``aux``."""
    is_sequence = isinstance(result, tuple | list)
    if (has_carry or has_aux) and not (is_sequence and len(result) == 1 + has_carry + has_aux):
        given = " and ".join(["carry="] * has_carry + ["has_aux=True"] * has_aux)
        form = ", ".join(["loss"] + ["carry"] * has_carry + ["aux"] * has_aux)
        advice = (
            " For a third result, give unroll has_aux=True." if is_sequence and len(result) == 3 and not has_aux else ""
        )
        raise ValueError(f"with {given}, loss_fn must return ({form}), got {describe(result)}.{advice}")
    loss = result[0] if has_carry or has_aux else result
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        fix = "Leave out .item()." if isinstance(loss, float) else "Reduce it with .mean()."
        if loss is result and is_sequence and len(result) > 1:
            fix = "To return more than the loss, give unroll has_aux=True or carry=."
        raise ValueError(f"loss_fn must return a scalar tensor, got {describe(loss)}. {fix}")
    if has_carry:
        if result[1] is None:
            raise ValueError("with carry=, loss_fn must return a carry beside the loss, got None. An empty one is ().")
        check_carry(result[1], "the carry that loss_fn returns")
    return loss, result[1] if has_carry else None, tree_map(_as_tensor, result[-1]) if has_aux else ()


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float):
        raise TypeError(f"aux must hold tensors or numbers, in tuples, lists and dicts, got {describe(value)}.")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
