"""The distributions that the policy samples from.

They are compiled functions of a network's output: on a batch of 64, building a
`torch.distributions` object costs more than the network does. They run on the CPU, whatever the
network's device.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from imrl.nn.arrays import array, tensor_like

Array = np.ndarray
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_NARROWEST, _WIDEST = -5.0, 2.0  # a real action's log-deviation


class Score(NamedTuple):
    """The log-probability of each sample and a bonus for exploration, with the slopes of both.

    For `parameters` `[*B, P]`, `values` is `[2, n]` and `slopes` `[2, n, P]`, with `*B` flattened.
    """

    parameters: Tensor
    values: Array
    slopes: Array

    @property
    def log_prob(self) -> Tensor:
        """`[*B]`, with no gradient."""
        return _like(self.values[0], self.parameters)

    @property
    def bonus(self) -> Tensor:
        """`[*B]`, with no gradient."""
        return _like(self.values[1], self.parameters)

    @classmethod
    def of(cls, log_prob: Tensor, bonus: Tensor) -> "Score":
        """From any distribution's differentiable results."""
        both = torch.stack([log_prob.flatten(), bonus.flatten()], -1)
        values = array(both.T)
        return cls(both, values, np.eye(2, dtype=values.dtype)[:, None].repeat(len(both), 1))


def gaussian_score(mean: Tensor, sample: Tensor, deviation: float) -> Score:
    """Of `sample` `[*B, 1]`, under a Gaussian with a fixed deviation."""
    return _score(mean, _gaussian, array(sample).reshape(-1, 1), math.log(deviation))


def bernoulli_score(logit: Tensor, sample: Tensor, sigma: float) -> Score:
    """Of `sample`, under Bernoulli(Phi(logit / sigma)). The bonus is `DRU`'s."""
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

    def score(self, logits: Tensor, sample: Tensor) -> Score:
        """The bonus is the entropy."""
        return _score(logits, _categorical, array(sample).reshape(-1))


class GaussianActions:
    """Real actions, from `count` means followed by `count` log-deviations."""

    def __init__(self, count: int) -> None:
        self.count, self.inputs = count, 2 * count

    def sample(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-density, with no gradient."""
        flat = array(parameters).reshape(-1, self.inputs)
        sample, log_density = _draw_real(flat, torch.randn(len(flat), self.count).numpy())
        sample = tensor_like(sample.reshape(*parameters.shape[:-1], self.count), parameters)
        return sample, _like(log_density, parameters)

    def score(self, parameters: Tensor, sample: Tensor) -> Score:
        """The bonus is the entropy."""
        return _score(parameters, _gaussian, array(sample).reshape(-1, self.count), 0.0)


def _score(parameters: Tensor, kernel: Any, *args: Any) -> Score:
    return Score(parameters, *kernel(array(parameters).reshape(-1, parameters.shape[-1]), *args))


def _like(values: Array, parameters: Tensor) -> Tensor:
    shape = parameters.shape
    return tensor_like(values if len(shape) == 2 else values.reshape(shape[:-1]), parameters)


@njit(inline="always")
def _blank(parameters: Array) -> tuple[Array, Array]:
    kind = parameters.dtype
    return np.zeros((2, len(parameters)), kind), np.zeros((2, *parameters.shape), kind)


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
    values, slopes = _blank(logits)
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
        values[0, i], values[1, i] = logits[i, sample[i]] - shift, entropy
    return values, slopes


@njit(cache=True, error_model="numpy")
def _probit(logit: Array, sample: Array, sigma: float) -> tuple[Array, Array]:
    values, slopes = _blank(logit)
    for i in range(len(logit)):
        z = logit[i, 0] / sigma
        far = 30.0 if abs(z) > 30 else abs(z)  # past this the smaller chance underflows
        rare = 0.5 * math.erfc(far / math.sqrt(2))
        log_rare, log_usual = math.log(rare), math.log(1 - rare)
        slope = math.copysign(math.exp(-0.5 * far * far - _LOG_ROOT_TAU) / sigma, z)
        usual = (sample[i] > 0) == (math.copysign(1.0, z) > 0)
        values[0, i] = log_usual if usual else log_rare
        values[1, i] = 0.5 * (log_rare + log_usual)
        slopes[0, i, 0] = slope / (1 - rare) if usual else -slope / rare
        slopes[1, i, 0] = 0.5 * (slope / (1 - rare) - slope / rare)
    return values, slopes


@njit(inline="always")
def _held(log_deviation: float) -> float:
    return min(max(log_deviation, _NARROWEST), _WIDEST)


@njit(cache=True, error_model="numpy")
def _gaussian(parameters: Array, sample: Array, fixed: float) -> tuple[Array, Array]:
    """The log-deviation is `fixed`, unless `parameters` has one after the means for each."""
    values, slopes = _blank(parameters)
    count, sharpness = sample.shape[1], math.exp(-fixed)
    for i in range(len(parameters)):
        for j in range(count):
            width, free = fixed, False
            if parameters.shape[1] > count:
                width = _held(parameters[i, count + j])
                free, sharpness = width == parameters[i, count + j], math.exp(-width)
            z = (sample[i, j] - parameters[i, j]) * sharpness
            values[0, i] -= 0.5 * z * z + width + _LOG_ROOT_TAU
            values[1, i] += 0.5 + width + _LOG_ROOT_TAU
            slopes[0, i, j] = z * sharpness
            if free:
                slopes[0, i, count + j], slopes[1, i, count + j] = z * z - 1, 1
    return values, slopes


@njit(cache=True, error_model="numpy")
def _draw_real(parameters: Array, noise: Array) -> tuple[Array, Array]:
    count = noise.shape[1]
    sample = parameters[:, :count].copy()
    for i in range(len(sample)):
        for j in range(count):
            sample[i, j] += math.exp(_held(parameters[i, count + j])) * noise[i, j]
    return sample, _gaussian(parameters, sample, 0.0)[0][0]
