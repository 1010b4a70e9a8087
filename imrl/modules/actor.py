"""The learner's action, and the mask that keeps unbought messages from it."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded

from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, beside, key_sets, read, shaped
from imrl.modules.base import Choice, MosaicModule, second_input
from imrl.nn.distributions import CategoricalActions, GaussianActions


def received(tensordict: TensorDictBase, sets: Sequence[Keys]) -> list[Tensor]:
    """Each explorer's message, or zeros if it was not bought, and its inquiry."""
    parts = []
    for keys in sets:
        learners = keys.learners(tensordict)
        inquiry = shaped(read(tensordict, keys.inquiry), (*learners, 1), keys.inquiry)
        message = read(tensordict, keys.message)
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
        self.in_keys = offers(self.sets)
        self.out_keys = [out_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], torch.cat(received(tensordict, self.sets), -1))


class MosaicActor(MosaicModule):
    """The learner's policy: `"observation"`, `"message"` and `"inquiry"` to `"action"`.

    Args:
        net: maps `(observation, received)` to the action's parameters, where `received` is as in
            `MessageMask`. They are `[*B, n]` logits for n discrete actions. For d real ones they
            are `[*B, 2d]`: means, then log-deviations. A tanh keeps real actions in their bounds.
        action_spec: a `Categorical`, `Bounded` or `Unbounded` spec.
        informed: `False` builds the `standard` learner, which calls `net(observation)`.
        context: keys of more numbers `[*B, n]`, such as a memory, to follow `received`.
    """

    low: Tensor | None
    high: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        action_spec: TensorSpec,
        *,
        informed: bool = True,
        context: Sequence[NestedKey] = (),
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        sets = key_sets(keys)
        self.net, self.keys, self.sets = net, sets[0], sets if informed else ()
        self.context = tuple(context)
        if isinstance(action_spec, Composite):
            action_spec = read(action_spec, self.keys.action)
        self.actions: CategoricalActions | GaussianActions
        self.discrete = isinstance(action_spec, Categorical)
        if type(action_spec) is Categorical:
            self.actions = CategoricalActions(action_spec.space.n)
        elif isinstance(action_spec, Bounded | Unbounded) and action_spec.dtype.is_floating_point:
            self.actions = GaussianActions(action_spec.shape[-1])
        else:
            raise ImrlError(
                "action_spec must be Categorical, or a real Bounded or Unbounded, not "
                f"{type(action_spec).__name__}. For a Gymnasium env, pass "
                "categorical_action_encoding=True."
            )
        for bound in ("low", "high"):
            value = getattr(action_spec.space, bound) if isinstance(action_spec, Bounded) else None
            self.register_buffer(
                bound, None if value is None else value[(0,) * (value.ndim - 1)].clone()
            )
        action = self.keys.action
        self.sample_key = action if self.discrete else beside(action, "sample")
        self.log_prob_key = beside(action, "log_prob")
        self.in_keys = [self.keys.observation, *offers(self.sets), *context]
        self.out_keys = list(dict.fromkeys([action, self.sample_key, self.log_prob_key]))

    def _outputs(self, tensordict: TensorDictBase) -> Tensor:
        keys = self.keys
        second = second_input(tensordict, received(tensordict, self.sets), self.context)
        outputs = self.net(read(tensordict, keys.observation), *second)
        return shaped(outputs, (*keys.learners(tensordict), self.actions.inputs), "the actor's net")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, log_prob = self.actions.sample(self._outputs(tensordict))
        if not self.discrete:
            tensordict.set(self.sample_key, action)
            if self.low is not None and self.high is not None:
                share = (action + action).sigmoid_()  # (tanh + 1) / 2, in fewer calls
                action = torch.lerp(self.low, self.high, share)
        return tensordict.set(self.keys.action, action).set(self.log_prob_key, log_prob)

    def entropy(self, tensordict: TensorDictBase) -> Tensor:
        """How unsure the actor is, for each learner. It has no gradient."""
        outputs = self._outputs(tensordict)
        shape = (
            outputs.shape[:-1] if self.discrete else (*outputs.shape[:-1], self.actions.inputs // 2)
        )
        anything = torch.zeros(shape, dtype=torch.long if self.discrete else outputs.dtype)
        return self.actions.score(outputs, anything).bonus

    def replay(self, tensordict: TensorDictBase) -> Choice:
        sample = read(tensordict, self.sample_key)
        score = self.actions.score(self._outputs(tensordict), sample)
        return Choice(self.keys.action, score, read(tensordict, self.log_prob_key))
