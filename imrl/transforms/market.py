"""The market, which moves each payment from the learner to the explorer."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import FrameSkipTransform, Transform

from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, key_sets, read, shaped


def purchase(
    tensordict: TensorDictBase, keys: Keys, reward: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What each learner bought from one explorer, what it paid, and what the explorer earned.

    All are like `reward`. The last two differ by any channel fee.
    """
    inquiry = tensordict.get(keys.inquiry, None)
    if inquiry is None:
        nothing = torch.zeros_like(reward)
        return nothing, nothing, nothing
    inquiry = shaped(inquiry, reward.shape, keys.inquiry).detach().to(reward.dtype)
    price = read(tensordict, keys.price, "For a free message, add FixedPrice(0) to the policy.")
    price = shaped(price, reward.shape, keys.price).detach()
    charge, fee, active = (
        None if (entry := tensordict.get(key, None)) is None else shaped(entry, reward.shape, key)
        for key in (keys.charge, keys.fee, keys.active)
    )
    inquiry = inquiry if active is None else inquiry * active
    charged = inquiry if charge is None else inquiry * charge
    earned = charged * price
    return inquiry, earned if fee is None else earned + charged * fee, earned


class InformationMarket(Transform):
    """Writes each side's reward under `"next"`, and leaves the task's reward as it is.

    A learner pays `inquiry * (price + fee) * price_charge`. `("learner", "reward")` is its task
    reward less what it paid. `("explorer", "reward")` is the sum of the learners' task rewards plus
    what that explorer was paid, which leaves out the fee. A step with no inquiry key bought
    nothing, and nor did a learner that is not `"active"`. With a group, the market also writes a
    `"done"` and a `"terminated"` under `"learner"`, shaped like the reward.

    It keeps no state. Append it to an environment, after anything that changes rewards or skips
    frames, or call it on a batch of steps.
    """

    def __init__(self, keys: Keys | Sequence[Keys] = KEYS) -> None:
        sets = key_sets(keys)
        streams = [sets[0].learner, *(each.explorer for each in sets)]
        super().__init__(in_keys=[sets[0].reward], out_keys=[(name, "reward") for name in streams])
        self.sets, self.keys = sets, sets[0]
        self.flags = () if self.keys.group is None else ("done", "terminated")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check_order()
        self._step(tensordict, read(tensordict, "next", "The market needs whole steps."))
        return tensordict

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        reward = net = read(after, self.keys.reward)
        shaped(reward, (*self.keys.learners(tensordict), 1), self.keys.reward)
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
        for name in self.flags:
            shape = (*self.keys.learners(reset), 1)
            reset.set((self.keys.learner, name), torch.zeros(shape, dtype=torch.bool))
        return reset

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._check_order()
        output_spec = output_spec.clone()
        rewards = output_spec["full_reward_spec"]
        task = read(rewards, self.keys.reward, "Name the task's reward with Keys(...).")
        like = {"dtype": task.dtype, "device": task.device}
        rewards[self.keys.learner, "reward"] = Unbounded(task.shape, **like)
        for keys in self.sets:
            rewards[keys.explorer, "reward"] = Unbounded((*rewards.shape, 1), **like)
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
