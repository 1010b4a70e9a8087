"""Gates: modules that write `"inquiry"`. A setup is a choice of gate."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from imrl.config import DEFAULTS, Config
from imrl.keys import KEYS, Keys, beside, read, shaped
from imrl.modules.base import Choice, MosaicModule, executing, progress, second_input
from imrl.nn import DRU


class InquiryGate(MosaicModule):
    """The learner's decision to buy: `"observation"` and `"price"` to `"inquiry"` `[*B, 1]`.

    With the binary DRU it also writes `"inquiry_log_prob"`, and learns by PPO. With the relaxed
    one it writes `"inquiry_noise"`, and learns by backpropagation.

    Args:
        net: maps `(observation, price)` to a logit shaped like the price.
        dru: turns the logit into an inquiry. By default, `DRU()`.
        unit: prices reach `net` in this unit, such as the task's reward scale.
        rivals: the keys of other explorers' prices, to follow the price.
        context: keys of more numbers `[*B, n]`, such as a memory, to follow those.
        sampling: the share of steps on which the binary gate is sampled, and learns, by the end of
            `fade`. On the others it is thresholded. A gate that is always sampled can settle on a
            coin, whose threshold then leads to states that the actor has never met.
        fade: the frames between which `advance_schedules` takes that share from 1 to `sampling`.
    """

    share: Tensor

    def __init__(
        self,
        net: nn.Module,
        dru: DRU | None = None,
        *,
        unit: float = 1.0,
        rivals: Sequence[NestedKey] = (),
        context: Sequence[NestedKey] = (),
        sampling: float = 1.0,
        fade: tuple[int, int] = (DEFAULTS.warmup, 2 * DEFAULTS.warmup),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        Config(reward_scale=unit, gate_sampling=sampling)
        self.net, self.dru, self.unit, self.keys = net, dru or DRU(), unit, keys
        self.prices, self.context = (keys.price, *rivals), tuple(context)
        self.record_key = beside(keys.inquiry, "noise" if self.dru.relaxed else "log_prob")
        self.in_keys = [keys.observation, *self.prices, *context]
        self.out_keys = [keys.inquiry, self.record_key]
        self.sampling, self.fade = 1.0 if self.dru.relaxed else sampling, fade
        self.sampled_key = beside(keys.inquiry, "sampled")
        if self.sampling < 1:
            self.register_buffer("share", torch.ones(()))
            self.out_keys = [*self.out_keys, self.sampled_key]

    def advance(self, frames: int) -> None:
        """Set the share of sampled steps to what is due after `frames` frames."""
        if self.sampling < 1:
            self.share.fill_(1 + (self.sampling - 1) * progress(frames, *self.fade))

    def _logit(self, tensordict: TensorDictBase) -> Tensor:
        keys = self.keys
        shape = (*keys.learners(tensordict), 1)
        prices = [shaped(read(tensordict, key), shape, key) for key in self.prices]
        if self.unit != 1:
            prices = [price / self.unit for price in prices]
        second = second_input(tensordict, prices, self.context)
        logit = shaped(self.net(read(tensordict, keys.observation), *second), shape, keys.inquiry)
        pressure = tensordict.get(keys.pressure, None)
        return logit if pressure is None else logit.sub(pressure, alpha=self.dru.sigma)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        logit, dru = self._logit(tensordict), self.dru
        noise = torch.randn_like(logit)
        if self.sampling < 1:
            sampled = torch.empty_like(logit).bernoulli_(self.share.item())
            noise *= sampled
            tensordict.set(self.sampled_key, sampled)
        inquiry = dru(logit, None if executing() else noise)
        record = noise if dru.relaxed else dru.score(logit, inquiry).log_prob
        return tensordict.set(self.keys.inquiry, inquiry).set(self.record_key, record)

    def replay(self, tensordict: TensorDictBase) -> Choice | None:
        logit, key = self._logit(tensordict), self.keys.inquiry
        record = read(tensordict, self.record_key)
        if self.dru.relaxed:
            tensordict.set(key, self.dru(logit, record))
            return None
        score = self.dru.score(logit, read(tensordict, key))
        return Choice(key, score, record, tensordict.get(self.sampled_key, None))


class RandomGate(MosaicModule):
    """Inquires with the chance `rate`, in execution too. A rate of 1 is the `complete` setup."""

    def __init__(self, rate: float = DEFAULTS.inquiry_rate, *, keys: Keys = KEYS) -> None:
        super().__init__()
        Config(inquiry_rate=rate)
        self.rate, self.keys = rate, keys
        self.in_keys = [keys.price]
        self.out_keys = [keys.inquiry]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        price = read(tensordict, self.keys.price)
        return tensordict.set(self.keys.inquiry, torch.empty_like(price).bernoulli_(self.rate))
