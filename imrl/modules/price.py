"""The explorer's price, and the schedule on which it starts to be charged."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from imrl.config import DEFAULTS, Config
from imrl.keys import KEYS, Keys, beside, read, shaped
from imrl.modules.base import Choice, MosaicModule, executing, progress
from imrl.nn.distributions import gaussian_score


class Price(MosaicModule):
    """A module that writes a price, and the share of it that is charged."""

    # A buffer, because a collector's workers receive nothing but the policy's tensors.
    charge: Tensor

    def __init__(self, warmup: int, ramp: int, keys: Keys) -> None:
        super().__init__()
        Config(warmup=warmup, ramp=ramp)
        self.warmup, self.ramp, self.keys = warmup, ramp, keys
        self.register_buffer("charge", torch.zeros(()))
        self.advance(0)

    def advance(self, frames: int) -> None:
        """Set the charge to what is due after `frames` frames."""
        self.charge.fill_(progress(frames, self.warmup, self.warmup + self.ramp))

    def write_charge(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the present charge beside the price."""
        price = read(tensordict, self.keys.price)
        return tensordict.set(self.keys.charge, torch.empty_like(price).copy_(self.charge))


class FixedPrice(Price):
    """Writes a constant `"price"` `[*B, 1]`, and `"price_charge"` as `InformationValue` does."""

    def __init__(
        self,
        price: float,
        *,
        warmup: int = DEFAULTS.warmup,
        ramp: int = DEFAULTS.ramp,
        keys: Keys = KEYS,
    ) -> None:
        super().__init__(warmup, ramp, keys)
        Config(fixed_price=price)
        self.price = price
        self.in_keys = [keys.observation]
        self.out_keys = [keys.price, keys.charge]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        shape = (*self.keys.learners(tensordict), 1)
        return self.write_charge(
            tensordict.set(self.keys.price, self.charge.new_full(shape, self.price))
        )


class InformationValue(Price):
    """The explorer's price: `"state"` to `"price"` `[*B, 1]`.

    The price is `scale * softplus(z)`, at most `ceiling`, with z drawn from a Gaussian. It is a
    sampled action, because the gradient of revenue would ignore the sales that a rise loses.

    `"price_charge"` is the share of the price that the market collects. It is 0 for `warmup`
    frames, then rises to 1 over `ramp` frames, as `advance_schedules` reports them.

    Args:
        net: maps the state to the mean of z, `[*B, 1]`, or `[*B, N, 1]` for a group.
        noise: the deviation of z in training. In execution mode, z is its mean.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        scale: float = DEFAULTS.price_scale,
        noise: float = DEFAULTS.price_noise,
        ceiling: float | None = DEFAULTS.price_ceiling,
        warmup: int = DEFAULTS.warmup,
        ramp: int = DEFAULTS.ramp,
        keys: Keys = KEYS,
    ) -> None:
        super().__init__(warmup, ramp, keys)
        Config(price_scale=scale, price_noise=noise, price_ceiling=ceiling)
        self.net, self.scale, self.noise, self.ceiling = net, scale, noise, ceiling
        self.sample_key = beside(keys.price, "sample")
        self.log_prob_key = beside(keys.price, "log_prob")
        self.in_keys = [keys.state]
        self.out_keys = [keys.price, keys.charge, self.sample_key, self.log_prob_key]

    def _mean(self, tensordict: TensorDictBase) -> Tensor:
        mean = self.net(read(tensordict, self.keys.state))
        return shaped(mean, (*self.keys.learners(tensordict), 1), self.keys.price)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mean = self._mean(tensordict)
        sample = (mean if executing() else torch.normal(mean, self.noise)).detach()
        tensordict.set(self.sample_key, sample)
        tensordict.set(self.log_prob_key, gaussian_score(mean, sample, self.noise).log_prob)
        price = softplus(sample).mul_(self.scale)
        if self.ceiling is not None:
            price.clamp_max_(self.ceiling)
        return self.write_charge(tensordict.set(self.keys.price, price))

    def replay(self, tensordict: TensorDictBase) -> Choice:
        sample, mean = read(tensordict, self.sample_key), self._mean(tensordict)
        score = gaussian_score(mean, sample, self.noise)
        return Choice(self.keys.price, score, read(tensordict, self.log_prob_key))
