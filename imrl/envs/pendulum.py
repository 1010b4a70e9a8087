"""A vector form of Gymnasium's Pendulum, which has none of its own."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

ENTRY_POINT = "gymnasium.envs.classic_control.pendulum:PendulumEnv"


class Pendulums(VectorEnv[Any, Any, Any]):
    """Gymnasium's own `step` broadcasts, so one call of it moves a state `[2, B]`.

    It plays the episodes that `SyncVectorEnv` would from the same seed, and resets by a mask.
    """

    def __init__(self, spec: EnvSpec, count: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.num_envs, self.limit = count, spec.max_episode_steps or np.inf
        pendulum: Any = gymnasium.make(spec).unwrapped
        self.all = pendulum
        self.each = [type(pendulum)() for _ in range(count)]  # for their random streams
        self.single_observation_space = self.all.observation_space
        self.single_action_space = self.all.action_space
        self.all.state, self.steps = np.zeros((2, count)), np.zeros(count, np.int64)
        self.seen = np.zeros((count, 3), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for i in (
            np.flatnonzero(options["reset_mask"]).tolist() if options else range(self.num_envs)
        ):
            self.seen[i], _ = self.each[i].reset(seed=None if seed is None else seed + i)
            self.all.state[:, i], self.steps[i] = self.each[i].state, 0
        return self.seen, {}

    def step(self, actions: np.ndarray) -> Any:
        seen, reward, *_ = self.all.step(actions.T)
        self.seen, self.steps = seen.T.copy(), self.steps + 1
        return self.seen, reward, np.zeros(self.num_envs, np.bool_), self.steps >= self.limit, {}
