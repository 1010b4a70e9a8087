"""A cheap first layer for MiniGrid arrays: one embedding per (cell, object), summed.

It equals a linear layer on a one-hot grid, but touches only the cells that hold something.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from numba import njit
from torch import Tensor, nn

from imrl.config import DEFAULTS
from imrl.errors import ImrlError

EMPTY, AGENT = OBJECT_TO_IDX["empty"], OBJECT_TO_IDX["agent"]


class GridEncoder(nn.Module):
    """Maps a `uint8` MiniGrid array `[*B, *shape]` to `[*B, hidden]`.

    Args:
        shape: the array's shape, `[width, height, 3]`.
        objects: the (type, colour, state) triples to tell apart, such as `env.objects`.
            All others share one embedding per cell.
        hidden: the size of the output.
        centred: the array is a `"state"`, to be read centred on the learner and turned to its
            heading, so that "ahead" has the same weights everywhere.
    """

    def __init__(
        self,
        shape: Sequence[int],
        objects: Sequence[tuple[int, int, int]],
        hidden: int = DEFAULTS.hidden,
        *,
        centred: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.centred, self.kinds = tuple(shape), centred, len(objects) + 1
        self.kind_of = np.zeros((16, 8, 8), np.int32)
        for kind, triple in enumerate(objects, start=1):
            self.kind_of[triple] = kind
        side = max(shape[0] - 1, shape[1])
        if centred:
            rows = 8 * side + ((2 * side - 3) ** 2 + 1) * self.kinds
        else:
            rows = 1 + shape[0] * shape[1] * self.kinds
        self.weight = nn.Parameter(torch.randn(rows, hidden) * 0.1)

    def forward(self, grid: Tensor) -> Tensor:
        if grid.shape[-3:] != self.shape or grid.dtype != torch.uint8:
            raise ImrlError(
                f"this GridEncoder reads uint8 arrays of the shape {list(self.shape)}, "
                f"but got {grid.dtype} of the shape {list(grid.shape)}."
            )
        cells = np.ascontiguousarray(grid.numpy(force=True)).reshape(-1, *self.shape)
        find = _centred_rows if self.centred else _plain_rows
        rows, starts = find(cells, self.kind_of, self.kinds)
        hidden = sum_rows(self.weight, rows, starts)
        return hidden if grid.ndim == 4 else hidden.view(*grid.shape[:-3], hidden.shape[-1])


@njit(cache=True, inline="always")
def _kind(grid: np.ndarray, x: int, y: int, kind_of: np.ndarray) -> int:
    return kind_of[grid[x, y, 0] & 15, grid[x, y, 1] & 7, grid[x, y, 2] & 7]


@njit(cache=True)
def _plain_rows(grids: np.ndarray, kind_of: np.ndarray, kinds: int) -> tuple[np.ndarray, ...]:
    """Each grid's rows of the table, end to end, and where each grid's rows start."""
    count, width, height, _ = grids.shape
    rows = np.empty(count * (width * height + 2), np.int32)
    starts = np.zeros(count + 1, np.int32)
    end = 0
    for i in range(count):
        grid = grids[i]
        rows[end] = 0  # the bias
        end += 1
        for x in range(width):
            for y in range(height):
                rows[end] = 1 + (x * height + y) * kinds + _kind(grid, x, y, kind_of)
                # Which cells are unseen follows from the walls in sight, so they need no row.
                end += grid[x, y, 0] > EMPTY
        starts[i + 1] = end
    return rows[:end], starts


@njit(cache=True, inline="always")
def _find_learner(grid: np.ndarray) -> tuple[int, int, int]:
    for x in range(1, grid.shape[0] - 2):
        for y in range(1, grid.shape[1] - 1):
            if grid[x, y, 0] == AGENT:
                return x, y, grid[x, y, 2] & 3
    return 1, 1, 0  # collectors probe a policy with a blank state


@njit(cache=True)
def _centred_rows(grids: np.ndarray, kind_of: np.ndarray, kinds: int) -> tuple[np.ndarray, ...]:
    """As `_plain_rows`. The table holds the learner's pose, what it carries, then the cells."""
    count, width, height = len(grids), grids.shape[1] - 1, grids.shape[2]
    side = max(width, height)
    span = 2 * side - 3
    carried = 8 * side
    centre = carried + kinds + span * span // 2 * kinds
    rows = np.empty(count * (width * height + 4), np.int32)
    starts = np.zeros(count + 1, np.int32)
    end = 0
    for i in range(count):
        grid = grids[i]
        at_x, at_y, heading = _find_learner(grid)
        ahead_x, ahead_y = (1, 0, -1, 0)[heading], (0, 1, 0, -1)[heading]
        per_x, per_y = (ahead_x * span - ahead_y) * kinds, (ahead_y * span + ahead_x) * kinds
        rows[end], rows[end + 1] = heading * side + at_x, (4 + heading) * side + at_y
        end += 2
        for slot, row in ((0, carried), (1, centre)):
            if grid[width, slot, 0] > EMPTY:
                rows[end] = row + _kind(grid, width, slot, kind_of)
                end += 1
        # The pose already says where the outer wall is.
        for x in range(1, width - 1):
            for y in range(1, height - 1):
                if EMPTY < grid[x, y, 0] < AGENT:
                    cell = centre + (x - at_x) * per_x + (y - at_y) * per_y
                    rows[end] = cell + _kind(grid, x, y, kind_of)
                    end += 1
        starts[i + 1] = end
    return rows[:end], starts


def sum_rows(table: Tensor, rows: np.ndarray, starts: np.ndarray) -> Tensor:
    """`embedding_bag`. On CPU, where PyTorch sorts the rows for the gradient, it is compiled."""
    if table.is_cpu and table.requires_grad and torch.is_grad_enabled():
        return _SumRows.apply(table, rows, starts)
    indices, offsets = (torch.from_numpy(each).to(table.device) for each in (rows, starts))
    return torch.embedding_bag(table, indices, offsets, False, 0, False, None, True)[0]


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: np.ndarray, starts: np.ndarray) -> Tensor:
        ctx.bags = len(table), rows, starts
        return sum_rows(table.detach(), rows, starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        size, rows, starts = ctx.bags
        table = gradient.new_zeros(size, gradient.shape[1])
        _scatter(gradient.shape[1])(table.numpy(), gradient.contiguous().numpy(), rows, starts)
        return table, None, None


@cache
def _scatter(hidden: int) -> Callable[..., None]:
    """Compiled for each width, so that the innermost loop is a few vector instructions."""

    @njit(cache=True)
    def scatter(table: np.ndarray, bags: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> None:
        for i in range(len(bags)):
            for row in rows[starts[i] : starts[i + 1]]:
                for unit in range(hidden):
                    table[np.uint32(row), unit] += bags[i, unit]

    return scatter
