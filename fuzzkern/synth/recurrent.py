"""A shape rule for torch's recurrent operators, which run step by step on meta tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_GATES = {torch.lstm: 4, torch.gru: 3, torch.rnn_tanh: 1, torch.rnn_relu: 1}
_ARGUMENTS = 9


class WholeSequences(TorchFunctionMode):
    """Gives blank results for what `nn.LSTM`, `nn.GRU` and `nn.RNN` call, once those have checked
    the shapes. A packed sequence runs as usual."""

    def __init__(self, on_call: Callable[[int], None]) -> None:
        """`on_call` gets the number of cells: steps, times layers and directions."""
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _GATES or len(args) != _ARGUMENTS or type(args[3]) is not bool:
            return func(*args, **(kwargs or {}))
        x, hidden, *_, is_bidirectional, is_batch_first = args
        states = hidden if isinstance(hidden, list | tuple) else [hidden]
        steps, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
        if not steps:
            return func(*args)
        self._on_call(steps * len(states[0]))
        x.new_empty(steps, batch, _GATES[func] * states[-1].shape[-1])  # The largest intermediate.
        output = x.new_empty(steps, batch, (1 + is_bidirectional) * states[0].shape[-1])
        finals = (x.new_empty(state.shape) for state in states)
        return output.transpose(0, 1) if is_batch_first else output, *finals
