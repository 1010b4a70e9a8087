"""Playing a trained run on a task that it is given, such as a held-out one."""

import logging
from typing import Any

from tensordict.nn import TensorDictModuleBase

from imrl.envs import TaskEnv
from imrl.errors import ImrlError
from imrl.keys import path_of


def require_alike(env: TaskEnv, trained: TaskEnv, policy: TensorDictModuleBase) -> None:
    """Refuse `env` if `policy`, which was made for `trained`, would misread it."""
    read = {path_of(key) for key in policy.in_keys} - {path_of(env.sets[0].mask)}
    before, now = _spaces(trained), _spaces(env)
    paths = [path for path in before if any(path[: len(key)] == key for key in read)]
    if not (env.on_grid and env.actions > trained.actions):  # MiniGrid's first ones are the same
        paths.append(("action",))
    if differences := [
        f"its {'/'.join(path)!r} is {now.get(path, 'missing')}, and was {before[path]}"
        for path in paths
        if now.get(path) != before[path]
    ]:
        raise ImrlError(
            f"this task must have the spaces that the run trained on: {'; '.join(differences)}."
        )
    if env.prices != trained.prices:
        logging.getLogger("imrl").warning(
            "This task lists other prices. The run keeps %s, unless it is given price=.",
            trained.prices,
        )


def require_same_order(env: TaskEnv, trained: TaskEnv) -> None:
    """Refuse the run's sensors or explorers in another order, which would swap their weights."""
    names, given = ([keys.explorer for keys in each.sets] for each in (trained, env))
    if names != given and sorted(names) == sorted(given):
        raise ImrlError(f"this run has {names}, in that order, and the task lists {given}.")


def _spaces(env: TaskEnv) -> dict[tuple[str, ...], str]:
    """Each view's, and the action's, in words."""
    spaces: dict[tuple[str, ...], Any] = {**env.views.arrays(), ("action",): env.engine.actions}
    return {
        path: f"a choice among {each.sizes} from {each.start}"
        if each.sizes
        else f"numbers of the shape {each.shape}"
        for path, each in spaces.items()
    }
