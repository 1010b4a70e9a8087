"""The paper's convolutional encoder."""

import math
from collections.abc import Sequence

import torch
from minigrid.core.constants import OBJECT_TO_IDX
from torch import Tensor, nn
from torch.nn.functional import pad

from imrl.config import DEFAULTS
from imrl.errors import ImrlError


class ConvEncoder(nn.Module):
    """A CNN on the unrotated `"state"`, from `[*B, *shape]` to `[*B, hidden]`.

    Its input has one channel for each of `objects`, and one for each heading of the learner. Two
    2x2 convolutions with a stride of 2, of 16 and 32 channels, lead to a linear layer.
    """

    channels: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        objects: Sequence[tuple[int, int, int]],
        hidden: int = DEFAULTS.hidden,
    ) -> None:
        super().__init__()
        self.shape, self.hidden = tuple(shape), hidden
        self.blocks = math.ceil(shape[0] / 4), math.ceil(shape[1] / 4)
        kinds = [*objects, *((OBJECT_TO_IDX["agent"], 0, heading) for heading in range(4))]
        channels = torch.zeros(16, 8, 8, len(kinds))
        for channel, triple in enumerate(kinds):
            channels[(*triple, channel)] = 1
        self.register_buffer("channels", channels.flatten(0, 2), persistent=False)
        self.first, self.second = nn.Linear(4 * len(kinds), 16), nn.Linear(4 * 16, 32)
        self.last = nn.Linear(32 * math.prod(self.blocks), hidden)
        for layer in (self.first, self.second, self.last):
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def forward(self, grid: Tensor) -> Tensor:
        if grid.shape[-3:] != self.shape:
            raise ImrlError(f"this ConvEncoder reads {list(self.shape)}, not {list(grid.shape)}.")
        kind, colour, state = grid.reshape(-1, *self.shape).unbind(-1)
        cells = (kind.int() << 6) + (colour << 3 | state)
        cells = pad(cells, (0, -self.shape[1] % 4, 0, -self.shape[0] % 4))
        # Patches that do not overlap make a convolution a plain product, once each patch's cells
        # lie together. On grids this small, that is several times faster than `Conv2d`.
        cells = cells.view(-1, self.blocks[0], 2, 2, self.blocks[1], 2, 2).permute(
            0, 1, 4, 2, 5, 3, 6
        )
        hidden = self.channels.index_select(0, cells.flatten())
        for layer in (self.first, self.second):
            hidden = layer(hidden.view(-1, layer.in_features)).relu_()
        hidden = self.last(hidden.view(-1, self.last.in_features))
        return hidden.view(*grid.shape[:-3], self.hidden)
