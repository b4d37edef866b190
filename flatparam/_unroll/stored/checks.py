"""Compare what this process computes with what a ``StoredRun``'s files hold."""

import platform
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._recompute.fingerprint import fingerprint, fingerprints_agree
from ..._torch.settings import RandomData
from ..._torch.trees import is_inexact
from ..._torch.types import PyTree
from ..step import LoopState
from .files import Start


def machine(device: torch.device) -> str:
    """Return what decides how a run on ``device`` rounds."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__} on {name}, with {torch.get_num_threads()} threads of {cpu}"


def ends_agree(found: LoopState, losses: Tensor, stored: Start, origin: Tensor, *, same_rounding: bool) -> bool:
    """Whether a stretch that began at the vector ``origin``, and had these ``losses``, has ended as ``stored``."""
    # The rule's state and the losses follow the last gradients, which feel rounding more than the vector's change does.
    pairs = [
        (found.carry, stored["carry"], 1),
        (found.state, stored["state"], 10),
        (losses, stored["losses"][-len(losses) :], 10),
    ]
    results = [_tensors_agree(found.vector, stored["vector"], origin, None if same_rounding else 1)]
    for ours, theirs, slack in pairs:
        for one, other in zip_longest(_values_in(ours), _values_in(theirs)):
            if isinstance(one, Tensor) and isinstance(other, Tensor):
                results.append(_tensors_agree(one, other, None, None if same_rounding else slack))
            else:
                results.append(type(one) is type(other) and one == other)
    return all(results)


def _values_in(tree: PyTree) -> list[object]:
    return [torch.tensor(leaf, dtype=torch.float32) if isinstance(leaf, float) else leaf for leaf in tree_leaves(tree)]


def _tensors_agree(found: Tensor, stored: Tensor, origin: Tensor | None, slack: int | None) -> bool:
    """Compare their differences from ``origin``: as a replay does, or with ``slack`` for another machine's rounding."""
    found, stored = found.detach().to_dense(), stored.to_dense().to(found.device)
    if (found.shape, found.dtype) != (stored.shape, stored.dtype):
        return False
    if (is_equal := torch.equal(found, stored)) or not is_inexact(found):
        return is_equal
    ours, theirs = fingerprint(found, origin), fingerprint(stored, origin)
    if slack is None:
        return bool(fingerprints_agree(ours[None], theirs[None], found.dtype))
    tolerance = slack * min(10 * torch.finfo(found.dtype).eps ** 0.5, 0.05)
    both_diverged = not (ours[0].isfinite() or theirs[0].isfinite())  # entry 0 of a fingerprint is the norm
    return both_diverged or bool(((ours - theirs).abs() <= tolerance * theirs[0].abs()).all())


def differing_generators(one: RandomData, other: RandomData) -> set[str]:
    """Return the names of the generators that both have, in different states."""
    pairs: dict[str, Any] = {name: (state, dict(other)[name]) for name, state in one.items()}
    return {
        name
        for name, (ours, theirs) in pairs.items()
        if ours is not None and theirs is not None
        if not (torch.equal(ours, theirs) if isinstance(ours, Tensor) else ours == theirs)
    }


def with_generators(names: Iterable[str], source: Mapping[str, object], others: RandomData) -> RandomData:
    """Return ``others``, with the generators of these ``names`` as ``source`` has them."""
    return cast(RandomData, others | {name: source[name] for name in names})
