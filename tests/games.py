"""Small games whose answers are known on paper, and plain networks to play them with."""

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class MLP(nn.Module):
    """A user's own network: it joins its inputs, and knows nothing of imrl."""

    def __init__(self, inputs, outputs, shape=None):
        super().__init__()
        self.shape = shape or (outputs,)
        self.layers = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, -1)).unflatten(-1, self.shape)


class Guess(EnvBase):
    """One step: guess a hidden coin, to win the stake of the table that you see you are at.

    Guessing wins half the stake on average and knowing wins all of it, so the information is
    worth half the stake. With `learners`, each has its own table and coin, under "agents".
    """

    def __init__(self, stakes=(0.2, 1.0), count=256, learners=None, continuous=False):
        super().__init__(batch_size=[count])
        self.stakes, self.continuous = torch.tensor(stakes), continuous
        self.each = each = (count, learners) if learners else (count,)
        self.at = ("agents",) if learners else ()
        tables = len(stakes)
        action = Bounded(-1, 1, (*each, 1)) if continuous else Categorical(2, each)
        self.observation_spec = self.spec_of("observation", Unbounded((*each, tables)))
        self.observation_spec["state"] = Unbounded((count, (learners or 1) * (tables + 1)))
        self.action_spec = self.spec_of("action", action)
        self.reward_spec = self.spec_of("reward", Unbounded((*each, 1)))

    def spec_of(self, name, spec):
        inner = Composite({name: spec}, shape=self.each)
        return Composite(agents=inner, shape=self.batch_size) if self.at else inner

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None, **kwargs):
        self.table = torch.randint(len(self.stakes), self.each)
        self.coin = torch.randint(2, self.each)
        return self.look(done=False)

    def look(self, done, **more):
        seen = torch.eye(len(self.stakes))[self.table]
        out = TensorDict({"observation": seen, **more}, self.each)
        out = TensorDict({"agents": out}, self.batch_size) if self.at else out
        out["state"] = torch.cat([seen, 2.0 * self.coin[..., None] - 1], -1).flatten(1)
        out["done"] = out["terminated"] = torch.full((*self.batch_size, 1), done)
        return out

    def _step(self, tensordict):
        action = tensordict[(*self.at, "action")]
        guess = action[..., 0] > 0 if self.continuous else action
        return self.look(
            done=True, reward=((guess == self.coin) * self.stakes[self.table])[..., None]
        )
