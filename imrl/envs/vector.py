"""The engine for a Gymnasium vector environment, in any of its ways of resetting."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from imrl.envs.engine import Array, Engine, Outcome
from imrl.errors import ImrlError


class GymnasiumEngine(Engine):
    """Steps `envs`.

    One that resets on the next step spends a frame on that, whatever the action. Such a frame is
    an episode of its own, in which the learner is not active.
    """

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs.num_envs)
        self.envs, self.space = envs, envs.single_observation_space
        self.mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.resets_late = self.mode is AutoresetMode.NEXT_STEP
        single = self._spec(self.space)
        self.spec = single.expand(self.count, *single.shape)
        self.action_spec = _action_spec(envs.single_action_space, self.count)
        self.active, self.ended = np.ones(self.count, np.bool_), np.zeros(self.count, np.bool_)
        self.seen: Any = None
        self.after_reset: Any = None

    def _spec(self, space: Space[Any]) -> TensorSpec:
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            return Unbounded(space.shape)
        if isinstance(space, spaces.Discrete):
            return Categorical(int(space.n))
        if isinstance(space, spaces.MultiDiscrete):
            return MultiCategorical(torch.tensor(space.nvec))
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            raise ImrlError(
                f"an observation of the space {type(space).__name__} is not supported. Use Box, "
                "Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them."
            )
        spec = Composite()
        for name, part in _parts(space):
            try:
                spec[str(name)] = self._spec(part)
            except ImrlError as error:  # it matters only if a view asks for it
                self.unreadable[str(name)] = str(error)
        return spec

    def restart(self, which: Array, *, fresh: bool) -> None:
        if fresh or not self.ended[which].all():
            if len(which) == self.count:
                self.seen = self.envs.reset(seed=int(self.rng.integers(2**31 - self.count)))[0]
                self.active[:] = True
                return
            if self.mode is not AutoresetMode.DISABLED:
                raise ImrlError("this vector environment resets itself, and only as episodes end.")
        if self.mode is AutoresetMode.DISABLED:
            mask = np.zeros(self.count, np.bool_)
            mask[which] = True
            self.seen = self.envs.reset(options={"reset_mask": mask})[0]
        elif self.mode is AutoresetMode.SAME_STEP:
            self.seen = self.after_reset
        else:
            self.active[which] = ~self.active[which]

    def step(self, actions: Array) -> Outcome:
        space: Any = self.envs.single_action_space
        if isinstance(space, spaces.Discrete):
            actions = actions + space.start
        else:
            actions = actions.reshape(self.count, *space.shape).astype(space.dtype)
            actions = actions.clip(space.low, space.high)
        self.seen, reward, terminated, truncated, info = self.envs.step(actions)
        terminated = terminated | ~self.active
        self.ended = terminated | truncated
        if self.mode is AutoresetMode.SAME_STEP and self.ended.any():
            self.after_reset = self.seen
            rows = zip(
                iterate(self.envs.observation_space, self.seen),
                info["final_obs"],
                self.ended,
                strict=True,
            )
            last = [final if ended else row for row, final, ended in rows]
            room: Any = create_empty_array(self.space, self.count)
            self.seen = concatenate(self.space, last, room)
        return reward.astype(np.float32)[:, None], terminated[:, None], truncated[:, None].copy()

    def look(self) -> Any:
        return _tensors(self.seen, self.space, self.spec)

    def flags(self) -> dict[str, Array]:
        return {"active": self.active[:, None]} if self.resets_late else {}

    def close(self) -> None:
        self.envs.close()


def _parts(space: spaces.Dict | spaces.Tuple) -> Any:
    return space.items() if isinstance(space, spaces.Dict) else enumerate(space)


def _tensors(seen: Any, space: Any, spec: Any) -> Any:
    if isinstance(spec, Composite):
        return {
            str(name): _tensors(seen[name], part, spec[str(name)])
            for name, part in _parts(space)
            if str(name) in spec
        }
    return torch.as_tensor(seen - space.start if isinstance(spec, Categorical) else seen)


def _action_spec(space: Space[Any], count: int) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), [count])
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        raise ImrlError(f"the action space {space} is not supported. Use Discrete or a real Box.")
    if not space.is_bounded():
        return Unbounded([count, space.low.size])
    low, high = (torch.tensor(each).flatten().float() for each in (space.low, space.high))
    return Bounded(low, high).expand(count, len(low))
