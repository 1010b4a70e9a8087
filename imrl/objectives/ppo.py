"""PPO for a game in which each side has its own reward."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Bernoulli, Distribution
from torch.nn.functional import logsigmoid
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import distance_loss

from imrl.config import DEFAULTS, number, one_of
from imrl.errors import ImrlError
from imrl.keys import FREE, OWN, Keys, chance_of, cost_of, read
from imrl.modules import Decision, PriceSpread
from imrl.modules.base import find
from imrl.objectives.base import GameLoss

UNSOLD = 0.02  # a chance of a sale, under which revenue no longer shows which way a price should go
SURE = 1e-4  # a chance of choosing otherwise, that is as good as none
RESERVE = 0.002  # of a typical value
FIRMER = 4.5  # how much harder than a message the trust region holds a price


class MosaicPPOLoss(GameLoss):
    """Clipped PPO with one ratio for each decision, on the advantage of whoever makes it.

    Call `loss.value_estimator(batch)` on a collected batch, then the loss on its minibatches.
    As in TorchRL, three outputs are the whole loss. The others are for the log.

    - `loss_objective`: PPO for the action, each gate and each price; what a relaxed gate pays;
      the markdown of an unsold price; a message's own term; and the trust region's penalties.
    - `loss_entropy`: the action's entropy and each gate's bonus, weighted and negated.
    - `loss_critic`: each side's error in value.

    Args:
        actor_network: the whole policy, as the collector runs it, or a bare `ProbabilisticActor`.
        critic_network: a `MosaicCritic`, perhaps after a trunk. With no learned price, a stock
            `ValueOperator` will do.
        keys: one `Keys` per explorer. By default, the critic's or the policy's.
        hold: weight of a penalty on a sure choice that turns unsure within one update. It is off,
            as in stock PPO; `make_loss` gives it `Config.hold_coeff`.
        options: `ClipPPOLoss`'s `entropy_bonus`, `samples_mc_entropy`, `normalize_advantage`,
            `loss_critic_type` (here `"l2"`), `clip_value` and `reduction`. Others are refused.

    The other arguments are the `Config` settings of the same names.
    """

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase,
        *,
        keys: Keys | Sequence[Keys] | None = None,
        gamma: float = DEFAULTS.gamma,
        lmbda: float = DEFAULTS.lmbda,
        clip_epsilon: float = DEFAULTS.clip_epsilon,
        entropy_coeff: float = DEFAULTS.entropy_coeff,
        gate_bonus_coeff: float = DEFAULTS.gate_bonus_coeff,
        hold: float = 0.0,
        markdown_coeff: float = DEFAULTS.markdown_coeff,
        critic_coeff: float = DEFAULTS.critic_coeff,
        trust_region: float = DEFAULTS.trust_region,
        advantage_floor: float = DEFAULTS.advantage_floor,
        message_advantage: Literal["learner", "explorer"] = DEFAULTS.message_advantage,
        **options: Any,
    ) -> None:
        one_of("message_advantage", message_advantage, ("learner", "explorer"))
        one_of("reduction", options.get("reduction") or "mean", ("mean", "sum", "none"))
        rerouted = message_advantage == "explorer"
        estimation = {"gamma": gamma, "lmbda": lmbda, "floor": advantage_floor}
        estimation["apart"] = not rerouted
        options = {"loss_critic_type": "l2", "clip_epsilon": clip_epsilon} | options
        one_of("loss_critic_type", options["loss_critic_type"], ("l1", "l2", "smooth_l1"))
        options["entropy_coeff"] = number("entropy_coeff", entropy_coeff)
        options["critic_coeff"] = number("critic_coeff", critic_coeff, above=0)
        super().__init__(actor_network, critic_network, keys, estimation, options)
        self.gate_bonus_coeff = number("gate_bonus_coeff", gate_bonus_coeff)
        self.markdown_coeff = number("markdown_coeff", markdown_coeff)
        self.hold = number("hold", hold)
        self.trust_region = number("trust_region", trust_region)
        self.spread = bool(find(actor_network, PriceSpread))  # so a gate knows other prices
        self.rerouted = self.chain.messages if rerouted else []
        for each in {*self.chain.prices, *self.rerouted} - self.advantage.explorers.keys():
            raise ImrlError(f"{each.explorer!r} learns on its reward: give MosaicCritic its net.")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch, chain, explorers = self._estimated(tensordict), self.chain, self.advantage.explorers
        now, decisions, messages = chain.rescore(batch, detach=bool(self.rerouted))
        objective: dict[str, Any] = defaultdict(int)
        log: dict[str, Any] = defaultdict(int)

        taught, selling = self.advantage.lessons(batch)

        # The learner acts.
        action = decisions[chain.action]
        advantage = self._advantage(batch, self.tensor_keys.advantage, taught)
        objective["action_objective"], log["kl_approx"] = self._clipped(action, advantage)
        if self.hold and not action.sample.is_floating_point():
            objective["action_objective"] += self.hold * _doubt(action).view_as(advantage)

        # It buys. Its advantage holds the expected payment, and the gate answers for the rest.
        for keys in chain.gates:
            luck = (read(batch, keys.inquiry) - chance_of(batch, keys)) * batch.get(keys.cost, 0)
            term, moved = self._clipped(
                decisions[keys.inquiry], advantage - (luck * taught).squeeze(-1)
            )
            objective["gate_objective"] += term
            log["gate_kl_approx"] += moved
        for keys in chain.relaxed:
            cost = batch.get(keys.cost, cost_of(batch, keys))
            objective["gate_payment"] += (read(now, keys.inquiry) * cost * taught).squeeze(-1)

        # Each explorer sets a price, on its own advantage, in the episodes that charge it.
        for keys in chain.prices:
            price, charged = decisions[keys.price], batch.get(keys.kind, OWN) == OWN
            earned = self._advantage(batch, explorers[keys].advantage, selling)
            term, moved = self._clipped(price, (earned.unsqueeze(-1) * charged).squeeze(-1))
            objective["price_objective"] += term
            log["price_kl_approx"] += moved
            if self.spread:
                # While most episodes are free, the few others would swing it past what sells.
                drift = price.change.square() * (read(batch, keys.kind) == FREE)
                objective["price_drift"] += FIRMER * self.trust_region * drift.squeeze(-1)
                markdown = price.distribution.mean * self._markdown(batch, keys) * charged
                objective["price_markdown"] += markdown.squeeze(-1)

        # A message learns through the action that it leads to, and stays near the one collected.
        for keys in self.rerouted:
            earned = self._advantage(batch, explorers[keys].advantage, selling)
            term, _ = self._clipped(chain.through(keys, now, messages), earned)
            objective["message_objective"] += term
        for keys in chain.messages if self.trust_region else ():
            drift = (messages[keys.message] - read(batch, keys.message)).square()
            bought = read(batch, keys.inquiry) != 0
            objective["message_drift"] += self.trust_region * (drift * bought).sum(-1)

        losses: dict[str, Any] = {"loss_objective": sum(objective.values())}
        losses["loss_critic"] = self._errors(batch, now)
        if self.entropy_bonus:
            log["entropy"] = self._entropy(action.distribution).view_as(advantage)
            losses["loss_entropy"] = -self.entropy_coeff * log["entropy"]
            for keys in chain.gates:
                bonus = self._gate_bonus(decisions[keys.inquiry].distribution).view_as(advantage)
                log["gate_bonus"] += bonus
                losses["loss_entropy"] = losses["loss_entropy"] - self.gate_bonus_coeff * bonus
            losses["loss_entropy"] = (losses["loss_entropy"].unsqueeze(-1) * taught).squeeze(-1)
        return self._reduced(batch, losses, objective | log)

    def _clipped(self, decision: Decision, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """PPO's loss, and an estimate of the KL divergence since collection."""
        change = decision.change
        if change.numel() != advantage.numel():
            raise ImrlError(f"log-probabilities of {change.shape} do not fit {advantage.shape}.")
        change = change.view_as(advantage)
        ratio, clipped = change.exp(), change.clamp(*self._clip_bounds).exp()
        return -torch.min(ratio * advantage, clipped * advantage), (ratio - 1 - change).detach()

    def _markdown(self, batch: TensorDictBase, keys: Keys) -> Tensor:
        """A price falls where nothing sells, but not to where it only sells the learner noise."""
        trifling = read(batch, keys.price) < RESERVE * self._unit(0)
        return self.markdown_coeff * torch.where(trifling, -5, chance_of(batch, keys) < UNSOLD)

    def _unit(self, side: int) -> Tensor | float:
        """The size of a typical value, which only a `MosaicCritic` knows."""
        return self.ours[0].scales[side] if self.ours else 1

    def _entropy(self, distribution: Distribution) -> Tensor:
        if has_analytic_entropy(distribution):  # the parent would wait for the device to check it
            return distribution.entropy()
        return self._get_entropy(distribution, distribution.batch_shape)

    def _gate_bonus(self, distribution: Distribution) -> Tensor:
        """Entropy's pull fades as a gate grows sure, and it would then buy at any price."""
        if isinstance(distribution, Bernoulli):
            return (logsigmoid(distribution.logits) + logsigmoid(-distribution.logits)) / 2
        return self._entropy(distribution)

    def _errors(self, batch: TensorDictBase, now: TensorDictBase) -> Tensor:
        """Each side's critic against its target, in units of a typical value."""
        for module in self.critics:
            module(now)
        total: Any = 0
        kind, estimator = self.loss_critic_type, self.advantage
        lessons = estimator.lessons(batch)
        for at, side in enumerate([estimator.learner, *estimator.explorers.values()]):
            unit = self._unit(at)
            value, target = read(now, side.value), read(batch, side.value_target) / unit
            error = distance_loss(value / unit, target, kind)
            if self.clip_value is not None:
                old = read(batch, side.value)
                held = old + (value - old).clamp(-self.clip_value, self.clip_value)
                error = error.maximum(distance_loss(held / unit, target, kind))
            total = total + (self._each(batch, error).unsqueeze(-1) * lessons[at > 0]).squeeze(-1)
        return self.critic_coeff * total

    @property
    def out_keys(self) -> list[NestedKey]:
        """The three losses, and the parts that this policy has."""
        chain = self.chain
        parts = {
            "loss_objective loss_critic action_objective kl_approx": True,
            "loss_entropy entropy": self.entropy_bonus,
            "gate_objective gate_kl_approx": chain.gates,
            "gate_bonus": chain.gates and self.entropy_bonus,
            "gate_payment": chain.relaxed,
            "price_objective price_kl_approx": chain.prices,
            "price_drift price_markdown": chain.prices and self.spread,
            "message_objective": self.rerouted,
            "message_drift": chain.messages and self.trust_region,
        }
        return [name for names, present in parts.items() if present for name in names.split()]


def _doubt(decision: Decision) -> Tensor:
    """How far the chance of choosing otherwise has grown past e-fold, in logarithms, squared.

    PPO's ratio does not notice 0.9999 turn into 0.9, and nothing else resists it. So the step that
    one rare sample asks for could undo every other choice of a solved task.
    """
    new, old = decision.log_prob, decision.collected_log_prob
    return ((SURE - new).log() - (SURE - old.view_as(new)).log() - 1).relu().square()
