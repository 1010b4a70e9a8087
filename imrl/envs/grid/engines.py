"""Two ways to step a batch of MiniGrid tasks: compiled, or on MiniGrid itself.

Each keeps the present `grids`, which `restart` and `step` change in place.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from minigrid.envs import DynamicObstaclesEnv, MemoryEnv
from minigrid.wrappers import ReseedWrapper
from torch import Tensor
from torchrl.data import Composite, MultiCategorical, Unbounded

from imrl.envs.actions import actions_of_space
from imrl.envs.engine import Engine, Outcome
from imrl.envs.grid import kernels
from imrl.envs.grid.layouts import LayoutPool, draw_level
from imrl.envs.grid.tasks import contents_of, encode_state, image_of, world
from imrl.envs.gym import InTurnEngine
from imrl.envs.sources import layers

_CODES = (11, 6, 7)  # kinds of object, colours, and states or what a box holds


class CompiledEngine(Engine):
    """Our kernels, on layouts from MiniGrid's generators."""

    compiled = True

    def __init__(self, env: gymnasium.Env, count: int, levels: Sequence[int] | None) -> None:
        super().__init__(count)
        self.task = task = world(env)
        self.actions = actions_of_space(task.action_space)
        self.views = np.zeros((count, task.agent_view_size, task.agent_view_size, 3), np.uint8)
        self.grids = np.zeros((count, task.width + 1, task.height, 3), np.uint8)
        self.spec = Composite(
            observation=Unbounded(self.views.shape),
            state=Unbounded(self.grids.shape),
            shape=[count],
        )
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

    def look(self) -> dict[str, Tensor]:
        return {"observation": torch.from_numpy(self.views), "state": torch.from_numpy(self.grids)}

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


class MiniGridEngine(InTurnEngine):
    """MiniGrid itself, under its wrappers. It adds an `"observation"` and a `"state"`.

    Args:
        pictures: the paths of the arrays whose bytes are not MiniGrid's codes.
        alone: show only those two, as the compiled engine does.
    """

    def __init__(
        self,
        envs: list[gymnasium.Env],
        levels: Sequence[int] | None,
        pictures: frozenset[tuple[str, ...]],
        *,
        alone: bool,
    ) -> None:
        super().__init__(envs)
        self.levels, self.pictures, self.alone = levels, pictures, alone
        self.reseeds = any(isinstance(each, ReseedWrapper) for each in layers(envs[0]))
        task = world(envs[0])
        self.grids = np.zeros((self.count, task.width + 1, task.height, 3), np.uint8)
        # A function that was written for one array must not be handed a dict with the state.
        self.whole = None if isinstance(self.spec, Composite) else "observation"
        added = self._added(self.spec, Unbounded(self.grids.shape))
        if not (alone or self.whole):
            self.added = frozenset(added.keys() - self.spec.keys())
        self.spec = Composite(added, shape=[self.count])

    def _seeds(self, count: int, *, fresh: bool) -> Sequence[int | None]:
        if self.levels is None and (self.reseeds or not fresh):
            return [None] * count  # a seed would override a ReseedWrapper's own
        return [draw_level(self.levels, self.rng) for _ in range(count)]

    def restart(self, which: np.ndarray, *, fresh: bool) -> None:
        super().restart(which, fresh=fresh)
        for at in which.tolist() if self.levels else ():  # a level fixes only the layout
            world(self.envs[at]).np_random = np.random.default_rng(self.rng.integers(2**63))
        self._encode(which)

    def step(self, actions: np.ndarray) -> Outcome:
        outcome = super().step(actions)
        self._encode(np.flatnonzero(~self.idle))
        return outcome

    def _encode(self, which: np.ndarray) -> None:
        for at in filter(range(self.count)[self.own].__contains__, which.tolist()):
            self.grids[at] = encode_state(world(self.envs[at]))

    def look(self) -> Any:
        return self._added(self._widened(super().look()), torch.from_numpy(self.grids[self.own]))

    def _widened(self, seen: Any, path: tuple[str, ...] = ()) -> Any:
        """On MiniGrid, bytes are read as codes."""
        if isinstance(seen, dict):
            return {name: self._widened(each, (*path, name)) for name, each in seen.items()}
        return seen.short() if path in self.pictures else seen

    def _added(self, given: Any, state: Any) -> dict[str, Any]:
        image = image_of(given)
        added = ({} if image is None else {"observation": image}) | {"state": state}
        return added if self.alone or self.whole else added | dict(given.items())


def mark_codes(engine: Engine, env: gymnasium.Env, name: str) -> None:
    """Declare the codes of `env` as categories, where `engine` steps it in a user's own batch."""
    if not contents_of(env, name, played=False).codes:
        return
    shape = (engine.count, *image_of(env.reset()[0]).shape)
    codes = MultiCategorical(torch.tensor(_CODES).expand(shape[1:])).expand(shape)
    if not isinstance(engine.spec, Composite):
        engine.spec = codes
        return
    engine.spec = engine.spec.clone()
    for key, spec in list(engine.spec.items(True, True)):
        engine.spec[key] = codes if spec.shape == shape else spec
