"""Looking into a user's environment: what it is, and the ways in which it would fail silently."""

import inspect
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from torchrl.envs import (
    EnvBase,
    GymLikeEnv,
    GymWrapper,
    ParallelEnv,
    PettingZooWrapper,
    SerialEnv,
    TransformedEnv,
)

from imrl.errors import ImrlError

_RUNNING_AVERAGES = {"NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2"}


def layers(env: Any) -> Iterator[Any]:
    """`env`, and what it wraps or is transformed by."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from env.transform.modules()
        yield from layers(env.base_env)
    elif isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from layers(env.envs[0])
    elif isinstance(env, EnvBase) and "_env" in vars(env):
        yield from layers(env._env)


def is_batch(env: Any) -> bool:
    """Whether `env` steps several environments at once."""
    return isinstance(env, VectorEnv) or (isinstance(env, EnvBase) and bool(env.batch_size))


def members_of(env: Any) -> list[Any]:
    """The single environments of a batch that steps them in turn."""
    for layer in layers(env):
        if isinstance(layer, SyncVectorEnv | SerialEnv):
            return layer.envs if isinstance(layer, SyncVectorEnv) else layer._envs
    return []


def require_fit(env: Any, mask: str | None) -> None:
    """Refuse an environment that would train, and give a wrong result.

    `mask` is the key at which an action mask would be taken from `info`.
    """
    if isinstance(env, EnvBase) and mask in set(env.observation_spec.keys()):
        mask = None
    for layer in layers(env):
        if isinstance(layer, SerialEnv | ParallelEnv):  # which may have yet to make its own
            require_fit(one := layer.create_env_fn[0](**layer.create_env_kwargs[0]), mask)
            one.close(raise_if_closed=False)
        names = {each.__name__ for each in type(layer).__mro__} & _RUNNING_AVERAGES
        if isinstance(layer, AsyncVectorEnv):  # whose wrappers are in other processes
            averaging = any(layer.call("has_wrapper_attr", "update_running_mean"))
            names = {"NormalizeObservation or NormalizeReward"} if averaging else names
        for name in names:
            raise ImrlError(
                f"{name} would start anew in each evaluation, and misread the learner's inputs or "
                "the return. Leave it out: imrl standardises both by itself."
            )
        if isinstance(layer, PettingZooWrapper) and not layer.parallel:
            raise ImrlError("learners must act at once: use PettingZoo's parallel_env.")
        space = layer.observation_space if isinstance(layer, GymLikeEnv) else None
        keys = set(space) if isinstance(space, gymnasium.spaces.Dict) else ()
        if "state" in keys and "observation" not in keys:
            raise ImrlError(
                "TorchRL's GymWrapper renames this environment's 'state' to 'observation', which "
                "would show it to the learner. Give the Gymnasium environment itself."
            )
        if mask and isinstance(layer, GymWrapper) and mask in layer._env.reset()[1]:
            raise ImrlError(
                f"TorchRL's GymWrapper drops this environment's info[{mask!r}]. Give the Gymnasium "
                "environment itself, or ignore the mask with Task(..., mask=False)."
            )


def takes_num_envs(factory: Any) -> bool:
    """A TorchRL class hides its arguments behind those of its metaclass."""
    function = factory.__init__ if inspect.isclass(factory) else factory
    return "num_envs" in inspect.signature(function).parameters


def name_of(env: Any) -> str:
    """The id of the innermost environment, or else its class."""
    for layer in layers(env):
        if scenario := vars(layer).get("scenario_name"):  # VMAS has one class for all of its tasks
            return scenario if isinstance(scenario, str) else type(scenario).__name__
    return getattr(vars(layer).get("spec"), "id", None) or type(layer).__name__


def time_limit(env: Any) -> int | None:
    """The most steps in an episode, if a wrapper, a transform or the task says."""
    names = ("_max_episode_steps", "max_episode_steps", "max_steps")
    limits = (vars(layer).get(name) for layer in layers(env) for name in names)
    return min((int(each) for each in limits if isinstance(each, Integral)), default=None)
