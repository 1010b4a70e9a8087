"""Networks that are made of others: for the entries of a dict, and for a group of learners."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class DictEncoder(nn.Module):
    """The sum of one encoder for each entry of its input."""

    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.names, self.encoders = list(encoders), nn.ModuleList(encoders.values())

    def forward(self, inputs: Any) -> Tensor:
        first, *rest = (
            encoder(inputs[name]) for name, encoder in zip(self.names, self.encoders, strict=True)
        )
        return sum(rest, first)


class PerLearner(nn.Module):
    """A network of its own for each of N learners.

    Each maps its learner's part of an input `[*B, N, *shape]`, and of a second `[*B, N, extra]`.

    Args:
        dims: the dimensions in `shape`.
    """

    def __init__(self, nets: Sequence[nn.Module], dims: int) -> None:
        super().__init__()
        self.nets, self.dims = nn.ModuleList(nets), dims

    def forward(self, *inputs: Any) -> Tensor:
        at = inputs[0].ndim - self.dims - 1
        parts = zip(self.nets, *(each.unbind(at) for each in inputs), strict=True)
        return torch.stack([net(*own) for net, *own in parts], at)


class OverLearners(nn.Module):
    """Sums `[*B, N, 1]` to `[*B, 1]`."""

    def forward(self, values: Tensor) -> Tensor:
        return values.sum(-2)
