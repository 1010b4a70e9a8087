"""The discretise/regularise unit, which turns the gate's logit into an inquiry."""

from typing import Literal

from torch import Tensor, nn

from imrl.config import DEFAULTS, Config
from imrl.nn.distributions import Score, bernoulli_score


class DRU(nn.Module):
    """Maps a logit i to an inquiry: 1{i > 0} without noise, as in execution.

    Given standard normal noise e, the `binary` form gives 1{i + sigma e > 0}, which is a
    Bernoulli(Phi(i / sigma)) draw. The paper's `relaxed` form gives logistic(i + sigma e).

    >>> import torch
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
        return logit.detach().sign().relu_()  # 1{logit > 0}, at a third of the cost

    def score(self, logit: Tensor, inquiry: Tensor) -> Score:
        """Under the binary form: the log-probability of `inquiry` `[*B, 1]`, and a bonus.

        The bonus is the mean log-probability of the two choices. Entropy would not do: its pull
        fades as the gate grows sure, and a gate that never declines keeps buying at any price.
        """
        return bernoulli_score(logit, inquiry, self.sigma)
