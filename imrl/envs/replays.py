"""Finding a task whose copies all read one table from the top."""

import numpy as np
import torch

from imrl.envs.engine import Array
from imrl.envs.random_play import STEPS
from imrl.envs.views import Views
from imrl.seeding import forked_rngs, seed_all

LONGEST_CYCLE = 8  # episodes, which is as many as a copy plays in a last evaluation
MOST_NUMBERS = 4096  # that are compared in one array


@torch.no_grad()
def replays(views: Views) -> bool:
    """Whether some numbers go through one long series in every copy, whatever the seed."""
    if views.engine.count == 1:
        return False
    with forked_rngs():
        first = _starts(views, 0)
        shared = (first == first[:, :1]).all((0, 1))
        series = first[:, 0, shared]
        cycles = range(1, LONGEST_CYCLE + 1)
        if any(np.array_equal(series[cycle:], series[:-cycle]) for cycle in cycles):
            return False
        again, other = (_starts(views, seed)[:, 0, shared] for seed in (0, 1))
        if np.array_equal(again, series) and not np.array_equal(other, series):
            return False  # the seed draws each start for the whole batch
        # Numbers that only rise or fall may be a curriculum's, if anything is left to chance.
        moves = np.diff(series, axis=0)
        return bool(((moves > 0).any(0) & (moves < 0).any(0)).any()) or _has_no_chance(views)


def _numbers(views: Views) -> Array:
    """A row for each copy, from before the views, which may add noise."""
    parts = (each.reshape(views.engine.count, -1) for each in views.raw().values())
    kept = [each[:, :: each.shape[1] // MOST_NUMBERS + 1] for each in parts]
    return np.nan_to_num(np.concatenate(kept, 1, dtype=np.float64), posinf=0, neginf=0)


def _starts(views: Views, seed: int) -> Array:
    engine, starts = views.engine, []
    seed_all(seed)
    engine.seed(seed)
    for episode in range(3 * LONGEST_CYCLE):
        engine.restart(np.arange(engine.count), fresh=not episode)
        starts.append(_numbers(views))
    return np.stack(starts)


def _has_no_chance(views: Views) -> bool:
    """Whether the same actions give every copy the same episode."""
    engine, rng = views.engine, np.random.default_rng(0)
    for _ in range(STEPS):
        if ((seen := _numbers(views)) != seen[0]).any():
            return False
        mask = views(engine.look()).get(views.mask)
        actions = engine.actions.sample(rng, (engine.count, *engine.learners), mask)
        reward, terminated, truncated = engine.step(actions[:1].repeat(engine.count, 0))
        ended = terminated | truncated
        if (reward != reward[0]).any() or ended.any():
            return bool((reward == reward[0]).all() and ended.all())
    return True
