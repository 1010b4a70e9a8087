"""Generalised advantage estimation for each reward stream."""

import math

import numpy as np
import torch
from numba import njit
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.keys import read, shaped
from imrl.modules import MosaicCritic
from imrl.nn.arrays import array, tensor_like

Array = np.ndarray
MEMORY = 10  # batches in the moving average of the deviation


class MosaicAdvantage(TensorDictModuleBase):
    """Writes `"advantage"` and `"value_target"` under each stream that `critic` values.

    The batch is `[*B, T]`, with consecutive steps along its last dimension. A time-out
    bootstraps from its last observation, and a true end does not.

    Each stream's advantage is centred, and divided by its `scale`: its deviation in the batch, plus
    `floor` times the widest that a moving average of that deviation has been. So the faint traces
    of a first sparse reward count in full, while the noise left in a solved task does not.

    The learner's value target leaves out the level that its payments give to all values alike.
    `("learner", "weight")` is 0 where a learner was not active, and the loss leaves that out.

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
            *(
                (stream, name)
                for stream in critic.streams
                for name in ("advantage", "value_target")
            ),
            (self.keys.learner, "weight"),
        ]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise ImrlError("the advantage needs a batch whose last dimension is time.")
        keys, after = self.keys, read(tensordict, "next")
        # Where the following frame does not continue this one. Elsewhere its value is reused.
        cut = read(after, "done").squeeze(-1).clone()
        cut[..., -1] = True
        if (trajectory := tensordict.get(("collector", "traj_ids"), None)) is not None:
            cut[..., :-1] |= trajectory[..., :-1] != trajectory[..., 1:]
        needed = after.select(*self.critic.in_keys, keys.observation, strict=False)
        at_cuts, values = self.critic.values(needed[cut]), self.critic.values(tensordict)
        active = tensordict.get(
            keys.active, torch.ones_like(values[keys.learner], dtype=torch.bool)
        )
        tensordict.set((keys.learner, "weight"), active.float())

        def steps(entry: Tensor) -> Array:
            """As `[B, T, N]`."""
            return array(entry).reshape(math.prod(cut.shape[:-1]), cut.shape[-1], -1)

        playing = steps(active)
        for index, (stream, value) in enumerate(values.items()):
            key = self.rewards[stream]
            reward = steps(shaped(read(after, key, "Add InformationMarket."), value.shape, key))
            following = value.roll(-1, cut.ndim - 1).index_put_((cut,), at_cuts[stream])
            terminated, done = (
                np.broadcast_to(steps(after.get((stream, name), read(after, name))), reward.shape)
                for name in ("terminated", "done")
            )
            counted = playing if stream == keys.learner else playing.max(-1, keepdims=True)
            if key == (keys.learner, "reward") and keys.reward in after.keys(include_nested=True):
                reward = reward + self._rebate(
                    steps(after.get(keys.reward)) - reward, terminated, counted
                )
            errors = reward + self.gamma * steps(following) * ~terminated - steps(value)
            advantage = _accumulate(errors, done | steps(cut), self.gamma * self.lmbda)
            target = tensor_like(advantage.reshape(value.shape), value) + value
            advantage = self._normalised(advantage, counted, index).reshape(value.shape)
            tensordict.set((stream, "advantage"), tensor_like(advantage, value))
            tensordict.set((stream, "value_target"), target)
        return tensordict

    def _normalised(self, advantage: Array, counted: Array, index: int) -> Array:
        played = advantage[counted] if counted.any() else advantage
        with np.errstate(invalid="ignore", over="ignore"):  # the loss reports what is not finite
            mean, deviation = played.mean(), float(played.std(dtype=np.float64))
            if math.isfinite(deviation):
                self.recent[index] += (deviation - self.recent[index].item()) / MEMORY
                self.widest[index].clamp_(min=self.recent[index])
            self.scale[index] = scale = deviation + self.floor * self.widest[index].item() + 1e-8
            return (advantage - mean) / scale

    def _rebate(self, paid: Array, terminated: Array, counted: Array) -> Array:
        """Shaping by a constant potential, which cancels the mean payment and changes no choice.

        Without it, the first charges lower every value. When the gate then shuts, the values of
        rarely seen states stay low, and the learner is taught to keep away from anything new.
        """
        shares = np.where(terminated, 1, 1 - self.gamma).astype(paid.dtype) * counted
        return shares * (paid.sum() / max(shares.sum(), 1e-8))


@njit(cache=True)
def _accumulate(errors: Array, done: Array, decay: float) -> Array:
    """Each step's error, plus the decayed errors that follow it in its episode."""
    out = errors.copy()
    for b in range(out.shape[0]):
        for t in range(out.shape[1] - 2, -1, -1):
            for n in range(out.shape[2]):
                if not done[b, t, n]:
                    out[b, t, n] += decay * out[b, t + 1, n]
    return out
