"""``from_optimizer``: a rule and a state with which ``unroll`` takes a ``torch.optim`` optimizer's next steps.

A ``Schedule`` gives the options of the optimizer's groups at each later step, as its schedulers would set them.
"""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from .._errors import describe, warn
from .._flat.module import FlatModule, runner_of
from .._selection.layout import Piece, whole_piece
from .._torch.optimizers import SCALAR_STATE_KEYS, Options, copy_without_parameters, has_step_hooks
from .._torch.transforms import untransformed
from .._torch.types import PyTree
from .base import BuiltInRule, Rule
from .grouped import grouped_by_pieces, label_of
from .optimizers import SGD, Adam, Muon, RMSprop
from .other_optimizers import ASGD, Adadelta, Adagrad, Adamax, NAdam, RAdam, Rprop
from .schedules import Hyperparameter, check_hyperparameters
from .state import RuleState, with_count


def group_options(optimizer: Optimizer) -> list[Options]:
    """Return each group's options. A tensor among them becomes a number, unless it requires grad."""
    options = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return tree_map_only(Tensor, lambda tensor: tensor if tensor.requires_grad else tensor.item(), options)


def check_scheduler(scheduler: object) -> None:
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(
            f"scheduler must be one of torch.optim.lr_scheduler, got {describe(scheduler)}. If Accelerate has wrapped "
            "it, pass its .scheduler. Otherwise write it as a LambdaLR."
        )
    if set(inspect.signature(scheduler.step).parameters) - {"epoch", "args", "kwargs"}:
        raise TypeError(
            f"{type(scheduler).__name__} depends on more than the number of steps, so it is not supported. Record the "
            "rates of your run, and give them to a LambdaLR."
        )


class Schedule:
    """Steps copies of the ``schedulers``, as far as it is asked, and remembers what they set."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._groups = group_options(optimizer)
        if any(isinstance(group["lr"], Tensor) for group in self._groups):
            raise ValueError(
                "the optimizer's lr requires grad, but its scheduler would overwrite it. To learn a scheduled rate, "
                "give a rule such as fp.adamw a function of the step."
            )
        self._schedulers = copy_without_parameters(optimizer, self._groups, schedulers)
        self._by_step = [self._present_options()]

    def _present_options(self) -> list[Options]:
        return tree_map_only(Tensor, Tensor.item, self._groups)  # which copies the containers too

    def options_at(self, step: int) -> list[Options]:
        while len(self._by_step) <= step:
            with untransformed():
                for scheduler in self._schedulers:
                    scheduler.step()
                self._by_step.append(self._present_options())
        return self._by_step[step]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a rule from from_optimizer cannot be pickled with its scheduler. Save the optimizer and the scheduler as "
            "they were, and call from_optimizer again."
        )

    def __deepcopy__(self, memo: object) -> "Schedule":
        return self  # what it answers never changes


class OptionKey(NamedTuple):
    """Where a group keeps a rule's field. Some options, such as ``betas``, are tuples."""

    option: str
    position: int | None = None

    def read(self, options: Options) -> object:
        return options[self.option] if self.position is None else options[self.option][self.position]


def scheduled_value(schedule: Schedule, group: int, key: OptionKey, step: int) -> object:
    return key.read(schedule.options_at(step)[group])


_RULE_CLASSES: dict[type[Optimizer], type[BuiltInRule[Any]]] = {
    torch.optim.Adadelta: Adadelta,
    torch.optim.Adagrad: Adagrad,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.Adamax: Adamax,
    torch.optim.ASGD: ASGD,
    torch.optim.Muon: Muon,
    torch.optim.NAdam: NAdam,
    torch.optim.RAdam: RAdam,
    torch.optim.RMSprop: RMSprop,
    torch.optim.Rprop: Rprop,
    torch.optim.SGD: SGD,
}
# The rules' fields that are not named as the optimizers' options are.
_OPTION_KEYS = {
    "beta1": OptionKey("betas", 0),
    "beta2": OptionKey("betas", 1),
    "decoupled": OptionKey("decoupled_weight_decay"),
    "shrink": OptionKey("etas", 0),
    "grow": OptionKey("etas", 1),
    "smallest": OptionKey("step_sizes", 0),
    "largest": OptionKey("step_sizes", 1),
    "linear": OptionKey("ns_coefficients", 0),
    "cubic": OptionKey("ns_coefficients", 1),
    "quintic": OptionKey("ns_coefficients", 2),
}


