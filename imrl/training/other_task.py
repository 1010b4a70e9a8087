"""Playing a trained run on a task that it is given, such as a held-out one."""

import logging

from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from tensordict.nn import TensorDictModuleBase

from imrl.envs import TaskEnv
from imrl.envs.actions import Actions
from imrl.envs.forms import Form
from imrl.errors import ImrlError
from imrl.keys import path_of
from imrl.nn import ForLearners, PerLearner

_log = logging.getLogger("imrl")


def require_alike(env: TaskEnv, trained: TaskEnv, policy: TensorDictModuleBase) -> None:
    """Refuse `env` if `policy`, which was made for `trained`, would misread it."""
    read = {path_of(key) for key in policy.in_keys}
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
    sized = any(isinstance(each, ForLearners | PerLearner) for each in policy.modules())
    if sized and env.learners != trained.learners:
        raise ImrlError(
            f"this run's networks are for a team of {[*trained.learners]}, not {[*env.learners]}. "
            "Only learners with shared weights and states of their own can change in number."
        )
    if unseen := {*env.objects} - {*trained.objects}:
        names = {f"{IDX_TO_COLOR.get(hue)} {IDX_TO_OBJECT.get(kind)}" for kind, hue, _ in unseen}
        _log.warning("The run never saw these, so cannot tell them apart: %s.", sorted(names))
    if env.prices != trained.prices:
        _log.warning(
            "This task lists other prices. The run keeps %s, unless it is given price=.",
            trained.prices,
        )


def require_same_order(env: TaskEnv, trained: TaskEnv) -> None:
    """Refuse the run's sensors or explorers in another order, which would swap their weights."""
    names, given = ([keys.explorer for keys in each.sets] for each in (trained, env))
    if names != given and sorted(names) == sorted(given):
        raise ImrlError(f"this run has {names}, in that order, and the task lists {given}.")


def _spaces(env: TaskEnv) -> dict[tuple[str, ...], str]:
    views = {path: _in_words(form) for path, form in env.views.arrays().items()}
    return views | {("action",): _in_words(env.engine.actions)}


def _in_words(space: Form | Actions) -> str:
    if space.sizes:
        return f"a choice among {space.sizes} from {space.start}"
    bounds = f" from {space.low} to {space.high}" if isinstance(space, Actions) else ""
    return f"numbers of the shape {space.shape}{bounds}"
