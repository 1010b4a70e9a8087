"""The market, which moves each payment from the learner to the explorer."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import FrameSkipTransform, Transform

from imrl.errors import ImrlError
from imrl.keys import (
    CHARGED,
    KEYS,
    MARKET,
    Keys,
    beside,
    cost_of,
    inquiry_of,
    key_sets,
    read,
    require_charged,
    shaped,
)

_NAME_IT = "Name the task's reward with Keys(...)."


def with_states(input_spec: Composite, specs: dict[NestedKey, TensorSpec]) -> Composite:
    """`input_spec` with more entries, since `ParallelEnv` sends its workers no others."""
    input_spec = input_spec.clone()
    states = input_spec["full_state_spec"] or Composite(shape=input_spec.shape)
    input_spec["full_state_spec"] = states.update(specs)
    return input_spec


def earnings(tensordict: TensorDictBase, keys: Keys, reward: Tensor) -> Tensor:
    """The task's `reward`, and 0 for a learner that is not active."""
    active = tensordict.get(keys.active, None)
    if active is None:
        return reward
    return reward.where(shaped(active, reward.shape, keys.active).bool(), 0)


def purchase(
    tensordict: TensorDictBase, keys: Keys, reward: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What each learner bought from one explorer, what it paid, and what the explorer earned.

    All are like `reward`. The last two differ by any channel fee.
    """
    if tensordict.get(keys.inquiry, None) is None:
        nothing = torch.zeros_like(reward)
        return nothing, nothing, nothing
    inquiry = inquiry_of(tensordict, keys, reward.shape).detach().to(reward.dtype)
    cost = shaped(cost_of(tensordict, keys), reward.shape, keys.price)
    paid, earned = (
        each.detach().where(inquiry != 0, 0) for each in (cost, tensordict.get(keys.price))
    )
    return inquiry, inquiry * paid, inquiry * earned


class InformationMarket(Transform):
    """Writes each side's reward under `"next"`, and leaves the task's reward as it is.

    A learner pays `inquiry * (price + fee)`. `("learner", "reward")` is its task
    reward less what it paid. `("explorer", "reward")` is the sum of the learners' task rewards plus
    what that explorer was paid, which leaves out the fee. A step with no inquiry key bought
    nothing. A learner that is not `"active"` neither buys nor earns. With a group, the market also
    writes a `"done"` and a `"terminated"` under `"learner"`, shaped like the reward.

    It keeps no state. Append it to an environment, after anything that changes rewards or skips
    frames, or call it on a batch of steps.
    """

    def __init__(self, keys: Keys | Sequence[Keys] = KEYS) -> None:
        sets = key_sets(keys)
        sides = [sets[0].learner, *(each.explorer for each in sets)]
        super().__init__(in_keys=[sets[0].reward], out_keys=[(name, "reward") for name in sides])
        self.sets, self.keys = sets, sets[0]
        self.flags = () if self.keys.group is None else ("done", "terminated")
        # What each is until a policy writes it. No price is not a price of 0.
        self.inputs = {self.keys.fee: 0.0}
        for each in sets:
            self.inputs |= {each.price: torch.nan, each.inquiry: 0.0}
        self.inputs |= {beside(key, CHARGED): 0.0 for key in self.inputs} | {MARKET: 0.0}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check_order()
        if tensordict.get("steps_to_next_obs", None) is not None:
            raise ImrlError(
                "MultiStep has summed several steps' rewards, and only one step would be charged. "
                f"Put the market first, and add {self.out_keys} to MultiStep's reward_keys."
            )
        self._settle(tensordict, read(tensordict, "next", "The market needs whole steps."))
        return tensordict

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        prices = tensordict.select(*(each.price for each in self.sets), strict=False)
        self._blank(after).update(prices.detach())  # a critic may read the price
        net = self._settle(tensordict, after).get((self.keys.learner, "reward"))
        if net.isnan().any() and not after.get(self.keys.reward).isnan().any():
            raise ImrlError(
                f"a message was bought, but {[each.price for each in self.sets]} is missing or not "
                "a number. Give the market the policy's Keys. A free message needs FixedPrice(0)."
            )
        return after

    def _settle(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        require_charged(tensordict, self.sets)
        reward = read(after, self.keys.reward)
        shaped(reward, (*self.keys.learners(tensordict), 1), self.keys.reward)
        reward = net = earnings(tensordict, self.keys, reward)
        for keys in self.sets:
            _, paid, revenue = purchase(tensordict, keys, reward)
            net, earned = net - paid, reward + revenue
            after.set((keys.explorer, "reward"), earned if keys.group is None else earned.sum(-2))
        for name in self.flags:
            flag = read(after, name).unsqueeze(-2) | after.get((self.keys.group, name), False)
            after.set((self.keys.learner, name), flag.expand_as(reward).clone())
        return after.set((self.keys.learner, "reward"), net)

    def _call(self, after: TensorDictBase) -> TensorDictBase:
        return after

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        flag = torch.zeros(*self.keys.learners(reset), 1, dtype=torch.bool)
        reset.update({(self.keys.learner, name): flag.clone() for name in self.flags})
        return self._blank(reset)

    def _blank(self, step: TensorDictBase) -> TensorDictBase:
        shape = (*self.keys.learners(step), 1)
        return step.update({key: torch.full(shape, each) for key, each in self.inputs.items()})

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        task = read(self.parent.full_reward_spec, self.keys.reward, _NAME_IT)
        group = self.keys.group
        specs: dict[NestedKey, Any] = {group: Composite(shape=task.shape[:-1])} if group else {}
        specs |= {key: Unbounded(task.shape, task.device) for key in self.inputs}
        if (active := self.parent.observation_spec.get(self.keys.active, None)) is not None:
            specs[self.keys.active] = active
        return with_states(input_spec, specs)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._check_order()
        output_spec = output_spec.clone()
        rewards = output_spec["full_reward_spec"]
        task = read(rewards, self.keys.reward, _NAME_IT)
        like = {"dtype": task.dtype, "device": task.device}
        rewards[self.keys.learner, "reward"] = Unbounded(task.shape, **like)
        for keys in self.sets:
            rewards[keys.explorer, "reward"] = Unbounded((*rewards.shape, 1), **like)
        for key in self.inputs:
            output_spec["full_observation_spec"][key] = Unbounded(task.shape, task.device)
        for name in self.flags:
            flag = Categorical(2, task.shape, task.device, torch.bool)
            output_spec["full_observation_spec"][self.keys.learner, name] = flag
        return output_spec

    def _check_order(self) -> None:
        # Not `container`, which finds only an environment, and misses a `Compose` on its own.
        outer = self
        while (link := outer.__dict__.get("_container")) and link() is not None:
            outer = link()
        chain = list(outer.modules())
        for later in chain[chain.index(self) + 1 :]:
            writes = getattr(later, "out_keys", None) or ()
            if isinstance(later, FrameSkipTransform) or self.keys.reward in writes:
                raise ImrlError(
                    f"{type(later).__name__} comes after InformationMarket, so the learner's and "
                    "the explorer's rewards would miss its effect. Put it before the market."
                )
