"""Starting layouts for the compiled engine, made by MiniGrid's own generators."""

from collections.abc import Sequence
from copy import copy
from functools import partial

import numpy as np
from minigrid.minigrid_env import MiniGridEnv
from numba import njit

from imrl.envs.grid.tasks import encode_state

POOL_SIZE = 4096
FIRST_LAYOUTS = 1024
FRAMES_PER_LAYOUT = 1024

Layout = tuple[np.ndarray, list[int]]
Layouts = tuple[np.ndarray, np.ndarray]  # grids and facts


def draw_level(levels: Sequence[int] | None, rng: np.random.Generator) -> int:
    """A seed for MiniGrid's `reset`: one of `levels`, or any of 2**63."""
    return int(rng.integers(2**63) if levels is None else levels[int(rng.integers(len(levels)))])


class LayoutPool:
    """The newest `POOL_SIZE` layouts.

    MiniGrid takes as long to make a layout as the kernels take for hundreds of steps. So after
    the `FIRST_LAYOUTS`, one is made for every `FRAMES_PER_LAYOUT` frames, and the episodes in
    between draw from the pool. With `levels`, the pool is those levels and never changes.
    """

    def __init__(self, task: MiniGridEnv, levels: Sequence[int] | None) -> None:
        self.fixed = levels is not None
        task = copy(task)
        task.gen_obs = dict  # half of a reset, and never read
        self._generate = partial(_generate, task)
        self.known: dict[int, Layout] = {}
        grid, facts = self._generate(0)
        size = POOL_SIZE if levels is None else len(levels)
        self.grids = np.zeros((size, *grid.shape), np.uint8)
        self.facts = np.zeros((size, len(facts)), np.int64)
        for slot, level in enumerate(() if levels is None else levels):
            self.grids[slot], self.facts[slot] = self._generate(int(level))
        self.clear()

    def _remembered(self, level: int) -> Layout:
        """An evaluation plays the same first levels at each price.

        Later ones are not kept, as a trickle of small lasting arrays would break up the heap.
        """
        if level not in self.known:
            if len(self.known) == 2 * FIRST_LAYOUTS:
                del self.known[next(iter(self.known))]
            self.known[level] = self._generate(level)
        return self.known[level]

    def clear(self) -> None:
        """Forget the layouts made so far."""
        self.made = len(self.grids) if self.fixed else 0
        self.frames = FIRST_LAYOUTS * FRAMES_PER_LAYOUT  # not yet spent on a layout

    def deal(
        self,
        grids: np.ndarray,
        facts: np.ndarray,
        which: np.ndarray,
        rng: np.random.Generator,
        *,
        fresh: bool,
    ) -> None:
        """Write a layout at each index in `which`. With `fresh`, each is made anew."""
        due = 0 if self.fixed else len(which) if fresh else self.frames // FRAMES_PER_LAYOUT
        for i in which[:due]:
            slot = self.made % POOL_SIZE
            generate = self._remembered if self.made < FIRST_LAYOUTS else self._generate
            grids[i], facts[i] = generate(draw_level(None, rng))
            self.grids[slot], self.facts[slot] = grids[i], facts[i]
            self.made += 1
            self.frames = max(0, self.frames - FRAMES_PER_LAYOUT)
        rest, pool = which[due:], (self.grids[: self.made], self.facts)
        _draw(pool, rng.random(len(rest)), (grids, facts), rest)


def _generate(task: MiniGridEnv, level: int) -> Layout:
    task.reset(seed=level)
    ends = [*getattr(task, "success_pos", (0, 0)), *getattr(task, "failure_pos", (0, 0))]
    obstacles = [at for ball in getattr(task, "obstacles", ()) for at in ball.cur_pos]
    return encode_state(task), [*task.agent_pos, task.agent_dir, 0, *ends, *obstacles]


@njit(cache=True)
def _draw(pool: Layouts, luck: np.ndarray, dealt: Layouts, which: np.ndarray) -> None:
    """Copy to each index in `which` the layout that its `luck`, from 0 to 1, picks."""
    for at in range(len(which)):
        slot = int(luck[at] * len(pool[0]))
        _copy(pool[0][slot].reshape(-1), dealt[0][which[at]].reshape(-1))
        _copy(pool[1][slot], dealt[1][which[at]])


@njit(inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Numba takes seconds to compile an assignment to a slice."""
    for at in range(len(target)):
        target[at] = source[at]
