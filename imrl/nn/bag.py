"""The sum of one row of a table for each thing on a grid.

`one_hot` is the definition. On the CPU one operator lists the rows that it would mark, and
another visits only those, forwards and backwards. That makes a whole run several times faster.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from numba import njit
from torch import Tensor

from imrl.nn.operators import register
from imrl.nn.sparse import product

EMPTY, AGENT = OBJECT_TO_IDX["empty"], OBJECT_TO_IDX["agent"]
_ONE = np.uintp(1)  # unsigned indices spare Numba a check for negative ones


def bag(table: Tensor, grids: Tensor, kind_of: Tensor, kinds: int, centred: bool) -> Tensor:
    """`one_hot(grids, ...) @ table`, for `grids` `[n, width, height, 3]`.

    `kind_of` tells a cell's kind by its type, colour and state.
    """
    fits = table.is_cpu and table.dtype in (torch.float32, torch.float64)
    if fits and not torch._C._are_functorch_transforms_active():
        return _Product.apply(table, *ROWS(grids, kind_of, kinds, centred), len(grids), False)
    return one_hot(grids, kind_of, kinds, centred).to(table.dtype) @ table


def table_rows(shape: tuple[int, ...], kinds: int, centred: bool) -> int:
    """A plain table has a bias, then each cell's kinds.

    A centred one has the learner's x and y for each heading, what it carries, then the cells
    around it. The outer wall gets no rows, since the pose tells where it is.
    """
    side = max(shape[0] - 1, shape[1])
    return (
        8 * side + ((2 * side - 3) ** 2 + 1) * kinds if centred else 1 + shape[0] * shape[1] * kinds
    )


def one_hot(grids: Tensor, kind_of: Tensor, kinds: int, centred: bool) -> Tensor:
    """1 at each row that a grid sums. An empty or unseen cell has none."""
    (count, width, height, _), (kind, colour, state) = grids.shape, grids.long().unbind(-1)
    found = kind_of[kind & 15, colour & 7, state & 7]
    held, cells = kind > EMPTY, torch.arange(width * height, device=grids.device)
    always = held.new_ones(count, 1)
    if not centred:
        parts = [(~always).long(), 1 + cells * kinds + found.flatten(1)], [always, held.flatten(1)]
    else:
        side, inside = max(width - 1, height), (..., slice(1, -2), slice(1, -1))
        span, cells = 2 * side - 3, cells.view(width, height)[inside].flatten()
        centre = 8 * side + (1 + span * span // 2) * kinds
        learner = kind[inside].flatten(1) == AGENT
        at = cells[learner.int().argmax(1, keepdim=True)]
        heading = (state[inside].flatten(1) * learner).amax(1, keepdim=True) & 3
        ahead_x, ahead_y = (1 - heading) * (1 - heading % 2), (2 - heading) * (heading % 2)
        x, y = cells // height - at // height, cells % height - at % height
        place = (x * ahead_x + y * ahead_y) * span + y * ahead_x - x * ahead_y
        pose = [heading * side + at // height, (4 + heading) * side + at % height]
        own = [8 * side + found[:, -1, :1], centre + found[:, -1, 1:2]]  # carried, and underfoot
        parts = (
            [*pose, *own, centre + place * kinds + found[inside].flatten(1)],
            [always, always, held[:, -1, :2], held[inside].flatten(1) & ~learner],
        )
    rows, used = (torch.cat(each, 1) for each in parts)
    blank = used.new_zeros(count, table_rows(grids.shape[1:], kinds, centred), dtype=torch.float)
    return blank.scatter_add(1, rows, used.float())


@njit(cache=True)
def _scan(
    grids: np.ndarray,
    kind_of: np.ndarray,
    kinds: int,
    centred: bool,
    rows: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Writes the rows that `one_hot` marks, and where each grid's begin and end."""
    count, width, height, _ = grids.shape
    flat = grids.reshape(count, width * height * 3)
    side, edge = max(width - 1, height), int(centred)
    span = 2 * side - 3
    centre = 8 * side + (1 + span * span // 2) * kinds
    xs, ys = range(edge, width - 2 * edge), range(edge, height - edge)
    cells = np.array([x << 16 | y for x in xs for y in ys])
    offsets = (3 * ((cells >> 16) * height + (cells & 65535))).astype(np.uint32)
    end = np.uintp(0)
    for i in range(count):
        grid, first, at_x, at_y, heading = grids[i], end, 1, 1, 0
        for index in range(len(cells)):
            rows[end] = cells[index]  # kept by counting, because a branch is seldom predicted
            end += np.uintp(flat[i, offsets[index]] > EMPTY)
        for at in range(first, end if centred else first):
            if grid[rows[at] >> 16, rows[at] & 65535, 0] == AGENT:
                at_x, at_y, end = rows[at] >> 16, rows[at] & 65535, end - _ONE
                heading, rows[at] = grid[at_x, at_y, 2] & 3, rows[end]
                break
        ahead_x, ahead_y = (1, 0, -1, 0)[heading], (0, 1, 0, -1)[heading]
        per_x, per_y = (
            (ahead_x * span - ahead_y, ahead_y * span + ahead_x) if centred else (height, 1)
        )
        origin = centre - (at_x * per_x + at_y * per_y) * kinds if centred else 1
        for at in range(first, end):
            x, y = rows[at] >> 16, rows[at] & 65535
            rows[at] = origin + (x * per_x + y * per_y) * kinds + _kind(grid, x, y, kind_of)
        rows[end], rows[end + _ONE] = (heading * side + at_x) * edge, (4 + heading) * side + at_y
        end += np.uintp(1 + edge)
        for y in range(2 * edge):
            rows[end] = (8 * side, centre)[y] + _kind(grid, width - 1, y, kind_of)
            end += np.uintp(grid[width - 1, y, 0] > EMPTY)
        spans[i, 0], spans[i, 1] = first, end


@njit(inline="always")
def _kind(grid: np.ndarray, x: Any, y: Any, kind_of: np.ndarray) -> int:
    x, y = np.uintp(x), np.uintp(y)
    return kind_of[grid[x, y, 0] & 15, grid[x, y, 1] & 7, grid[x, y, 2] & 7]


def _room(shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The shapes of `rows` and `spans`. A graph needs them fixed, so they suit full grids."""
    return (shape[0] * (shape[1] * shape[2] + 2),), (shape[0], 2)


def _rows(grids: Tensor, kind_of: Tensor, kinds: int, centred: bool) -> tuple[Tensor, ...]:
    rows, spans = (np.zeros(shape, np.int32) for shape in _room(grids.shape))
    _scan(grids.contiguous().numpy(), kind_of.numpy(), kinds, centred, rows, spans)
    return torch.from_numpy(rows), torch.from_numpy(spans)


ROWS = register(
    "rows",
    "(Tensor grids, Tensor kind_of, int kinds, bool centred) -> (Tensor, Tensor)",
    _rows,
    lambda grids, *_: tuple(grids.new_empty(n, dtype=torch.int32) for n in _room(grids.shape)),
)
_PRODUCT = register(
    "product",
    "(Tensor values, Tensor rows, Tensor spans, SymInt size, bool transposed) -> Tensor",
    product,
    lambda values, _, __, size, ___: values.new_empty(size, values.shape[1]),
)


class _Product(torch.autograd.Function):
    """A gradient registered on the operator would run its Python at each call of a graph."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, rows: Tensor, spans: Tensor, size: int, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, spans)
        ctx.transpose = len(values), not transposed
        return _PRODUCT(values.detach(), rows, spans, size, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Product.apply(gradient, *ctx.saved_tensors, *ctx.transpose), None, None, None, None
