"""PPO for a game in which each side has its own reward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numba import njit
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.functional import mse_loss
from torchrl.objectives import ClipPPOLoss

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.keys import Keys, key_sets, read
from imrl.modules import Choice, MosaicCritic
from imrl.nn.arrays import array
from imrl.objectives.advantage import MosaicAdvantage
from imrl.objectives.replay import replay, replayed_modules, require_keys


class MosaicPPOLoss(ClipPPOLoss):
    """Clipped PPO with one ratio for each decision, on the advantage of whoever makes it.

    Call `loss.advantage(batch)` on a collected batch, then the loss on its minibatches. The sum
    of the `loss_*` outputs is the whole loss. A term is there if the policy has what it trains:

    | Term | Trains |
    |---|---|
    | `loss_objective`, `loss_entropy` | the actor; through it, bought messages and a relaxed gate |
    | `loss_gate`, `loss_gate_bonus` | a gate with a log-probability |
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
        self.chain = replayed_modules(actor_network, decisions)
        written = {key for module in self.chain for key in module.out_keys}
        self.messengers = [each for each in self.sets if each.message in written]

    @property
    def in_keys(self) -> list[NestedKey]:
        """What a minibatch must hold."""
        policy, critic = self.actor_network, self.critic_network
        needed = [*policy.in_keys, *policy.out_keys, *critic.in_keys, *self.advantage.out_keys]
        return list(dict.fromkeys(needed))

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
        out: dict[str, Tensor] = {}
        advantages = {}
        for stream, value in self.critic_network.values(tensordict).items():
            hint = "Call loss.advantage(batch) before drawing minibatches."
            advantages[stream] = read(tensordict, (stream, "advantage"), hint)
            _add(out, "loss_critic", mse_loss(value, read(tensordict, (stream, "value_target"))))
        out["loss_critic"] = out["loss_critic"] * self.critic_coeff

        now, choices, messages = self._replay(tensordict)
        learner = self.sets[0].learner
        for choice in choices:
            if keys := self.prices.get(choice.key):
                advantage = self._explorer_advantage(advantages, keys)
                if (charge := tensordict.get(keys.charge, None)) is not None:
                    # While nothing is charged, a price could only learn to signal for free.
                    advantage = advantage * charge
                _add(out, "loss_price", self._clipped(choice, advantage, out, "price_"))
            elif choice.key in self.inquiries:
                _add(out, "loss_gate", self._clipped(choice, advantages[learner], out, "gate_"))
                _add_bonus(out, "gate_bonus", choice, self.gate_bonus_coeff)
            else:
                _add(out, "loss_objective", self._clipped(choice, advantages[learner], out, ""))
                _add_bonus(out, "entropy", choice, self.entropy_coeff)
                if self.message_advantage == "explorer":
                    for keys, message in messages.items():
                        advantage = self._explorer_advantage(advantages, keys)
                        loss = self._clipped(choice, advantage, {}, "")
                        _add(out, "loss_message", _reroute(loss, now.get(keys.message), message))

        for keys in self.sets:
            inquiry = now.get(keys.inquiry, None)
            if inquiry is not None and inquiry.requires_grad:
                paid = inquiry * read(now, keys.price) * now.get(keys.charge, 1.0)
                _add(out, "loss_cost", paid.mean() / self.advantage.scale[0])
        for keys, message in messages.items() if self.trust_region else ():
            drift = mse_loss(message, read(tensordict, keys.message)) * message.shape[-1]
            _add(out, "loss_trust_region", drift * self.trust_region)
        return TensorDict(out, [])

    def _replay(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, list[Choice], dict[Keys, Tensor]]:
        """The batch under the present weights, its sampled decisions, and its learned messages."""
        now, choices, messages = tensordict.copy(), [], {}
        for module in self.chain:
            if choice := replay(module, now):
                choices.append(choice)
            for keys in self.messengers:
                if keys.message in module.out_keys:
                    messages[keys] = message = read(now, keys.message)
                    if self.message_advantage == "explorer":
                        now.set(keys.message, message.detach().requires_grad_())
        if not any(choice.key == self.sets[0].action for choice in choices):
            raise ImrlError(
                f"no module with weights samples {self.sets[0].action!r}. Use MosaicActor or a "
                "ProbabilisticActor, and give the loss the same Keys."
            )
        return now, choices, messages

    def _explorer_advantage(self, advantages: dict[str, Tensor], keys: Keys) -> Tensor:
        if keys.explorer not in advantages:
            raise ImrlError(
                f"{keys.explorer!r} learns on its own reward: give MosaicCritic its net."
            )
        advantage = advantages[keys.explorer]
        return advantage if keys.group is None else advantage.unsqueeze(-1)

    def _clipped(
        self, choice: Choice, advantage: Tensor, out: dict[str, Tensor], prefix: str
    ) -> Tensor:
        log_prob = choice.log_prob.flatten()
        slopes, value, divergence = _clip(
            array(log_prob),
            array(choice.collected_log_prob).reshape(-1),
            array(advantage).reshape(-1),
            self.clip_epsilon.item(),
        )
        _add(out, f"{prefix}kl_approx", torch.scalar_tensor(divergence))
        return log_prob.dot(torch.from_numpy(slopes).to(log_prob.device)) + value


def _add_bonus(out: dict[str, Tensor], name: str, choice: Choice, weight: Tensor | float) -> None:
    if choice.bonus is not None:
        bonus = choice.bonus.mean()
        _add(out, name, bonus.detach())
        _add(out, f"loss_{name}", bonus * -weight)


def _add(out: dict[str, Tensor], name: str, value: Tensor) -> None:
    out[name] = out[name] + value if name in out else value


def _reroute(loss: Tensor, stand_in: Tensor, message: Tensor) -> Tensor:
    """`loss`, with its gradient at `stand_in` sent to `message` and to nothing else."""
    if not loss.requires_grad:
        return loss
    (gradient,) = torch.autograd.grad(loss, stand_in, retain_graph=True)
    return loss.detach() + ((message - message.detach()) * gradient).sum()


@njit(cache=True)
def _clip(
    log_prob: np.ndarray, collected: np.ndarray, advantage: np.ndarray, epsilon: float
) -> tuple[np.ndarray, float, float]:
    """PPO's loss, -mean(min(ratio A, clip(ratio) A)), as `slopes @ log_prob + constant`.

    Returns the slopes, the constant and an estimate of the KL divergence.
    """
    count = len(log_prob)
    if len(collected) != count or count % len(advantage):
        raise ValueError("a log-probability must have one number for each learner and frame")
    slopes, constant, divergence = np.zeros_like(log_prob), 0.0, 0.0
    share = count // len(advantage)  # an explorer's advantage serves all of its learners
    for i in range(count):
        ratio, gain = math.exp(log_prob[i] - collected[i]), advantage[i // share] / count
        if (ratio - 1) * gain > epsilon * abs(gain):
            constant -= gain + epsilon * abs(gain)
        else:
            slopes[i] = -ratio * gain
            constant += slopes[i] * (1 - log_prob[i])
        divergence += ratio - 1 - (log_prob[i] - collected[i])
    return slopes, constant, divergence / count
