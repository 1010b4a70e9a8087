"""`make_env`: from an id, an object or a factory to a batched environment."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any
from weakref import WeakSet

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase, SerialEnv

from imrl.config import MAX_ENVS, MAX_PROCESSES, whole
from imrl.envs import random_play
from imrl.envs.batched import TaskEnv
from imrl.envs.classic import VECTOR_FORMS
from imrl.envs.copying import copied, require_apart
from imrl.envs.engine import Engine, guarded
from imrl.envs.forked import ForkedEngine
from imrl.envs.grid.engines import CompiledEngine, MiniGridEngine, mark_codes
from imrl.envs.grid.tasks import Contents, contents_of, is_bare, is_compiled, is_minigrid
from imrl.envs.gym import InTurnEngine, VectorEngine
from imrl.envs.replays import replays
from imrl.envs.sources import is_batch, layers, name_of, require_fit, takes_num_envs
from imrl.envs.task import Task
from imrl.envs.views import Views, views_of
from imrl.envs.wrapped import TorchRLEngine
from imrl.errors import ImrlError, imported, suggestion
from imrl.seeding import seeded

MAX_LEVELS = 100_000

_TWICE = "the factory returned one environment twice. It must make a new one at each call."
_announced: set[str] = set()
_contents: dict[Any, Contents] = {}  # of MiniGrid ids, by all that the registry says of each
_engines: WeakSet[Engine] = WeakSet()  # those that are in use


def make_env(
    env_id: Any,
    num_envs: int | None = None,
    seed: int | None = None,
    levels: Iterable[int] | None = None,
    *,
    compiled: bool = True,
    usual: int = 64,
    processes: int = 1,
) -> TaskEnv:
    """A batched task, with no market attached.

    Args:
        env_id: a `Task`, what a `Task` takes as its source, or the `"package.module:name"` of
            either. An environment object is copied, and left as it is.
        num_envs: the batch size. By default `usual`, or that of a source that is a batch.
        seed: seeds the episodes, and whatever the environments draw as they are made.
        levels: play only the layouts of MiniGrid's `reset(seed=level)`.
        compiled: `False` steps an id's own environments, even where a faster form has its rules.
        processes: processes, this one included, that step single Gymnasium environments.

    >>> make_env("MiniGrid-DoorKey-8x8-v0", num_envs=4).reset()["observation"].shape
    torch.Size([4, 7, 7, 3])
    """
    count = whole("num_envs", usual if num_envs is None else num_envs, most=MAX_ENVS)
    seed = None if seed is None else whole("seed", seed, least=0)
    processes = whole("processes", processes, most=MAX_PROCESSES)
    changes = {"levels": _checked(levels), "compiled": None if compiled else False}
    with nullcontext() if seed is None else seeded(seed):
        task, views = _opened(env_id, count, changes)
    if num_envs is not None and views.engine.count != count:
        raise ImrlError(
            f"this environment is a batch of {views.engine.count}, but num_envs is {count}. "
            "Make them equal, or give a factory that takes num_envs."
        )
    if any(form.dtype == "float64" for form in views.arrays().values()):
        views.narrow(_random_play(task).wide)
    if processes > 1 and isinstance(views.engine, InTurnEngine):
        views.engine = ForkedEngine(views.engine, processes)
    env = TaskEnv(task, views, partial(_random_play, task))
    env.set_seed(seed, static_seed=True)
    return env


@contextmanager
def trial(task: Task, count: int, **changes: Any) -> Iterator[Views]:
    """The views of a few more environments of `task`, made and played from a fixed seed."""
    with seeded(0):
        few = None if task.levels is None else sorted(task.levels)[: random_play.ENVS]
        _, views = _opened(task, count, changes | {"levels": few})
        with closing(views.engine):
            yield views
        views.engine.first = None


def _random_play(task: Task) -> random_play.RandomPlay:
    if "random_play" not in task.measured:
        with trial(task, random_play.ENVS) as views:
            task.measured["random_play"] = guarded(random_play.play, views)
    return task.measured["random_play"]


def require_drawn_episodes(env: TaskEnv) -> None:
    """Refuse a task of which every batch and evaluation would see only a few cases."""
    task = env.task
    if "replays" not in task.measured and not env.compiled:  # that engine draws its own levels
        with trial(task, random_play.ENVS) as views:
            task.measured["replays"] = guarded(replays, views)
    if task.measured.get("replays"):
        raise ImrlError(
            "each copy of this environment plays the same episodes in the same order, so an "
            "evaluation would see only the first few. Draw each one in reset, with self.np_random "
            "after super().reset(seed=seed). On MiniGrid, use Task(..., levels=...)."
        )


def _opened(source: Any, count: int, changes: dict[str, Any]) -> tuple[Task, Views]:
    task, first = _resolved(Task(source), count)
    changes = {name: value for name, value in changes.items() if value is not None}
    if changes or not task.measured:  # what is measured is never kept on the user's own Task
        task = replace(replace(task, levels=_checked(task.levels)), **changes)
    first = _registered(task, count) if first is None else first
    if any(each.first is first for each in _engines):
        raise ImrlError(_TWICE)
    guarded(require_fit, first, "action_mask" if task.mask is None else None)
    if isinstance(task.source, gymnasium.Env) and not task.measured:
        guarded(require_apart, task.source, masked=bool(task.mask))
    task.measured["name"] = task.source if isinstance(task.source, str) else name_of(first)
    engine = guarded(_engine, task, first, count)
    engine.first = first
    _engines.add(engine)
    if not engine.objects and (grid := next(filter(is_minigrid, layers(first)), None)):
        guarded(mark_codes, engine, grid, task.measured["name"])
    if task.group is not None and not engine.learners:
        raise ImrlError(f"the key {(task.group, 'action')!r} is missing: there is no such group.")
    views = task.observation, task.state, task.message, task.mask, task.sensors, task.explorers
    if not engine.compiled or any(views):
        guarded(engine.restart, np.arange(engine.count), fresh=True)  # for an example of each view
    return task, guarded(views_of, task, engine)


def _resolved(task: Task, count: int) -> tuple[Task, Any]:
    """Follow the source until it is an id, an environment or a factory of one.

    Also returns the environment that was made to find that out. An id needs none.
    """
    source = task.source
    if isinstance(source, Task | TaskEnv):
        if task != Task(source):
            raise ImrlError("a Task's source cannot be another Task, nor what make_env returns.")
        return _resolved(source if isinstance(source, Task) else source.task, count)
    if isinstance(source, str) and ":" in source:
        return _resolved(replace(task, source=_imported(source)), count)
    if isinstance(source, str):
        return task, None
    made = guarded(_maker(source, count))
    if isinstance(made, str | Task | TaskEnv):
        return _resolved(replace(task, source=made), count)
    if not isinstance(made, gymnasium.Env | VectorEnv | EnvBase):
        raise ImrlError(
            f"got {type(made).__name__}, not a Gymnasium or a TorchRL environment. Put a "
            "PettingZoo or VMAS one in TorchRL's wrapper."
        )
    return task, made


def _imported(source: str) -> Any:
    """The object at `module:name`, or the id in Gymnasium's `module:Env-v0`."""
    module, _, name = source.partition(":")
    is_id = not all(part.isidentifier() for part in name.split("."))
    if not hasattr(imported(module, "environment"), name) and (is_id or name in gymnasium.registry):
        return name
    return imported(source, "environment")