def from_optimizer(
    net: FlatModule,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    *,
    eps_root: Hyperparameter = 0,
) -> tuple[Rule, PyTree]:
    """Return a rule and a state with which ``unroll`` takes the steps that ``optimizer`` would take next.

    It uses the groups and the present state of ``optimizer`` and ``scheduler``, and changes neither. Entries of the
    vector that the optimizer does not hold stay as they are.

    Args:
        net: The flat model.
        optimizer: Any of ``torch.optim`` except ``Adafactor``, ``LBFGS`` and ``SparseAdam``. It holds the layers'
            parameters, or the vector. It may be a list, such as Muon for the matrices and AdamW for the rest.
        scheduler: One that steps after each of its optimizer's steps, and needs no argument for that; or a list.
        eps_root: Added under the root of Adam, AdamW, NAdam, RAdam, RMSprop and Adagrad, as in ``fp.adam``.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    >>> rule, state = fp.from_optimizer(fp.flatten(model), optimizer, scheduler)
    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(3), rule, state=state).vector
    tensor([-1.7500])
    """
    if not isinstance(net, FlatModule):
        raise TypeError(f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model).")
    runner_of(net).check_usable("follow an optimizer")
    check_hyperparameters(eps_root=eps_root)
    optimizers: list[Optimizer] = _as_list(optimizer)
    schedulers: list[LRScheduler] = [] if scheduler is None else _as_list(scheduler)
    _check_arguments(optimizers, schedulers)

    held: list[_Part] = []
    for each in optimizers:
        rules = _rules_by_group(each, [its for its in schedulers if its.optimizer is each], eps_root)
        held += _parts_of(net, each, rules)
    parts = _join_neighbours(_in_order(held), net.flat_param.detach(), is_scheduled=bool(schedulers))
    if len(parts) == 1 and parts[0].piece.shape == (net.layout.numel,):
        return parts[0].rule, parts[0].state
    rule = grouped_by_pieces(net, [(part.piece, part.rule) for part in parts])
    state = {"parts": {label_of(part.piece): part.state for part in parts}}
    return rule, with_count(state, 0) if schedulers else state


