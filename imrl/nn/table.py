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

    Args:
        mean, deviation: of the input's numbers, in its shape. A number far from its mean is
            softly limited to ten deviations.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor, hidden: int = DEFAULTS.hidden) -> None:
        super().__init__(mean.shape, mean.numel() + 1, hidden, (mean.numel() + 1) ** -0.5)
        self.register_buffer("mean", mean.flatten().float())
        self.register_buffer("deviation", deviation.flatten().float())

    def bags(self, inputs: Tensor) -> fused.Bags:
        if inputs.requires_grad:
            raise ImrlError("a VectorEncoder must come first: it passes no gradient back.")
        mean = array(self.mean)
        flat = array(inputs).reshape(-1, len(mean)).astype(np.float32, copy=False)
        starts, numbers = _standardise(flat, mean, array(self.deviation))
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
def _standardise(inputs: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> tuple[Any, Any]:
    """The starts of empty bags, and the numbers with a last 1 for the bias."""
    numbers = np.ones((len(inputs), len(mean) + 1), np.float32)
    for i in range(len(inputs)):
        for j in range(len(mean)):
            z = (inputs[i, j] - mean[j]) / deviation[j]
            numbers[i, j] = z / (np.float32(1) + abs(z) * np.float32(1 / LARGEST))
    return np.zeros(len(inputs) + 1, np.int32), numbers
