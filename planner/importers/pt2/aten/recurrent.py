"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from functools import partial

from planner.importers.pt2.aten.table import add
from planner.importers.pt2.writer import Value, Writer, supported

_GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,)}
"""torch's gates, in the order that `recurrent` takes them."""


def _reordered(w: Writer, weight: Value, order: Sequence[int]) -> Value:
    gates = w.several("split_with_num", weight, num=len(order), axis=0)
    return w.concat([gates[i] for i in order], 0)


def _layers(
    cell: str,
    w: Writer,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    supported(len(params) == num_layers * directions * each)  # more would be an LSTM's projections
    initial, last = [hx] if isinstance(hx, Value) else hx, []
    x = w.swap(x, 0, 1) if batch_first else x
    for first in range(0, num_layers * directions, directions):
        own = [_reordered(w, p, _GATE_ORDER[cell]) for p in params[first * each : (first + directions) * each]]
        fed, held, *biases = (w("stack", *own[i::each]) for i in range(each))
        bias = w.concat(biases, 1) if biases else w.full((directions, 2 * fed.shape[1]), 0, x.dtype)
        if first and train and dropout:
            x = w("dropout", x, p=dropout, mode="upscale_in_train")
        states = [w.slice(state, 0, first, first + directions) for state in initial]
        steps, *states = w.several("recurrent", x, fed, held, bias, *states, cell=cell)
        x = w.reshape(w.swap(steps, 1, 2), (*x.shape[:2], directions * held.shape[2]))
        last.append(states)
    return [w.swap(x, 0, 1) if batch_first else x, *(w.concat(parts, 0) for parts in zip(*last, strict=True))]


add({"lstm": partial(_layers, "lstm"), "gru": partial(_layers, "gru"), "rnn_tanh": partial(_layers, "tanh")})
