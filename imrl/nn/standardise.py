"""Bringing numbers in raw units to a size that a network can read.

A *code* is a number's highest or lowest value, when that lies far from all the others, as 9999
does for a failed reading. It is left out of the moments, or it would flatten the real readings.
Being one value, it loses nothing by coming out near the limit.
"""

import math

import torch
from torch import Tensor, nn

from imrl.errors import ImrlError
from imrl.nn.network import leading

LARGEST = 10  # deviations from the mean, which a standardised number nears
CODE = 20  # deviations from the mean, at least
PIXEL_CODE = 256  # the same in a picture, where a few bright pixels can lie far out and be real
MANY = 16  # numbers, among which a common value is likelier a background than a code
USUAL = 0.9  # of a sample, for one value to be a reading and the only other a code
OUTLIER = 100  # deviations, at most, so that a few faulty readings move the moments little
ENDLESS = 1e12  # deviations, which stand for any more, since infinity's softsign is NaN
MOMENTUM, FADING = 1 / 200, 0.999  # of the moments at first, and its factor at each call
FEWEST = 8  # rows that move them


class Standardise(nn.Module):
    """Maps `[*B, *shape]` to flat numbers in deviations from their mean, softly limited to ten.

    In training mode, each call with gradients on moves the moments a little towards those of its
    input, since a trained policy meets other numbers than a random one. The deviation can fall to
    a tenth of its first value. The moves die away, so that they do not outlast the learning.

    Args:
        mean, deviation: first estimates, in the input's shape. A deviation of 0 is unknown: it is
            taken from that number's first move, or is 1 if that is larger.
    """

    mean: Tensor
    deviation: Tensor
    narrowest: Tensor
    momentum: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        if not (deviation >= 0).all():
            raise ImrlError("a deviation cannot be below 0. Give 0 for one that is not known.")
        self.shape, deviation = tuple(mean.shape), deviation.flatten().float()
        self.register_buffer("mean", mean.flatten().double().clone())  # an offset may be large
        self.register_buffer("deviation", deviation.where(deviation > 0, 1))
        self.register_buffer("narrowest", deviation / LARGEST)
        self.register_buffer("momentum", torch.tensor(MOMENTUM))

    def forward(self, inputs: Tensor) -> Tensor:
        batch = leading(inputs, self.shape)
        flat = inputs.reshape(*batch, len(self.mean)).to(self.mean.dtype)
        z = (flat - self.mean).to(self.deviation.dtype) / self.deviation.clone()
        if self.training and torch.is_grad_enabled() and math.prod(batch) >= FEWEST:
            self._follow(z.detach().flatten(0, -2))  # which changes the deviation in place
        return nn.functional.softsign(z.clamp(-ENDLESS, ENDLESS) / LARGEST) * LARGEST

    def _follow(self, z: Tensor) -> None:
        code = ((z == z.amax(0)) | (z == z.amin(0))) & (z.abs() > CODE)
        z = z.clamp(-OUTLIER, OUTLIER).where(~code, 0)
        self.mean.add_(self.momentum * self.deviation * z.mean(0))
        width = (z.square() + code).mean(0).sqrt()
        followed = self.deviation.lerp(self.deviation * width, self.momentum)
        reach, unknown = z.abs().amax(0), self.narrowest == 0
        first = unknown & _moved(self.mean, reach)
        guessed = reach.clamp(max=1).where(first, 1)
        self.deviation.copy_(guessed.where(unknown, followed.maximum(self.narrowest)))
        self.narrowest.copy_((guessed / LARGEST).where(first, self.narrowest))
        self.momentum.mul_(FADING)


def moments(sample: Tensor, *, pixels: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the deviation along the first dimension, less any code.

    A number that never moved has a deviation of 0.
    """
    sample, fence = sample.double(), PIXEL_CODE if pixels else CODE
    background = (sample == 0) | (pixels or sample[0].numel() >= MANY)
    deviation, mean = torch.std_mean(sample, 0)
    deviation = deviation.where(_moved(mean, deviation), 0)
    top, bottom = sample == sample.amax(0), sample == sample.amin(0)
    for code in (top, bottom, top | bottom):
        rest, share = sample.where(~code, torch.nan), (~code).double().mean(0)
        middle = rest.nanmean(0)
        width = (rest - middle).square().nanmean(0).sqrt()
        moved = _moved(middle, width)
        # A common background must lie farther out, or sparse numbers would mostly sit at the limit.
        distance = (sample - middle).abs() * share.square().where(background, 1)
        far = distance > fence * width.where(moved, 1)
        found = (far | ~code).all(0) & (moved | (share > USUAL))
        mean, deviation = middle.where(found, mean), (width * moved).where(found, deviation)
    return mean, deviation


def _moved(mean: Tensor, deviation: Tensor) -> Tensor:
    return deviation > 1e-13 * mean.abs()
