"""Small tasks in which information has a price, and the best net return is known.

`best(price)` gives that return for one episode. A price of 0 gives the return with free
information, and `NEVER` the return with none. Train on one with `--env imrl.tasks:Doors`.
`Lake`, `Maintenance` and `Tracking` need the last message, and what was done since.
"""

from collections.abc import Mapping
from itertools import product
from statistics import NormalDist
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from imrl.envs import Sensor, Task

NAMES = ("Doors", "Measuring", "Lake", "Maintenance", "Tracking", "diagnosis")
NEVER = 1e9


class _Solved(gymnasium.Env[Any, Any]):
    """An episode is `start`, then `move` until it ends or has had `horizon` steps."""

    horizon = 50
    state: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        reward, ended = self.move(action)
        return self.observe(), float(reward), bool(ended), self.steps >= self.horizon, {}

    def start(self) -> None:
        self.state = 0

    def observe(self) -> dict[str, Any]:
        raise NotImplementedError

    def move(self, action: Any) -> tuple[float, bool]:
        """Returns the reward, and whether the episode has ended."""
        raise NotImplementedError


class Doors(_Solved):
    """One step. The learner sees the stake, and wins it by picking the right door of two.

    A look is worth half the stake.
    """

    stakes = np.array([0.1, 0.2, 0.4, 0.8, 1.6])
    observation_space = Dict(observation=Discrete(5), state=Discrete(10))
    action_space = Discrete(2)

    def start(self) -> None:
        self.state = int(self.np_random.integers(10))

    def observe(self) -> dict[str, Any]:
        return {"observation": self.state // 2, "state": self.state}

    def move(self, action: Any) -> tuple[float, bool]:
        return self.stakes[self.state // 2] * (action == self.state % 2), True

    @classmethod
    def best(cls, price: float) -> float:
        """Look where half the stake is more than the price."""
        return float(np.maximum(cls.stakes / 2, cls.stakes - price).mean())


class Measuring(_Solved):
    """The measuring-value task of Krale, Simão and Jansen (2023).

    Action 0 leads from the start to a good place 4 times in 5, and otherwise to a bad one. There
    it ends the episode, and pays 1 in the good place. Action 1 goes back. The learner sees only
    whether it is at the start.
    """

    observation_space = Dict(observation=Discrete(2), state=Discrete(3))
    action_space = Discrete(2)

    def observe(self) -> dict[str, Any]:
        return {"observation": int(self.state > 0), "state": self.state}

    def move(self, action: Any) -> tuple[float, bool]:
        if self.state and not action:
            return self.state == 1, True
        self.state = 0 if action else 1 + int(self.np_random.random() > 0.8)
        return 0, False

    @staticmethod
    def best(price: float) -> float:
        """Never look, or look after each try until the place is good, which takes 1.25 tries."""
        return max(0.8, 1 - 1.25 * price)


class Lake(_Solved):
    """The same paper's frozen lake of 4 by 4, on which a move goes one cell or two.

    Reaching the goal pays 1, and a hole ends the episode. The learner sees nothing unless it looks.
    """

    cells, horizon = "SFFFFHFHFFFHHFFG", 40
    observation_space = Dict(observation=Discrete(1), state=Discrete(16), message=Discrete(16))
    action_space = Discrete(4)

    @classmethod
    def landings(cls, cell: int, action: int) -> tuple[int, int]:
        """The two cells, equally likely, in which a move ends."""
        down, right = [(0, -1), (1, 0), (0, 1), (-1, 0)][action]

        def beside(at: int) -> int:
            return min(3, max(0, at // 4 + down)) * 4 + min(3, max(0, at % 4 + right))

        first = beside(cell)
        return first, first if cls.cells[first] in "HG" else beside(first)

    def observe(self) -> dict[str, Any]:
        return {"observation": 0, "state": self.state, "message": self.state}

    def move(self, action: Any) -> tuple[float, bool]:
        self.state = self.landings(self.state, int(action))[int(self.np_random.random() < 0.5)]
        return self.cells[self.state] == "G", self.cells[self.state] in "HG"

    @classmethod
    def best(cls, price: float, depth: int = 8) -> float:
        """The best of the plans with up to `depth` moves between looks, with no time limit."""
        moves, alive = np.zeros((4, 16, 16)), np.array([cell not in "HG" for cell in cls.cells])
        for action, cell in product(range(4), np.flatnonzero(alive).tolist()):
            np.add.at(moves[action, cell], list(cls.landings(cell, action)), 0.5)
        moves[:, 15, 15] = 1
        plans = []  # from each cell, the chances of being in each, after every list of moves
        for beliefs in np.eye(16)[:, None]:
            found = []
            for _ in range(depth):
                beliefs = np.unique((beliefs @ moves).reshape(-1, 16), axis=0)
                found.append(beliefs)
            plans.append(np.concatenate(found))
        values = np.zeros(16)
        for _ in range(30):
            gains = (values - price) * alive
            values = np.array([(each[:, 15] + np.maximum(0, each @ gains)).max() for each in plans])
        return float(values[0])


class Maintenance(_Solved):
    """A machine wears unseen, and then earns less. Action 1 replaces it.

    The learner sees the machine's age, and can pay to inspect its wear.
    """

    revenue = np.array([100.0, 100, 95, 85, 40, -200])  # of one step, at each level of wear
    wear_chance, replacement, horizon = 0.2, -400.0, 100
    observation_space = Dict(observation=Box(0, 100, (1,)), state=Discrete(6), message=Discrete(6))
    action_space = Discrete(2)

    def start(self) -> None:
        self.state = self.age = 0

    def observe(self) -> dict[str, Any]:
        age = np.array([self.age], np.float32)
        return {"observation": age, "state": self.state, "message": self.state}

    def move(self, action: Any) -> tuple[float, bool]:
        if action:
            self.start()
            return self.replacement, False
        reward, self.age = self.revenue[self.state], self.age + 1
        self.state = min(5, self.state + int(self.np_random.random() < self.wear_chance))
        return reward, False

    @classmethod
    def rule(cls, price: float) -> tuple[np.ndarray, np.ndarray]:
        """When to replace and when to look, at best in the long run.

        Each is a table of the wear last known by the steps since.
        """
        beliefs = cls._beliefs()
        values = np.zeros(beliefs.shape[:2])
        for _ in range(4000):
            new, rule = cls._backup(beliefs, values, price)
            values = (values + new) / 2  # damped, since a machine's life is a cycle
            values -= values[0, 0]
        return rule

    @classmethod
    def best(cls, price: float) -> float:
        """What `rule` nets in one episode. A learner with a clock could get 1% more."""
        beliefs, rule = cls._beliefs(), cls.rule(price)
        values = np.zeros(beliefs.shape[:2])
        for _ in range(cls.horizon):
            values, _ = cls._backup(beliefs, values, price, rule)
        return float(values[0, 0])

    @classmethod
    def _beliefs(cls) -> np.ndarray:
        levels = len(cls.revenue)
        step = np.eye(levels) * (1 - cls.wear_chance) + np.eye(levels, k=1) * cls.wear_chance
        step[-1, -1] = 1
        return np.stack([np.linalg.matrix_power(step, k) for k in range(cls.horizon + 2)], 1)

    @classmethod
    def _backup(
        cls, beliefs: np.ndarray, values: np.ndarray, price: float, rule: Any = None
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """The values one step earlier under `rule`, or under the best one, and that rule."""
        kept = beliefs @ cls.revenue + np.concatenate([values[:, 1:], values[:, -1:]], 1)
        replaced = cls.replacement + values[0, 0]
        replace = replaced > kept if rule is None else rule[0]
        blind = np.where(replace, replaced, kept)
        informed = beliefs @ blind[:, 0] - price
        look = informed > blind if rule is None else rule[1]
        return np.where(look, informed, blind), (replace, look)


class Tracking(_Solved):
    """An error drifts at random, and its square is the cost. The action is a correction."""

    drift = 0.3
    observation_space = Dict(
        observation=Discrete(1),
        state=Box(-np.inf, np.inf, (1,)),
        message=Box(-np.inf, np.inf, (1,)),
    )
    action_space = Box(-3, 3, (1,))

    def observe(self) -> dict[str, Any]:
        error = np.array([self.state], np.float32)
        return {"observation": 0, "state": error, "message": error.copy()}

    def move(self, action: Any) -> tuple[float, bool]:
        left = self.state - float(action[0])
        self.state = left + self.drift * self.np_random.normal()
        return -(left**2), False

    @classmethod
    def best(cls, price: float) -> float:
        """Look at the best even interval, and correct all of the error that is seen."""
        ages = (np.arange(cls.horizon) % every for every in range(1, cls.horizon + 1))
        return float(max(-(cls.drift**2) * age.sum() - price * sum(age[1:] == 0) for age in ages))


class Diagnosis(_Solved):
    """One step. Half of all patients are ill, and the right call (1 for ill) wins the stake.

    The learner sees the stake. The `"swab"` is right 4 times in 5, the `"scan"` is exact, and the
    `"pulse"` tells nothing. `diagnosis` is this task with a price on each.
    """

    stakes = np.array([10.0, 50, 100, 400])
    swab_accuracy = 0.8
    observation_space = Dict(
        {name: Box(-np.inf, np.inf, (1,)) for name in ("observation", "swab", "scan", "pulse")}
    )
    action_space = Discrete(2)

    def start(self) -> None:
        rng = self.np_random
        self.stake, self.state = self.stakes[rng.integers(len(self.stakes))], rng.integers(2)
        shift = NormalDist().inv_cdf(self.swab_accuracy) * (2 * self.state - 1)
        self.readings = {
            "swab": 5000 + 800 * rng.normal(shift),
            "scan": 120 + 30 * self.state,
            "pulse": rng.normal(70, 10),
        }

    def observe(self) -> dict[str, Any]:
        numbers = {"observation": self.stake} | self.readings
        return {name: np.array([number], np.float32) for name, number in numbers.items()}

    def move(self, action: Any) -> tuple[float, bool]:
        return self.stake * (action == self.state), True

    @classmethod
    def best(cls, prices: float | Mapping[str, float]) -> float:
        """For each stake, the best of a guess, a swab and a scan. A second sensor adds nothing."""
        prices = prices if isinstance(prices, Mapping) else {"swab": prices, "scan": prices}
        swabbed = cls.swab_accuracy * cls.stakes - prices["swab"]
        return float(np.max([cls.stakes / 2, swabbed, cls.stakes - prices["scan"]], 0).mean())


# At these prices: guess for a stake of 10, swab for 50 and 100, and scan for 400.
diagnosis = Task(
    Diagnosis,
    sensors={
        "swab": Sensor("swab", price=5),
        "scan": Sensor("scan", price=40),
        "pulse": Sensor("pulse", price=2),
    },
)
