"""The engine for a batched TorchRL environment, with one learner or one group of them."""

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from imrl.envs.engine import Array, Engine, Outcome
from imrl.errors import ImrlError
from imrl.keys import Keys
from imrl.nn.arrays import array


class TorchRLEngine(Engine):
    """Steps `env`, whose batch has one dimension. Its group's learners may finish early."""

    def __init__(self, env: EnvBase, group: str | None) -> None:
        super().__init__(env.batch_size[0])
        self.env, self.keys, self.spec = env, Keys(group), env.observation_spec.to("cpu")
        self.action_key = _only(env.action_keys, group)
        self.given = env.full_action_spec[self.action_key]
        self.learners = () if group is None else tuple(self.given.shape[1:2])
        self.action_spec = _action_spec(self.given.to("cpu"), (self.count, *self.learners))
        self.reward_key = self.keys.reward if self.keys.reward in env.reward_keys else "reward"
        if self.reward_key not in env.reward_keys:
            raise ImrlError(f"the key {self.keys.reward!r} is not among {env.reward_keys}.")
        if (shape := env.full_reward_spec[self.reward_key].shape[1:]) not in [
            (1,),
            (*self.learners, 1),
        ]:
            raise ImrlError(f"{self.reward_key!r} must be one number a learner, not {list(shape)}.")
        names = ("done", "terminated") if (group, "done") in env.done_keys else ()
        self.ends = {name: np.zeros((self.count, *self.learners, 1), np.bool_) for name in names}
        self.now: TensorDictBase

    def restart(self, which: Array, *, fresh: bool) -> None:
        if fresh:
            self.env.set_seed(int(self.rng.integers(2**31)))
            self.now = self.env.reset()
        else:
            mask = torch.zeros(self.count, 1, dtype=torch.bool, device=self.now.device)
            mask[which] = True
            self.now = self.env.reset(self.now.set("_reset", mask))
        for flag in self.ends.values():
            flag[which] = False

    def step(self, actions: Array) -> Outcome:
        action, given = torch.tensor(actions), self.given
        if isinstance(given, OneHot):
            action = torch.nn.functional.one_hot(action, given.shape[-1])
        action = action.reshape(given.shape).to(given.device, given.dtype)
        taken = self.env.step(self.now.set(self.action_key, action))
        after, self.now = taken["next"], self.env.step_mdp(taken)
        reward = array(after[self.reward_key].float()).reshape(
            self.count, *[-1] * len(self.learners), 1
        )
        reward = np.broadcast_to(reward, (self.count, *self.learners, 1)).copy()
        if self.ends:
            reward[self.ends["done"]] = 0
            playing = ~self.ends["done"]
            for name, flag in self.ends.items():
                flag |= array(after[self.keys.own(name)]) & playing
        if "done" in after.keys():  # noqa: SIM118 (a TensorDict is not a dict)
            done, terminated = array(after["done"]), array(after["terminated"]).copy()
        else:
            done, terminated = (flag.min(1) for flag in self.ends.values())
        return reward, terminated, done & ~terminated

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


def _action_spec(given: TensorSpec, each: tuple[int, ...]) -> TensorSpec:
    size = given.shape.numel() // torch.Size(each).numel()
    if type(given) is OneHot or (type(given) is Categorical and size == 1):
        return Categorical(given.space.n, each)
    if isinstance(given, Bounded | Unbounded) and given.dtype.is_floating_point:
        low, high = (
            bound.reshape(-1, size).float() for bound in (given.space.low, given.space.high)
        )
        if isinstance(given, Unbounded) or not (high - low).isfinite().all():
            return Unbounded((*each, size))
        if (low == low[0]).all() and (high == high[0]).all():
            return Bounded(low[0], high[0]).expand(*each, size)
    raise ImrlError(
        f"the action spec {type(given).__name__} is not supported. Use one Categorical or OneHot "
        "choice, or real numbers with the same bounds for all learners."
    )
