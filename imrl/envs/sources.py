"""Checks on a user's environment, for the ways in which it would fail silently."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from torchrl.envs import EnvBase, GymLikeEnv, PettingZooWrapper, TransformedEnv

from imrl.errors import ImrlError

_RUNNING_AVERAGES = {"NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2"}
_warned: set[type] = set()


def _layers(env: Any) -> Iterator[Any]:
    """`env`, and what it wraps or is transformed by."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from env.transform.modules()
        yield from _layers(env.base_env)
    elif isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from _layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from _layers(env.envs[0])
    elif isinstance(env, EnvBase) and "_env" in vars(env):
        yield from _layers(env._env)


def require_fit(env: Any) -> None:
    """Refuse an environment that would train, and give a wrong result."""
    for layer in _layers(env):
        if (name := type(layer).__name__) in _RUNNING_AVERAGES:
            raise ImrlError(
                f"{name} would start anew in each evaluation, and misread the learner's inputs or "
                "the return. Leave it out: imrl standardises both by itself."
            )
        if isinstance(layer, PettingZooWrapper) and not layer.parallel:
            raise ImrlError("learners must act at once: use PettingZoo's parallel_env.")
        space = layer.observation_space if isinstance(layer, GymLikeEnv) else None
        names = set(space) if isinstance(space, gymnasium.spaces.Dict) else ()
        if "state" in names and "observation" not in names:
            raise ImrlError(
                "TorchRL's GymWrapper renames this environment's 'state' to 'observation', which "
                "would show it to the learner. Give the Gymnasium environment itself."
            )


def copied(env: Any) -> Any:
    """A copy of an environment object."""
    for kind in {type(each) for each in _layers(env) if isinstance(each, EzPickle)} - _warned:
        _warned.add(kind)
        logging.getLogger("imrl").warning(
            "a copy of %s is built from its constructor's arguments. If you changed it afterwards, "
            "give a factory that makes the change.",
            kind.__name__,
        )
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise ImrlError(
            f"this environment cannot be copied ({error}). Give a factory that makes new ones."
        ) from error
