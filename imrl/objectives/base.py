"""TorchRL's conventions for a loss, for a game with several sides: keys, estimator and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules import MosaicCritic, MosaicModule, Recurrence
from imrl.modules.base import find, keys_of, leaves
from imrl.objectives.advantage import MosaicAdvantage, Side, centre
from imrl.objectives.chain import Chain, decided

_HONOURED = """clip_epsilon entropy_bonus entropy_coeff samples_mc_entropy critic_coeff clip_value
loss_critic_type normalize_advantage reduction""".split()
_OFF = "functional separate_losses delay_actor advantage_norm max_importance_ratio".split()
_LAMBDAS = {"TD0": {"lmbda": 0.0}, "TD1": {"lmbda": 1.0}, "TDLambda": {}, "GAE": {}, "MAGAE": {}}


class UnsupportedOption(ImrlError, TypeError):
    """An argument that the loss cannot honour."""


class GameLoss(ClipPPOLoss):
    """All of `MosaicPPOLoss` but its terms, each of which has a number per frame and learner."""

    @dataclass
    class _AcceptedKeys(ClipPPOLoss._AcceptedKeys):
        explorer_reward: NestedKey | list[NestedKey] | None = None

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys

    def __init__(
        self,
        policy: TensorDictModuleBase,
        critic: TensorDictModuleBase,
        keys: Keys | Sequence[Keys] | None,
        estimation: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        for name, value in options.items():
            if name not in _HONOURED and (value or name not in _OFF):
                raise UnsupportedOption(f"{type(self).__name__} has no option {name!r}.")
        super().__init__(policy, critic, **options | {"functional": False})
        ours = find(critic, MosaicCritic)
        self.sets = sets = keys_of(policy, keys or (ours[0].sets if ours else None))
        self.recurrent = bool(find(self, nn.RNNBase) or find(self, Recurrence))
        self.estimation = estimation
        self.ours = ours[:1]  # in a list, so as not to be a submodule twice
        market = {key for each in sets for key in (each.price, each.inquiry)}
        sampled = [key for key in map(decided, leaves(policy)) if key]
        action = sampled[0] if len(sampled) == 1 and sampled[0] not in market else sets[0].action
        self._value_estimator = MosaicAdvantage(critic, **estimation, keys=sets)
        self.set_keys(action=action, **self.advantage.learner._asdict())

    @property
    def advantage(self) -> MosaicAdvantage:
        """The `value_estimator`."""
        return self._value_estimator

    def make_value_estimator(
        self, value_type: Any = ValueEstimators.GAE, **hyperparams: Any
    ) -> Any:
        """A `MosaicAdvantage` with another `gamma`, `lmbda` or `floor`. TD0 and TD1 set `lmbda`."""
        fixed = _LAMBDAS.get(getattr(value_type or ValueEstimators.GAE, "name", ""))
        unknown = hyperparams.keys() - self.estimation.keys() - {"device"}
        if fixed is None or unknown:
            raise UnsupportedOption(f"the loss's estimator cannot take {unknown or value_type}.")
        options: dict[str, Any] = self.estimation | hyperparams | fixed
        device = options.pop("device", None)
        estimator = MosaicAdvantage(self.critic_network, **options, keys=self.sets)
        self._value_estimator = estimator.to(device)
        self._forward_value_estimator_keys()
        return self

    def _forward_value_estimator_keys(self, **changed: Any) -> None:
        if self._value_estimator is None:  # the parent's constructor
            return
        keys, sides = self.tensor_keys, self.advantage.explorers
        self.chain = chain = Chain(self.actor_network, self.sets, keys.action)
        keys.sample_log_prob = own = chain.deciders[keys.action].log_prob_key
        if changed.get("sample_log_prob", own) != own:
            raise UnsupportedOption(f"sample_log_prob must be the policy's own key, {own!r}.")
        # A trunk that the policy has run is not run again.
        ran = [module for module, _ in chain.modules]
        self.critics = [each for each in leaves(self.critic_network) if each not in ran]
        shared = (*Side._fields, "done", "terminated")
        self.advantage.set_keys(**{name: getattr(keys, name) for name in shared})
        given = keys.explorer_reward
        rewards = dict(zip(self.sets, given if isinstance(given, list) else [given], strict=False))
        for each, side in sides.items():
            sides[each] = side._replace(reward=rewards.get(each) or (each.explorer, "reward"))

    @property
    def in_keys(self) -> list[NestedKey]:
        """What a minibatch must hold. Any masks join once the `value_estimator` has seen them."""
        again = [*(module for module, key in self.chain.modules if not key), *self.critics]
        plain = [each for each in again if not isinstance(each, MosaicModule)]
        remade = {key for each in plain for key in each.out_keys if key not in each.in_keys}
        modules = [*leaves(self.actor_network), *self.critics]
        needed = [key for each in modules for key in (*each.in_keys, *each.out_keys)]
        needed = [key for key in needed + self.advantage.out_keys if key not in remade]
        needed += [each.message for each in self.chain.messages] + self.advantage.found
        needed += self.advantage.out_keys if self.clip_value is not None else []
        return [key for key in dict.fromkeys(needed) if key[:1] != ("next",)]

    def _estimated(self, batch: TensorDictBase) -> TensorDictBase:
        if self.recurrent and batch.ndim < 2:
            raise ImrlError("a recurrent network needs [B, T]: use minibatches(sequences=True).")
        key = self.tensor_keys.advantage
        if batch.get(key, batch.get("advantage", None)) is None and batch.names[-1] == "time":
            return self.advantage(batch.copy())
        read(batch, key, "Call loss.advantage(batch) first, or name yours by set_keys.")
        return batch

    def _advantage(self, batch: TensorDictBase, key: NestedKey, taught: Any) -> Tensor:
        advantage = self._each(batch, read(batch, key))
        if not self.normalize_advantage or batch.numel() < 2:
            return advantage
        counted = (self._counted(batch, advantage).unsqueeze(-1) & taught).squeeze(-1)
        centred, deviation = centre(advantage, counted, batch.ndim, 1)
        return centred / deviation.clamp(min=1e-6)

    def _each(self, batch: TensorDictBase, values: Tensor) -> Tensor:
        """`values` for each learner, from `[*B, 1]` or `[*B, N, 1]`."""
        learners = self.sets[0].learners(batch)
        return values.squeeze(-1) if values.ndim > len(learners) else values.expand(learners)

    def _counted(self, batch: TensorDictBase, like: Tensor) -> Tensor:
        """False for padding, and for a learner that is not playing."""
        counted = torch.ones_like(like, dtype=torch.bool)
        for key in (*self._loss_mask_keys(), self.sets[0].active):
            if (mask := batch.get(key, None)) is not None:
                counted = counted & self._expand_loss_mask(mask, like)
        return counted

    def _reduced(
        self, batch: TensorDictBase, losses: dict[str, Tensor], parts: dict[str, Tensor]
    ) -> TensorDictBase:
        counted = self._counted(batch, losses["loss_objective"])
        count = counted.sum().clamp(min=1)
        terms = torch.stack(list(losses.values())).where(counted, 0)
        if self.reduction != "none":
            terms = terms.flatten(1).sum(1) / (count if self.reduction == "mean" else 1)
        with torch.no_grad():
            means = torch.stack(list(parts.values())).where(counted, 0).flatten(1).sum(1) / count
        return TensorDict(dict(zip(losses | parts, terms.unbind() + means.unbind(), strict=True)))
