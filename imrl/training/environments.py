"""A run's environments: the one that it trains on, a stand-in for it, and those of evaluations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from imrl import tasks
from imrl.config import DEFAULTS, Config, is_unnamed
from imrl.envs import Scales, TaskEnv, blank_env, identify, make_env, require_same_task
from imrl.envs.sources import is_batch, layers, takes_num_envs
from imrl.errors import ImrlError
from imrl.training.folder import RunFolder, read_json, reading, write_json
from imrl.training.losses import critic_views
from imrl.training.other_task import require_same_order

FEW = 2  # environments that show what a task is like. A factory may make no batch of one
MOST_ENVS = 1024  # in an evaluation
MOST_NUMBERS = 2**23  # in the views of one of its steps

TRUST = "If you trust it, pass --allow-import, or allow_import=True to load or train."


def open_env(
    config: Config,
    source: Any,
    num_envs: int | None,
    seed: int,
    scales: Sequence[float] = (),
    processes: int = 1,
    usual: int = DEFAULTS.num_envs,
) -> TaskEnv:
    """`source` on the device of `config`, with the state only if `config` has a use for it.

    A run that has begun gives its `scales`, which its weights depend on.
    """
    on_gpu = config.device != "cpu"
    if on_gpu and (torch.device(config.device).index or 0) >= torch.cuda.device_count():
        raise ImrlError(f"PyTorch finds no device {config.device!r}. Use the device 'cpu'.")
    env = make_env(source, num_envs, seed, usual=usual, processes=processes)
    env.known_scales = Scales(*scales) if scales else None
    env.task.measured["scalable"] = _is_scalable(env)
    if config.setup == "standard" and env.task.state_key not in critic_views(config, env):
        env.drop_state()
    return env.to(config.device) if on_gpu else env


def evaluation_env(config: Config, source: Any, episodes: int, seed: int) -> TaskEnv:
    """`source`, in a batch of `evaluation_size`."""
    if not (isinstance(source, TaskEnv) and "scalable" in source.task.measured):
        source = open_env(config, source, None, seed, usual=FEW)
        source.close()
    return open_env(config, source.task, evaluation_size(config, source, episodes), seed)


def evaluation_size(config: Config, env: TaskEnv, episodes: int) -> int:
    """The batch that suits `episodes` if the task of `env` can take any, or else `num_envs`."""
    if not env.task.measured["scalable"]:
        return config.num_envs
    numbers = sum(spec.shape[1:].numel() for spec in env.observation_spec.values(True, True))
    most = min(MOST_ENVS, max(config.num_envs, MOST_NUMBERS // numbers))
    return math.ceil(episodes / math.ceil(episodes / most))


def _is_scalable(env: TaskEnv) -> bool:
    """Whether a batch of any size can be made, at little cost for each environment in it."""
    source, first = env.task.source, env.engine.first
    if env.on_grid:
        return not isinstance(source, gymnasium.Env)  # whose data would be in each copy
    one_by_one = SyncVectorEnv | AsyncVectorEnv | SerialEnv | ParallelEnv
    if not is_batch(first) or any(isinstance(each, one_by_one) for each in layers(first)):
        return False
    if isinstance(source, VectorEnv | EnvBase):
        return False
    return isinstance(source, str) or takes_num_envs(source)


def obstacle(config: Config, allow_import: bool) -> str | None:
    """Why a stored run's folder cannot make its environment, and what to pass instead."""
    if is_unnamed(config.env):
        return (
            f"this run was trained on the object {config.env}, which its folder cannot build. "
            "Pass it again in Python, as in imrl.load(folder, env=...) or "
            "imrl.train(resume=folder, env=...)."
        )
    if ":" in config.env:
        trusted = allow_import or config.env in (f"imrl.tasks:{name}" for name in tasks.NAMES)
        return None if trusted else f"this run would import and call {config.env!r}. {TRUST}"
    if config.env not in gymnasium.registry:
        return (
            f"unknown environment {config.env!r}. Register it before the run is opened, or pass "
            "it in Python, as in imrl.load(folder, env=...)."
        )
    return None


def stand_in(recorded: TaskEnv | None, why: str) -> TaskEnv:
    """A run's `recorded_env`, from which making one to play raises `why`."""
    env = recorded or _refuse(why)
    env.task = replace(env.task, source=partial(_refuse, why))
    return env


def _refuse(why: str) -> NoReturn:
    raise ImrlError(why)


def recorded_env(folder: RunFolder) -> TaskEnv | None:
    """The shapes of the environment that the run began on. A run of format 1 has no record."""
    if not folder.task.exists():
        return None
    with reading(folder.task):
        return blank_env(read_json(folder.task)["description"])


def record_task(folder: RunFolder, env: TaskEnv) -> None:
    """Store what tells the task of `env` from others, and what a stand-in for it needs."""
    write_json(folder.task, identify(env) | {"description": env.describe()})


def require_recorded_task(folder: RunFolder, env: TaskEnv) -> None:
    """Refuse another task than the run's, if it has a record of that, whose `deadline` it keeps."""
    if trained := recorded_env(folder):
        with reading(folder.task):
            require_same_task(env, read_json(folder.task))
        require_same_order(env, trained)
        env.deadline = trained.deadline
