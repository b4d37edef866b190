"""RNNs in plain operations.

cuDNN's have no double backward, and torch's own have no rules for ``vmap`` or forward mode.

Upstream: pytorch/pytorch#5261 and #134606.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HiddenState = tuple[Tensor, ...]
# (the input's share of the gates, the hidden state's share, the state) -> the next state
Cell = Callable[[Tensor, Tensor, HiddenState], HiddenState]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    write, keep, candidate, read = (from_input + from_hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (keep_x + keep_h).sigmoid() * (state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    return ((from_input + from_hidden).relu(),)


def _as_state(hx: Tensor | Sequence[Tensor]) -> HiddenState:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = _as_state(hx)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _sequence(cell: Cell, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """torch's two signatures: a packed sequence with its batch sizes, or a dense one."""
    if isinstance(args[2], list | tuple):
        return _layers(cell, input, args[0].tolist(), *args[1:])
    *options, batch_first = args
    input = input.transpose(0, 1) if batch_first else input
    steps, batch = input.shape[:2]
    output, *final = _layers(cell, input.flatten(0, 1), [batch] * steps, *options)
    output = torch.unflatten(output, 0, (steps, batch))
    return output.transpose(0, 1) if batch_first else output, *final


def _layers(
    cell: Cell,
    data: Tensor,
    batch_sizes: list[int],
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if bidirectional else 1
    per_pass = len(params) // (num_layers * directions)
    finals = []
    for layer in range(num_layers):
        if layer and dropout:
            data = F.dropout(data, dropout, train)
        outputs = []
        for direction in range(directions):
            i = layer * directions + direction
            weights: list[Any] = list(params[i * per_pass : (i + 1) * per_pass])
            if not has_biases:
                weights[2:2] = [None, None]
            initial = tuple(part[i] for part in _as_state(hx))
            output, final = _pass(cell, data, batch_sizes, initial, weights, reverse=direction == 1)
            outputs.append(output)
            finals.append(final)
        data = torch.cat(outputs, -1)
    return data, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _pass(
    cell: Cell, data: Tensor, batch_sizes: list[int], state: HiddenState, weights: list[Any], reverse: bool
) -> tuple[Tensor, HiddenState]:
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    order = slice(None, None, -1 if reverse else 1)
    outputs = []
    for from_input in F.linear(data, w_ih, b_ih).split(batch_sizes)[order]:
        # Packed sequences are sorted by length, so the ones that have this step come first.
        active = from_input.shape[0]
        ragged = active < state[0].shape[0]
        current = tuple(part[:active] for part in state) if ragged else state
        new = cell(from_input, F.linear(current[0], w_hh, b_hh), current)
        if projection:
            new = (F.linear(new[0], projection[0]), new[1])
        outputs.append(new[0])
        state = tuple(torch.cat([a, b[active:]]) for a, b in zip(new, state, strict=True)) if ragged else new
    return torch.cat(outputs[order]), state


PLAIN: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(_sequence, _lstm),
    torch.gru: partial(_sequence, _gru),
    torch.rnn_tanh: partial(_sequence, _tanh),
    torch.rnn_relu: partial(_sequence, _relu),
    torch.lstm_cell: partial(_one_step, _lstm),
    torch.gru_cell: partial(_one_step, _gru),
    torch.rnn_tanh_cell: partial(_one_step, _tanh),
    torch.rnn_relu_cell: partial(_one_step, _relu),
}