def _maker(source: Any, count: int) -> Callable[[], Any]:
    if isinstance(source, str):
        return partial(_built, source)
    if isinstance(source, gymnasium.Env | VectorEnv | EnvBase):
        return partial(copied, source, 1 if is_batch(source) else count)
    if not callable(source):
        return lambda: source
    return partial(source, num_envs=count) if takes_num_envs(source) else source


def _registered(task: Task, count: int) -> Any:
    """A vector form of the task's id if there is one, or else one environment."""
    env_id, registry = task.source, gymnasium.registry
    if env_id not in registry:
        raise ImrlError(f"unknown environment {env_id!r}.{suggestion(env_id, registry)}")
    spec = registry[env_id]
    if (task.compiled and not spec.additional_wrappers) or spec.entry_point is None:
        if isinstance(spec.entry_point, str) and spec.entry_point in VECTOR_FORMS:
            return guarded(VECTOR_FORMS[spec.entry_point], spec, count)
        if spec.vector_entry_point:
            envs = guarded(gymnasium.make_vec, spec, count, "vector_entry_point")
            if "autoreset_mode" in envs.metadata or spec.entry_point is None:
                return envs
            envs.close()
    return guarded(_built, env_id)


def _built(env_id: str) -> gymnasium.Env:
    try:
        return gymnasium.make(gymnasium.registry[env_id], disable_env_checker=True)
    except (ImportError, gymnasium.error.Error) as error:
        raise ImrlError(f"{env_id} cannot be built: {error}") from error


