"""``from_optimizer``: a rule and a state with which ``unroll`` takes a ``torch.optim`` optimizer's next steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._errors import describe
from .._flat.module import FlatModule, runner_of
from .._selection.layout import Piece, whole_piece
from .._torch.optimizers import SCALAR_STATE_KEYS, has_foreign_step, without_accelerates_wrapper
from .._torch.types import PyTree
from .base import BuiltInRule, Rule, as_update_rule
from .grouped import grouped_by_pieces, label_of
from .optimizer_rule import HeldWeight, OptimizerRule
from .optimizers import ADJUSTMENTS, SGD, Adam, Muon, RMSprop
from .other_optimizers import ASGD, Adadelta, Adagrad, Adamax, NAdam, RAdam, Rprop
from .schedules import Hyperparameter, check_hyperparameters, is_used
from .state import RuleState, with_count
from .torch_options import OptionKey, Schedule, can_be_scheduled, check_scheduler, group_options, scheduled_value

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
_STATE_KEYS = {key for rule_class in _RULE_CLASSES.values() for key in rule_class.state_keys} | SCALAR_STATE_KEYS
_STATE_KEYS |= {"max_exp_avg_sq", "grad_avg", "step_size"}  # those that a rule makes only when it needs them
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
    """Return a rule with which ``unroll`` takes the steps that ``optimizer`` would take next, and its first state.

    The rule starts from that state by itself, so ``state=`` is not needed. It uses the groups and the present state of
    ``optimizer`` and ``scheduler``, and changes neither. Entries of the vector that the optimizer does not hold stay as
    they are. Whatever the rule cannot follow raises.

    Args:
        net: The flat model.
        optimizer: Any of ``torch.optim`` except ``Adafactor``, ``LBFGS`` and ``SparseAdam``. It holds the layers'
            parameters, or the vector. It may be a list, such as Muon for the matrices and AdamW for the rest.
        scheduler: One that steps after each of its optimizer's steps, and needs no argument for that; or a list.
            Pass ``[]`` to keep the present rate of an optimizer that has had a scheduler.
        eps_root: Added under the root of Adam, AdamW, NAdam, RAdam, RMSprop and Adagrad, as in ``fp.adam``.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    >>> rule, _ = fp.from_optimizer(fp.flatten(model), optimizer, scheduler)
    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(3), rule).vector
    tensor([-1.7500])
    """
    if not isinstance(net, FlatModule):
        raise TypeError(f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model).")
    runner_of(net).check_usable("follow an optimizer")
    check_hyperparameters(eps_root=eps_root)
    optimizers = [without_accelerates_wrapper(each) for each in _as_list(optimizer)]
    schedulers: list[LRScheduler] = [] if scheduler is None else _as_list(scheduler)
    _check_arguments(optimizers, schedulers)

    held: list[_Part] = []
    for each in optimizers:
        runner_of(net).vector.weights_held_by(each)  # for its checks
        its_schedulers = [its for its in schedulers if without_accelerates_wrapper(its.optimizer) is each]
        if not its_schedulers and (scheduler is None or schedulers):
            _refuse_forgotten_scheduler(each)
        held += _parts_of(net, each, _rules_by_group(each, its_schedulers, eps_root))
    weights = [weight for part in held if (weight := _held_weight(part)) is not None]
    parts = _join_neighbours(_in_order(held), net.flat_param.detach(), is_scheduled=bool(schedulers))
    rule: Rule
    if len(parts) == 1 and parts[0].piece.shape == (net.layout.numel,):
        _, rule, state = parts[0]
    else:
        rule = grouped_by_pieces(net, [(part.piece, part.rule) for part in parts])
        state = {"parts": {label_of(part.piece): part.state for part in parts}}
        state = with_count(state, 0) if schedulers else state
    return OptimizerRule(as_update_rule(rule), state, (net.layout.numel,), weights), state


def _as_list(one_or_several: object) -> list[Any]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def _check_arguments(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        if type(optimizer) not in _RULE_CLASSES:
            fix = "Write its step as an fp.Rule."
            if isinstance(getattr(optimizer, "optimizer", None), Optimizer):
                fix = "If it is a wrapper that leaves the steps as they are, pass its .optimizer."
            found = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            known = ", ".join(each.__name__ for each in _RULE_CLASSES)
            raise TypeError(f"optimizer must be torch.optim's own {known}, got {found}. {fix}")
        if has_foreign_step(optimizer):
            raise ValueError(
                "optimizer has a step hook, or its step method was replaced, and unroll would not run that. Remove it. "
                "To clip, use fp.clip."
            )
    for scheduler in schedulers:
        check_scheduler(scheduler)
        if not any(without_accelerates_wrapper(scheduler.optimizer) is optimizer for optimizer in optimizers):
            raise ValueError("scheduler belongs to another optimizer. Pass the one that it was made with.")


def _refuse_forgotten_scheduler(optimizer: Optimizer) -> None:
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError(
            "optimizer has had a scheduler, but none was given, so its lr would stay "
            f"{optimizer.param_groups[0]['lr']}. Pass the scheduler too, or scheduler=[] to keep that rate."
        )


def _rules_by_group(
    optimizer: Optimizer, schedulers: Sequence[LRScheduler], eps_root: Hyperparameter
) -> list[BuiltInRule[Any]]:
    rule_class = _RULE_CLASSES[type(optimizer)]
    fields = [field for field in rule_class.__match_args__ if field not in ("eps_root", "shard")]
    keys = {field: _OPTION_KEYS.get(field, OptionKey(field)) for field in fields}
    known = {key.option for key in keys.values()}
    groups = group_options(optimizer, known)
    schedule = Schedule(groups, known, schedulers) if schedulers else None
    rules = []
    for index, options in enumerate(groups):
        if options.get("adjust_lr_fn") not in ADJUSTMENTS:
            raise ValueError(f"the optimizer's adjust_lr_fn must be in {ADJUSTMENTS}, got {options['adjust_lr_fn']!r}.")
        values: dict[str, object] = {"eps_root": eps_root} if "eps_root" in rule_class.__match_args__ else {}
        for field, key in keys.items():
            values[field] = key.read(options)
            if schedule is not None and can_be_scheduled(key.option, options[key.option]):
                values[field] = partial(scheduled_value, schedule, index, key)
        rules.append(rule_class(**values))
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
            if id(parameter) in pieces and (parameter.requires_grad or runner.split is None):
                state = optimizer.state.get(parameter, {})
                yield _Part(pieces[id(parameter)], rule, {key: each for key, each in state.items() if each is not None})
            elif parameter.requires_grad:
                name = next((name for name, each in net.named_parameters() if each is parameter), None)
                found = f"{describe(parameter)} that is not net's" if name is None else repr(name)
                raise ValueError(
                    f"optimizer trains {found}, but unroll trains only the vector. Give the optimizer only weights "
                    "that are in net.layout, or net.flat_param. To train slices, call fp.split before flatten."
                )


def _held_weight(part: _Part) -> HeldWeight | None:
    """Return what ``OptimizerRule`` must know of one tensor, or None if skipping it changes nothing."""
    options = part.rule.at_step(0).hyperparameters()
    decays = is_used(options.get("weight_decay", 0)) or is_used(options.get("lambd", 0))
    if part.piece.name == "flat_param" or (isinstance(part.rule, SGD) and not (decays or is_used(options["momentum"]))):
        return None
    has_stepped = bool(part.state) and float(part.state.get("step", 1)) > 0  # Adagrad has a state from the start
    return HeldWeight(part.piece.name, _span(part).start, _span(part).stop, must_be_used=decays or has_stepped)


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
    if unknown := torch_state.keys() - _STATE_KEYS:
        raise ValueError(
            f"optimizer has {min(unknown)!r} in its state, which from_optimizer does not know. If it has no effect on "
            "the steps, delete it from optimizer.state."
        )
    for key, value in torch_state.items():
        if key in SCALAR_STATE_KEYS:
            state[key] = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        else:
            values = [part.state[key].detach().reshape(-1).to(vector.device, vector.dtype) for part in parts]
            state[key] = torch.cat(values).view(piece.shape)
    # The schedule counts from now, whichever step the optimizer is at.
    return _Part(piece, rule, with_count(state, 0) if is_scheduled else state)
