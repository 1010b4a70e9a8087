"""What a little random play tells of a task: the sizes of its rewards and of its numbers."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from imrl.config import DEFAULTS
from imrl.keys import Keys

ENVS, STEPS = 16, 256
KEPT_EVERY = 5  # steps, so that a survey of large pictures stays small


class Scales(NamedTuple):
    """The typical size of a reward that is not 0, and of a discounted return."""

    reward: float = 1.0
    value: float = 1.0


class Survey(NamedTuple):
    """`views` holds a sample of each view, along its first dimension."""

    scales: Scales
    views: TensorDictBase


@torch.no_grad()
def survey(env: EnvBase, keys: Keys) -> Survey:
    """Play `env` at random. Seed it, and PyTorch, first."""
    now, views, steps = env.reset(), [], []
    for step in range(STEPS):
        if step % KEPT_EVERY == 0:
            views.append(now.select(*env.observation_spec.keys(True, True)))
        taken, now = env.step_and_maybe_reset(env.rand_action(now))
        reward = taken["next", keys.reward].flatten(1).double().numpy()
        steps.append((reward, taken["next", "done"].numpy()))
    returns: list[Any] = [0.0]
    for reward, done in reversed(steps):
        returns.append(reward + DEFAULTS.gamma * returns[-1] * ~done)
    rewards = np.array([reward for reward, _ in steps])
    if not rewards.any():
        return Survey(Scales(), torch.cat(views))
    size = _root_mean_square(rewards[rewards != 0])
    return Survey(
        Scales(size, max(size, _root_mean_square(np.array(returns[1:])))), torch.cat(views)
    )


def _root_mean_square(values: np.ndarray) -> float:
    return float(f"{math.sqrt(np.square(values).mean()):.2g}")  # round, since it is a rough unit
