"""PPO for a game in which each side has its own reward."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.keys import Keys, key_sets, read
from imrl.modules import Choice, MosaicCritic
from imrl.nn.arrays import array, tensor_like
from imrl.objectives.advantage import MosaicAdvantage
from imrl.objectives.replay import replay, replayed_modules, require_keys
from imrl.objectives.terms import Array, Terms, clipped, squared_error

GATE_DRIFT = 8.0  # the weight of `loss_gate_drift`


class MosaicPPOLoss(ClipPPOLoss):
    """Clipped PPO with one ratio for each decision, on the advantage of whoever makes it.

    Call `loss.advantage(batch)` on a collected batch, then the loss on its minibatches. The sum
    of the `loss_*` outputs is the whole loss. A term is there if the policy has what it trains:

    | Term | Trains |
    |---|---|
    | `loss_objective`, `loss_entropy` | the actor; through it, bought messages and a relaxed gate |
    | `loss_gate`, `loss_gate_bonus` | a gate with a log-probability |
    | `loss_gate_drift` | such a gate, to move slowly on the steps where it was not sampled |
    | `loss_cost` | a relaxed gate, on what it pays |
    | `loss_price` | the price, on the explorer's advantage |
    | `loss_trust_region` | the message, towards the one collected |
    | `loss_message` | the message, if `message_advantage="explorer"` |
    | `loss_critic` | the critics |

    Args:
        actor_network: the whole policy, as the collector runs it.
        critic_network: the critic.
        keys: one `Keys` per explorer. By default, the critic's. To train on other rewards than
            the market's, call `set_keys(reward=..., explorer_reward=...)`.

    The other arguments are the `Config` settings of the same names.
    """

    @dataclass
    class _AcceptedKeys:
        reward: NestedKey | None = None
        explorer_reward: NestedKey | list[NestedKey] | None = None

    default_keys = _AcceptedKeys

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: MosaicCritic,
        *,
        keys: Keys | Sequence[Keys] | None = None,
        gamma: float = DEFAULTS.gamma,
        lmbda: float = DEFAULTS.lmbda,
        clip_epsilon: float = DEFAULTS.clip_epsilon,
        entropy_coeff: float = DEFAULTS.entropy_coeff,
        gate_bonus_coeff: float = DEFAULTS.gate_bonus_coeff,
        critic_coeff: float = DEFAULTS.critic_coeff,
        trust_region: float = DEFAULTS.trust_region,
        advantage_floor: float = DEFAULTS.advantage_floor,
        message_advantage: Literal["learner", "explorer"] = DEFAULTS.message_advantage,
    ) -> None:
        Config(
            clip_epsilon=clip_epsilon,
            entropy_coeff=entropy_coeff,
            gate_bonus_coeff=gate_bonus_coeff,
            critic_coeff=critic_coeff,
            trust_region=trust_region,
            message_advantage=message_advantage,
        )
        super().__init__(
            actor_network,
            critic_network,
            clip_epsilon=clip_epsilon,
            entropy_coeff=entropy_coeff,
            critic_coeff=critic_coeff,
            functional=False,
        )
        self.sets = critic_network.sets if keys is None else key_sets(keys)
        require_keys(actor_network, self.sets)
        self.gate_bonus_coeff, self.trust_region = gate_bonus_coeff, trust_region
        self.message_advantage = message_advantage
        self.advantage = MosaicAdvantage(
            critic_network, gamma=gamma, lmbda=lmbda, floor=advantage_floor
        )
        self.prices = {each.price: each for each in self.sets}
        self.inquiries = {each.inquiry for each in self.sets}
        decisions = {*self.prices, *self.inquiries, self.sets[0].action}
        self.chain = [
            (module, [each for each in self.sets if each.message in module.out_keys])
            for module in replayed_modules(actor_network, decisions)
        ]
        self.recurrent = any(isinstance(each, nn.RNNBase) for each in actor_network.modules())

    @property
    def in_keys(self) -> list[NestedKey]:
        """What a minibatch must hold."""
        policy, critic = self.actor_network, self.critic_network
        needed = [*policy.in_keys, *policy.out_keys, *critic.in_keys, *self.advantage.out_keys]
        return [key for key in dict.fromkeys(needed) if key[:1] != ("next",)]

    @property
    def out_keys(self) -> list[NestedKey]:
        """The outputs that every policy has. The others depend on its modules."""
        return ["loss_critic", "loss_objective", "loss_entropy", "entropy", "kl_approx"]

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        explorers = self.tensor_keys.explorer_reward
        rewards = [
            self.tensor_keys.reward,
            *(explorers if isinstance(explorers, list) else [explorers]),
        ]
        streams = [self.sets[0].learner, *(each.explorer for each in self.sets)]
        for stream, key in zip(streams, rewards, strict=False):
            self.advantage.rewards[stream] = key or (stream, "reward")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.terms(tensordict).tensors(self.advantage.scale.device)

    def terms(self, tensordict: TensorDictBase) -> Terms:
        """What `forward` returns, before it is made into tensors."""
        hint = "Call loss.advantage(batch) before drawing minibatches."
        active = read(tensordict, (self.sets[0].learner, "weight"), hint)
        played = array(active).reshape(tensordict.numel(), -1)
        terms, weights = Terms(), _shares(played)
        advantages = self._add_critics(terms, tensordict, played, weights)
        now, choices, messages = self._replay(tensordict)
        for choice in choices:
            self._add_choice(terms, choice, now, advantages, weights)
            if choice.sampled is not None:
                _add_drift(terms, choice, weights * (_flat(choice.sampled) == 0))
            if self.message_advantage == "explorer" and choice.key == self.sets[0].action:
                for keys, message in messages.items():
                    # The actor read a stand-in, so that this gradient reaches the message alone.
                    value, *_, slopes = self._clip(choice, _of(advantages, keys), weights, 0.0)
                    pull = _pull(choice.score.parameters, slopes[0], now.get(keys.message))
                    terms.add("loss_message", value, message, pull)
        for keys in self.sets:
            inquiry = now.get(keys.inquiry, None)
            if inquiry is not None and inquiry.requires_grad:
                cost = (read(now, keys.price) + now.get(keys.fee, 0)) * now.get(keys.charge, 1)
                slopes = _flat(cost) * weights / self.advantage.scale[0].item()
                terms.add("loss_cost", float(slopes @ _flat(inquiry)), inquiry, slopes)
        for keys, message in messages.items() if self.trust_region else ():
            bought = weights * (_flat(read(tensordict, keys.inquiry)) != 0)
            pair = (
                array(each).reshape(len(bought), -1)
                for each in (message, tensordict.get(keys.message))
            )
            value, slopes = squared_error(*pair, bought, self.trust_region)
            terms.add("loss_trust_region", value, message, slopes)
        return terms

    def _add_critics(
        self, terms: Terms, tensordict: TensorDictBase, played: Array, weights: Array
    ) -> dict[str, Array]:
        """Returns each stream's advantage, for each frame and learner."""
        critic, advantages, learners = self.critic_network, {}, played.shape[1]
        scale = self.critic_coeff.item() / critic.scale**2
        for stream, value in critic.values(tensordict).items():
            own = read(tensordict, stream)
            advantages[stream], shares = _flat(read(own, "advantage")), weights
            if learners > 1 and stream != self.sets[0].learner:
                advantages[stream] = advantages[stream].repeat(learners)
                shares = _shares(played.max(1))
            pair = (array(each).reshape(-1, 1) for each in (value, read(own, "value_target")))
            error, slopes = squared_error(*pair, shares, scale)
            terms.add("loss_critic", error, value, slopes)
        return advantages

    def _add_choice(
        self,
        terms: Terms,
        choice: Choice,
        now: TensorDictBase,
        advantages: dict[str, Array],
        weights: Array,
    ) -> None:
        advantage = advantages[self.sets[0].learner]
        if keys := self.prices.get(choice.key):
            name, prefix, bonus_name, coeff = "price", "price_", None, 0.0
            advantage = _of(advantages, keys)
            if (charge := now.get(keys.charge, None)) is not None:
                # While nothing is charged, a price could only learn to signal for free.
                advantage = advantage * _flat(charge)
        elif choice.key in self.inquiries:
            name, prefix, bonus_name, coeff = "gate", "gate_", "gate_bonus", self.gate_bonus_coeff
        else:
            name, prefix, bonus_name, coeff = "objective", "", "entropy", self.entropy_coeff.item()
        value, bonus, divergence, slopes = self._clip(choice, advantage, weights, coeff)
        terms.add(f"loss_{name}", value, choice.score.parameters, slopes[0])
        terms.add(f"{prefix}kl_approx", divergence)
        if bonus_name:
            terms.add(bonus_name, bonus)
            terms.add(f"loss_{bonus_name}", -coeff * bonus, choice.score.parameters, slopes[1])

    def _clip(self, choice: Choice, advantage: Array, weights: Array, coeff: float) -> Any:
        _, values, slopes = choice.score
        if choice.sampled is not None:
            weights = _shares((weights > 0) * _flat(choice.sampled))
        collected, epsilon = _flat(choice.collected_log_prob), self.clip_epsilon.item()
        return clipped(values, slopes, collected, advantage, weights, epsilon, coeff)

    def _replay(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, list[Choice], dict[Keys, Tensor]]:
        """The batch under the present weights, its sampled decisions, and its learned messages."""
        if self.recurrent and tensordict.ndim < 2:
            raise ImrlError("a recurrent policy learns on [B, T]: use minibatches(sequences=True).")
        now, choices, messages = tensordict.copy(), [], {}
        with set_recurrent_mode(True) if self.recurrent else nullcontext():
            for module, messenger in self.chain:
                if choice := replay(module, now):
                    choices.append(choice)
                for keys in messenger:
                    messages[keys] = message = read(now, keys.message)
                    if self.message_advantage == "explorer":
                        now.set(keys.message, message.detach().requires_grad_())
        if not any(choice.key == self.sets[0].action for choice in choices):
            raise ImrlError(
                f"no module with weights samples {self.sets[0].action!r}. Use MosaicActor or a "
                "ProbabilisticActor, and give the loss the same Keys."
            )
        return now, choices, messages


