"""The terms of a loss, each as its value and its slopes in a tensor that a network gave.

On minibatches this small, a graph of scalar operations costs more than the networks do. So the
terms are compiled, with their slopes, and backpropagation starts at the networks' outputs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import njit
from tensordict import TensorDict
from torch import Tensor

from imrl.nn.arrays import tensor_like

Array = np.ndarray


class Terms:
    """Named numbers. Those that were added with slopes are losses, and the rest are for the log."""

    def __init__(self) -> None:
        self.values: dict[str, float] = defaultdict(float)
        self.slopes: list[tuple[str, Tensor, Array]] = []

    def add(
        self, name: str, value: float, of: Tensor | None = None, slopes: Array | None = None
    ) -> None:
        """Add `value` to the term `name`. `slopes` is its gradient in the tensor `of`."""
        self.values[name] += value
        if of is not None and slopes is not None and of.requires_grad:
            self.slopes.append((name, of, slopes.reshape(of.shape)))

    def gradient(self, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of the sum of the losses."""
        summed: dict[Tensor, Array] = {}  # autograd checks each output at some length
        for _, of, slopes in self.slopes:
            summed[of] = summed[of] + slopes if of in summed else slopes
        given = [tensor_like(slopes, of) for of, slopes in summed.items()]
        return torch.autograd.grad(list(summed), parameters, given, allow_unused=True)

    def tensors(self, device: torch.device) -> TensorDict:
        """Each term as a scalar, with its value and its gradient."""
        out = {name: torch.tensor(value, device=device) for name, value in self.values.items()}
        for name, of, slopes in self.slopes:
            out[name] = out[name] + _Sloped.apply(of, tensor_like(slopes, of))
        return TensorDict(out, [])

    @classmethod
    def of(cls, tensors: TensorDict) -> "Terms":
        """The reverse of `tensors`."""
        terms = cls()
        for name, value in tensors.items():
            slopes = np.ones(value.shape, np.float32) if name.startswith("loss_") else None
            terms.add(name, value.sum().item(), value, slopes)
        return terms


class _Sloped(torch.autograd.Function):
    """Zero, with the given gradient. A product would turn a masked logit into NaN."""

    @staticmethod
    def forward(ctx: Any, of: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return of.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * d_out[0], None


@njit(cache=True, error_model="numpy")
def squared_error(
    values: Array, targets: Array, weights: Array, scale: float
) -> tuple[float, Array]:
    """`scale` times the sum over `[n, k]` of each row's weight times its squared error."""
    slopes, total = np.empty_like(values), 0.0
    for i in range(len(values)):
        for j in range(values.shape[1]):
            error = values[i, j] - targets[i, j] if weights[i] else 0.0
            slopes[i, j] = 2 * scale * weights[i] * error
            total += weights[i] * error * error
    return scale * total, slopes


@njit(cache=True, error_model="numpy")
def clipped(
    values: Array,
    slopes: Array,
    collected: Array,
    advantage: Array,
    weights: Array,
    epsilon: float,
    bonus_coeff: float,
) -> tuple[float, float, float, Array]:
    """PPO on a `Score`, with `weights` that sum to 1.

    Returns the means of -min(ratio A, clip(ratio) A), of the bonus and of an estimate of the KL
    divergence. Then come the slopes of the first, and of the bonus times `-bonus_coeff`.
    """
    count = values.shape[1]
    if len(collected) != count or len(advantage) != count:
        raise ValueError("a log-probability must have one number for each learner and frame")
    out, loss, bonus, divergence = np.empty_like(slopes), 0.0, 0.0, 0.0
    for i in range(count):
        change = np.float64(values[0, i] - collected[i])
        ratio, gain = math.exp(change), advantage[i] * weights[i]
        held = (ratio - 1) * gain > epsilon * abs(gain)
        loss -= gain + epsilon * abs(gain) if held else ratio * gain
        bonus += values[1, i] * weights[i]
        divergence += (ratio - 1 - change) * weights[i]
        pull, push = np.float32(0 if held else -ratio * gain), np.float32(-bonus_coeff * weights[i])
        for j in range(slopes.shape[2]):
            out[0, i, j], out[1, i, j] = pull * slopes[0, i, j], push * slopes[1, i, j]
    return loss, bonus, divergence, out
