"""First layers for MiniGrid's arrays, whose numbers are categories."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn.bag import AGENT, bag, table_rows
from imrl.nn.network import leading, linear

Objects = Sequence[tuple[int, int, int]]


@cache  # encoders that share it scan a grid once in a graph
def _kinds(objects: tuple[tuple[int, ...], ...]) -> Tensor:
    """1 + each triple's place in `objects`, and 0 for all others."""
    kind_of = torch.zeros(16, 8, 8, dtype=torch.long, device="cpu")
    for kind, triple in enumerate(objects, start=1):
        if not all(0 <= code < size for code, size in zip(triple, kind_of.shape, strict=True)):
            raise ImrlError(f"a type must be under 16, and a colour or state under 8: {triple}.")
        kind_of[triple] = kind
    return kind_of


class _OnGrid(nn.Module):
    kind_of: Tensor

    def __init__(self, shape: Sequence[int], objects: Objects, hidden: int) -> None:
        super().__init__()
        if len(shape) != 3 or shape[2] != 3 or min(shape) < 3:
            raise ImrlError(f"a MiniGrid array is [width, height, 3], not {list(shape)}.")
        self.shape, self.hidden, self.kinds = tuple(shape), hidden, len(objects) + 1
        self.register_buffer("kind_of", _kinds(tuple(map(tuple, objects))), persistent=False)

    def forward(self, grid: Tensor) -> Tensor:
        if grid.dtype is not torch.uint8:
            raise ImrlError(f"a MiniGrid array must be uint8, not {grid.dtype}.")
        batch = leading(grid, self.shape)
        if len(batch) == 1:
            return self.encode(grid)
        return self.encode(grid.reshape(-1, *self.shape)).view(*batch, self.hidden)

    def encode(self, grids: Tensor) -> Tensor:
        raise NotImplementedError


class GridEncoder(_OnGrid):
    """A linear layer on the one-hot form of a `uint8` array `[*B, *shape]`.

    Args:
        shape: the array's shape, `[width, height, 3]`.
        objects: the (type, colour, state) triples to tell apart, such as `env.objects`.
            All others share one embedding per cell.
        hidden: the size of the output.
        centred: the array is a `"state"`, to be read centred on the learner and turned to its
            heading, so that "ahead" has the same weights everywhere. The outer wall is not read.
    """

    def __init__(
        self,
        shape: Sequence[int],
        objects: Objects,
        hidden: int = DEFAULTS.hidden,
        *,
        centred: bool = False,
    ) -> None:
        super().__init__(shape, objects, hidden)
        self.centred = centred
        rows = table_rows(self.shape, self.kinds, centred)
        self.weight = nn.Parameter(torch.randn(rows, hidden) * 0.07)

    def encode(self, grids: Tensor) -> Tensor:
        return bag(self.weight, grids, self.kind_of, self.kinds, self.centred)


class ConvEncoder(_OnGrid):
    """The paper's CNN on the unrotated `"state"`, from `[*B, *shape]` to `[*B, hidden]`.

    Its input has one channel for each of `objects`, and one for each heading of the learner. Two
    2x2 convolutions with a stride of 2, of 16 and 32 channels, lead to a linear layer.
    """

    basis: Tensor

    def __init__(
        self, shape: Sequence[int], objects: Objects, hidden: int = DEFAULTS.hidden
    ) -> None:
        kinds = [*objects, *((AGENT, 0, heading) for heading in range(4))]
        super().__init__(shape, kinds, hidden)
        self.blocks = math.ceil(shape[0] / 4), math.ceil(shape[1] / 4)
        # An empty patch, then each patch that holds one thing. Any other is a sum of those.
        cells = torch.block_diag(*[torch.eye(self.kinds)[:, 1:]] * 4)
        self.register_buffer("basis", nn.functional.pad(cells, (0, 0, 1, 0)), persistent=False)
        self.first, self.second = linear(4 * len(kinds), 16), linear(4 * 16, 32)
        self.last = linear(32 * math.prod(self.blocks), hidden)

    def encode(self, grids: Tensor) -> Tensor:
        (across, down), (width, height, _) = self.blocks, self.shape
        grids = nn.functional.pad(grids, (0, 0, 0, 4 * down - height, 0, 4 * across - width))
        # Patches that do not overlap make a convolution a plain product, once each patch's cells
        # lie together. On grids this small, that is several times faster than `Conv2d`.
        patches = grids.reshape(len(grids), across, 2, 2, down, 2, 6).permute(0, 1, 4, 2, 5, 3, 6)
        bias, alone = self.first(self.basis).tensor_split([1])
        table = torch.cat([bias, alone - bias])
        hidden = bag(table, patches.reshape(-1, 2, 2, 3), self.kind_of, self.kinds, False).relu_()
        hidden = self.second(hidden.view(-1, self.second.in_features)).relu_()
        return self.last(hidden.view(-1, self.last.in_features))
