"""``StoredRun`` itself: its arguments, its results and ``grad``. The package's docstring has the algorithm."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._errors import describe
from ..._optim.base import Rule, UpdateRule
from ..._optim.optimizer_rule import optimizer_rule_in
from ..._ranks import RankGroup, Shard
from ..._recompute.subgraph import differentiable_tensors
from ..._torch.autograd import edge_of
from ..._torch.trees import tensors_in
from ..._torch.types import PyTree
from ..carry import check_carry, copy_carry
from ..gradient import LossFunction, check_loss_and_vector
from ..progress import check_progress
from ..step import LoopState
from ..unroll import check_callbacks
from .backward import BackwardPass
from .files import Folder, Identity, checksum
from .forward import ForwardPass
from .graphs import positions_in_graph
from .queries import check_inputs, start_backward
from .stretches import Stretches, differentiable_in, loop_state_of
from .team import Team


class StoredRun:
    """Train as ``unroll`` does, and store the run in ``folder``, so that it outlives this process.

    Made again on the same folder, with the same arguments, it goes on from the last stored step. So a killed program
    only has to be started again, and a finished run answers new queries without training. A folder that holds another
    run raises, at the latest when a result is asked for.

    Args:
        folder: For this run alone. It gets a copy of the vector, the state and the carry for every stretch.
        loss_fn: As in ``unroll``.
        vector: Where to start.
        batches: A sequence, such as a list.
        rule: One rule, or one per step.
        every: The number of steps in a stretch. The default is the square root of their number, but at least 20.
        verify: Hand out only what this process has computed, or has computed again and found in the files. ``grad``
            checks each stretch as it goes, and reading ``vector``, ``state``, ``carry`` or ``losses`` before that runs
            the unchecked stretches forward. False trusts the folder.
        progress: Show a bar for each pass. None shows them only on a terminal.
        options: Those of ``unroll``. ``mode`` defaults to ``"recompute"``, and ``aux`` is not kept.

    >>> import tempfile
    >>> targets = torch.tensor([1.0, 3.0], requires_grad=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = fp.StoredRun(folder, lambda w, t: (w - t).square().sum(), torch.zeros(1), targets, fp.sgd(0.25))
    ...     run.vector, run.grad(lambda w: w.sum(), [targets])
    (tensor([1.7500]), (tensor([0.2500, 0.5000]),))
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        loss_fn: LossFunction,
        vector: Tensor,
        batches: Sequence[PyTree],
        rule: Rule | Sequence[Rule],
        *,
        every: int | None = None,
        verify: bool = True,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        check_loss_and_vector(loss_fn, vector)
        check_progress(progress)
        if not isinstance(verify, bool):
            raise TypeError(f"verify must be True or False, got {describe(verify)}.")
        state, carry = options.pop("state", None), options.pop("carry", None)
        check_carry(carry, "carry")
        ranks = None if options.get("group") is None else RankGroup(options["group"], vector.device)
        team = Team(ranks, progress)
        with team.sharing_errors(), torch.enable_grad():
            stretches = Stretches(
                loss_fn, batches, rule, every, options, None if ranks is None else Shard(ranks, vector.shape)
            )
            check_callbacks(stretches.options)
            if state is None:
                state = _state_of_optimizer(stretches.rules.at(0), vector)
            first = LoopState(vector, stretches.to_local_state(state, vector, 0), carry=carry)
            self._initial_tensors = differentiable_in(first)  # the caller's own, with their history
            in_memory = batches if isinstance(batches, list | tuple | Tensor) else None  # others may be slow to read
            self._given_tensors = differentiable_tensors([self._initial_tensors, in_memory])
            identity = _identity(stretches, first, in_memory, ranks)
            files = Folder(folder, identity, 0 if ranks is None else ranks.rank, vector.device)
            self._forward = forward = ForwardPass(stretches, files, team, vector.device, verify)

            if stretches.options.compile:  # the compiler cannot trace the hook that notes the modes
                forward.finish(first)
            with forward.context.noting_training_modes():
                if not stretches.options.compile:
                    forward.finish(first)
                self._captured = stretches.captured_by_first_loss(first)  # a finished run has no other step to note
        if ranks is not None:  # a check takes all ranks, and later only one may read a result
            forward.checked_end()

    @cached_property
    def vector(self) -> Tensor:
        """The vector after the last step. It has no history: ``grad`` gives the gradients."""
        return self._forward.checked_end()["vector"].clone()  # the user may change it

    @cached_property
    def state(self) -> PyTree:
        """The rule's state there."""
        return self._forward.stretches.to_dtensor_state(self._forward.checked_state(), self._forward.step_count)

    @cached_property
    def carry(self) -> PyTree:
        """The carry there."""
        return copy_carry(self._forward.checked_end()["carry"])

    @cached_property
    def losses(self) -> Tensor:
        """The loss before each step."""
        return self._forward.checked_end()["losses"]

    def grad(self, outer: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradient of ``outer(run.vector)`` through the whole run, for each of ``inputs``.

        After a kill, the same call goes on where it was.

        Args:
            outer: Gives a *query*, which is a scalar such as a test loss, or a 1-D tensor of queries. Each gradient
                then has that first dimension. With a carry, it is called as ``outer(run.vector, run.carry)``.
            inputs: Tensors that require grad, and that the start, the batches, the loss or the rule depend on.
        """
        team = self._forward.team
        with team.differentiating():
            inputs = check_inputs(inputs)
            if not callable(outer):
                raise TypeError(f"outer must be a function of the trained vector, got {describe(outer)}.")
            self._forward.forget_state()
            at_end, shape = start_backward(outer, loop_state_of(self._forward.end), inputs)
            team.wait(f"has queries of shape {tuple(shape)}, for {len(inputs)} inputs")
            positions = positions_in_graph(inputs, [*map(edge_of, self._given_tensors), *self._captured])
            found = BackwardPass(self._forward, at_end, inputs, positions).gradients(self._initial_tensors)
            gradients = []
            for index, (tensor, gradient) in enumerate(zip(inputs, found, strict=True)):
                if team.all("has its gradients", gradient is None):
                    raise ValueError(
                        f"neither the run nor outer depends on inputs[{index}], {describe(tensor)}. Do not detach it "
                        "where you give it to StoredRun, and let it require grad before anything is computed from it."
                    )
                size = *shape, *tensor.shape
                gradients.append(tensor.new_zeros(size) if gradient is None else gradient.reshape(size))
        return tuple(gradients)


def _identity(stretches: Stretches, first: LoopState, batches: PyTree, ranks: RankGroup | None) -> Identity:
    return {
        "group": None if ranks is None else ranks.count,
        "len(batches)": sum(stretches.counts),
        "accumulate": checksum(stretches.counts),
        "every": stretches.every,
        "vector": checksum(first.vector),
        "state": checksum(first.state),
        "carry": None if first.carry is None else checksum(first.carry),
        "mask": checksum(stretches.options.mask),
        "batches": checksum(batches),
    }


def _state_of_optimizer(rule: UpdateRule, vector: Tensor) -> PyTree:
    """If ``rule`` is from an optimizer that has taken steps, return its state, which tells one run from another."""
    of_optimizer = optimizer_rule_in(rule)
    if of_optimizer is None:
        return None
    states = of_optimizer.initial_state, of_optimizer.rule.init(vector)
    given, new = (checksum([tensor for tensor in tensors_in(state) if tensor.numel()]) for state in states)
    return None if given == new else rule.init(vector)  # which gives that state in the vector's dtype and place