def _engine(task: Task, first: Any, count: int) -> Engine:
    if is_minigrid(first):
        return _grid_engine(task, first, count)
    if task.levels is not None:
        raise ImrlError("levels are MiniGrid's: they need a MiniGrid task.")
    if isinstance(first, VectorEnv):
        return VectorEngine(first)
    if isinstance(first, gymnasium.Env):
        return InTurnEngine(_with_others(task, first, count))
    if len(first.batch_size) > 1:
        raise ImrlError(f"the batch must have one dimension, not {list(first.batch_size)}.")
    if first.batch_size:
        return TorchRLEngine(first, task.group)
    first.close(raise_if_closed=False)  # given unlike makers, SerialEnv would call each twice
    return TorchRLEngine(SerialEnv(count, _maker(task.source, count)), task.group)


def _with_others(task: Task, first: gymnasium.Env, count: int) -> list[gymnasium.Env]:
    make = _maker(task.source, count)
    envs = [first, *(make() for _ in range(count - 1))]
    if len({id(each.unwrapped) for each in envs}) < count:
        raise ImrlError(_TWICE)
    return envs


def _grid_engine(task: Task, first: gymnasium.Env, count: int) -> Engine:
    name, by_id = task.measured["name"], isinstance(task.source, str)
    registered: Any = repr(first.spec), type(first.unwrapped)  # which a notebook may define again
    known, key = (_contents, registered) if by_id else (task.measured, "contents")
    if key not in known:
        with seeded(0), closing(_maker(task.source, count)()) as spare:  # play may leave a mark
            known[key] = contents_of(spare, name)
    contents = known[key]
    if contents.worded and (task.observation is None or is_bare(first)):
        raise ImrlError(
            f"{name} states its goal in its mission text, which is not part of the observation, "
            "so no learner could know what to do. Choose a task with a fixed goal."
        )
    engine: CompiledEngine | MiniGridEngine
    if task.compiled and by_id and is_compiled(first):
        engine = CompiledEngine(first, count, task.levels)
    else:
        envs, alone = _with_others(task, first, count), by_id and is_bare(first)
        engine = MiniGridEngine(envs, task.levels, contents.pictures, alone=alone)
        if task.compiled and name not in _announced:
            _announced.add(name)
            logging.getLogger("imrl").warning("%s runs on MiniGrid itself: the slow path.", name)
    engine.objects, engine.centred = contents.objects, contents.centred
    engine.grid = engine.grids.shape[1:]
    return engine


def _checked(levels: Iterable[int] | None) -> list[int] | None:
    if levels is None:
        return None
    levels = list(islice(levels, MAX_LEVELS + 1)) if isinstance(levels, Iterable) else []
    valid = all(isinstance(level, Integral) and level >= 0 for level in levels)
    if not valid or not 0 < len(levels) <= MAX_LEVELS:
        raise ImrlError(f"levels must hold 1 to {MAX_LEVELS:,} integers, none below 0.")
    return [int(level) for level in levels]
