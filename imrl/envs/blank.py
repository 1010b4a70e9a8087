"""An environment's shapes without the environment, for a trained policy that only has to act."""

from functools import partial
from typing import Any, NoReturn

import numpy as np
from torchrl.data import Composite

from imrl.envs.actions import Actions
from imrl.envs.batched import TaskEnv
from imrl.envs.engine import Array, Engine
from imrl.envs.forms import Form, Forms
from imrl.envs.random_play import RandomPlay, Scales
from imrl.envs.task import Sensor, Task
from imrl.envs.views import Lens, Views
from imrl.errors import ImrlError


def blank_env(description: dict[str, Any], num_envs: int | None = None) -> TaskEnv:
    """A stand-in for the environment whose `describe()` gave `description`.

    Networks can be built on it, and it converts to and from Gymnasium's types. It cannot be played.
    """
    engine = BlankEngine(description, num_envs or description["num_envs"])
    task = Task(
        _refuse,
        sensors={name: Sensor(name, each) for name, each in description["prices"].items()} or None,
        explorers={name: name for name in description["explorers"]} or None,
        group=description["group"],
        shared_state=description["shared_state"],
    )
    lenses = {
        _key(view["key"]): Lens(_refuse, _forms(view["forms"]), tuple(view["learners"]))
        for view in description["views"]
    }
    joined = {name: _key(key) for name, key in description["joined"].items()}
    env = TaskEnv(task, Views(task, engine, lenses, joined), _refuse)
    env.player, env.known_scales = partial(_zeros, env), Scales(*description["scales"])
    env.deadline = description.get("deadline", False)
    env.started = True  # so that a step gives the same advice as a reset
    return env


def _zeros(env: TaskEnv) -> RandomPlay:
    return RandomPlay(env.observation_spec.zero((2,)).flatten(0, 1), env.scales_at, set())


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ImrlError(
        "this run was opened without its environment, so it cannot be played. Pass it as env=, as "
        "in imrl.load(folder, env=...)."
    )


class BlankEngine(Engine):
    """Has an environment's shapes, and refuses to play."""

    restart = step = look = restore = _refuse

    def __init__(self, description: dict[str, Any], count: int) -> None:
        super().__init__(count)
        self.actions, self.names = Actions(**description["actions"]), description["flags"]
        self.learners = tuple(description["learners"])
        self.objects = tuple(map(tuple, description["objects"]))
        self.centred = description.get("centred", True)
        self.grid, self.spec = tuple(description["grid"] or ()), Composite(shape=[count])

    def flags(self) -> dict[str, Array]:
        return {name: np.zeros((self.count, *self.learners, 1), np.bool_) for name in self.names}


def _key(stored: Any) -> Any:
    return stored if isinstance(stored, str) else tuple(stored)


def _forms(stored: dict[str, Any]) -> Forms:
    if "parts" in stored:
        return {name: _forms(part) for name, part in stored["parts"].items()}
    return Form(**stored)
