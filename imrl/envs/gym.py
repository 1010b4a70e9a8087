"""The engines for Gymnasium: single environments stepped in turn, or a vector environment."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from imrl.envs.actions import actions_of_space
from imrl.envs.answers import Answers
from imrl.envs.engine import Array, Engine, Outcome
from imrl.envs.forms import as_array
from imrl.envs.info import rows_of
from imrl.envs.sources import members_of
from imrl.envs.task import RESERVED
from imrl.errors import ImrlError

_SEEDS = 2**31  # a vector environment adds to its seed, and some take only 32 bits
_NUMBERS = (float, int, np.floating, np.integer)


class _GymnasiumEngine(Engine):
    """Reads the spaces. `space` is that of one observation, less what cannot be a tensor."""

    def __init__(self, count: int, observations: Space[Any], actions: Space[Any]) -> None:
        super().__init__(count)
        self.actions = actions_of_space(actions)
        single, self.space = self._readable(observations, ())
        self.spec = single.expand(count, *single.shape)

    def _readable(self, space: Space[Any], path: tuple[str, ...]) -> tuple[TensorSpec, Any]:
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            return Unbounded(space.shape), space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.starts[path] = space.start.tolist()
            if isinstance(space, spaces.Discrete):
                return Categorical(int(space.n)), space
            return MultiCategorical(torch.tensor(space.nvec), remove_singleton=False), space
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            raise ImrlError(
                f"an observation of the space {type(space).__name__} is not supported. Use Box, "
                "Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them."
            )
        spec, parts = Composite(), {}
        for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            try:
                if name in RESERVED:
                    raise ImrlError("TorchRL keeps that name for itself, so rename it.")
                spec[str(name)], parts[name] = self._readable(part, (*path, str(name)))
            except ImrlError as error:  # it matters only if a view asks for it
                self.unreadable[str(name)] = str(error)
        return spec, parts


class InTurnEngine(_GymnasiumEngine):
    """Steps `envs` one after another.

    Gymnasium's `SyncVectorEnv` would stack every entry of `info`, which fails on many, and would
    give `reset` options that the user never gave.
    """

    own = slice(None)  # the environments that this process steps and shows

    def __init__(self, envs: list[gymnasium.Env]) -> None:
        first = envs[0]
        super().__init__(len(envs), first.observation_space, first.action_space)
        if any(each.action_space != first.action_space for each in envs):
            raise ImrlError("the factory's environments must all have the same action space.")
        self.envs = envs
        self.seen: list[Any] = [None] * self.count
        self.told: list[Any] = [{}] * self.count
        self.resets, self.steps = Answers("reset"), Answers("step")

    def members(self) -> list[Any]:
        return self.envs

    def restart(self, which: Array, *, fresh: bool) -> None:
        if fresh:
            self.reseed_generators()
        own, seeds = range(self.count)[self.own], self._seeds(len(which), fresh=fresh)
        due = {at: seed for at, seed in zip(which.tolist(), seeds, strict=True) if at in own}
        answers = self.resets.kept(self.envs[at].reset(seed=seed) for at, seed in due.items())
        for at, (seen, told) in zip(due, answers, strict=True):
            self.seen[at], self.told[at] = seen, told

    def step(self, actions: Array) -> Outcome:
        each = self.envs, self.actions.decoded(actions), self.idle.tolist(), self.seen, self.told
        own = self.own
        calls = (
            (seen, 0.0, False, False, told) if idle else env.step(action)
            for env, action, idle, seen, told in zip(*[x[own] for x in each], strict=True)
        )
        outcomes = self.steps.kept(calls, all_new=not self.idle.any())
        self.seen[own], rewards, terminated, truncated, self.told[own] = zip(*outcomes, strict=True)
        numbers = [
            reward if isinstance(reward, _NUMBERS) else _number(reward) for reward in rewards
        ]
        return (
            np.fromiter(numbers, np.float32)[:, None],
            np.fromiter(map(bool, terminated), np.bool_)[:, None],
            np.fromiter(map(bool, truncated), np.bool_)[:, None],
        )

    def look(self) -> Any:
        return _tensors(_stacked(self.seen[self.own], self.space), self.space)

    def infos(self, only: Any = None) -> Sequence[Any]:
        return [info or {} for info in self.told[self.own]]

    def close(self) -> None:
        for env in self.envs[self.own]:
            env.close()

    def _seeds(self, count: int, *, fresh: bool) -> Sequence[int | None]:
        """The seeds that a vector environment would give its own."""
        if not fresh:
            return [None] * count
        first = int(self.rng.integers(_SEEDS - self.count))
        return range(first, first + count)


class VectorEngine(_GymnasiumEngine):
    """Steps `envs`, in any of Gymnasium's ways of resetting.

    One that resets on the next step spends a frame on that, whatever the action. Such a frame is
    an episode of its own, in which the learner is not active.
    """

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.envs = envs
        if "autoreset_mode" not in envs.metadata:
            raise ImrlError(
                "this vector environment does not say when it resets. Set its "
                "metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it follows."
            )
        self.mode = AutoresetMode(envs.metadata["autoreset_mode"])
        self.resets_late = self.mode is AutoresetMode.NEXT_STEP
        self.active, self.ended = np.ones(self.count, np.bool_), np.zeros(self.count, np.bool_)
        self.seen: Any = None
        self.after_reset: Any = None
        # The newest `info`, and another that holds for the environments that a mask marks.
        self.told: Any = {}
        self.overruled: tuple[Array, Any] | None = None
        self.real: dict[tuple[str, ...], bool] = {}  # each entry of `info` that was read

    def members(self) -> list[Any]:
        return members_of(self.envs)

    def restart(self, which: Array, *, fresh: bool) -> None:
        early = not self.ended[which].all()
        if len(which) == self.count and (fresh or early):
            self.reseed_generators()
            self.seen, self.told = self.envs.reset(seed=int(self.rng.integers(_SEEDS - self.count)))
            self.active[:], self.overruled = True, None
        elif early or self.mode is AutoresetMode.DISABLED:
            self._reset_by_mask(which)
        elif self.mode is AutoresetMode.SAME_STEP:
            self.seen, self.overruled = self.after_reset, None
        else:
            self.active[which] = ~self.active[which]

    def _reset_by_mask(self, which: Array) -> None:
        if self.mode is not AutoresetMode.DISABLED and not isinstance(
            self.envs.unwrapped, SyncVectorEnv | AsyncVectorEnv
        ):
            raise ImrlError(
                "this vector environment resets itself, and only as episodes end. Give a single "
                "environment, or make_env(..., compiled=False) for an id."
            )
        mask = np.zeros(self.count, np.bool_)
        mask[which] = True
        self.seen, told = self.envs.reset(options={"reset_mask": mask})
        self.active[which], self.overruled = True, (mask, told)

    def step(self, actions: Array) -> Outcome:
        outcome = self.envs.step(self.actions.decoded(actions))
        self.seen, reward, terminated, truncated, self.told = outcome
        self._require_steady_types()
        terminated, truncated = np.ravel(terminated) | ~self.active, np.array(truncated).ravel()
        self.ended, self.overruled = terminated | truncated, None
        if self.mode is AutoresetMode.SAME_STEP and self.ended.any():
            if "final_obs" not in self.told:
                raise ImrlError("an environment that resets on the same step must give final_obs.")
            self.after_reset, finals = self.seen, self.told["final_obs"]
            rows = enumerate(iterate(self.envs.observation_space, self.seen))
            last = [finals[at] if self.ended[at] else row for at, row in rows]
            self.seen = _stacked(last, self.space)
            self.overruled = self.ended, self.told.get("final_info", {})
        reward = np.array(reward, np.float32).reshape(self.count, 1)
        return reward, terminated[:, None], truncated[:, None]

    def look(self) -> Any:
        return _tensors(self.seen, self.space)

    def infos(self, only: Any = None) -> Sequence[Any]:
        rows = rows_of(self.told, self.count, only)
        if self.overruled:
            mask, other = self.overruled
            for at, row in compress(enumerate(rows_of(other, self.count, only)), mask):
                rows[at] = row
        return rows

    def _require_steady_types(self) -> None:
        """Gymnasium gives an entry of `info` the first environment's type, and cuts the others."""
        for path in self.info.used:
            column = reduce(
                lambda x, name: x.get(name) if isinstance(x, dict) else x, path, self.told
            )
            if isinstance(column, np.ndarray):
                real = column.dtype.kind == "f"
                if self.real.setdefault(path, real) != real:
                    raise ImrlError(
                        f"info[{path[-1]!r}] is an integer at times, and a vector environment then "
                        "drops the others' fractions. Always give a float, such as 0.0."
                    )

    def flags(self) -> dict[str, Array]:
        return {"active": self.active[:, None]} if self.resets_late else {}

    def close(self) -> None:
        self.envs.close()


