"""The explorer's message."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from imrl.keys import KEYS, Keys, read, shaped
from imrl.modules.base import MosaicModule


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

    def _message(self, state: Tensor) -> Tensor:
        return self.net(state).tanh()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.keys
        message = self._message(read(tensordict, keys.state))
        shape = (*keys.learners(tensordict), message.shape[-1])
        return tensordict.set(keys.message, shaped(message, shape, keys.message))

    def replay(self, tensordict: TensorDictBase) -> None:
        """Recompute the message only in the frames where it was bought."""
        keys = self.keys
        state, inquiry = read(tensordict, keys.state), read(tensordict, keys.inquiry)
        bought = torch.nonzero(inquiry.flatten(tensordict.ndim).any(-1), as_tuple=True)
        if len(bought[0]) == tensordict.numel():
            tensordict.set(keys.message, self._message(state))
        elif len(bought[0]):
            collected = read(tensordict, keys.message)
            tensordict.set(keys.message, collected.index_put(bought, self._message(state[bought])))
