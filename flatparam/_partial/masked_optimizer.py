"""Any optimizer, on selected entries of the vector."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._slices.pieces import Piece, check_disjoint
from .._slices.selectors import Resolver, Selector
from .._stored.names import stored
from .._torch.optimizers import ScalerAwareOptimizer, allowing_new_tensors, inner_step, load_exactly, with_groups
from . import stored_selection
from .cohorts import Cohort, carry

GroupSpec = Selector | Sequence[Selector] | Mapping[str, Any]
Options = dict[str, Any]


@stored("MaskedOptimizer")
class MaskedOptimizer(ScalerAwareOptimizer):
    """``optimizer_class`` on tensors that hold only the selected entries, shaped as ``net.split`` shapes them.

    The other entries stay bit-identical and cost no state. The model is not changed, so the selection can
    change at any time, also under DDP. The gradient is read from ``net.flat_param.grad``: to clip the selection
    alone, call ``net.mask_grad`` too.

    Args:
        net: A FlatModule that is not split.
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
        net: FlatModule,
        optimizer_class: Callable[..., Optimizer],
        groups: Sequence[GroupSpec] | GroupSpec,
        **defaults: Any,
    ) -> None:
        if not isinstance(net, FlatModule):
            raise TypeError(
                f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model), or the .module of a "
                "DataParallel or DDP wrapper."
            )
        if isinstance(optimizer_class, Optimizer) or not callable(optimizer_class):
            raise TypeError(
                f"optimizer_class must be a class such as torch.optim.Adam, got {describe(optimizer_class)}."
            )
        self._start(net, partial(optimizer_class, **defaults))
        self.reselect(groups)

    def _start(self, net: FlatModule, make_inner: partial[Optimizer]) -> None:
        self._net = net
        self._make_inner = make_inner
        self._pieces: dict[Tensor, Piece] = {}
        self._declared: list[Options] = []
        self._constructed = False
        super().__init__([self._vector], {})
        self._constructed = True

    @property
    def _vector(self) -> Tensor:
        return state_of(self._net).storage.vector

    def reselect(self, groups: Sequence[GroupSpec] | GroupSpec) -> None:
        """Train ``groups`` from now on.

        Entries that stay keep their state, those that leave stop at once, and those that join start as in a
        fresh optimizer. A group keeps what a scheduler has made of an option, unless ``groups`` changes it.

        >>> net = fp.flatten(nn.Linear(2, 3))
        >>> opt = fp.MaskedOptimizer(net, torch.optim.AdamW, ["weight"], lr=0.1)
        >>> opt.reselect([fp.select("weight")[0], "bias"])
        """
        state_of(self._net).check_usable("MaskedOptimizer", split=False)
        parsed = self._parse(groups if isinstance(groups, list | tuple) else [groups])
        if not parsed:
            raise ValueError("groups is empty. Give at least one selector; '*' selects everything.")
        check_disjoint(piece for pieces, _ in parsed for piece in pieces)
        self._select(parsed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train one more group, given as in ``groups``."""
        if not self._constructed:
            return super().add_param_group(param_group)
        ((pieces, options),) = self._parse([param_group])
        check_disjoint([*self._pieces.values(), *pieces])
        current = [[self._pieces[tensor] for tensor in group["params"]] for group in self._inner.param_groups]
        return self._select([*zip(current, self._declared, strict=True), (pieces, options)])

    def _parse(self, groups: Sequence[Any]) -> list[tuple[list[Piece], Options]]:
        resolver, parsed = Resolver(self._net.layout, self._net.module), []
        for group in groups:
            options = dict(group) if isinstance(group, Mapping) else {"params": group}
            if "params" not in options:
                raise ValueError(f"a group must have its selectors under 'params', got the keys {list(options)}.")
            parsed.append((resolver.pieces([options.pop("params")]), options))
        return parsed

    def _select(self, groups: Sequence[tuple[Sequence[Piece], Options]]) -> None:
        old = [Cohort(piece, self.state.get(tensor, {})) for tensor, piece in self._pieces.items()]
        keep_whole = bool(old) and isinstance(self._inner, torch.optim.Muon)  # it counts no steps
        if old and isinstance(self._inner, torch.optim.LBFGS):
            same = _same_entries(list(self._pieces.values()), [piece for pieces, _ in groups for piece in pieces])
            old = old if same else []  # its history spans all entries, and means nothing for another set
        by_name = defaultdict(list)
        for cohort in old:
            by_name[cohort.piece.name].append(cohort)
        cohorts = [
            [c for p in pieces for c in carry(p, by_name[p.name], keep_whole=keep_whole)] for pieces, _ in groups
        ]
        inner, located = self._build([[c.piece for c in group] for group in cohorts], [o for _, o in groups])
        for tensor, cohort in zip(located, (c for group in cohorts for c in group), strict=True):
            if cohort.state:
                inner.state[tensor] = cohort.state
        declared = [_options(group) for group in inner.param_groups]
        for group, current, before in zip(inner.param_groups, self.param_groups, self._declared, strict=False):
            changed = {key for key, value in _options(group).items() if not _equal(value, before.get(key))}
            changed |= {"initial_lr"} if "lr" in changed else set()
            group.update({key: value for key, value in _options(current).items() if key not in changed})
        self._adopt(inner, located, declared)

    def _build(
        self, groups: Sequence[Sequence[Piece]], options: Sequence[Options]
    ) -> tuple[Optimizer, dict[Tensor, Piece]]:
        vector = self._vector.data
        pieces = [[piece.to(vector.device) for piece in group] for group in groups]
        located = [{nn.Parameter(piece.read(vector)): piece for piece in group} for group in pieces]
        param_groups = [{**own, "params": list(group)} for group, own in zip(located, options, strict=True)]
        inner = with_groups(self._make_inner.func, param_groups, self._make_inner.keywords)
        return inner, {tensor: piece for group in located for tensor, piece in group.items()}

    def _adopt(self, inner: Optimizer, pieces: dict[Tensor, Piece], declared: list[Options]) -> None:
        self._inner, self._pieces, self._declared = inner, pieces, declared
        self.state, self.defaults = inner.state, inner.defaults
        # Gradient scalers, clipping and zero_grad look here, and must find the real gradient exactly once.
        self.param_groups[:] = [_options(group) | {"params": []} for group in inner.param_groups]
        self.param_groups[0]["params"] = [self._vector]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the selected entries from ``net.flat_param.grad``."""
        state_of(self._net).check_usable("MaskedOptimizer", split=False)
        if self._scaler_found_overflow(self._vector):
            return None
        self._share_with_inner()
        self._gather()

        def evaluate() -> Any:
            assert closure is not None
            self._scatter()
            loss = closure()
            self._gather()
            return loss

        with allowing_new_tensors(self._inner):
            loss = inner_step(self._inner) if closure is None else inner_step(self._inner, evaluate)
        self._scatter()
        for group, own in zip(self._inner.param_groups, self.param_groups, strict=True):
            own.update(_options(group))  # some optimizers keep state among their options
        for tensor in self._pieces:
            tensor.grad = None
        return loss

    def _share_with_inner(self) -> None:
        if not self.state.get(self._vector, True):  # reading opt.state[flat_param] makes an empty entry
            del self.state[self._vector]
        self._inner.state = self.state
        for group, own in zip(self._inner.param_groups, self.param_groups, strict=True):
            group.update(_options(own))

    def _gather(self) -> None:
        """Read the entries afresh, so that weights loaded, edited or moved since the last step are respected."""
        vector = self._vector
        for tensor, piece in self._pieces.items():
            piece = self._pieces[tensor] = piece.to(vector.device)
            tensor.data = piece.read(vector.data)
            tensor.grad = None if vector.grad is None else self._unscaled(piece.read(vector.grad.detach()))

    def _scatter(self) -> None:
        vector = self._vector
        for tensor, piece in self._pieces.items():
            if isinstance(piece.where, Tensor) or tensor.data_ptr() != piece.read(vector.data).data_ptr():
                piece.write(vector.data, tensor.data)
        increment_version(vector)

    def state_dict(self) -> dict[str, Any]:
        """The usual ``state`` and ``param_groups``, and the ``selection`` that they belong to."""
        self._before_saving()
        self._share_with_inner()
        selection = stored_selection.store(list(self._pieces.values()), self._net.layout) | {"declared": self._declared}
        return self._after_saving(self._inner.state_dict() | {"selection": selection})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state and the selection that it was saved with, whatever is selected now."""
        state_dict = self._before_loading(state_dict)
        pieces = stored_selection.restore(state_dict, self._net.layout)
        saved = state_dict["param_groups"]
        inner, located = self._build([[pieces[i] for i in group["params"]] for group in saved], [{}] * len(saved))
        load_exactly(inner, state_dict["state"], saved)
        self._adopt(inner, located, list(state_dict["selection"]["declared"]))
        self._after_loading()

    def __getstate__(self) -> dict[str, Any]:
        return {"net": self._net, "make_inner": self._make_inner, "state_dict": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["net"], state["make_inner"])
        self.load_state_dict(state["state_dict"])


def _options(group: Mapping[str, Any]) -> Options:
    return {key: value for key, value in group.items() if key != "params"}


def _equal(a: Any, b: Any) -> bool:
    return a is b or bool(a == b)


def _same_entries(old: Sequence[Piece], new: Sequence[Piece]) -> bool:
    return len(old) == len(new) and all(
        a.shape == b.shape and torch.equal(a.positions(), b.positions()) for a, b in zip(old, new, strict=True)
    )
