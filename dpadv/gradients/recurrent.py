"""RNN, GRU and LSTM, which vmap cannot run, written out through the linear tap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.gradients.mode import ExampleMode, rule
from dpadv.gradients.taps import tapped_linear
from dpadv.internals import is_batched, outside_vmap

State = tuple[Tensor, ...]  # (h,), or (h, c)
Cell = Callable[[Tensor, Tensor, State], State]  # from the projected input, the projected h, and the state


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = torch.addcmul(forget.sigmoid() * state[1], admit.sigmoid(), candidate.tanh())
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = torch.addcmul(x_new, (x_reset + h_reset).sigmoid(), h_new).tanh()
    return (torch.addcmul(candidate, (x_keep + h_keep).sigmoid(), state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


_LAYERS: dict[Any, Cell] = {torch.lstm: _lstm, torch.gru: _gru, torch.rnn_tanh: _tanh, torch.rnn_relu: _relu}
_CELLS: dict[Any, Cell] = {
    torch.lstm_cell: _lstm,
    torch.gru_cell: _gru,
    torch.rnn_tanh_cell: _tanh,
    torch.rnn_relu_cell: _relu,
}


def _refuse_batched(weights: Sequence[Tensor | None]) -> None:
    if any(weight is not None and is_batched(weight) for weight in weights):
        raise NotImplementedError("a recurrent layer's weights differ between examples")


@rule(*_CELLS)
def _single_step(mode: ExampleMode, func: Any, input: Tensor, hx: Any, *weights: Any) -> Any:
    _refuse_batched(weights)
    w_input, w_hidden = weights[:2]
    b_input, b_hidden = (*weights[2:], None, None)[:2]
    x, state = mode.rows(input), tuple(map(mode.rows, [hx] if isinstance(hx, Tensor) else hx))
    with outside_vmap():
        projected = tapped_linear(mode, x, w_input, b_input), tapped_linear(mode, state[0], w_hidden, b_hidden)
        state = _CELLS[func](*projected, state)
    return mode.batched(state[0]) if isinstance(hx, Tensor) else tuple(map(mode.batched, state))


@rule(*_LAYERS)
def _stack(mode: ExampleMode, func: Any, input: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    if not isinstance(options[0], bool):
        raise NotImplementedError("it passes a PackedSequence to a recurrent layer")
    _refuse_batched(weights)
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions = 1 + bidirectional
    per_run = len(weights) // (layers * directions)
    x = mode.rows(input)  # [B, N, T, D] or [B, T, N, D]
    starts = [mode.rows(part) for part in ([hx] if isinstance(hx, Tensor) else hx)]  # [B, runs, N, H]
    time = 2 if batch_first else 1
    with outside_vmap():
        finals = []
        for layer in range(layers):
            x = F.dropout(x, dropout, training and layer > 0)
            outputs = []
            for run in range(layer * directions, (layer + 1) * directions):
                own = list(weights[run * per_run : (run + 1) * per_run])
                own[2:2] = [] if has_biases else [None, None]
                state = tuple(start[:, run] for start in starts)
                hidden, state = _scan(mode, _LAYERS[func], x, state, own, time, backwards=run % directions == 1)
                outputs.append(hidden)
                finals.append(state)
            x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        results = [x, *(torch.stack(parts, 1) for parts in zip(*finals, strict=True))]
    return tuple(map(mode.batched, results))


def _scan(
    mode: ExampleMode, cell: Cell, x: Tensor, state: State, weights: list[Any], time: int, backwards: bool
) -> tuple[Tensor, State]:
    w_input, w_hidden, b_input, b_hidden, *projection = weights
    order = slice(None, None, -1 if backwards else 1)
    hidden = []
    for from_input in tapped_linear(mode, x, w_input, b_input).unbind(time)[order]:
        state = cell(from_input, tapped_linear(mode, state[0], w_hidden, b_hidden), state)
        if projection:
            state = tapped_linear(mode, state[0], projection[0], None), state[1]
        hidden.append(state[0])
    return torch.stack(hidden[order], time), state
