"""Train slices of an ordinary model in place: ``split`` and ``merge``."""

from typing import cast

import torch
from torch import nn

from .._messages import describe
from .._model.flat_module import FlatModule
from .._slices.layout import layout_of
from .._slices.pieces import check_disjoint
from .._slices.selectors import Resolver, Selector
from .plan import SplitPlan, end_splits
from .selectable import check_ordinary_module, selectable_weights


def split(model: nn.Module, *selectors: Selector, dtype: torch.dtype | None = None) -> list[nn.Parameter]:
    """Make the selected entries of ``model`` its only trainable parameters, in place of any earlier split.

    The model keeps its class, attributes and ``state_dict`` keys, and no weight is copied. Linear, convolution and
    embedding layers compute the gradient of the selected entries alone.

    Args:
        model: Any module. For a FlatModule, this is ``model.split``.
        *selectors: Names, globs, or ``fp.select(...)[index]``. Frozen parameters can be selected too.
        dtype: A wider dtype for the leaves, such as ``torch.float32`` over bfloat16 weights.

    Returns:
        One leaf per selector and tensor matched, shaped as indexing would give. A tensor that is selected whole
        is its own leaf. Any other leaf is registered on its layer, as ``<tensor>_slice<number>``.

    >>> model = nn.Linear(4, 6)
    >>> [tuple(leaf.shape) for leaf in fp.split(model, fp.select("weight")[:, :2], "bias")]
    [(6, 2), (6,)]
    >>> [name for name, p in model.named_parameters() if p.requires_grad], list(model.state_dict())
    (['bias', 'weight_slice0'], ['weight', 'bias'])
    """
    if isinstance(model, FlatModule):
        if dtype not in (None, model.flat_param.dtype):
            raise ValueError(
                f"dtype is {dtype}, but a FlatModule's leaves have its vector's, {model.flat_param.dtype}. Split the "
                "ordinary model with that dtype, and flatten it afterwards."
            )
        return model.split(*selectors)
    check_ordinary_module(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, got {describe(dtype)}.")
    with torch.inference_mode(False):  # or the leaves could not train
        layout = layout_of(model, selectable_weights(model))
        pieces = Resolver(layout, model, "model.named_parameters()").pieces(selectors)
        check_disjoint(pieces)
        plan = SplitPlan(model, layout, pieces, dtype, keep_leaves=False)
        plan.apply()
    return cast(list[nn.Parameter], plan.leaves)


def merge(model: nn.Module) -> None:
    """End a split, if there is one: write the leaves back, and restore each ``requires_grad``.

    Args:
        model: A module that ``fp.split`` may have been called on.

    >>> model = nn.Linear(4, 6)
    >>> (leaf,) = fp.split(model, fp.select("weight")[0, 0])
    >>> with torch.no_grad():
    ...     _ = leaf.fill_(7)
    >>> fp.merge(model)
    >>> model.weight[0, 0].item(), model.weight.requires_grad
    (7.0, True)
    """
    if isinstance(model, FlatModule):
        model.merge()
        return
    check_ordinary_module(model)
    end_splits(model)
