"""The engine for a batched TorchRL environment, with one learner or one group of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import OneHot
from torchrl.envs import EnvBase, SerialEnv

from imrl.envs.actions import actions_of_spec
from imrl.envs.engine import Array, Engine, Outcome
from imrl.envs.sources import layers, members_of
from imrl.errors import ImrlError
from imrl.keys import Keys, path_of

# A group's flags that can say who plays, each with its value for one that does.
_ROSTERS = {"mask": True, "active": True, "done": False}  # the first is PettingZooWrapper's


class TorchRLEngine(Engine):
    """Steps `env`, whose batch has one dimension. Its group's learners may finish early."""

    renames = True

    def __init__(self, env: EnvBase, group: str | None) -> None:
        super().__init__(env.batch_size[0])
        self.env, self.keys, self.spec = env, Keys(group), env.observation_spec.to("cpu")
        self.action_key = _only(env.action_keys, group)
        self.given = env.full_action_spec[self.action_key]
        self.learners = () if group is None else tuple(self.given.shape[1:2])
        self.actions = actions_of_spec(self.given.to("cpu"), (self.count, *self.learners))
        self.reward_key = self.keys.reward if self.keys.reward in env.reward_keys else "reward"
        if self.reward_key not in env.reward_keys:
            raise ImrlError(
                f"the environment's reward_spec has the keys {env.reward_keys}, and must have "
                f"{self.keys.reward!r}."
            )
        if (shape := env.full_reward_spec[self.reward_key].shape[1:]) not in [
            (1,),
            (*self.learners, 1),
        ]:
            raise ImrlError(f"{self.reward_key!r} must be one number a learner, not {list(shape)}.")
        if "_reset" not in env.reset_keys and (outside := {*self.spec.keys()} - {group}):
            raise ImrlError(
                f"TorchRL resets only what is beside a 'done', so {sorted(outside)} would keep the "
                "last episode's values. Give the environment a 'done' at its root too."
            )
        names = ("done", "terminated") if (group, "done") in env.done_keys else ()
        self.ends = {name: np.zeros((self.count, *self.learners, 1), np.bool_) for name in names}
        self.now: TensorDictBase
        flags = self.spec.clone().update(env.full_done_spec)
        self.rosters = {
            (group, name): playing
            for name, playing in (_ROSTERS if group else {}).items()
            if (flag := flags.get((group, name), None)) is not None
            if flag.dtype is torch.bool and flag.shape[1:].numel() == self.learners[0]
        }
        found = (getattr(type(each), "vmas_random_state", None) for each in layers(env))
        self.shared_rng: list[object] = next(filter(None, found), [])
        self.own_rng = list(self.shared_rng)

    def members(self) -> list[Any]:
        return members_of(self.env)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """All VMAS environments draw from one list of generators, so each puts its own there."""
        self.shared_rng[:] = self.own_rng
        yield
        self.own_rng = list(self.shared_rng)

    def restart(self, which: Array, *, fresh: bool) -> None:
        with self._own_randomness():
            if fresh:
                self.env.set_seed(int(self.rng.integers(2**31)))
                self.reseed_generators()
                self.now = self.env.reset()
            else:
                for key in self.env.reset_keys:
                    mask = self.env.full_done_spec[(*path_of(key)[:-1], "done")].zero()
                    self.now.set(key, mask.index_fill(0, torch.tensor(which).to(mask.device), 1))
                # As in TorchRL's own rollouts. Shown its last state, a task may start from that.
                self.now = self.env.reset(self.now, select_reset_only=True)
        for flag in self.ends.values():
            flag[which] = False
        self._require_present()

    def step(self, actions: Array) -> Outcome:
        action, given = torch.from_numpy(self.actions.decoded(actions)), self.given
        if isinstance(given, OneHot):
            action = torch.nn.functional.one_hot(action, given.shape[-1])
        action = action.reshape(given.shape).to(given.device, given.dtype)
        self.now.set(self.action_key, action)
        if isinstance(self.env, SerialEnv) and self.idle.any():
            self.now.set("_step", torch.from_numpy(~self.idle))
        with self._own_randomness():
            taken = self.env.step(self.now).exclude("_step", ("next", "_step"))
        after, self.now = taken["next"], self.env.step_mdp(taken)
        reward = after[self.reward_key].float().numpy(force=True)
        reward = reward.reshape(self.count, *[-1] * len(self.learners), 1)
        reward = np.broadcast_to(reward, (self.count, *self.learners, 1)).copy()
        if self.ends:
            reward[self.ends["done"]] = 0
            playing = ~self.ends["done"]
            for name, flag in self.ends.items():
                flag |= after[self.keys.own(name)].numpy(force=True) & playing
        self._require_present()
        if "done" in after.keys():  # noqa: SIM118 (a TensorDict is not a dict)
            done, terminated = (
                after[end].numpy(force=True).copy() for end in ("done", "terminated")
            )
        else:
            done, terminated = (flag.min(1) for flag in self.ends.values())
        return reward, terminated, done & ~terminated

    def _require_present(self) -> None:
        for key, playing in self.rosters.items():
            away = self.now[key].reshape(self.count, -1) != playing
            away &= ~self.now.get("done", away.new_zeros(()))
            if (away.numpy(force=True)[..., None] & ~self.ends.get("done", np.False_)).any():
                raise ImrlError(
                    f"{key!r} says that a learner is away, though it has not finished. Each must "
                    f"play from the reset until a step sets its {self.keys.own('done')!r}."
                )

    def look(self) -> TensorDictBase:
        return self.now.select(*self.spec.keys(True, True)).cpu()

    def flags(self) -> dict[str, Array]:
        return self.ends and self.ends | {"active": ~self.ends["done"]}

    def close(self) -> None:
        self.env.close(raise_if_closed=False)


def _only(keys: list[NestedKey], group: str | None) -> NestedKey:
    if len(keys) > 1:
        raise ImrlError(f"the environment takes the actions {keys}, and imrl gives only one.")
    found = None if isinstance(keys[0], str) else keys[0][0]
    if found != group:
        raise ImrlError(
            f"the key {Keys(group).action!r} is missing: the environment's action is {keys[0]!r}. "
            f"Use Task(..., group={found!r})."
        )
    return keys[0]
