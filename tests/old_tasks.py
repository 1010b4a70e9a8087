"""The tasks and setups of the runs in fixtures/. Those runs name them, so they must not change."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from minigrid.wrappers import ImgObsWrapper
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import imrl


class Call(gymnasium.Env):
    """Call a hidden coin three times, for 20 each."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        calls=spaces.Discrete(4, start=1),
        coins=spaces.MultiDiscrete([2, 3]),
        side=spaces.Box(-3, 5, (1,)),
        clock=spaces.Box(0, np.inf, (1,), np.float64),
    )

    def look(self):
        return {
            "calls": 1 + self.calls,
            "coins": self.coins,
            "side": np.float32([8 * self.coins[0] - 3]),
            "clock": np.array([1.7e9 + self.coins[0]]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coins, self.calls = self.np_random.integers([2, 3]), 0
        return self.look(), {"action_mask": np.ones(2, bool)} if self.masks else {}

    def step(self, action):
        self.calls += 1
        info = {"action_mask": np.ones(2, bool)} if self.masks else {}
        return self.look(), self.pay(action), self.calls == 3, False, info

    def pay(self, action):
        return 20.0 * (action == self.coins[0])

    masks = False


class Aim(Call):
    action_space = spaces.Box(-4, 6, (1,))

    def pay(self, action):
        return -abs(float(action[0]) - self.look()["side"].item())


class HalfBounded(Aim):
    action_space = spaces.Box(0, np.inf, (1,))


class Masked(Call):
    masks = True


class Warm(Call):
    observation_space = spaces.Dict(calls=spaces.Discrete(4), heat=spaces.Box(0, 40, (8, 8)))

    def look(self):
        return {"calls": self.calls, "heat": np.full((8, 8), 20 + self.coins[0], np.float32)}


class Bare(Call):
    observation_space = spaces.Discrete(2)

    def look(self):
        return self.coins[0]


class Pairs(EnvBase):
    """Two learners, who each call a coin of their own twice."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        each = (num_envs, 2)
        self.observation_spec = self.spec_of(observation=Unbounded((*each, 1)))
        self.observation_spec["state"] = Unbounded(each)
        self.action_spec = self.spec_of(action=Categorical(2, each))
        self.reward_spec = self.spec_of(reward=Unbounded((*each, 1)))

    def spec_of(self, **specs):
        own = Composite(specs, shape=(*self.batch_size, 2))
        return Composite(agent=own, shape=self.batch_size)

    def _set_seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def _reset(self, tensordict=None):
        first = self.observation_spec.zero()
        return first.set("state", torch.tensor(self.rng.integers(2, size=(len(first), 2))).float())

    def _step(self, tensordict):
        after = tensordict.select("state", ("agent", "observation")).clone()
        calls = after["agent", "observation"].add_(1)
        won = tensordict["agent", "action"] == tensordict["state"]
        return after.set(("agent", "reward"), won[..., None].float()).set("done", calls[:, 0] == 2)

    rng = np.random.default_rng(0)


def grid():
    return ImgObsWrapper(gymnasium.make("MiniGrid-Empty-Random-5x5-v0", max_steps=20))


def whole(seen):
    return seen


vectors = imrl.Task("CartPole-v1", observation=lambda x: x[:, ::2], state=whole)
categories = imrl.Task(Call, observation="calls", state="coins")
mixed = imrl.Task(Call, observation="calls", state=["coins", "side"])
sensor = imrl.Task(Call, observation="calls", state="side", message="side")
explorers = imrl.Task(Call, observation="calls", explorers={"one": "coins", "other": "side"})
reals = imrl.Task(Aim, observation="calls", state="side")
team = imrl.Task(Pairs, group="agent")
picture = imrl.Task(Warm, observation="calls", state="heat")
bare = imrl.Task(Bare, observation=lambda x: 0.0 * x[:, None], state=whole, message=whole)

# The release misread these.
shifted = imrl.Task(Call, observation=lambda x: x["calls"][:, None].float(), state="side")
digits = imrl.Task(Call, observation="calls", state="clock")
bounds = imrl.Task(HalfBounded, observation="calls", state="side")
masked = imrl.Task(Masked, observation="calls", state="side")
codes = imrl.Task(grid, observation=whole, state=whole)


def own_gate(config, env):
    net = imrl.make_network(config, env, "observation", 1, extra=1)
    return imrl.make_policy(config, env, gate=imrl.InquiryGate(net))
