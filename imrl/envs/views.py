"""Taking each side's view from an engine's observation, so that no side gets another's."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem, itemgetter
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded

from imrl.envs.engine import Engine
from imrl.envs.grid.engines import GridEngine
from imrl.envs.task import Task, View
from imrl.envs.wrapped import TorchRLEngine
from imrl.errors import ImrlError

_EXAMPLE = "imrl.Task(env, observation=lambda x: x[:, :2], state=lambda x: x)"


class Lens:
    """One view. Called on an engine's observation, it gives a copy that leads with `shape`."""

    def __init__(self, key: NestedKey, view: View, engine: Engine, shape: tuple[int, ...]) -> None:
        self.key, self.shape = key, torch.Size(shape)
        self.pick: Callable[[Any], Any]
        given: Any = None
        if callable(view):
            self.pick = view
        elif isinstance(view, list):
            names = {each if isinstance(each, str) else "_".join(each): each for each in view}
            given = {name: _entry(engine, each, key) for name, each in names.items()}
            self.pick = lambda seen: {name: _getter(each)(seen) for name, each in names.items()}
        else:
            given, self.pick = _entry(engine, view, key), _getter(view)
        self.given, self.whole = given, engine.spec
        # One of MiniGrid's own arrays, which needs no check.
        self.plain = isinstance(engine, GridEngine) and isinstance(given, TensorSpec)

    def __call__(self, seen: Any) -> Any:
        return self._copy(self.pick(seen))

    def _copy(self, value: Any) -> Any:
        if self.plain:
            return value.clone()
        if not isinstance(value, Tensor):
            if isinstance(value, Mapping | TensorDictBase):
                parts = {name: self._copy(each) for name, each in value.items()}
                return TensorDict(parts, self.shape)
            value = torch.as_tensor(value)
        if value.shape[: len(self.shape)] != self.shape:
            raise ImrlError(
                f"{self.key!r} has the shape {list(value.shape)}, but must begin with "
                f"{list(self.shape)}: one row for each environment, then any learners."
            )
        if not value.is_floating_point():
            return value.clone()
        numbers = value.float().numpy(force=True).copy()
        if not np.isfinite(numbers).all():
            raise ImrlError(f"the environment gave a {self.key!r} that is not finite.")
        return torch.from_numpy(numbers)

    def spec(self, seen: Any) -> TensorSpec:
        """The view's spec. What a function makes is numbers, and the rest keeps its categories."""
        return _spec(self(seen), self.whole if self.pick(seen) is seen else self.given, self.shape)


def lenses(task: Task, engine: Engine) -> dict[NestedKey, Lens]:
    """Every view of `task`, by the key that it is written at."""
    keys, each = task.keys[0], (engine.count, *engine.learners)
    whole = (engine.count,) if task.shared_state else each
    present = engine.spec.keys(True) if isinstance(engine.spec, Composite) else ()
    named = not isinstance(engine, TorchRLEngine) or "state" in present or task.state_key in present
    wanted: dict[NestedKey, tuple[Any, tuple[int, ...]]] = {}
    for key, view, shape, who in (
        (task.state_key, task.state, whole, "explorer"),
        (keys.observation, task.observation, each, "learner"),
    ):
        if view is None and who == "learner" and not named:
            raise ImrlError(
                f"TorchRL calls a whole observation {key!r}, so say what the learner sees, as in "
                f"{_EXAMPLE}."
            )
        if view is None and key not in present and key not in engine.unreadable:
            if who == "explorer" and task.explorers:
                continue
            raise ImrlError(
                f"the environment's observation has no {key!r}, so say what the {who} sees. Give "
                f"it a dict of 'observation' and 'state', or keys or functions, as in {_EXAMPLE}."
            )
        wanted[key] = key if view is None else view, shape
    for explorer, view in zip(task.keys, (task.explorers or {}).values(), strict=False):
        wanted[explorer.state] = view, whole
    if task.message is not None or (keys.message in present and not task.explorers):
        wanted[keys.message] = keys.message if task.message is None else task.message, each
    found = {key: Lens(key, view, engine, shape) for key, (view, shape) in wanted.items()}
    if message := found.get(keys.message):
        message.pick, message.given, message.plain = _as_numbers(message), None, False
    return found


def _as_numbers(message: Lens) -> Callable[[Any], Tensor]:
    pick, given, dims = message.pick, message.given, len(message.shape)

    def numbers(seen: Any) -> Tensor:
        if isinstance(value := pick(seen), Mapping | TensorDictBase):
            raise ImrlError(f"{message.key!r} must be one array, not a dict.")
        value = torch.as_tensor(value)
        if type(given) is Categorical:
            value = torch.nn.functional.one_hot(value, given.space.n)
        return value.reshape(*value.shape[:dims], -1).float()

    return numbers


def _getter(key: NestedKey) -> Callable[[Any], Any]:
    return itemgetter(key) if isinstance(key, str) else lambda seen: reduce(getitem, key, seen)


def _entry(engine: Engine, key: Any, role: NestedKey) -> TensorSpec:
    present = list(engine.spec.keys(True)) if isinstance(engine.spec, Composite) else []
    if key in present:
        return engine.spec[key]
    name = key[-1] if isinstance(key, tuple) else key
    cause = engine.unreadable.get(name, f"the observation's keys are {present}.")
    raise ImrlError(f"the key {key!r} cannot be read for {role!r}: {cause}")


def _spec(value: Any, given: Any, shape: torch.Size) -> TensorSpec:
    if isinstance(value, TensorDictBase):
        parts = {
            name: _spec(each, None if given is None else given[name], shape)
            for name, each in value.items()
        }
        return Composite(parts, shape=shape)
    if isinstance(given, TensorSpec) and (given.shape, given.dtype) == (value.shape, value.dtype):
        return given.clone()
    return Unbounded(value.shape, dtype=value.dtype)
