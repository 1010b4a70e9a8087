"""The time in an episode, for a critic."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import TensorDictPrimer

from imrl.keys import KEYS, Keys, read, upcoming
from imrl.modules.base import UNCARRIED, MosaicModule

HALF_LIVES = (8, 32, 128)  # steps
LIMIT = 3.0


class Clock(MosaicModule):
    """Keeps `"episode_clock"` `[*B, 3]`: the time since the episode began, for the critic.

    Each number goes from 0 towards 3, by half of what is left every 8, 32 and 128 steps. Put it in
    any policy that keeps a message, and give that key to the critic as `context`. The critic would
    otherwise tell the time by the message's age, and blame a purchase for any trend or deadline.
    It also serves a task that terminates at a fixed time, where the end would come as a surprise.

    Args:
        learners: `(N,)` for a group.
    """

    size = len(HALF_LIVES)
    rates: Tensor

    def __init__(self, *, learners: tuple[int, ...] = (), keys: Keys = KEYS) -> None:
        super().__init__()
        self.learners, self.keys, self.key = learners, keys, keys.own("episode_clock")
        self.register_buffer("rates", 1 - 0.5 ** (1 / torch.tensor(HALF_LIVES)), persistent=False)
        self.in_keys, self.out_keys = [self.key], [upcoming(self.key)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.key: self.size}, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        clock = read(tensordict, self.key, UNCARRIED)
        return tensordict.set(upcoming(self.key), clock + self.rates * (LIMIT - clock))
