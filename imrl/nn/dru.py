"""The discretise/regularise unit, which turns the gate's logit into an inquiry."""

from typing import Literal

import torch
from torch import Tensor, nn

from imrl.config import DEFAULTS, Config


class DRU(nn.Module):
    """Maps a logit i to an inquiry: 1{i > 0} without noise, as in execution.

    Given standard normal noise e, the `binary` form gives 1{i + sigma e > 0}, which is a
    Bernoulli(Phi(i / sigma)) draw. The paper's `relaxed` form gives logistic(i + sigma e).

    >>> DRU()(torch.tensor([-1.0, 1.0]))
    tensor([0., 1.])
    """

    def __init__(
        self, form: Literal["binary", "relaxed"] = DEFAULTS.dru, sigma: float = DEFAULTS.dru_noise
    ) -> None:
        super().__init__()
        Config(dru=form, dru_noise=sigma)
        self.relaxed = form == "relaxed"
        self.sigma = sigma

    def forward(self, logit: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is not None:
            logit = logit.add(noise, alpha=self.sigma)
            if self.relaxed:
                return logit.sigmoid()
        return (logit > 0).to(logit.dtype)

    def log_prob(self, logit: Tensor, inquiry: Tensor) -> Tensor:
        """The log-probability of `inquiry` under the binary form."""
        return torch.special.log_ndtr(logit * ((2 * inquiry - 1) / self.sigma))

    def entropy(self, logit: Tensor) -> Tensor:
        """The entropy of the binary form."""
        chance = torch.special.ndtr(logit / self.sigma).clamp(1e-6, 1 - 1e-6)
        return torch.special.entr(chance) + torch.special.entr(1 - chance)
