"""The distributions that the policy samples from.

They are plain functions of a network's output: on a batch of 64, building a
`torch.distributions` object costs more than the network does. Most are compiled, and
run on the CPU whatever the network's device.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from imrl.nn.arrays import array

Array = np.ndarray
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def gaussian_log_prob(mean: Tensor, sample: Tensor, deviation: float) -> Tensor:
    """The log-density of `sample` `[*B, 1]` under a Gaussian with a fixed deviation."""
    return _score(mean, _gaussian, array(sample).reshape(-1), deviation)[0]


def bernoulli_score(logit: Tensor, sample: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The log-probability of `sample` under Bernoulli(Phi(logit / sigma)), and `DRU`'s bonus."""
    return _score(logit, _probit, array(sample).reshape(-1), sigma)


class CategoricalActions:
    """A choice among `count` actions, from as many logits."""

    def __init__(self, count: int) -> None:
        self.inputs = count

    def sample(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability, with no gradient."""
        flat = array(logits).reshape(-1, self.inputs)
        sample, log_prob = _draw(flat, torch.rand(len(flat)).numpy())
        return _like(sample, logits), _like(log_prob, logits)

    def score(self, logits: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `sample`, and the entropy."""
        return _score(logits, _categorical, array(sample).reshape(-1))


class GaussianActions:
    """Real actions, from `count` means followed by `count` log-deviations."""

    def __init__(self, count: int) -> None:
        self.inputs = 2 * count

    def sample(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-density."""
        mean, log_deviation = self._split(parameters)
        sample = (mean + log_deviation.exp() * torch.randn_like(mean)).detach()
        return sample, self.score(parameters, sample)[0]

    def score(self, parameters: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of `sample`, and the entropy."""
        mean, log_deviation = self._split(parameters)
        squares = ((sample - mean) / log_deviation.exp()).square()
        width = log_deviation + _LOG_ROOT_TAU
        return (-0.5 * squares - width).sum(-1), (width + 0.5).sum(-1)

    @staticmethod
    def _split(parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_deviation = parameters.chunk(2, -1)
        return mean, log_deviation.clamp(-5, 2)


@njit(inline="always")
def _softmax(logits: Array, i: int, chances: Array) -> float:
    """Fill `chances`, and return what must be taken from a logit to give its log-probability."""
    top, summed = logits[i, 0], np.float32(0)
    for j in range(len(chances)):
        top = max(top, logits[i, j])
    for j in range(len(chances)):
        chances[j] = math.exp(logits[i, j] - top)
        summed += chances[j]
    for j in range(len(chances)):
        chances[j] /= summed
    return top + math.log(summed)


@njit(cache=True, error_model="numpy")
def _draw(logits: Array, uniform: Array) -> tuple[Array, Array]:
    sample, log_prob = np.zeros(len(logits), np.int64), np.empty(len(logits), logits.dtype)
    chances = np.empty(logits.shape[1], logits.dtype)
    for i in range(len(logits)):
        shift, left = _softmax(logits, i, chances), uniform[i]
        for j in range(len(chances)):
            if chances[j] > 0 and left >= 0:  # rounding must not pick a masked action
                sample[i] = j
            left -= chances[j]
        log_prob[i] = logits[i, sample[i]] - shift
    return sample, log_prob


@njit(cache=True, error_model="numpy")
def _categorical(logits: Array, sample: Array) -> tuple[Array, Array]:
    scores, slopes = (
        np.zeros((2, len(logits)), logits.dtype),
        np.empty((2, *logits.shape), logits.dtype),
    )
    chances = np.empty(logits.shape[1], logits.dtype)
    for i in range(len(logits)):
        if not 0 <= sample[i] < len(chances):
            raise ValueError("an action is outside the action spec")
        shift, entropy = _softmax(logits, i, chances), np.float32(0)
        for j in range(len(chances)):
            slopes[1, i, j] = chances[j] * (shift - logits[i, j]) if chances[j] > 0 else 0
            entropy += slopes[1, i, j]
        for j in range(len(chances)):
            slopes[0, i, j] = (j == sample[i]) - chances[j]
            slopes[1, i, j] -= chances[j] * entropy
        scores[0, i], scores[1, i] = logits[i, sample[i]] - shift, entropy
    return scores, slopes


@njit(cache=True, error_model="numpy")
def _probit(logit: Array, sample: Array, sigma: float) -> tuple[Array, Array]:
    scores, slopes = (
        np.empty((2, len(logit)), logit.dtype),
        np.empty((2, *logit.shape), logit.dtype),
    )
    for i in range(len(logit)):
        z = logit[i, 0] / sigma
        far = 30.0 if abs(z) > 30 else abs(z)  # past this the smaller chance underflows
        rare = 0.5 * math.erfc(far / math.sqrt(2))
        log_rare, log_usual = math.log(rare), math.log(1 - rare)
        slope = math.copysign(math.exp(-0.5 * far * far - _LOG_ROOT_TAU) / sigma, z)
        usual = (sample[i] > 0) == (math.copysign(1.0, z) > 0)
        scores[0, i] = log_usual if usual else log_rare
        scores[1, i] = 0.5 * (log_rare + log_usual)
        slopes[0, i, 0] = slope / (1 - rare) if usual else -slope / rare
        slopes[1, i, 0] = 0.5 * (slope / (1 - rare) - slope / rare)
    return scores, slopes


@njit(cache=True)
def _gaussian(mean: Array, sample: Array, deviation: float) -> tuple[Array, Array]:
    scores, slopes = np.empty((2, len(mean)), mean.dtype), np.zeros((2, *mean.shape), mean.dtype)
    width = math.log(deviation) + _LOG_ROOT_TAU
    for i in range(len(mean)):
        z = (sample[i] - mean[i, 0]) / deviation
        scores[0, i], scores[1, i], slopes[0, i, 0] = (
            -0.5 * z * z - width,
            width + 0.5,
            z / deviation,
        )
    return scores, slopes


@njit(cache=True)
def _chain(slopes: Array, d_log_prob: Array, d_bonus: Array) -> Array:
    out = np.empty_like(slopes[0])
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = d_log_prob[i] * slopes[0, i, j] + d_bonus[i] * slopes[1, i, j]
    return out


def _like(values: Array, parameters: Tensor) -> Tensor:
    tensor = torch.from_numpy(values.reshape(parameters.shape[:-1]))
    return tensor if parameters.is_cpu else tensor.to(parameters.device)


class _Score(torch.autograd.Function):
    """Runs a kernel that gives each row's log-probability and bonus, and the slopes of both."""

    @staticmethod
    def forward(ctx: Any, parameters: Tensor, kernel: Any, *args: Any) -> tuple[Tensor, Tensor]:
        log_prob, bonus, ctx.slopes = _run(parameters, kernel, *args)
        ctx.shape = parameters.shape
        return log_prob, bonus

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chained = _chain(ctx.slopes, *(array(each).reshape(-1) for each in gradients))
        gradient = torch.from_numpy(chained.reshape(ctx.shape)).to(gradients[0].device)
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _run(parameters: Tensor, kernel: Any, *args: Any) -> tuple[Tensor, Tensor, Array]:
    scores, slopes = kernel(array(parameters).reshape(-1, parameters.shape[-1]), *args)
    return _like(scores[0], parameters), _like(scores[1], parameters), slopes


def _score(parameters: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return (_Score.apply if parameters.requires_grad else _run)(parameters, *args)[:2]
