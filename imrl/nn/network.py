"""The multi-layer perceptron behind every default module, alone or for a group of learners."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from imrl.config import DEFAULTS
from imrl.errors import ImrlError


def leading(inputs: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The batch shape of `inputs`, which must end in `shape`."""
    at = inputs.ndim - len(shape)
    if tuple(inputs.shape[at:]) != shape:
        raise ImrlError(f"this encoder reads the shape {list(shape)}, not {list(inputs.shape)}.")
    return tuple(inputs.shape[:at])


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal first weights, as is usual for PPO."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """A ReLU MLP whose first layer is `encoder`, and which may take a second, flat input.

    Args:
        encoder: maps the first input to `[*B, hidden]`, with no activation at its end. For a head
            on a shared trunk, it is `nn.Identity()`.
        outputs: the size of the output.
        extra: the size of the second input, such as a price or a received message.
        hidden: units in a hidden layer. By default `encoder.hidden`, or else 64.
        depth: hidden layers, the encoder included.
        gain: the scale of the last layer's first weights. A small one starts a policy undecided.
    """

    def __init__(
        self,
        encoder: nn.Module,
        outputs: int,
        *,
        extra: int = 0,
        hidden: int | None = None,
        depth: int = 2,
        gain: float = 0.01,
    ) -> None:
        super().__init__()
        width: Any = hidden or getattr(encoder, "hidden", DEFAULTS.hidden)
        self.encoder, self.extra, self.hidden = encoder, extra, width
        self.side = nn.Linear(extra, width, bias=False) if extra else None
        if self.side is not None:
            nn.init.normal_(self.side.weight, std=0.2)
        middle = [each for _ in range(depth - 1) for each in (nn.ReLU(), linear(width, width))]
        self.layers = nn.Sequential(*middle, nn.ReLU(), linear(width, outputs, gain))

    def forward(self, inputs: Tensor, extra: Tensor | None = None) -> Tensor:
        given = 0 if extra is None else extra.shape[-1]
        if given != self.extra:
            raise ImrlError(f"this Network has extra={self.extra}, but got {given} more inputs.")
        hidden = self.encoder(inputs)
        if self.side is not None and extra is not None:
            hidden = hidden + self.side(extra.to(self.side.weight.dtype))
        return self.layers(hidden)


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


class ForLearners(nn.Module):
    """One network on an input that N learners share, and on all of their second inputs.

    Its outputs are dealt out as `[*B, N, outputs / N]`.
    """

    def __init__(self, net: nn.Module, learners: int) -> None:
        super().__init__()
        self.net, self.learners = net, learners

    def forward(self, shared: Any, *extra: Tensor) -> Tensor:
        outputs = self.net(shared, *(each.flatten(-2) for each in extra))
        return outputs.unflatten(-1, (self.learners, -1))


class OverLearners(nn.Module):
    """Sums `[*B, N, 1]` to `[*B, 1]`."""

    def forward(self, values: Tensor) -> Tensor:
        return values.sum(-2)