def _as_list(one_or_several: object) -> list[Any]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def _check_arguments(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        if type(optimizer) not in _RULE_CLASSES:
            fix = "Write its step as an fp.Rule."
            if isinstance(getattr(optimizer, "optimizer", None), Optimizer):
                fix = "If it is only a wrapper, as Accelerate's is, pass its .optimizer."
            found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            known = ", ".join(each.__name__ for each in _RULE_CLASSES)
            raise TypeError(f"optimizer must be torch.optim's own {known}, got {found}. {fix}")
        if has_step_hooks(optimizer):
            raise ValueError("optimizer has a step hook, which unroll would not run. Remove it. To clip, use fp.clip.")
    for scheduler in schedulers:
        check_scheduler(scheduler)
        if not any(scheduler.optimizer is optimizer for optimizer in optimizers):
            raise ValueError("scheduler belongs to another optimizer. Pass the one that it was made with.")


def _rules_by_group(
    optimizer: Optimizer, schedulers: Sequence[LRScheduler], eps_root: Hyperparameter
) -> list[BuiltInRule[Any]]:
    rule_class = _RULE_CLASSES[type(optimizer)]
    schedule = Schedule(optimizer, schedulers) if schedulers else None
    if schedule is None and any("initial_lr" in group for group in optimizer.param_groups):
        warn(
            f"optimizer has had a scheduler, but none was given, so its lr stays {optimizer.param_groups[0]['lr']}. "
            "Pass the scheduler too."
        )
    rules = []
    for index, options in enumerate(group_options(optimizer)):
        fields: dict[str, object] = {"eps_root": eps_root} if "eps_root" in rule_class.__match_args__ else {}
        for field in set(rule_class.__match_args__) - {"eps_root", "shard"}:
            key = _OPTION_KEYS.get(field, OptionKey(field))
            fields[field] = key.read(options)
            # A scheduler may set more than the rate. OneCycleLR sets the momentum too.
            if schedule is not None and type(fields[field]) in (int, float) and not key.option.startswith("ns_"):
                fields[field] = partial(scheduled_value, schedule, index, key)
        rules.append(rule_class(**fields))
    return rules


class _Part(NamedTuple):
    """Adjacent entries of the vector, with their rule and its state for them."""

    piece: Piece
    rule: BuiltInRule[Any]
    state: RuleState


def _parts_of(net: FlatModule, optimizer: Optimizer, rules: Sequence[BuiltInRule[Any]]) -> Iterator[_Part]:
    """Yield a part for each tensor that ``optimizer`` trains. Its state is torch's, and is empty before a step."""
    runner, numel = runner_of(net), net.layout.numel
    weights = (runner.split or runner.vector).weights
    pieces = {id(weight): whole_piece(net.layout, name) for name, weight in weights.items()}
    pieces[id(runner.vector.parameter)] = Piece("flat_param", torch.Size([numel]), slice(0, numel))
    for group, rule in zip(optimizer.param_groups, rules, strict=True):
        for parameter in group["params"]:
            if id(parameter) in pieces:
                state = optimizer.state.get(parameter, {})
                yield _Part(pieces[id(parameter)], rule, {key: each for key, each in state.items() if each is not None})
            elif parameter.requires_grad:
                name = next((name for name, each in net.named_parameters() if each is parameter), None)
                found = f"{describe(parameter)} that is not net's" if name is None else repr(name)
                raise ValueError(
                    f"optimizer trains {found}, but unroll trains only the vector. Give the optimizer only weights "
                    "that are in net.layout, or net.flat_param. To train slices, call fp.split before flatten."
                )


def _in_order(parts: Sequence[_Part]) -> list[_Part]:
    ordered = sorted((part for part in parts if part.piece.shape.numel()), key=lambda part: _span(part).start)
    if not ordered:
        raise ValueError("optimizer holds none of net's weights. Make it from the same model, not from a copy.")
    for first, second in pairwise(ordered):
        if _span(first).stop > _span(second).start:
            raise ValueError(f"{second.piece.name!r} would be stepped twice. Give each weight to one optimizer, once.")
    return ordered


def _span(part: _Part) -> slice:
    assert isinstance(part.piece.where, slice)
    return part.piece.where


def _join_neighbours(parts: Sequence[_Part], vector: Tensor, *, is_scheduled: bool) -> list[_Part]:
    """Join adjacent tensors that can be stepped as one. With one group, that is usually the whole vector."""
    neighbours = [[parts[0]]]
    for previous, part in pairwise(parts):
        if not _can_join(previous, part):
            neighbours.append([])
        neighbours[-1].append(part)
    return [_joined(each, vector, is_scheduled) for each in neighbours]


def _can_join(first: _Part, second: _Part) -> bool:
    if not (first.rule is second.rule and first.rule.elementwise and _span(first).stop == _span(second).start):
        return False
    scalars = SCALAR_STATE_KEYS & first.state.keys()
    return first.state.keys() == second.state.keys() and all(first.state[key] == second.state[key] for key in scalars)


def _joined(parts: Sequence[_Part], vector: Tensor, is_scheduled: bool) -> _Part:
    """Return one part for these adjacent ``parts``, with a copy of their state in the rule's form."""
    piece, rule, torch_state = parts[0]
    if rule.elementwise:
        span = slice(_span(parts[0]).start, _span(parts[-1]).stop)
        piece = Piece(piece.name, torch.Size([span.stop - span.start]), span)
    state = {} if torch_state else rule.init(piece.read(vector))
    for key, value in torch_state.items():
        if key in SCALAR_STATE_KEYS:
            state[key] = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        else:
            values = [part.state[key].detach().reshape(-1).to(vector.device, vector.dtype) for part in parts]
            state[key] = torch.cat(values).view(piece.shape)
    # The schedule counts from now, whichever step the optimizer is at.
    return _Part(piece, rule, with_count(state, 0) if is_scheduled else state)
