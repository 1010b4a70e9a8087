"""Environments of a user's own, for runs to import."""

import gymnasium
import numpy as np
from gymnasium import spaces

import imrl


class Coin(gymnasium.Env):
    """Call a hidden coin three times, for `stake` each. It is tossed once an episode.

    Guessing wins half of the stakes. One look at the coin wins them all, if it is remembered.
    """

    action_space = spaces.Discrete(2, start=5)
    observation_space = spaces.Dict(
        observation=spaces.Discrete(4, start=1), state=spaces.Box(-1, 1, (1,), np.float64)
    )

    def __init__(self, stake=1.0):
        self.stake = stake

    def look(self):
        return {"observation": 1 + self.calls, "state": np.array([2.0 * self.coin - 1])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.calls = self.np_random.integers(2), 0
        return self.look(), {}

    def step(self, action):
        self.calls += 1
        return self.look(), self.stake * (action == 5 + self.coin), self.calls == 3, False, {}


def coin():
    return Coin()


def three_at_once():
    return gymnasium.vector.SyncVectorEnv([Coin] * 3)


sensor = imrl.Task(coin, message="state")
two_explorers = imrl.Task(coin, explorers={"blind": "observation", "knows": "state"})
cartpole = imrl.Task("CartPole-v1", observation=lambda x: x[:, ::2], state=lambda x: x)


def relay(learners=3):
    """A PettingZoo game. Learner i calls its own hidden coin i + 1 times, and is then done."""
    from pettingzoo import ParallelEnv

    class Relay(ParallelEnv):
        metadata = {}  # noqa: RUF012
        possible_agents = [f"agent_{i}" for i in range(learners)]  # noqa: RUF012
        state_space = spaces.Box(-1, 1, (learners,))

        def observation_space(self, agent):
            return spaces.Box(0, learners, (1,))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def state(self):
            return np.float32(2 * self.coins - 1)

        def reset(self, seed=None, options=None):
            if seed is not None or not hasattr(self, "rng"):
                self.rng = np.random.default_rng(seed)
            self.agents, self.calls = list(self.possible_agents), 0
            self.coins = self.rng.integers(2, size=learners)
            return {name: np.float32([0]) for name in self.agents}, {
                name: {} for name in self.agents
            }

        def step(self, actions):
            self.calls += 1
            live = {name: self.possible_agents.index(name) for name in self.agents}
            self.agents = [name for name, i in live.items() if i >= self.calls]
            return (
                {name: np.float32([self.calls]) for name in live},
                {name: float(actions[name] == self.coins[i]) for name, i in live.items()},
                {name: name not in self.agents for name in live},
                dict.fromkeys(live, False),
                {name: {} for name in live},
            )

    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(Relay(), return_state=True, use_mask=True, done_on_any=False)


relay_team = imrl.Task(relay, group="agent")


class Plain(gymnasium.Env):
    """Guess a hidden bit, drawn anew at each step. The learner sees the time."""

    observation_space = spaces.Dict(observation=spaces.Box(0, 9), state=spaces.Box(0, 1))
    action_space, steps = spaces.Discrete(2), 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bit = 0, self.draw()
        return self.show(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.t, self.bit = self.t + 1, self.draw()
        return self.show(), reward, self.t >= self.steps, False, self.info()

    def draw(self):
        return int(self.np_random.integers(2))

    def show(self):
        return {"observation": np.float32([self.t]), "state": np.float32([self.bit])}

    def info(self):
        return {}

    def pay(self, action):
        return float(np.all(action == self.bit))


def variant(**members):
    """`Plain`, with other members."""
    return type("Plain", (Plain,), members)


def play(source, steps=8, envs=4, seed=0):
    return imrl.make_env(source, envs, seed).rollout(steps, break_when_any_done=False)