def _add_drift(terms: Terms, choice: Choice, weights: Array) -> None:
    """Where a gate is thresholded, a move within PPO's clip can flip every decision at once."""
    parameters, values, slopes = choice.score
    pair = values[0, :, None], _flat(choice.collected_log_prob)[:, None]
    drift, pull = squared_error(*pair, weights, GATE_DRIFT)
    terms.add("loss_gate_drift", drift, parameters, pull * slopes[0])


def _flat(tensor: Tensor) -> Array:
    return array(tensor).reshape(-1)


def _shares(played: Array) -> Array:
    """Weights that give a mean over what was played."""
    return played.reshape(-1) / (int(np.count_nonzero(played)) or 1)


def _of(advantages: dict[str, Array], keys: Keys) -> Array:
    if keys.explorer not in advantages:
        raise ImrlError(f"{keys.explorer!r} learns on its own reward: give MosaicCritic its net.")
    return advantages[keys.explorer]


def _pull(outputs: Tensor, slopes: Array, inputs: Tensor) -> Array | None:
    """The slopes in `inputs` of what has `slopes` in `outputs`."""
    if not outputs.requires_grad:
        return None
    given = tensor_like(slopes.reshape(outputs.shape), outputs)
    return array(torch.autograd.grad(outputs, inputs, given, retain_graph=True)[0])
