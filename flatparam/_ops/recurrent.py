"""RNNs in plain operations, with the arguments of ``torch.lstm``, ``torch.lstm_cell`` and their relatives.

cuDNN's RNNs have no double backward, and torch's own have no rules for ``vmap`` or forward mode.

Upstream: pytorch/pytorch#5261 and #134606.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.types import Args, TorchFunction

# The hidden state, followed in an LSTM by the cell state.
State = tuple[Tensor, ...]
# Takes the input's term of the gates, the hidden state's term and the state. Returns the next state.
Cell = Callable[[Tensor, Tensor, State], State]


class _Weights(NamedTuple):
    """The weights of one direction of one layer, with torch's names and in its order."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None  # the projection of an LSTM with proj_size


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    _, memory = state
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (hidden,) = state
    reset_x, update_x, new_x = from_input.chunk(3, -1)
    reset_h, update_h, new_h = from_hidden.chunk(3, -1)
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (update_x + update_h).sigmoid() * (hidden - candidate),)


def _tanh_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _run_cell(
    cell: Cell,
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _as_state(hx)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _run_sequence(cell: Cell, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Return the output and the final state. torch has two signatures, which the position of ``params`` tells apart.

    packed: (data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)
    padded: (input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)
    """
    is_packed = isinstance(args[2], list | tuple)
    if is_packed:
        batch_sizes, *options = args
        return _run_packed(cell, input, batch_sizes.tolist(), *options)
    *options, batch_first = args
    if batch_first:
        input = input.transpose(0, 1)
    steps, batch = input.shape[:2]
    output, *final_state = _run_packed(cell, input.flatten(0, 1), [batch] * steps, *options)
    output = torch.unflatten(output, 0, (steps, batch))
    if batch_first:
        output = output.transpose(0, 1)
    return output, *final_state


def _run_packed(
    cell: Cell,
    data: Tensor,
    batch_sizes: list[int],
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if bidirectional else 1
    per_direction = len(params) // (num_layers * directions)
    final_states = []
    for layer in range(num_layers):
        if layer > 0 and dropout:
            data = F.dropout(data, dropout, train)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = _name_weights(params[index * per_direction : (index + 1) * per_direction], has_biases)
            state = tuple(part[index] for part in _as_state(hx))
            output, state = _run_direction(cell, data, batch_sizes, state, weights, reverse=direction == 1)
            outputs.append(output)
            final_states.append(state)
        data = torch.cat(outputs, -1)
    return data, *(torch.stack(parts) for parts in zip(*final_states, strict=True))


def _name_weights(params: Sequence[Tensor], has_biases: bool) -> _Weights:
    w_ih, w_hh, *others = params
    b_ih, b_hh, *projection = others if has_biases else (None, None, *others)
    return _Weights(w_ih, w_hh, b_ih, b_hh, projection[0] if projection else None)


def _run_direction(
    cell: Cell, data: Tensor, batch_sizes: list[int], state: State, weights: _Weights, reverse: bool
) -> tuple[Tensor, State]:
    order = slice(None, None, -1 if reverse else 1)
    outputs = []
    for from_input in F.linear(data, weights.w_ih, weights.b_ih).split(batch_sizes)[order]:
        # Packed sequences are sorted by length, so the ones that have this step come first.
        active = from_input.shape[0]
        some_inactive = active < state[0].shape[0]
        old = tuple(part[:active] for part in state) if some_inactive else state
        new = cell(from_input, F.linear(old[0], weights.w_hh, weights.b_hh), old)
        if weights.w_hr is not None:
            hidden, memory = new
            new = (F.linear(hidden, weights.w_hr), memory)
        outputs.append(new[0])
        if some_inactive:
            new = tuple(torch.cat([updated, part[active:]]) for updated, part in zip(new, state, strict=True))
        state = new
    return torch.cat(outputs[order]), state


RNN_REPLACEMENTS: dict[TorchFunction, TorchFunction] = {
    torch.lstm: partial(_run_sequence, _lstm_cell),
    torch.gru: partial(_run_sequence, _gru_cell),
    torch.rnn_tanh: partial(_run_sequence, _tanh_cell),
    torch.rnn_relu: partial(_run_sequence, _relu_cell),
    torch.lstm_cell: partial(_run_cell, _lstm_cell),
    torch.gru_cell: partial(_run_cell, _gru_cell),
    torch.rnn_tanh_cell: partial(_run_cell, _tanh_cell),
    torch.rnn_relu_cell: partial(_run_cell, _relu_cell),
}


def has_dropout(func: TorchFunction, args: Args) -> bool:
    """Whether this is a call of an RNN that drops activations. ``_run_sequence`` has the two signatures."""
    if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        return False
    dropout, train = args[6:8] if isinstance(args[3], list | tuple) else args[5:7]
    return bool(dropout and train)
