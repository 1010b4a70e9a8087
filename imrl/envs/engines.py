"""Two ways to step a batch of MiniGrid tasks in NumPy: compiled, or on MiniGrid itself.

Each keeps the present `views` and `grids`, which `restart` and `step` change in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from minigrid.envs import DynamicObstaclesEnv, MemoryEnv

from imrl.envs import kernels
from imrl.envs.layouts import LayoutPool, draw_level
from imrl.envs.tasks import encode_state, open_task, world

Outcome = tuple[np.ndarray, np.ndarray, np.ndarray]  # reward, terminated, truncated; each [n, 1]


class Engine:
    """What both engines hold."""

    def __init__(self, env_id: str, count: int, levels: Sequence[int] | None) -> None:
        self.task = task = world(open_task(env_id))
        self.levels = levels
        self.rng = np.random.default_rng()
        self.views = np.zeros((count, task.agent_view_size, task.agent_view_size, 3), np.uint8)
        self.grids = np.zeros((count, task.width + 1, task.height, 3), np.uint8)

    def seed(self, seed: int | None) -> None:
        """Make all that follows the next full restart depend on `seed` alone."""
        self.rng = np.random.default_rng(seed)

    def restart(self, which: np.ndarray, *, fresh: bool) -> None:
        """Begin new episodes at the indices `which`. With `fresh`, no layout is reused."""
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Outcome:
        """Take one action in each environment."""
        raise NotImplementedError

    def save(self) -> dict[str, Any]:
        """What `restore` needs, as tensors and plain values."""
        return {"rng": self.rng.bit_generator.state}

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from `save`. On MiniGrid itself, that is with new episodes."""
        self.rng.bit_generator.state = saved["rng"]
        self.restart(np.arange(len(self.grids)), fresh=True)


class CompiledEngine(Engine):
    """Our kernels, on layouts from MiniGrid's generators."""

    def __init__(self, env_id: str, count: int, levels: Sequence[int] | None) -> None:
        super().__init__(env_id, count, levels)
        self.pool = LayoutPool(self.task, levels)
        self.facts = np.zeros((count, self.pool.facts.shape[1]), np.int64)
        self.everyone = np.arange(count)
        self.memory = isinstance(self.task, MemoryEnv)
        self.obstacles = isinstance(self.task, DynamicObstaclesEnv)

    def seed(self, seed: int | None) -> None:
        super().seed(seed)
        self.pool.clear()

    def restart(self, which: np.ndarray, *, fresh: bool) -> None:
        self.pool.deal(self.grids, self.facts, which, self.rng, fresh=fresh)
        kernels.observe(self.grids, self.facts, which, self.task.see_through_walls, self.views)

    def step(self, actions: np.ndarray) -> Outcome:
        grids, facts, task = self.grids, self.facts, self.task
        self.pool.frames += len(actions)
        if self.obstacles:
            collides = kernels.move_obstacles(grids, facts, actions, self.rng.integers(2**62))
        reward, terminated, truncated = kernels.step(
            grids, facts, actions, task.max_steps, self.memory
        )
        if self.obstacles:
            reward[collides], terminated[collides] = -1, True
        kernels.observe(grids, facts, self.everyone, task.see_through_walls, self.views)
        return reward, terminated, truncated

    def _arrays(self) -> dict[str, np.ndarray]:
        pool = self.pool
        return {
            "views": self.views,
            "grids": self.grids,
            "facts": self.facts,
            "pool_grids": pool.grids[: pool.made],
            "pool_facts": pool.facts[: pool.made],
        }

    def save(self) -> dict[str, Any]:
        tensors = {name: torch.tensor(array) for name, array in self._arrays().items()}
        return super().save() | tensors | {"pool": (self.pool.made, self.pool.frames)}

    def restore(self, saved: dict[str, Any]) -> None:
        self.rng.bit_generator.state = saved["rng"]
        self.pool.made, self.pool.frames = saved["pool"]
        for name, array in self._arrays().items():
            array[:] = saved[name].numpy()


class MiniGridEngine(Engine):
    """MiniGrid itself, one environment after another."""

    def __init__(self, env_id: str, count: int, levels: Sequence[int] | None) -> None:
        super().__init__(env_id, count, levels)
        self.tasks = [open_task(env_id) for _ in range(count)]

    def restart(self, which: np.ndarray, *, fresh: bool) -> None:
        for i in which:
            observation, _ = self.tasks[i].reset(seed=draw_level(self.levels, self.rng))
            self.views[i], self.grids[i] = observation["image"], encode_state(world(self.tasks[i]))

    def step(self, actions: np.ndarray) -> Outcome:
        outcomes = np.empty((3, len(actions), 1), np.float32)
        for i, (task, action) in enumerate(zip(self.tasks, actions.tolist(), strict=True)):
            observation, *outcomes[:, i, 0], _ = task.step(action)
            self.views[i], self.grids[i] = observation["image"], encode_state(world(task))
        return outcomes[0], outcomes[1] > 0, outcomes[2] > 0
