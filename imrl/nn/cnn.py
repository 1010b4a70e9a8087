"""The paper's convolutional encoder."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from numba import njit
from torch import Tensor, nn

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn.grid import kind_at, kinds_of, scanned
from imrl.nn.table import sum_rows


class ConvEncoder(nn.Module):
    """A CNN on the unrotated `"state"`, from `[*B, *shape]` to `[*B, hidden]`.

    Its input has one channel for each of `objects`, and one for each heading of the learner. Two
    2x2 convolutions with a stride of 2, of 16 and 32 channels, lead to a linear layer.
    """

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
        self.kind_of, self.layout = kinds_of(kinds), repr((self.shape, kinds, "patches"))
        # Patches that do not overlap make a convolution a plain product, once each patch's cells
        # lie together. On grids this small, that is several times faster than `Conv2d`.
        x, y = np.indices((4 * self.blocks[0], 4 * self.blocks[1]))
        cells = np.where((x < shape[0]) & (y < shape[1]), x * shape[1] + y, -1)
        cells = cells.reshape(self.blocks[0], 2, 2, self.blocks[1], 2, 2)
        self.patches = cells.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 4)
        self.first, self.second = nn.Linear(4 * len(kinds), 16), nn.Linear(4 * 16, 32)
        self.last = nn.Linear(32 * math.prod(self.blocks), hidden)
        for layer in (self.first, self.second, self.last):
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def forward(self, grid: Tensor) -> Tensor:
        if grid.shape[-3:] != self.shape:
            raise ImrlError(f"this ConvEncoder reads {list(self.shape)}, not {list(grid.shape)}.")
        first = self.first
        bags = scanned(
            grid, self.layout, _patch_bags, self.patches, self.kind_of, first.in_features
        )
        # The input is one-hot, so the first convolution sums a few rows of its weights.
        hidden = sum_rows(torch.cat([first.weight.T, first.bias[None]]), bags)
        for layer in (self.second, self.last):
            hidden = layer(hidden.relu().view(-1, layer.in_features))
        return hidden.view(*grid.shape[:-3], self.hidden)


@njit(cache=True)
def _patch_bags(
    grids: np.ndarray, patches: np.ndarray, kind_of: np.ndarray, inputs: int
) -> tuple[Any, Any]:
    """For each patch: the bias, which is row `inputs`, and a row for each cell with an object."""
    rows = np.empty(len(grids) * len(patches) * 5 + 1, np.int32)
    starts, end = np.zeros(len(grids) * len(patches) + 1, np.int32), 0
    for i in range(len(grids)):
        for patch in range(len(patches)):
            rows[end] = inputs
            end += 1
            for corner in range(4):
                if patches[patch, corner] >= 0:
                    kind = kind_at(grids, i, patches[patch, corner], kind_of)
                    rows[np.uintp(end)] = corner * (inputs // 4) + kind - 1
                    end += kind > 0
            starts[i * len(patches) + patch + 1] = end
    return rows[:end], starts
