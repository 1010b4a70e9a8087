"""What a message costs: a fixed price or the explorer's, and a fee."""

from typing import Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Normal
from torchrl.envs import TensorDictPrimer

from imrl.config import DEFAULTS, number, one_of
from imrl.keys import KEYS, OWED, Keys, beside, read, require_known_to_market, shaped
from imrl.modules.base import Decision, MosaicModule, executing, run_net


class _Constant(MosaicModule):
    one: Tensor  # follows the policy's device and type

    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self.keys, self.in_keys = keys, [keys.observation]
        self.register_buffer("one", torch.ones(()), persistent=False)

    def full(self, tensordict: TensorDictBase, value: float) -> Tensor:
        return self.one.new_full((*self.keys.learners(tensordict), 1), value)


class FixedPrice(_Constant):
    """Writes a constant `"price"` `[*B, 1]`."""

    def __init__(self, price: float, *, keys: Keys = KEYS) -> None:
        super().__init__(keys)
        self.price, self.out_keys = number("price", price), [keys.price]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.keys.price, self.full(tensordict, self.price))


class ChannelFee(_Constant):
    """Writes a constant `"fee"` `[*B, 1]`, which a learner pays and no explorer earns."""

    def __init__(self, cost: float = DEFAULTS.channel_cost, *, keys: Keys = KEYS) -> None:
        super().__init__(keys)
        self.cost, self.out_keys = number("cost", cost), [keys.fee, beside(keys.fee, OWED)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        require_known_to_market(tensordict, self.keys.fee)
        return tensordict.update(dict.fromkeys(self.out_keys, self.full(tensordict, self.cost)))


class InformationValue(MosaicModule):
    """The explorer's price: `"state"` to `"price"` `[*B, 1]`.

    The price is `scale * exp(z)`, with z drawn from a Gaussian. It is a sampled action, because
    the gradient of revenue would ignore the sales that a rise loses. The noise lasts an episode, or
    a learner could wait for a bargain.

    Args:
        net: maps the state to the mean of z, `[*B, 1]`, or `[*B, N, 1]` for a group.
        scale: the first price, in the task's reward.
        noise: the deviation of z in training. In execution mode, z is its mean.
        ceiling: the most that the price can be.
        form: `"softplus"` is the paper's `scale * softplus(z)`, with new noise at each step.
        view: what `net` reads in place of the state, such as a trunk's output.
        learners: `(N,)` for a group.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        scale: float = 0.02,
        noise: float = DEFAULTS.price_noise,
        ceiling: float | None = DEFAULTS.price_ceiling,
        form: Literal["log", "softplus"] = DEFAULTS.price_form,
        view: NestedKey | None = None,
        learners: tuple[int, ...] = (),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        self.net, self.keys, self.view, self.learners = net, keys, view or keys.state, learners
        self.scale, self.noise = number("scale", scale, above=0), number("noise", noise, above=0)
        self.ceiling = None if ceiling is None else number("ceiling", ceiling, above=0)
        self.lasting = one_of("form", form, ("log", "softplus")) == "log"
        self.decides = keys.price
        self.sample_key, self.log_prob_key, self.noise_key = (
            beside(keys.price, name) for name in ("sample", "log_prob", "noise")
        )
        self.in_keys = [self.view]
        self.out_keys = [keys.price, self.sample_key, self.log_prob_key, self.noise_key]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.noise_key: 1}, self.learners, self.keys)

    def get_dist(self, tensordict: TensorDictBase) -> Normal:
        """The distribution of z, which is kept as `"price_sample"`."""
        mean = run_net(self.net, tensordict, self.view)
        shaped(mean, (*self.keys.learners(tensordict), 1), self.keys.price)
        return Normal(mean, torch.full_like(mean, self.noise), validate_args=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        distribution = self.get_dist(tensordict)
        mean = distribution.mean.detach()
        noise = torch.zeros_like(mean) if executing() else torch.randn_like(mean)
        before = tensordict.get(self.noise_key, None)
        if self.lasting and before is not None and not executing():
            noise = noise.where(before == 0, before)  # a reset leaves 0
        sample = mean.add(noise, alpha=self.noise)
        price = self.scale * (sample.exp() if self.lasting else nn.functional.softplus(sample))
        tensordict.set(self.noise_key, noise).set(self.sample_key, sample)
        tensordict.set(self.log_prob_key, distribution.log_prob(sample).detach())
        return tensordict.set(
            self.keys.price, price if self.ceiling is None else price.clamp(max=self.ceiling)
        )

    def rescore(self, tensordict: TensorDictBase) -> Decision:
        collected = read(tensordict, self.sample_key), read(tensordict, self.log_prob_key)
        return Decision(self.get_dist(tensordict), *collected)
