"""The explorer's message."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from imrl.config import DEFAULTS
from imrl.keys import KEYS, Keys, read, shaped
from imrl.modules.base import MosaicModule


class ExplorerMessage(MosaicModule):
    """The explorer's message: `"state"` to `"message"` `[*B, k]`, in [-1, 1].

    Args:
        net: maps the state to `[*B, k]`, or `[*B, N, k]` for a group.
        norm: layer-normalise before the tanh, so that it cannot saturate. Messages of one or two
            numbers are left as they are: normalising would leave them one bit at most.
    """

    def __init__(
        self, net: nn.Module, *, norm: bool = DEFAULTS.message_norm, keys: Keys = KEYS
    ) -> None:
        super().__init__()
        self.net, self.norm, self.keys = net, norm, keys
        self.in_keys = [keys.state]
        self.out_keys = [keys.message]

    def _message(self, state: Tensor) -> Tensor:
        message = self.net(state)
        if self.norm and message.shape[-1] > 2:
            message = layer_norm(message, message.shape[-1:])
        return message.tanh()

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
