"""The distributions that the policy samples from.

They are plain functions of a network's output: on a batch of 64, building a
`torch.distributions` object costs more than the network does.
"""

import math

import torch
from torch import Tensor, nn

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def gaussian_log_prob(sample: Tensor, mean: Tensor, deviation: Tensor | float) -> Tensor:
    """The log-density of independent Gaussians, summed over the last dimension."""
    log = deviation.log() if isinstance(deviation, Tensor) else math.log(deviation)
    return ((sample - mean).square() * (-0.5 / deviation**2) - (log + _LOG_ROOT_TAU)).sum(-1)


class CategoricalActions(nn.Module):
    """A choice among `count` actions, from as many logits."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.inputs = count

    def sample(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability."""
        log_probs = logits.log_softmax(-1)
        noise = torch.rand_like(logits).log_().neg_().log_()
        sample = (log_probs - noise).argmax(-1, keepdim=True)
        return sample.squeeze(-1), log_probs.gather(-1, sample).squeeze(-1)

    def score(self, logits: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `sample`, and the entropy."""
        # With the few actions first, PyTorch vectorises over the batch.
        log_probs = logits.movedim(-1, 0).contiguous().log_softmax(0)
        entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(0)
        return log_probs.gather(0, sample.unsqueeze(0)).squeeze(0), entropy


class GaussianActions(nn.Module):
    """Real actions, from `count` means followed by `count` log-deviations."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.inputs = 2 * count

    def sample(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-density."""
        mean, deviation = self._split(parameters)
        sample = (mean + deviation * torch.randn_like(mean)).detach()
        return sample, gaussian_log_prob(sample, mean, deviation)

    def score(self, parameters: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of `sample`, and the entropy."""
        mean, deviation = self._split(parameters)
        entropy = (deviation.log() + (0.5 + _LOG_ROOT_TAU)).sum(-1)
        return gaussian_log_prob(sample, mean, deviation), entropy

    @staticmethod
    def _split(parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_deviation = parameters.chunk(2, -1)
        return mean, log_deviation.clamp(-5, 2).exp()
