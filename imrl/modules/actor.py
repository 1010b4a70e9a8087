"""The learner's action, and the mask that keeps unbought messages from it."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution, TransformedDistribution
from torchrl.data import TensorSpec

from imrl.keys import KEYS, Keys, beside, inquiry_of, key_sets, read, shaped
from imrl.modules.actions import Reals, Squash, actions_of, squash
from imrl.modules.base import Decision, MosaicModule, greedy, run_net
from imrl.modules.message import message_of


def received(tensordict: TensorDictBase, sets: Sequence[Keys]) -> list[Tensor]:
    """Each explorer's message, or zeros if it was not bought, and its inquiry."""
    parts = []
    for keys in sets:
        learners = keys.learners(tensordict)
        inquiry = inquiry_of(tensordict, keys, (*learners, 1))
        message = message_of(tensordict, keys)
        shaped(message, (*learners, *message.shape[-1:]), keys.message)
        # A product alone would let an unbought NaN through.
        parts += [message.masked_fill(inquiry.logical_not(), 0) * inquiry, inquiry]
    return parts


def offers(sets: Sequence[Keys]) -> list[NestedKey]:
    """The keys that `received` reads."""
    return [key for keys in sets for key in (keys.message, keys.inquiry)]


class MessageMask(TensorDictModuleBase):
    """Writes what the learner received, for an actor of your own.

    That is each explorer's message, or zeros if it was not bought, followed by its inquiry:
    `[*B, k + 1]` for one explorer.
    """

    def __init__(
        self, out_key: NestedKey = "received", *, keys: Keys | Sequence[Keys] = KEYS
    ) -> None:
        super().__init__()
        self.sets = key_sets(keys)
        self.in_keys, self.out_keys = offers(self.sets), [out_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], torch.cat(received(tensordict, self.sets), -1))


class MosaicActor(MosaicModule):
    """The learner's policy: `"observation"`, `"message"` and `"inquiry"` to `"action"`.

    Where there is an `"action_mask"`, it takes only the actions that are true in it.

    Args:
        net: maps `(observation, received)` to the action's parameters, where `received` is as in
            `MessageMask`. They are `[*B, n]` logits for n discrete actions, and each choice's in
            turn for several. For d real actions they are `[*B, 2d]`: means, then log-deviations.
        action_spec: a `Categorical`, `MultiCategorical`, `Bounded` or `Unbounded` spec.
        informed: `False` builds the `standard` learner, which calls `net(observation)`.
        context: keys of more numbers `[*B, n]`, such as a memory, to follow `received`.
        view: what `net` reads in place of the observation, such as a trunk's output.
    """

    def __init__(
        self,
        net: nn.Module,
        action_spec: TensorSpec,
        *,
        informed: bool = True,
        context: Sequence[NestedKey] = (),
        view: NestedKey | None = None,
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        sets = key_sets(keys)
        self.net, self.keys, self.sets = net, sets[0], sets if informed else ()
        self.view, self.context = view or self.keys.observation, tuple(context)
        self.decides = action = self.keys.action
        self.actions = actions_of(action_spec, action)
        # A squashed action loses the digits that its sample had near a bound.
        self.sample_key = beside(action, "sample") if isinstance(self.actions, Reals) else action
        self.log_prob_key = beside(action, "log_prob")
        self.in_keys = [self.view, *offers(self.sets), *context]
        self.out_keys = list(dict.fromkeys([action, self.sample_key, self.log_prob_key]))

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        """The distribution of the action. For real ones, its `base_dist` is the Gaussian."""
        distribution = self._of_sample(tensordict)
        if isinstance(self.actions, Reals):
            bounds = Squash(self.actions.low, self.actions.high)
            return TransformedDistribution(distribution, [bounds], validate_args=False)
        return distribution

    def _of_sample(self, tensordict: TensorDictBase) -> Distribution:
        keys, parts = self.keys, received(tensordict, self.sets)
        outputs = run_net(self.net, tensordict, self.view, parts, self.context, keys)
        shaped(outputs, (*keys.learners(tensordict), self.actions.inputs), "the actor's net")
        mask = tensordict.get(keys.mask, None)
        mask = None if mask is None else shaped(mask, outputs.shape, keys.mask)
        return self.actions.distribution(outputs, mask)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        distribution = self._of_sample(tensordict)
        sample = distribution.mode.detach() if greedy() else self.actions.sample(distribution)
        action = sample
        if isinstance(self.actions, Reals):
            action = squash(sample, self.actions.low, self.actions.high)
            tensordict.set(self.sample_key, sample)
        tensordict.set(self.log_prob_key, distribution.log_prob(sample).detach())
        return tensordict.set(self.keys.action, action)

    def rescore(self, tensordict: TensorDictBase) -> Decision:
        collected = read(tensordict, self.sample_key), read(tensordict, self.log_prob_key)
        return Decision(self._of_sample(tensordict), *collected)
