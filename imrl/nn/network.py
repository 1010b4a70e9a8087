"""The multi-layer perceptron behind every default module."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.nn import fused
from imrl.nn.table import TableEncoder


class Network(nn.Module):
    """A ReLU MLP whose first layer is `encoder`, and which may take a second, flat input.

    On a grid, vector or category encoder, on CPU, it runs as one compiled call. That path has
    first derivatives only.

    Args:
        encoder: maps the first input to `[*B, hidden]`, with no activation at its end.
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
        self.encoder: Any = encoder
        self.sizes = extra, depth, outputs
        self.hidden = hidden = hidden or getattr(encoder, "hidden", DEFAULTS.hidden)
        self.fusable = type(encoder).forward is TableEncoder.forward and encoder.hidden == hidden
        dense = torch.zeros(extra * hidden + ((depth - 1) * hidden + outputs) * (hidden + 1))
        side, middle, head, _ = fused.unpack(dense, hidden, self.sizes)
        side.normal_(std=0.2)
        for layer in middle:
            nn.init.orthogonal_(layer[:-1], math.sqrt(2))
        nn.init.orthogonal_(head, gain)
        self.dense = nn.Parameter(dense)

    def forward(self, inputs: Tensor, extra: Tensor | None = None) -> Tensor:
        dense, encoder, sizes = self.dense, self.encoder, self.sizes
        given = 0 if extra is None else extra.shape[-1]
        if given != sizes[0]:
            raise ImrlError(f"this Network has extra={sizes[0]}, but got {given} more inputs.")
        if self.fusable and fused.suits(table := encoder.weight):
            batch = encoder.batch(inputs)
            if extra is not None and (len(batch) != 1 or extra.shape[:-1] != batch):
                extra = extra.expand(*batch, given).reshape(-1, given)
            out = fused.run(table, dense, sizes, encoder.bags(inputs), extra)
            return out if len(batch) == 1 else out.view(*batch, sizes[2])

        side, middle, head, bias = fused.unpack(dense, self.hidden, sizes)
        hidden = encoder(inputs) if extra is None else encoder(inputs) + extra @ side
        for layer in middle:
            hidden = linear(hidden.relu(), layer[:-1].T, layer[-1])
        return linear(hidden.relu(), head, bias)
