"""Generalised advantage estimation for each reward stream."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives.value.functional import generalized_advantage_estimate

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.keys import read, shaped
from imrl.modules import MosaicCritic

MEMORY = 10  # batches in the moving average of the deviation


class MosaicAdvantage(TensorDictModuleBase):
    """Writes `"advantage"` and `"value_target"` under each stream that `critic` values.

    The batch is `[*B, T]`, with consecutive steps along its last dimension. A time-out
    bootstraps from its last observation, and a true end does not.

    Each stream's advantage is centred, and divided by its `scale`: its deviation in the batch, plus
    `floor` times the widest that a moving average of that deviation has been. So the faint traces
    of a first sparse reward count in full, while the noise left in a solved task does not.

    The learner's value target leaves out the level that its payments give to all values alike.

    `rewards` maps a stream's name to its reward's key under `"next"`: by default the market's.
    """

    scale: Tensor
    recent: Tensor
    widest: Tensor

    def __init__(
        self,
        critic: MosaicCritic,
        *,
        gamma: float = DEFAULTS.gamma,
        lmbda: float = DEFAULTS.lmbda,
        floor: float = DEFAULTS.advantage_floor,
    ) -> None:
        super().__init__()
        Config(gamma=gamma, lmbda=lmbda, advantage_floor=floor)
        self.critic, self.gamma, self.lmbda, self.floor = critic, gamma, lmbda, floor
        self.keys = critic.sets[0]
        device = next(critic.parameters(), torch.empty(0)).device
        self.register_buffer("scale", torch.ones(len(critic.streams), device=device))
        self.register_buffer("recent", torch.zeros(len(critic.streams), device=device))
        self.register_buffer("widest", torch.zeros(len(critic.streams), device=device))
        self.rewards: dict[str, NestedKey] = {name: (name, "reward") for name in critic.streams}
        self.in_keys = [*critic.in_keys, "next"]
        self.out_keys = [
            (stream, name) for stream in critic.streams for name in ("advantage", "value_target")
        ]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ImrlError("the advantage needs a batch whose last dimension is time.")
        time, after = tensordict.ndim - 1, read(tensordict, "next")
        # Where the following frame does not continue this one. Elsewhere its value is reused.
        cut = read(after, "done").squeeze(-1).clone()
        cut[..., -1] = True
        if (trajectory := tensordict.get(("collector", "traj_ids"), None)) is not None:
            cut[..., :-1] |= trajectory[..., :-1] != trajectory[..., 1:]
        needed = after.select(*self.critic.in_keys, self.keys.observation, strict=False)
        at_cuts = self.critic.values(needed[cut])

        for index, (stream, value) in enumerate(self.critic.values(tensordict).items()):
            key = self.rewards[stream]
            reward = shaped(read(after, key, "Add InformationMarket."), value.shape, key)
            following = value.roll(-1, time).index_put_((cut,), at_cuts[stream])
            terminated = _flag(after, stream, "terminated", value)
            if key == (self.keys.learner, "reward"):
                paid = after.get(self.keys.reward, reward) - reward
                reward = reward + self._rebate(paid, terminated)
            done = _flag(after, stream, "done", value) | _spread(cut, value)
            advantage, target = generalized_advantage_estimate(
                self.gamma, self.lmbda, value, following, reward, done, terminated, time_dim=time
            )
            deviation, mean = torch.std_mean(advantage, correction=0)
            if deviation.isfinite():
                self.recent[index].lerp_(deviation, 1 / MEMORY)
                self.widest[index].clamp_(min=self.recent[index])
            self.scale[index] = deviation + self.floor * self.widest[index] + 1e-8
            advantage = (advantage - mean) / self.scale[index]
            tensordict.set((stream, "advantage"), advantage).set((stream, "value_target"), target)
        return tensordict

    def _rebate(self, paid: Tensor, terminated: Tensor) -> Tensor:
        """Shaping by a constant potential, which cancels the mean payment and changes no choice.

        Without it, the first charges lower every value. When the gate then shuts, the values of
        rarely seen states stay low, and the learner is taught to keep away from anything new.
        """
        shares = torch.where(terminated, 1.0, 1 - self.gamma)
        return shares * (paid.mean() / shares.mean().clamp(min=1e-8))


def _flag(after: TensorDictBase, stream: str, name: str, like: Tensor) -> Tensor:
    own = after.get((stream, name), None)
    return _spread(read(after, name) if own is None else own, like)


def _spread(flag: Tensor, like: Tensor) -> Tensor:
    return flag.view(*flag.shape, *[1] * (like.ndim - flag.ndim)).expand_as(like)
