"""Random linear and convolution layers, with inputs that fit."""

import torch
from hypothesis import strategies as st
from torch import nn

from tests.helpers import randn


@st.composite
def layers(draw):
    def per_dim(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    dims, bias = draw(st.integers(0, 3)), draw(st.booleans())
    if dims == 0:
        batch = draw(st.lists(st.integers(1, 3), max_size=3))
        return nn.Linear(3, 4, bias).double(), randn(*batch, 3).requires_grad_()
    groups = draw(st.integers(1, 3))
    channels = [groups * draw(st.integers(2, 3)), groups * draw(st.integers(2, 3))]
    options = {"stride": per_dim(1, 2), "padding": per_dim(0, 1), "dilation": per_dim(1, 2), "groups": groups}
    if draw(st.booleans()):
        options["output_padding"] = tuple(draw(st.integers(0, stride - 1)) for stride in options["stride"])
        kind = f"ConvTranspose{dims}d"
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        options |= draw(st.sampled_from([{}, {"padding": "valid"}, {"padding": "same", "stride": 1}]))
        kind = f"Conv{dims}d"
    layer = getattr(nn, kind)(*channels, per_dim(1, 3), bias=bias, dtype=torch.float64, **options)
    batch = draw(st.sampled_from([[], [2]]))
    return layer, randn(*batch, channels[0], *per_dim(5, 6)).requires_grad_()
