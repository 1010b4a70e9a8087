"""The multi-layer perceptron behind every default module."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from imrl.config import DEFAULTS


class Network(nn.Module):
    """An MLP whose first layer is `encoder`, and which may take a second, flat input.

    Args:
        encoder: maps the first input to `[*B, hidden]`, with no activation at its end.
        outputs: the size of the output.
        extra: the size of the second input, such as a price or a received message.
        extra_unit: a typical size of the second input's values.
        hidden: units in a hidden layer.
        depth: hidden layers, the encoder included.
        gain: the scale of the last layer's first weights. A small one starts a policy undecided.
    """

    def __init__(
        self,
        encoder: nn.Module,
        outputs: int,
        *,
        extra: int = 0,
        extra_unit: float = 1.0,
        hidden: int = DEFAULTS.hidden,
        depth: int = 2,
        gain: float = 0.01,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.extra_unit = extra_unit
        self.extra = nn.Parameter(torch.randn(extra, hidden) * 0.2) if extra else None
        self.layers = nn.Sequential(
            *(_layer(hidden, hidden, math.sqrt(2)) for _ in range(depth - 1)),
            _layer(hidden, outputs, gain),
        )

    def forward(self, inputs: Tensor, extra: Tensor | None = None) -> Tensor:
        hidden = self.encoder(inputs)
        if self.extra is not None:
            hidden = hidden.add(extra @ self.extra, alpha=1 / self.extra_unit)
        for layer in self.layers:
            hidden = linear(hidden.relu(), layer.weight, layer.bias)
        return hidden


def _layer(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
