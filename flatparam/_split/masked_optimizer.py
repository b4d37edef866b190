"""Run any optimizer on selected entries of a model, with a selection that can change.

An inner optimizer holds one tensor per cohort (see ``cohorts.py``). Each step gathers those tensors' values and
gradients from the model, steps the inner optimizer, and scatters the values back (see ``cohort_tensors.py``).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._errors import describe
from .._selection.layout import Piece, check_disjoint
from .._selection.selectors import Selector, check_not_empty
from .._torch.optimizers import (
    Loss,
    Options,
    SharedGradOptimizer,
    build_with_disjoint_groups,
    load_state_exactly,
    run_load_post_hooks,
    run_load_pre_hooks,
    run_state_dict_post_hooks,
    run_state_dict_pre_hooks,
    step_without_global_hooks,
    unfuse_mixed_sgd_groups,
)
from .._torch.wrapper import ModuleWrapper
from .cohort_tensors import LeafCohorts, PiecesByGroup, VectorCohorts, restore_pieces, store_selection
from .cohorts import Cohort, divide_into_cohorts
from .optimizer_hooks import drop_checksums

GroupSpec = Selector | Sequence[Selector] | Mapping[str, object]


class _Group(NamedTuple):
    """A parameter group, with pieces of the model in place of tensors."""

    pieces: list[Piece]
    options: Options


class MaskedOptimizer(SharedGradOptimizer):
    """Runs ``optimizer_class`` on the selected entries alone. ``reselect`` changes them, and each keeps its own state.

    The other entries stay bit-identical and cost no state. An ordinary model is split in place, as by ``fp.split``, so
    no other gradient is computed. A flat model is not changed, and computes its whole gradient: to clip the selection
    alone, call ``net.mask_grad`` too. Entries of half precision train in float32, unless an earlier ``fp.split`` of the
    model has chosen another ``dtype``.

    Args:
        net: Any module. A FlatModule must not be split.
        optimizer_class: Any dense optimizer.
        groups: Each is a selector, or a dict with selectors under ``"params"`` and that group's options.
        **defaults: Passed on to ``optimizer_class``.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> before = net.flat_param.detach().clone()
    >>> opt = fp.MaskedOptimizer(net, torch.optim.AdamW, [fp.select("weight")[:1]], lr=0.1)
    >>> net(torch.ones(2)).sum().backward()
    >>> opt.step()
    >>> (net.flat_param != before).int()
    tensor([1, 1, 0, 0, 0, 0, 0, 0, 0], dtype=torch.int32)
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer_class: Callable[..., Optimizer],
        groups: Sequence[GroupSpec] | GroupSpec,
        **defaults: object,
    ) -> None:
        if not isinstance(net, nn.Module) or isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"net must be the model itself, a FlatModule or any other module, got {describe(net)}. Of a "
                "DataParallel or DDP wrapper, pass its .module."
            )
        if isinstance(optimizer_class, Optimizer) or not callable(optimizer_class):
            raise TypeError(
                f"optimizer_class must be a class such as torch.optim.Adam, got {describe(optimizer_class)}."
            )
        self._init_without_selection(net, partial(optimizer_class, **defaults))
        self.reselect(groups)

    def _init_without_selection(self, net: nn.Module, make_inner: partial[Optimizer]) -> None:
        self._cohort_store = VectorCohorts(net) if isinstance(net, ModuleWrapper) else LeafCohorts(net)
        self._make_inner = make_inner
        self._selection: PiecesByGroup = []
        self._declared: list[Options] = []  # each group's options as the user gave them, before any scheduler
        self._group_count_has_changed = False  # by reselect, since the last step
        self._constructed = False  # Optimizer.__init__ calls add_param_group
        super().__init__([{"params": []}], {})
        self._constructed = True

    @property
    def param_groups(self) -> list[Options]:
        """Gradient scalers, clipping and zero_grad look in the groups, and must find each real gradient once.

        So they list the model's present parameters, which ``fully_shard`` may have replaced. While Accelerate shards,
        it has placeholders in the groups, and needs to find those again.
        """
        groups: list[Options] = vars(self)["param_groups"]
        if self._selection and not any(type(each) is Tensor for group in groups for each in group["params"]):
            for group, parameters in zip(groups, self._cohort_store.parameters(len(groups)), strict=True):
                group["params"][:] = parameters
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Options]) -> None:
        vars(self)["param_groups"] = groups

    @property
    def _parameter(self) -> Tensor | None:
        return self._cohort_store.vector

    def reselect(self, groups: Sequence[GroupSpec] | GroupSpec) -> None:
        """Train ``groups`` from now on.

        Entries that stay keep their state, those that leave stop at once, and those that join start as in a
        fresh optimizer. A group keeps the value that a scheduler has given an option, unless ``groups`` changes it.
        On an ordinary model, call it after a step and before the next forward pass, and on every rank.

        >>> net = fp.flatten(nn.Linear(2, 3))
        >>> opt = fp.MaskedOptimizer(net, torch.optim.AdamW, ["weight"], lr=0.1)
        >>> opt.reselect([fp.select("weight")[0], "bias"])
        """
        self._cohort_store.check_usable()
        specs = groups if isinstance(groups, list | tuple) else [groups]
        resolved = self._resolve(specs)
        if not resolved:
            raise ValueError("groups is empty. Give at least one selector; '*' selects everything.")
        check_disjoint(check_not_empty([piece for group in resolved for piece in group.pieces], specs))
        count = len(self.param_groups)
        self._select(resolved)
        self._group_count_has_changed |= len(resolved) != count

    def add_param_group(self, param_group: Options) -> None:
        """Train one more group, given as in ``groups``."""
        if not self._constructed:
            super().add_param_group(param_group)
            return
        if self._parameter is None:  # on a flat model, only a step needs that
            self._cohort_store.check_usable()
        (added,) = self._resolve([param_group])
        check_disjoint([*chain.from_iterable(self._selection), *added.pieces])
        current = [_Group(pieces, declared) for pieces, declared in zip(self._selection, self._declared, strict=True)]
        self._select([*current, added])

    @torch.inference_mode(False)
    def _resolve(self, specs: Sequence[object]) -> list[_Group]:
        resolver = self._cohort_store.resolver()
        groups = []
        for spec in specs:
            group: Options = dict(spec) if isinstance(spec, Mapping) and not _is_masks(spec) else {"params": spec}
            if "params" not in group:
                raise ValueError(f"a group must have its selectors under 'params', got the keys {list(group)}.")
            groups.append(_Group(list(resolver.each_piece(group["params"])), _options_of(group)))
        return groups

    @torch.inference_mode(False)  # what it makes must be able to train
    def _select(self, groups: Sequence[_Group]) -> None:
        """Switch to a new inner optimizer for ``groups``, with the state carried over. An error changes nothing."""
        selection = [group.pieces for group in groups]
        cohorts_by_group = self._carry_state(groups)
        cohorts = list(chain.from_iterable(cohorts_by_group))
        tensors, switch = self._cohort_store.prepare(selection, [cohort.piece for cohort in cohorts])
        inner = self._build_inner(tensors, list(map(len, cohorts_by_group)), [group.options for group in groups])
        for tensor, cohort in zip(tensors, cohorts, strict=True):
            if cohort.state:
                inner.state[tensor] = cohort.state
        declared = [_options_of(group) for group in inner.param_groups]
        for group, current, old_declared in zip(inner.param_groups, self.param_groups, self._declared, strict=False):
            _keep_scheduled_options(group, current, old_declared)
            drop_checksums(group)
        switch()
        self._set_inner(inner, selection, declared)

    def _carry_state(self, groups: Sequence[_Group]) -> list[list[Cohort]]:
        """Return the cohorts of each of ``groups``, with the state that their entries have now."""
        old_pieces = self._cohort_store.cohorts
        old_inner = self._inner if old_pieces else None
        if isinstance(old_inner, torch.optim.LBFGS):
            new_pieces = [piece for group in groups for piece in group.pieces]
            if not _same_entries(list(old_pieces.values()), new_pieces):
                old_pieces = {}  # its history spans all entries, and means nothing for another set
        old_cohorts = defaultdict(list)
        for tensor, piece in old_pieces.items():
            old_cohorts[piece.name].append(Cohort(piece, self.state.get(tensor, {})))
        keep_whole = isinstance(old_inner, torch.optim.Muon)  # it counts no steps, so it needs no cohorts

        def divide(piece: Piece) -> list[Cohort]:
            return divide_into_cohorts(piece, old_cohorts[piece.name], keep_whole=keep_whole)

        return [[cohort for piece in group.pieces for cohort in divide(piece)] for group in groups]

    def _build_inner(self, tensors: list[Tensor], group_sizes: list[int], options: list[Options]) -> Optimizer:
        remaining = iter(tensors)
        param_groups = [
            each | {"params": list(islice(remaining, size))} for size, each in zip(group_sizes, options, strict=True)
        ]
        make_inner = self._make_inner
        factory = partial(make_inner.func, *make_inner.args) if make_inner.args else make_inner.func
        return build_with_disjoint_groups(factory, param_groups, make_inner.keywords)

    def _set_inner(self, inner: Optimizer, selection: PiecesByGroup, declared: list[Options]) -> None:
        self._inner = inner
        self._selection = selection
        self._declared = declared
        self.state = inner.state
        self.defaults = inner.defaults
        groups: list[Options] = [_options_of(group) | {"params": []} for group in inner.param_groups]
        vars(self)["param_groups"][:] = groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._cohort_store.note_gradients_used()

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update the selected entries from their gradients."""
        self._cohort_store.check_usable()
        if self._should_skip_step():
            return None
        self._check_scheduled()
        if closure is None:
            self._cohort_store.check_gradients()
        self._update_inner()
        self._cohort_store.gather()
        inner_closure = None if closure is None else partial(self._evaluate, closure)
        with unfuse_mixed_sgd_groups(self._inner):
            loss = step_without_global_hooks(self._inner, inner_closure)
        self._cohort_store.scatter()
        for inner_group, group in zip(self._inner.param_groups, self.param_groups, strict=True):
            group.update(_options_of(inner_group))  # some optimizers keep state among their options
        for tensor in self._cohort_store.cohorts:
            tensor.grad = None
        self._record_step()
        self._cohort_store.note_gradients_used()
        return loss

    def _check_scheduled(self) -> None:
        is_scheduled = ["initial_lr" in group for group in self.param_groups]
        if self._group_count_has_changed and any(is_scheduled) and not all(is_scheduled):
            raise RuntimeError(
                f"reselect has made {len(is_scheduled)} parameter groups, one for each item, but the scheduler has a "
                f"rate for {sum(is_scheduled)}. Put a group's selectors in one list, as in [[a, b]], or make a new "
                "scheduler."
            )
        self._group_count_has_changed = False

    def _evaluate(self, closure: Callable[[], Loss]) -> Loss:
        """Run ``closure`` at the inner optimizer's current values, and give that optimizer the new gradient."""
        self._cohort_store.scatter()
        loss = closure()
        self._cohort_store.check_gradients()
        self._cohort_store.gather()
        return loss

    def _update_inner(self) -> None:
        """Pass on what a scheduler or the user has done to ``state`` and ``param_groups``."""
        for parameter in chain.from_iterable(group["params"] for group in self.param_groups):
            if parameter in self.state and not self.state[parameter]:  # reading opt.state[p] makes an empty entry
                del self.state[parameter]
        self._inner.state = self.state
        for inner_group, group in zip(self._inner.param_groups, self.param_groups, strict=True):
            inner_group.update(_options_of(group))
            drop_checksums(inner_group)  # they are about this optimizer's parameters

    def state_dict(self) -> StateDict:
        """Return the usual ``state`` and ``param_groups``, and the ``selection`` that they belong to."""
        run_state_dict_pre_hooks(self)
        self._update_inner()
        pieces = list(self._cohort_store.cohorts.values())
        selection = store_selection(pieces, self._declared, self._cohort_store.layout)
        self._cohort_store.save(selection)
        return run_state_dict_post_hooks(self, self._inner.state_dict() | {"selection": selection})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore the state and the selection that it was saved with, whatever is selected now."""
        state_dict = run_load_pre_hooks(self, state_dict)
        if "selection" not in state_dict:
            raise ValueError(
                f"state_dict has the keys {list(state_dict)[:4]} and no 'selection', so another kind of optimizer "
                "saved it, or torch.distributed.checkpoint's get_state_dict dropped that. Save optimizer.state_dict()."
            )
        stored = state_dict["selection"]
        saved_pieces = restore_pieces(stored, self._cohort_store.layout)
        saved_groups = state_dict["param_groups"]
        cohorts = [[saved_pieces[index] for index in group["params"]] for group in saved_groups]
        selection = self._cohort_store.saved_selection(stored, cohorts)
        tensors, switch = self._cohort_store.prepare(selection, list(chain.from_iterable(cohorts)))
        inner = self._build_inner(tensors, list(map(len, cohorts)), [{} for _ in cohorts])
        load_state_exactly(inner, state_dict["state"], saved_groups)
        switch()
        self._cohort_store.restore(stored)
        self._set_inner(inner, selection, list(stored["declared"]))
        run_load_post_hooks(self)


def _is_masks(spec: Mapping[str, object]) -> bool:
    return (
        bool(spec)
        and all(isinstance(value, Tensor) and value.dtype == torch.bool for value in spec.values())
        and "params" not in spec
    )


def _options_of(group: Options) -> Options:
    return {key: value for key, value in group.items() if key != "params"}


def _keep_scheduled_options(group: Options, current: Options, old_declared: Options) -> None:
    """Give the new ``group`` the ``current`` value of each option that the user has not declared differently."""
    changed = {key for key, value in _options_of(group).items() if not _equal(value, old_declared.get(key))}
    if "lr" in changed:
        changed.add("initial_lr")  # a scheduler derived it from the old lr
    group.update({key: value for key, value in _options_of(current).items() if key not in changed})


def _equal(a: object, b: object) -> bool:
    return a is b or bool(a == b)


def _same_entries(old: Sequence[Piece], new: Sequence[Piece]) -> bool:
    return len(old) == len(new) and all(
        a.shape == b.shape and torch.equal(a.positions(), b.positions()) for a, b in zip(old, new, strict=True)
    )


def optimizer_recipe(optimizer: MaskedOptimizer) -> tuple[nn.Module, partial[Optimizer], StateDict]:
    """Return the model, the inner optimizer's class with its defaults, and the state."""
    optimizer._cohort_store.check_usable()  # or the file would raise when it is opened
    return optimizer._cohort_store.model, optimizer._make_inner, optimizer.state_dict()


def rebuild_optimizer(
    optimizer: MaskedOptimizer, net: nn.Module, make_inner: partial[Optimizer], state: StateDict
) -> None:
    """Make the blank ``optimizer`` a copy of the one that ``optimizer_recipe`` was given."""
    optimizer._init_without_selection(net, make_inner)
    optimizer.load_state_dict(state)
