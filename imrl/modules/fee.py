"""A fee on each inquiry, fixed or steered so as to hold a budget."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from imrl.config import DEFAULTS, Config
from imrl.keys import KEYS, Keys
from imrl.modules.base import MosaicModule

AIM = 0.92  # of the budget, so that the noise in a measured EQ stays under it
STEP = 0.1  # the most that the pressure moves after one batch
MOST_PRESSURE = 20.0


class ChannelFee(MosaicModule):
    """Writes `"fee"` `[*B, 1]`, which a learner pays for an inquiry and no explorer earns.

    Put it before the gate. The fee is `cost + scale * (exp(u) - 1)`, and is discounted in the
    warm-up as the price is. With a `budget`, `advance_schedules` steers u by dual ascent on the EQ
    of execution mode. An `InquiryGate` also takes u, as `"fee_pressure"`, off its logit. So it
    answers at once, where learning alone would lag and make the fee swing.
    """

    # A buffer, because a collector's workers receive nothing but the policy's tensors.
    pressure: Tensor

    def __init__(
        self,
        cost: float = DEFAULTS.channel_cost,
        budget: float | None = DEFAULTS.budget,
        *,
        scale: float = DEFAULTS.price_scale,
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        Config(channel_cost=cost, budget=budget, price_scale=scale)
        self.cost, self.budget, self.scale, self.keys = cost, budget, scale, keys
        self.register_buffer("pressure", torch.zeros(()))
        self.in_keys = [keys.observation]
        self.out_keys = [keys.fee, keys.pressure]

    @property
    def fee(self) -> float:
        """What an inquiry now costs, on top of its price."""
        return self.cost + self.scale * math.expm1(self.pressure.item())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys, pressure = self.keys, self.pressure
        shape = (*keys.learners(tensordict), 1)
        tensordict.set(keys.pressure, pressure.new_full(shape, pressure.item()))
        return tensordict.set(keys.fee, pressure.new_full(shape, self.fee))

    def steer(self, eq: float, charge: float = 1.0) -> None:
        """Take one step of dual ascent on `eq`. The budget closes in as the `charge` rises to 1."""
        if self.budget is not None:
            aim = (AIM * self.budget) ** charge
            self.pressure.add_(STEP * (eq - aim) / max(eq, aim)).clamp_(0, MOST_PRESSURE)
