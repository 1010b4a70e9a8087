"""A cheap first layer for MiniGrid arrays: one embedding per (cell, object), summed.

It equals a linear layer on a one-hot grid, but touches only the cells that hold something.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from numba import njit
from torch import Tensor

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn.arrays import array
from imrl.nn.fused import Bags
from imrl.nn.table import TableEncoder

EMPTY, AGENT = OBJECT_TO_IDX["empty"], OBJECT_TO_IDX["agent"]
_ONE = np.uintp(1)  # unsigned indices spare Numba a check for negative ones

# A policy's networks read the same grids one after another, so they share the last scan.
_last_scans: dict[str, tuple[bytes, Bags]] = {}
_NO_SCAN: Any = None, None
_MOST_KEPT = 2**22  # bytes


class GridEncoder(TableEncoder):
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
        side, kinds = max(shape[0] - 1, shape[1]), len(objects) + 1
        if centred:
            rows = 8 * side + ((2 * side - 3) ** 2 + 1) * kinds
        else:
            rows = 1 + shape[0] * shape[1] * kinds
        super().__init__(shape, rows, hidden, 0.07)
        self.centred, self.kinds = centred, kinds
        self.layout = repr((self.shape, list(objects), centred))
        self.kind_of = kinds_of(objects)

    def bags(self, grid: Tensor) -> Bags:
        if self.centred:
            return scanned(
                grid, self.layout, _centred_bags, self.kind_of, self.kinds, self.shape[1]
            )
        return scanned(grid, self.layout, _plain_bags, self.kind_of, self.kinds)


def scanned(grid: Tensor, layout: str, scan: Any, *args: Any) -> Bags:
    """What `scan` finds in each flattened grid. `layout` must tell scans and `args` apart."""
    if grid.dtype is not torch.uint8:
        raise ImrlError(f"a MiniGrid array must be uint8, not {grid.dtype}.")
    grids = array(grid)
    cells = grids.reshape(-1, math.prod(grids.shape[-3:]))
    known, bags = _last_scans.get(layout, _NO_SCAN)
    # By content, since a tensor can change in place unseen. `startswith` needs no copy.
    if known is None or len(known) != cells.size or not known.startswith(cells.data):
        rows, starts = scan(cells, *args)
        bags = rows, starts, np.empty((len(starts) - 1, 0), np.float32)
        if cells.size <= _MOST_KEPT:
            _last_scans[layout] = cells.tobytes(), bags
    return bags


def kinds_of(objects: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """The table that `kind_at` reads: 1 + each triple's place in `objects`, and 0 for others."""
    table = np.zeros((16, 8, 8), np.int32)
    for kind, triple in enumerate(objects, start=1):
        table[triple] = kind
    return table


@njit(inline="always")
def kind_at(grids: np.ndarray, i: int, cell: int, kind_of: np.ndarray) -> int:
    at = np.uintp(3 * cell)
    return kind_of[grids[i, at] & 15, grids[i, at + _ONE] & 7, grids[i, at + _ONE + _ONE] & 7]


@njit(cache=True)
def _plain_bags(grids: np.ndarray, kind_of: np.ndarray, kinds: int) -> tuple[Any, Any]:
    """Row 0 is the bias. Unseen cells get no row, since the walls in sight tell which they are."""
    cells = grids.shape[1] // 3
    rows = np.empty(len(grids) * (cells + 2), np.int32)
    starts = np.zeros(len(grids) + 1, np.int32)
    end = np.uintp(0)
    for i in range(len(grids)):
        rows[end] = 0
        first = end = end + _ONE
        for cell in range(cells):
            # Written always and kept by counting, because a branch here is seldom predicted.
            rows[end] = cell
            end += np.uintp(grids[i, np.uintp(3 * cell)] > EMPTY)
        for at in range(first, end):
            rows[at] = 1 + rows[at] * kinds + kind_at(grids, i, rows[at], kind_of)
        starts[i + 1] = end
    return rows[:end], starts


@njit(cache=True)
def _centred_bags(
    grids: np.ndarray, kind_of: np.ndarray, kinds: int, height: int
) -> tuple[Any, Any]:
    """The table holds the learner's pose, what it carries, then the cells around it.

    The outer wall gets no rows, since the pose tells where it is.
    """
    width = grids.shape[1] // (3 * height) - 1
    side = max(width, height)
    span = 2 * side - 3
    carried = 8 * side
    centre = carried + (1 + span * span // 2) * kinds
    rows = np.empty(len(grids) * (width * height + 4), np.int32)
    starts = np.zeros(len(grids) + 1, np.int32)
    inside = np.array([x << 8 | y for x in range(1, width - 1) for y in range(1, height - 1)])
    offsets = (3 * ((inside >> 8) * height + (inside & 255))).astype(np.uint32)
    end = np.uintp(0)
    for i in range(len(grids)):
        first, at_x, at_y, heading = end, 1, 1, 0  # collectors probe a policy with a blank state
        for index in range(len(inside)):
            rows[end] = inside[index]
            end += np.uintp(grids[i, offsets[index]] > EMPTY)
        for at in range(first, end):
            x, y = rows[at] >> 8, rows[at] & 255
            if grids[i, np.uintp(3 * (x * height + y))] == AGENT:
                at_x, at_y, heading = x, y, grids[i, 3 * (x * height + y) + 2] & 3
                end -= _ONE
                rows[at] = rows[end]
                break
        ahead_x, ahead_y = (1, 0, -1, 0)[heading], (0, 1, 0, -1)[heading]
        per_x, per_y = (ahead_x * span - ahead_y) * kinds, (ahead_y * span + ahead_x) * kinds
        for at in range(first, end):
            x, y = rows[at] >> 8, rows[at] & 255
            rows[at] = centre + (x - at_x) * per_x + (y - at_y) * per_y
            rows[at] += kind_at(grids, i, x * height + y, kind_of)
        rows[end], rows[end + _ONE] = heading * side + at_x, (4 + heading) * side + at_y
        end += _ONE + _ONE
        for cell, base in ((width * height, carried), (width * height + 1, centre)):
            rows[end] = base + kind_at(grids, i, cell, kind_of)
            end += np.uintp(grids[i, 3 * cell] > EMPTY)
        starts[i + 1] = end
    return rows[:end], starts
