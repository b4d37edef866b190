"""Refuse to run under a DDP wrapper that would let the ranks drift apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from torch.compiler import is_dynamo_compiling

from .._torch.ddp import running_ddp, unsynchronised
from .._torch.modules import parameter_slots
from .._torch.transforms import run_while_compiling
from .._torch.wrapper import Wrapper

if TYPE_CHECKING:
    from .flat_module import FlatModule


def check_synchronised(net: FlatModule) -> None:
    if name := _first_unknown_in_any() if is_dynamo_compiling() else _first_unknown(net):
        raise RuntimeError(
            f"DistributedDataParallel does not know of {name!r}, so the ranks would drift apart. It was built "
            "before a split, a merge, a requires_grad_() or a backward weight. Make such changes first, or wrap "
            "the model again after them. MaskedOptimizer.reselect needs no new wrapper."
        )


def _first_unknown(net: FlatModule) -> str:
    if (ddp := running_ddp()) is None:
        return ""
    trainable = {key: p for key, p in parameter_slots(net).items() if p is not None and p.requires_grad}
    buffers = {name: net._module.get_buffer(name) for overlay in net._overlays for name in overlay.constants}
    state = (id(ddp), *map(id, trainable.values()), *map(id, buffers.values()))
    if state != net._gate.checked_against_ddp:
        if any(module is net for module in ddp.modules()) and (names := unsynchronised(ddp, trainable, buffers)):
            return names[0]
        net._gate.checked_against_ddp = state
    return ""


@run_while_compiling
def _first_unknown_in_any() -> str:
    """Each of those changes makes the compiler trace again, so a check at that time is enough."""
    ddp = running_ddp()
    nets = [cast("FlatModule", module) for module in (ddp.modules() if ddp else ()) if isinstance(module, Wrapper)]
    return next(filter(None, map(_first_unknown, nets)), "")
