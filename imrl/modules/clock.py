"""The time in an episode, for a critic."""

import torch
from tensordict import TensorDictBase
from torchrl.envs import TensorDictPrimer

from imrl.config import DEFAULTS, number, whole
from imrl.keys import KEYS, Keys, read, upcoming
from imrl.modules.base import UNCARRIED, MosaicModule


class Clock(MosaicModule):
    """Keeps `"clock"` `[*B, 2]`, for episodes that are `terminated` after `horizon` steps.

    It is the share of those that have passed, then how near the end is at the discount `gamma`.
    Put it anywhere in the policy, and give that key as `context` to the critic. That would
    otherwise tell the time by a kept message's age, and blame each purchase for resetting it.

    Args:
        learners: `(N,)` for a group.
    """

    size = 2

    def __init__(
        self,
        horizon: int,
        gamma: float = DEFAULTS.gamma,
        *,
        learners: tuple[int, ...] = (),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        self.horizon, self.gamma = whole("horizon", horizon), number("gamma", gamma, most=1)
        self.learners, self.keys, self.key = learners, keys, keys.own("clock")
        self.in_keys, self.out_keys = [self.key], [upcoming(self.key)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.key: self.size}, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        passed = (read(tensordict, self.key, UNCARRIED)[..., :1] + 1 / self.horizon).clamp(max=1)
        near = self.gamma ** (self.horizon * (1 - passed)) - self.gamma**self.horizon
        return tensordict.set(upcoming(self.key), torch.cat([passed, near], -1))
