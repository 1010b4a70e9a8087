"""What a little random play tells of a task: the sizes of its rewards and of its numbers."""

import math
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from imrl.config import DEFAULTS
from imrl.keys import Keys

ENVS, STEPS = 16, 256
KEPT_EVERY = 5  # steps, so that a survey of large pictures stays small


class Scales(NamedTuple):
    """The units of prices and of values, to two digits.

    `value` is the typical discounted return. `reward` lies midway, in ratio, between that and one
    typical reward: a message shapes more than its own step, and less than the whole return.
    Both are 1 where a rare success pays 1.
    """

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
    rewards, ends = map(np.array, zip(*steps, strict=True))
    if not rewards.any():
        return Survey(Scales(), torch.cat(views))
    returns = rewards.copy()
    for step in reversed(range(STEPS - 1)):
        returns[step] += DEFAULTS.gamma * returns[step + 1] * ~ends[step]
    single = math.sqrt(np.square(rewards[rewards != 0]).mean())
    value = max(single, math.sqrt(np.square(returns).mean()))
    rounded = (float(f"{size:.2g}") for size in (math.sqrt(single * value), value))
    return Survey(Scales(*rounded), torch.cat(views))
