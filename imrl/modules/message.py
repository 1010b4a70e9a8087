"""The explorer's message."""

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor, nn

from imrl.keys import KEYS, Keys, read, shaped
from imrl.modules.base import MosaicModule
from imrl.nn.arrays import array, tensor_like

FEW = 0.3  # of the frames; above this share, picking out the bought ones costs more than it saves


class ExplorerMessage(MosaicModule):
    """The explorer's message: `"state"` to `"message"` `[*B, k]`, in [-1, 1].

    Args:
        net: maps the state to `[*B, k]`, or `[*B, N, k]` for a group. A tanh follows.
    """

    def __init__(self, net: nn.Module, *, keys: Keys = KEYS) -> None:
        super().__init__()
        self.net, self.keys = net, keys
        self.in_keys = [keys.state]
        self.out_keys = [keys.message]

    def of(self, state: Tensor) -> Tensor:
        """The message in `state`."""
        return self.net(state).tanh()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.keys
        message = self.of(read(tensordict, keys.state))
        shape = (*keys.learners(tensordict), message.shape[-1])
        return tensordict.set(keys.message, shaped(message, shape, keys.message))

    def replay(self, tensordict: TensorDictBase) -> None:
        """Where few messages were bought, recompute only those."""
        keys, frames, last = self.keys, tensordict.numel(), tensordict.ndim - 1
        state, inquiry = read(tensordict, keys.state), read(tensordict, keys.inquiry)
        bought = np.flatnonzero(array(inquiry).reshape(frames, -1).any(1))
        if len(bought) > FEW * frames:
            tensordict.set(keys.message, self.of(state))
        elif len(bought):
            collected, index = read(tensordict, keys.message), tensor_like(bought, inquiry)
            few = self.of(_frames(state, last)[index])
            message = _frames(collected, last).index_copy(0, index, few)
            tensordict.set(keys.message, message.view_as(collected) if last else message)


def _frames(entry: Tensor, last: int) -> Tensor:
    return entry.flatten(0, last) if last else entry
