"""First layers that sum rows of one table. A `Network` on any of them runs as one compiled call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn import fused
from imrl.nn.arrays import array

LARGEST = 10  # deviations from the mean, which a standardised number nears and never reaches
MOMENTUM, FADING = 1 / 200, 0.999  # of the moments at first, and its factor at each call
FEWEST = 8  # rows that move them
_NO_ROWS = np.empty(0, np.int32)


class TableEncoder(nn.Module):
    """Maps `[*B, *shape]` to `[*B, hidden]`, by the rows of `weight` that `bags` chooses."""

    def __init__(self, shape: Sequence[int], rows: int, hidden: int, deviation: float) -> None:
        super().__init__()
        self.shape, self.hidden = tuple(shape), hidden
        self.weight = nn.Parameter(torch.randn(rows, hidden) * deviation)

    def bags(self, inputs: Tensor) -> fused.Bags:
        """The rows that each input sums, and the numbers by which it weights the first rows."""
        raise NotImplementedError

    def batch(self, inputs: Tensor) -> tuple[int, ...]:
        """The leading shape of `inputs`."""
        shape = tuple(inputs.shape)
        at = len(shape) - len(self.shape)
        if shape[at:] != self.shape:
            raise ImrlError(
                f"this {type(self).__name__} reads the shape {list(self.shape)}, not {list(shape)}."
            )
        return shape[:at]

    def forward(self, inputs: Tensor) -> Tensor:
        batch = self.batch(inputs)
        return sum_rows(self.weight, self.bags(inputs)).view(*batch, self.hidden)


def sum_rows(table: Tensor, bags: fused.Bags) -> Tensor:
    """One row for each bag."""
    if fused.suits(table):
        return fused.embed(table, bags)
    rows, starts, numbers = (torch.from_numpy(each).to(table.device) for each in bags)
    summed = embedding_bag(rows, table, starts, mode="sum", include_last_offset=True)
    return summed + numbers.to(table.dtype) @ table[: numbers.shape[1]]


class VectorEncoder(TableEncoder):
    """A linear layer on standardised numbers. It passes no gradient back to them.

    A number far from its mean is softly limited to ten deviations. Each call with gradients on
    moves the mean and the deviation a little towards those of its input, since a trained policy
    meets other numbers than a random one. The deviation can fall to a tenth of its first value.
    These moves die away over a few thousand calls, so that they do not outlast the learning.

    Args:
        mean, deviation: first estimates for the input's numbers, in its shape.
    """

    moments: Tensor
    momentum: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor, hidden: int = DEFAULTS.hidden) -> None:
        super().__init__(mean.shape, mean.numel() + 1, hidden, (mean.numel() + 1) ** -0.5)
        moments = torch.stack([mean, deviation, deviation / LARGEST])
        self.register_buffer("moments", moments.reshape(3, -1).float())
        self.register_buffer("momentum", torch.tensor(MOMENTUM))

    def bags(self, inputs: Tensor) -> fused.Bags:
        if inputs.requires_grad:
            raise ImrlError("a VectorEncoder must come first: it passes no gradient back.")
        moments = array(self.moments)
        flat = array(inputs).reshape(-1, moments.shape[1]).astype(np.float32, copy=False)
        starts, numbers = _standardise(flat, moments)
        learning = torch.is_grad_enabled() and self.weight.requires_grad and len(flat) >= FEWEST
        if learning and (momentum := self.momentum.item()) > MOMENTUM / 100:
            self.moments.copy_(torch.from_numpy(_follow(flat, moments, momentum)))
            self.momentum.fill_(momentum * FADING)
        return _NO_ROWS, starts, numbers


class CategoryEncoder(TableEncoder):
    """One embedding for each value of each integer, summed.

    Args:
        counts: how many values each integer can take, from 0, in the input's shape.
    """

    def __init__(self, counts: Tensor, hidden: int = DEFAULTS.hidden) -> None:
        super().__init__(counts.shape, int(counts.sum()), hidden, counts.numel() ** -0.5)
        self.counts = array(counts).reshape(-1)
        self.firsts = np.cumsum(self.counts) - self.counts

    def bags(self, inputs: Tensor) -> fused.Bags:
        values = array(inputs).reshape(-1, len(self.counts))
        if ((values < 0) | (values >= self.counts)).any():
            raise ImrlError(f"a category is outside its space, of {self.counts.tolist()} values.")
        starts = np.arange(0, values.size + 1, len(self.counts), dtype=np.int32)
        rows = (values + self.firsts).astype(np.int32).reshape(-1)
        return rows, starts, np.empty((len(values), 0), np.float32)


@njit(cache=True, error_model="numpy")
def _standardise(inputs: np.ndarray, moments: np.ndarray) -> tuple[Any, Any]:
    """The starts of empty bags, and the numbers with a last 1 for the bias."""
    mean, deviation = moments[0], moments[1]
    numbers = np.ones((len(inputs), len(mean) + 1), np.float32)
    for i in range(len(inputs)):
        for j in range(len(mean)):
            z = (inputs[i, j] - mean[j]) / deviation[j]
            numbers[i, j] = z / (np.float32(1) + abs(z) * np.float32(1 / LARGEST))
    return np.zeros(len(inputs) + 1, np.int32), numbers


@njit(cache=True)
def _follow(inputs: np.ndarray, moments: np.ndarray, momentum: float) -> np.ndarray:
    """The moments after one step of their moving averages."""
    sums, moved = np.zeros((2, inputs.shape[1])), moments.copy()
    for i in range(len(inputs)):
        for j in range(inputs.shape[1]):
            sums[0, j] += inputs[i, j] - moments[0, j]
            sums[1, j] += (inputs[i, j] - moments[0, j]) ** 2
    moved[0] += momentum * sums[0] / len(inputs)
    moved[1] += momentum * (np.sqrt(sums[1] / len(inputs)) - moments[1])
    moved[1] = np.maximum(moved[1], moments[2])
    return moved
