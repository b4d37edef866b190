"""Warn when a model's random feedback is drawn a second time, as happens when the call is inside the training loop."""

import warnings
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._messages import describe
from .._torch.modules import place_of


class _Draw(NamedTuple):
    seed: int | None  # that of the user's generator, or None for the global one
    first_values: Tensor


# By layer and by the buffer's key in it. This outlasts ``remove()``, and yet leaves no trace in the model.
_last_draws: weakref.WeakKeyDictionary[nn.Module, dict[str, _Draw]] = weakref.WeakKeyDictionary()


def check_generator(generator: object) -> None:
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator, got {describe(generator)}. For a seed, write "
            "generator=torch.Generator().manual_seed(seed)."
        )


def warn_if_redrawn(
    function: str, module: nn.Module, buffers: Mapping[str, Tensor], generator: torch.Generator | None
) -> None:
    """Note the ``buffers`` that ``function`` has added to ``module``. Warn if the previous draw had other values.

    There is no warning if the generator's seed differs too, since the user then means to draw anew.
    """
    seed = None if generator is None else generator.initial_seed()
    changed = []
    for path, buffer in buffers.items():
        if buffer.is_meta:
            continue
        layer, key = place_of(module, path)
        draw = _Draw(seed, buffer.flatten()[:8].to("cpu", torch.float64, copy=True))
        last = _last_draws.setdefault(layer, {}).get(key, draw)
        _last_draws[layer][key] = draw
        if seed == last.seed and not torch.equal(last.first_values, draw.first_values):
            changed.append(path)
    if changed:
        warnings.warn(
            f"fp.{function} has drawn {changed[0]!r} anew, but a model learns only while its feedback stays fixed. "
            "Call it once, before the training loop. To switch it on and off, keep the handle, and write 'with "
            "handle:' each time. To draw anew on purpose, pass a generator with another seed.",
            stacklevel=3,
        )
