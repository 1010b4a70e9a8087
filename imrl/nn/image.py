"""A first layer for pictures."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from imrl.config import DEFAULTS

SMALLEST = 8  # pixels a side; an array that is smaller is read as a vector


def is_image(shape: Sequence[int]) -> bool:
    """Whether `shape` is a picture's: height and width, with channels first, last or not at all."""
    sides = shape if len(shape) == 2 else shape[:2] if _channels_last(shape) else shape[1:]
    return len(shape) in (2, 3) and min(sides) >= SMALLEST


def _channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] < shape[0]


class ImageEncoder(nn.Module):
    """Maps `[*B, *shape]` to `[*B, hidden]`. Convolutions halve the picture until it is small.

    Args:
        shape: `[H, W]`, `[H, W, C]` or `[C, H, W]`. The shorter end is taken for the channels.
        mean, deviation: of a pixel's numbers, which are standardised.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, shape: Sequence[int], mean: Tensor, deviation: Tensor, hidden: int = DEFAULTS.hidden
    ) -> None:
        super().__init__()
        self.shape, self.hidden = tuple(shape), hidden
        self.register_buffer("mean", mean.float())
        self.register_buffer("deviation", deviation.float())
        channels, *sides = (1, *shape)[-3:] if not _channels_last(shape) else (shape[2], *shape[:2])
        self.layers = nn.Sequential()
        while min(sides) >= SMALLEST:
            wider = 32 if len(self.layers) else 16
            self.layers.extend([nn.Conv2d(channels, wider, 4, stride=2, padding=1), nn.ReLU()])
            channels, sides = wider, [side // 2 for side in sides]
        self.layers.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), hidden)])
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, image: Tensor) -> Tensor:
        pixels = (image.reshape(-1, *(1, *self.shape)[-3:]) - self.mean) / self.deviation
        hidden = self.layers(pixels.movedim(-1, 1) if _channels_last(self.shape) else pixels)
        return hidden.view(*image.shape[: -len(self.shape)], self.hidden)
