"""Gates: modules that write `"inquiry"`. A setup is a choice of gate."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from imrl.config import DEFAULTS, Config
from imrl.keys import KEYS, Keys, beside, read, shaped
from imrl.modules.base import Choice, MosaicModule, executing
from imrl.nn import DRU


class InquiryGate(MosaicModule):
    """The learner's decision to buy: `"observation"` and `"price"` to `"inquiry"` `[*B, 1]`.

    With the binary DRU it also writes `"inquiry_log_prob"`, and learns by PPO. With the relaxed
    one it writes `"inquiry_noise"`, and learns by backpropagation.

    Args:
        net: maps `(observation, price)` to a logit shaped like the price.
        dru: turns the logit into an inquiry. By default, `DRU()`.
    """

    def __init__(self, net: nn.Module, dru: DRU | None = None, *, keys: Keys = KEYS) -> None:
        super().__init__()
        self.net, self.dru, self.keys = net, dru or DRU(), keys
        self.record_key = beside(keys.inquiry, "noise" if self.dru.relaxed else "log_prob")
        self.in_keys = [keys.observation, keys.price]
        self.out_keys = [keys.inquiry, self.record_key]

    def _logit(self, tensordict: TensorDictBase) -> Tensor:
        keys = self.keys
        price = shaped(read(tensordict, keys.price), (*keys.learners(tensordict), 1), keys.price)
        logit = self.net(read(tensordict, keys.observation), price)
        return shaped(logit, price.shape, keys.inquiry)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        logit, dru = self._logit(tensordict), self.dru
        noise = torch.randn_like(logit)
        inquiry = dru(logit, None if executing() else noise)
        record = noise if dru.relaxed else dru.score(logit, inquiry)[0]
        return tensordict.set(self.keys.inquiry, inquiry).set(self.record_key, record)

    def replay(self, tensordict: TensorDictBase) -> Choice | None:
        logit, key = self._logit(tensordict), self.keys.inquiry
        record = read(tensordict, self.record_key)
        if self.dru.relaxed:
            tensordict.set(key, self.dru(logit, record))
            return None
        log_prob, bonus = self.dru.score(logit, read(tensordict, key))
        return Choice(key, log_prob, record, bonus)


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