def _number(reward: Any) -> float:
    array = as_array(reward, "a reward")
    if array.size != 1:
        raise ImrlError(f"a reward must be one number, not {reward!r}.")
    return array.item()


def _stacked(rows: list[Any], space: Any) -> Any:
    if isinstance(space, dict):
        try:
            return {name: _stacked([row[name] for row in rows], x) for name, x in space.items()}
        except (LookupError, TypeError):
            raise ImrlError(f"every observation must have the parts {list(space)}.") from None
    if (stack := _fitted(rows, space)) is None:
        odd = next((row for row in rows if _fitted([row], space) is None), rows)
        raise ImrlError(f"the observation {odd!r} does not fit its space, {space}.")
    return stack


def _fitted(rows: list[Any], space: Any) -> Array | None:
    """`rows` in the type and shape of `space`, unless that would change more than rounding."""
    try:
        given = np.array(rows)
        stack = given.astype(space.dtype, copy=False)
    except (TypeError, ValueError):
        return None
    fits = stack.shape[1:] == space.shape or stack[0].size == 1 == math.prod(space.shape)
    same = stack is given or stack.dtype.kind == "f" or (stack == given).all()
    return stack.reshape(len(rows), *space.shape) if fits and same else None


def _tensors(seen: Any, space: Any) -> Any:
    if isinstance(space, dict):
        return {str(name): _tensors(seen[name], part) for name, part in space.items()}
    return torch.as_tensor(seen)
