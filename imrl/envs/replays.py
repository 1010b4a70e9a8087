"""Finding a task whose copies all read one table from the top."""

from functools import partial

import numpy as np
import torch

from imrl.envs.engine import Array
from imrl.envs.random_play import STEPS, random_actions
from imrl.envs.views import Views
from imrl.seeding import forked_rngs, seed_all

LONGEST_CYCLE = 8  # episodes, which is as many as a copy plays in a last evaluation
TURNS = 7  # in three such cycles. A longer cycle has fewer, and random numbers about 15
MOST_NUMBERS = 4096  # that are compared in one array


@torch.no_grad()
def replays(views: Views) -> bool:
    """Whether some numbers go through one long series in every copy, whatever the seed."""
    if views.engine.count == 1:
        return False
    with forked_rngs():
        first = _starts(views, 0)
        series = first[:, 0]
        rounded = partial(np.isclose, rtol=1e-9, atol=1e-6)
        cycles = [rounded(series[n:], series[:-n]).all(0) for n in range(1, LONGEST_CYCLE + 1)]
        fixed = (first == first[:, :1]).all((0, 1)) & ~np.any(cycles, 0)
        if not fixed.any():
            return False
        series = series[:, fixed]
        again, other = (_starts(views, seed)[:, 0, fixed] for seed in (0, 1))
        if np.array_equal(again, series) and not np.array_equal(other, series):
            return False  # the seed draws each start for the whole batch
        # Numbers that seldom turn may be a clock's or a curriculum's, in a task that has chance.
        return any(_turns(each) >= TURNS for each in series.T) or _has_no_chance(views)


def _turns(series: Array) -> int:
    """How often it goes from rising to falling, or back."""
    moves = np.sign(np.diff(series))
    return int(np.count_nonzero(np.diff(moves[moves != 0])))


def _numbers(views: Views) -> Array:
    """A row for each copy, from before the views, which may add noise."""
    parts = (each.reshape(views.engine.count, -1) for each in views.raw().values())
    kept = [each[:, :: each.shape[1] // MOST_NUMBERS + 1] for each in parts]
    return np.nan_to_num(np.concatenate(kept, 1, dtype=np.float64), posinf=0, neginf=0)


def _starts(views: Views, seed: int) -> Array:
    engine, starts, rng = views.engine, [], np.random.default_rng(0)
    seed_all(seed)
    engine.seed(seed)
    for episode in range(3 * LONGEST_CYCLE):
        if episode:  # a step may be what moves on to the next row
            engine.step(random_actions(views, rng))
        engine.restart(np.arange(engine.count), fresh=not episode or engine.resets_late)
        starts.append(_numbers(views))
    return np.stack(starts)


def _has_no_chance(views: Views) -> bool:
    """Whether the same actions give every copy the same episode."""
    engine, rng = views.engine, np.random.default_rng(0)
    for _ in range(STEPS):
        if ((seen := _numbers(views)) != seen[0]).any():
            return False
        alike = random_actions(views, rng)[:1].repeat(engine.count, 0)
        reward, terminated, truncated = engine.step(alike)
        ended = terminated | truncated
        if (reward != reward[0]).any() or ended.any():
            return bool((reward == reward[0]).all() and ended.all())
    return True
