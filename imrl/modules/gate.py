"""Gates: modules that write `"inquiry"`. A setup is a choice of gate."""

import math
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Bernoulli
from torchrl.envs import TensorDictPrimer

from imrl.config import DEFAULTS, number
from imrl.keys import (
    FREE,
    KEYS,
    OWED,
    Keys,
    beside,
    read,
    require_known_to_market,
    shaped,
    upcoming,
)
from imrl.modules.base import UNCARRIED, Decision, MosaicModule, executing, run_net
from imrl.nn import DRU

FREE_RATE = 0.75  # of inquiries in a free episode
FADING = 0.5 ** (1 / 16)  # of an urge at each step, so that a slight chance never adds up


class _Gate(MosaicModule):
    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self.keys, self.owed_key = keys, beside(keys.inquiry, OWED)

    def inquire(self, tensordict: TensorDictBase, inquiry: Tensor) -> TensorDictBase:
        require_known_to_market(tensordict, self.keys.inquiry, self.keys.price)
        return tensordict.set(self.keys.inquiry, inquiry).set(self.owed_key, inquiry.detach())


class InquiryGate(_Gate):
    """The learner's decision to buy: `"observation"` and `"price"` to `"inquiry"` `[*B, 1]`.

    With the binary DRU it also writes `"inquiry_log_prob"`, and learns by PPO. With the relaxed
    one it writes `"inquiry_noise"`, and learns by backpropagation. After a `PriceSpread` it reads
    the price's level, and its logit falls with the price.

    Args:
        net: maps `(observation, price)` to a logit shaped like the price.
        dru: turns the logit into an inquiry. By default, `DRU()`.
        context: keys of more numbers `[*B, n]`, such as a memory, to follow the price.
        view: what `net` reads in place of the observation, such as a trunk's output.
    """

    def __init__(
        self,
        net: nn.Module,
        dru: DRU | None = None,
        *,
        context: Sequence[NestedKey] = (),
        view: NestedKey | None = None,
        keys: Keys = KEYS,
    ) -> None:
        super().__init__(keys)
        self.net, self.dru = net, dru or DRU()
        self.view, self.context = view or keys.observation, tuple(context)
        self.decides = None if self.dru.relaxed else keys.inquiry
        self.record_key = beside(keys.inquiry, "noise" if self.dru.relaxed else "log_prob")
        self.in_keys = [self.view, keys.price, *context]
        self.out_keys = [keys.inquiry, self.owed_key, self.record_key]

    def logit(self, tensordict: TensorDictBase) -> Tensor:
        """Above 0 where the gate inquires in execution mode, unless `Impatience` has it sooner."""
        keys, level = self.keys, tensordict.get(self.keys.level, None)
        shape = (*keys.learners(tensordict), 1)
        price = shaped(read(tensordict, keys.price), shape, keys.price) if level is None else level
        logit = run_net(self.net, tensordict, self.view, [price], self.context, keys)
        shaped(logit, shape, keys.inquiry)
        if level is None:
            return logit
        coin = math.log(FREE_RATE / (1 - FREE_RATE)) / self.dru.sharpness
        free = read(tensordict, keys.kind) == FREE
        return (logit + read(tensordict, keys.pull)).masked_fill(free, coin)

    def get_dist(self, tensordict: TensorDictBase) -> Bernoulli:
        """The distribution of the binary DRU's inquiry."""
        return self.dru.distribution(self.logit(tensordict))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        logit = self.logit(tensordict)
        if self.dru.relaxed:
            record = torch.zeros_like(logit) if executing() else torch.randn_like(logit)
            inquiry = self.dru(logit, None if executing() else record)
        else:
            distribution = self.dru.distribution(logit.detach())
            if executing():
                margin = distribution.logits + tensordict.get(self.keys.urge, 0)
            else:
                margin = distribution.probs - torch.rand_like(logit)
            inquiry = self.dru(margin)  # `Bernoulli.sample` would crash on a NaN
            record = distribution.log_prob(inquiry)
        return self.inquire(tensordict, inquiry).set(self.record_key, record)

    def rescore(self, tensordict: TensorDictBase) -> Decision | None:
        record = read(tensordict, self.record_key)
        if self.dru.relaxed:
            tensordict.set(self.keys.inquiry, self.dru(self.logit(tensordict), record))
            return None
        return Decision(self.get_dist(tensordict), read(tensordict, self.keys.inquiry), record)


class Impatience(MosaicModule):
    """Keeps `"inquiry_urge"` `[*B, 1]`, so that a gate in execution mode does not wait for ever.

    Where a look can wait, a sampled gate learns to ask soon by a small chance at each step, and a
    threshold would never pass that. So each step without a purchase adds to the log-odds that the
    threshold sees. The sum halves every 16 steps, and a purchase clears it. Put it after a binary
    `InquiryGate` that has a memory. Sampling is not changed.

    Args:
        strength: a step adds this times `-log(1 - p)`, where p was its chance of an inquiry.
        learners: `(N,)` for a group.
    """

    def __init__(
        self,
        strength: float = DEFAULTS.impatience,
        *,
        learners: tuple[int, ...] = (),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        self.strength, self.learners, self.keys = number("strength", strength), learners, keys
        self.in_keys = [keys.urge, keys.inquiry, beside(keys.inquiry, "log_prob")]
        self.out_keys = [upcoming(keys.urge)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.keys.urge: 1}, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        urge = read(tensordict, self.keys.urge, UNCARRIED)
        inquiry, log_prob = (read(tensordict, key) for key in self.in_keys[1:])
        urge = (FADING * urge).sub(log_prob, alpha=self.strength).where(inquiry == 0, 0)
        return tensordict.set(self.out_keys[0], urge)


class RandomGate(_Gate):
    """Inquires with the chance `rate`, in execution too. A rate of 1 is the `complete` setup."""

    def __init__(self, rate: float = DEFAULTS.inquiry_rate, *, keys: Keys = KEYS) -> None:
        super().__init__(keys)
        self.rate = number("rate", rate, most=1)
        self.in_keys, self.out_keys = [keys.price], [keys.inquiry, self.owed_key]

    def get_dist(self, tensordict: TensorDictBase) -> Bernoulli:
        """The distribution of the inquiry."""
        rates = torch.full_like(read(tensordict, self.keys.price), self.rate)
        return Bernoulli(rates, validate_args=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.inquire(tensordict, self.get_dist(tensordict).sample())
