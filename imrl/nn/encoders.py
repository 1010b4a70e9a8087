"""First layers for numbers, categories, pictures and dicts. An encoder gives `[*B, hidden]`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn.network import leading
from imrl.nn.standardise import LARGEST, PIXEL_CODE, Standardise, moments

UNLIKE = 10  # times less deviation than the whole picture has, in a part with a unit of its own
AT_ONCE = 512  # pictures, since a whole batch of them as floats would double the peak memory
SMALLEST = 8  # pixels a side; an array that is smaller is read as a vector


class VectorEncoder(nn.Sequential):
    """A linear layer on numbers that are standardised, as in `Standardise`."""

    def __init__(self, mean: Tensor, deviation: Tensor, hidden: int = DEFAULTS.hidden) -> None:
        super().__init__(Standardise(mean, deviation), nn.Linear(mean.numel(), hidden))
        self.hidden = hidden
        for weight in self.parameters():
            nn.init.normal_(weight, std=(mean.numel() + 1) ** -0.5)


class CategoryEncoder(nn.Module):
    """One embedding for each value of each integer, summed.

    Args:
        counts: how many values each integer can take, from 0, in the input's shape.
    """

    counts: Tensor
    firsts: Tensor

    def __init__(self, counts: Tensor, hidden: int = DEFAULTS.hidden) -> None:
        super().__init__()
        self.shape, self.hidden, counts = tuple(counts.shape), hidden, counts.flatten().clone()
        self.register_buffer("counts", counts, persistent=False)
        self.register_buffer("firsts", counts.cumsum(0) - counts, persistent=False)
        self.weight = nn.Parameter(torch.randn(int(counts.sum()), hidden) * len(counts) ** -0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        batch, values = leading(inputs, self.shape), inputs.reshape(-1, len(self.counts))
        # A value outside its space would read its neighbour's row. No table has a row -1.
        rows = torch.where((values >= 0) & (values < self.counts), values + self.firsts, -1)
        try:
            found = self.weight.index_select(0, rows.flatten())
        except IndexError:
            raise ImrlError(f"a category is outside its space, of {self.counts} values.") from None
        return found.view(*batch, len(self.counts), self.hidden).sum(-2)


class Waves(nn.Module):
    """The sine and the cosine of one number `[*B, 1]`, at `period` and its first three overtones.

    A network fits a curve in that number much sooner from these `size` features.
    """

    size = 8
    rates: Tensor
    phases: Tensor

    def __init__(self, period: float) -> None:
        super().__init__()
        order = torch.arange(self.size)
        self.register_buffer("rates", (order // 2 + 1) * math.tau / period, persistent=False)
        self.register_buffer("phases", order % 2 * math.pi / 2, persistent=False)

    def forward(self, number: Tensor) -> Tensor:
        return (number * self.rates + self.phases).sin()


def is_image(shape: Sequence[int]) -> bool:
    """Whether `shape` is a picture's: height and width, with channels first, last or not at all."""
    sides = shape if len(shape) == 2 else shape[:2] if _channels_last(shape) else shape[1:]
    return len(shape) in (2, 3) and min(sides) >= SMALLEST


def _channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] < shape[0]


def pixel_moments(pictures: Tensor) -> tuple[Tensor, Tensor]:
    """One mean and one deviation for a sample of pictures, unless their parts have unlike units.

    The channels of colour and depth have those, as do the columns of a window of readings. A bright
    spot in the dark makes both rows and columns unlike, and is left as it is.
    """
    found = moments(pictures.flatten(), pixels=True)
    unlike = []
    for at in range(1, pictures.ndim) if pictures.dtype is not torch.uint8 else ():
        mean, deviation = moments(pictures.movedim(at, -1).flatten(0, -2), pixels=True)
        if ((deviation > 0) & (UNLIKE * deviation < found[1])).any():
            shape = -1, *[1] * (pictures.ndim - 1 - at)
            unlike.append((mean.view(shape), deviation.view(shape)))
    mean, deviation = unlike[0] if len(unlike) == 1 else found
    return mean, deviation.where(deviation > 0, found[1].clamp(max=1) or 1)


class ImageEncoder(nn.Module):
    """Convolutions that halve a picture until it is small, then a linear layer.

    Args:
        shape: `[H, W]`, `[H, W, C]` or `[C, H, W]`. The shorter end is taken for the channels.
        mean, deviation: of the pixels, in any shape that broadcasts to theirs. A number that is
            over 256 deviations out is taken for a failed reading's code, and read as ten. With
            several deviations, any over ten is: a part that held only noise may show an object.
    """

    mean: Tensor
    deviation: Tensor
    farthest: Tensor

    def __init__(
        self, shape: Sequence[int], mean: Tensor, deviation: Tensor, hidden: int = DEFAULTS.hidden
    ) -> None:
        super().__init__()
        self.shape, self.hidden = tuple(shape), hidden
        self.register_buffer("mean", mean.float().expand(self.shape).clone())
        self.register_buffer("deviation", deviation.float().expand(self.shape).clone())
        self.register_buffer(
            "farthest", torch.tensor(LARGEST if deviation.numel() > 1 else PIXEL_CODE)
        )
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
        batch, pixels = leading(image, self.shape), image.reshape(-1, *(1, *self.shape)[-3:])
        hidden = torch.cat([self._encode(some) for some in pixels.split(AT_ONCE)])
        return hidden.view(*batch, self.hidden)

    def _encode(self, pixels: Tensor) -> Tensor:
        pixels = (pixels.to(self.mean.dtype) - self.mean) / self.deviation
        pixels = torch.where(pixels.abs() > self.farthest, LARGEST * pixels.sign(), pixels)
        return self.layers(pixels.movedim(-1, 1) if _channels_last(self.shape) else pixels)


class DictEncoder(nn.Module):
    """The sum of one encoder for each entry of its input."""

    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.names, self.encoders = list(encoders), nn.ModuleList(encoders.values())
        self.hidden = getattr(self.encoders[0], "hidden", DEFAULTS.hidden)

    def forward(self, inputs: Any) -> Tensor:
        first, *rest = (
            encoder(inputs[name]) for name, encoder in zip(self.names, self.encoders, strict=True)
        )
        return sum(rest, first)
