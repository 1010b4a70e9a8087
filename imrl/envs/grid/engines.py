"""Two ways to step a batch of MiniGrid tasks in NumPy: compiled, or on MiniGrid itself.

Each keeps the present `views` and `grids`, which `restart` and `step` change in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from minigrid.envs import DynamicObstaclesEnv, MemoryEnv
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite

from imrl.envs.engine import Engine, Outcome
from imrl.envs.grid import kernels
from imrl.envs.grid.layouts import LayoutPool, draw_level
from imrl.envs.grid.tasks import encode_state, objects_of, open_task, world


class GridEngine(Engine):
    """What both engines hold. `objects` lists what the task can show."""

    def __init__(self, env_id: str, count: int, levels: Sequence[int] | None) -> None:
        super().__init__(count)
        self.objects, self.levels = objects_of(env_id), levels
        self.task = task = world(open_task(env_id))
        self.views = np.zeros((count, task.agent_view_size, task.agent_view_size, 3), np.uint8)
        self.grids = np.zeros((count, task.width + 1, task.height, 3), np.uint8)
        self.action_spec = Categorical(int(task.action_space.n), [count])
        self.spec = Composite(
            observation=Bounded(0, kernels.AGENT, self.views.shape, dtype=torch.uint8),
            state=Bounded(0, kernels.AGENT, self.grids.shape, dtype=torch.uint8),
            shape=[count],
        )

    def look(self) -> dict[str, Tensor]:
        return {"observation": torch.from_numpy(self.views), "state": torch.from_numpy(self.grids)}


class CompiledEngine(GridEngine):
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

    def restore(self, saved: dict[str, Any]) -> bool:
        self.rng.bit_generator.state = saved["rng"]
        self.pool.made, self.pool.frames = saved["pool"]
        for name, array in self._arrays().items():
            array[:] = saved[name].numpy()
        return True


class MiniGridEngine(GridEngine):
    """MiniGrid itself, one environment after another."""

    def __init__(self, env_id: str, count: int, levels: Sequence[int] | None) -> None:
        super().__init__(env_id, count, levels)
        self.tasks = [open_task(env_id) for _ in range(count)]

    def restart(self, which: np.ndarray, *, fresh: bool) -> None:
        for i in which:
            observation, _ = self.tasks[i].reset(seed=draw_level(self.levels, self.rng))
            self.views[i], self.grids[i] = observation["image"], encode_state(world(self.tasks[i]))

    def step(self, actions: np.ndarray) -> Outcome:
        outcomes = np.zeros((3, len(actions), 1), np.float32)
        for i in np.flatnonzero(~self.idle):
            task = self.tasks[i]
            observation, *outcomes[:, i, 0], _ = task.step(int(actions[i]))
            self.views[i], self.grids[i] = observation["image"], encode_state(world(task))
        return outcomes[0], outcomes[1] > 0, outcomes[2] > 0
