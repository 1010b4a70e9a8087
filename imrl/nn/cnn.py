"""The paper's convolutional encoder."""

from collections.abc import Sequence

import torch
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from torch import Tensor, nn

from imrl.config import DEFAULTS

_TYPES, _COLOURS = len(OBJECT_TO_IDX), len(COLOR_TO_IDX)
_STATES = 1 + _COLOURS  # a door's state, the learner's heading, or the key in a box


class ConvEncoder(nn.Module):
    """A CNN over a MiniGrid array, `[*B, *shape]` to `[*B, hidden]`. Its input is one-hot."""

    offsets: Tensor

    def __init__(self, shape: Sequence[int], hidden: int = DEFAULTS.hidden) -> None:
        super().__init__()
        width, height = ((side + 1) // 2 for side in shape[:2])
        self.register_buffer("offsets", torch.tensor([0, _TYPES, _TYPES + _COLOURS]))
        self.layers = nn.Sequential(
            nn.Conv2d(
                _TYPES + _COLOURS + _STATES, 16, 2, stride=2, padding=(shape[0] % 2, shape[1] % 2)
            ),
            nn.ReLU(),
            nn.Conv2d(16, 32, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * (width - 1) * (height - 1), hidden),
        )

    def forward(self, grid: Tensor) -> Tensor:
        channels = grid.reshape(-1, *grid.shape[-3:]) + self.offsets
        image = torch.zeros(*channels.shape[:-1], _TYPES + _COLOURS + _STATES, device=grid.device)
        hidden = self.layers(image.scatter_(-1, channels, 1.0).permute(0, 3, 1, 2))
        return hidden.view(*grid.shape[:-3], hidden.shape[-1])
