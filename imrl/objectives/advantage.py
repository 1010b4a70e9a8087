"""Generalised advantage estimation for each side of the game."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import generalized_advantage_estimate

from imrl.config import DEFAULTS, number
from imrl.errors import ImrlError
from imrl.keys import (
    KEYS,
    OWN,
    PADDING,
    Keys,
    chance_of,
    cost_of,
    key_sets,
    read,
    require_charged,
    shaped,
    upcoming,
)
from imrl.modules import MosaicCritic, Trunk
from imrl.modules.base import find, leaves
from imrl.modules.spread import PER_LEVEL

MEMORY = 10  # batches in the moving average of the deviation
FORGETTING = 0.98  # of the widest deviation, at each batch
SPIKE = 1000  # times that widest deviation, at most, or one faulty reward would stall a run
TRIFLE = 0.003  # of a typical value
SPARSE = 0.001  # of the steps in a batch, that have a reward
BANDS = range(-12, 12)  # of log price
BEFOREHAND = (
    "A critic values a step before the policy acts there. So it must read no decision, and must "
    "itself hold any module whose output it reads, as in TensorDictSequential(trunk, critic)."
)

Ends = tuple[Tensor, Tensor]


class Side(NamedTuple):
    """The keys of the learners' reward, or of one explorer's, and of what is estimated from it."""

    reward: NestedKey
    value: NestedKey
    advantage: NestedKey
    value_target: NestedKey

    @classmethod
    def named(cls, name: str) -> "Side":
        return cls(*((name, field) for field in cls._fields))


class MosaicAdvantage(GAE):
    """TorchRL's GAE for the learners, and for each explorer that `critic` values.

    The batch is `[*B, T]`, with consecutive steps along its last dimension. With a `MosaicCritic`
    the results go under `"learner"` and each explorer's name. With any other, they take GAE's keys.

    A learner is charged its chance of inquiring times the cost, so that the gate's coin does not
    drown a small price. The loss adds the rest back for the gate, from `"inquiry_cost"`.

    Each learner's and explorer's advantage is centred, and divided by its deviation plus `floor`
    times the widest that this has lately been. So the faint traces of a first sparse reward count
    in full, while the noise left in a solved task does not.

    In a batch with a task reward on under one step in a thousand, any `lmbda` but 0 is 1. The
    critic has then had little to learn from, and its errors would steer the learner from exploring.

    After a `PriceSpread`, each band of prices has a deviation of its own, or dear episodes would
    drown cheap ones. With `apart`, an explorer learns only in the episodes that charge its price,
    and the learner only in the others. Otherwise the two would agree on prices that tell the state.
    """

    def __init__(
        self,
        critic: TensorDictModuleBase,
        *,
        gamma: float = DEFAULTS.gamma,
        lmbda: float = DEFAULTS.lmbda,
        floor: float = DEFAULTS.advantage_floor,
        apart: bool = True,
        keys: Keys | Sequence[Keys] | None = None,
    ) -> None:
        gamma, lmbda = number("gamma", gamma, most=1), number("lmbda", lmbda, most=1)
        device = next(critic.parameters(), torch.empty(0)).device
        super().__init__(gamma=gamma, lmbda=lmbda, value_network=critic, device=device)
        self.sets = key_sets(keys or next((each.sets for each in find(critic, MosaicCritic)), KEYS))
        self.floor, learner = number("floor", floor), Side.named(self.sets[0].learner)
        valued = critic.out_keys
        self.set_keys(reward=learner.reward)
        self.set_keys(**learner._asdict() if learner.value in valued else {})
        sides = {each: Side.named(each.explorer) for each in self.sets}
        self.explorers = {each: side for each, side in sides.items() if side.value in valued}
        self.apart = apart and bool(self.explorers)
        self.adaptive = [each for each in find(critic, MosaicCritic) if each.adaptive]
        self.stepwise = all(type(each) in (Trunk, MosaicCritic) for each in leaves(critic))
        self.widths: dict[str, Tensor] = {}
        self.found: list[NestedKey] = []  # what the last batch held that the loss needs too

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.widths)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.widths = dict(state)

    @property
    def learner(self) -> Side:
        return Side(*(getattr(self.tensor_keys, field) for field in Side._fields))

    @property
    def out_keys(self) -> list[NestedKey]:
        return [key for side in (self.learner, *self.explorers.values()) for key in side[1:]]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase, **_: Any) -> TensorDictBase:
        if not tensordict.ndim:
            raise ImrlError("the advantage needs a batch whose last dimension is time.")
        if "steps_to_next_obs" in tensordict:
            raise ImrlError("the advantage sums rewards itself. Drop MultiStep, and set lmbda.")
        require_charged(tensordict, self.sets)
        keys, ends = self.sets[0], self._ends(tensordict)
        now, after = self._valued(tensordict, ends)
        valid = tensordict.get(PADDING, self.gamma.new_ones(now.shape, dtype=torch.bool))
        playing = valid.reshape(*now.shape, *[1] * (1 if keys.group is None else 2))
        playing = playing & tensordict.get(keys.active, True)
        reward, charged = self._learners_reward(tensordict)
        lmbda = self._lambda(tensordict, reward)
        estimate = partial(self._estimate, tensordict, now, after, ends, lmbda)
        taught = playing & self.lessons(tensordict)[0]
        unit = estimate(self.learner, reward, taught)
        for each in charged:
            tensordict.set(each.cost, cost_of(tensordict, each) / unit)
        for side in self.explorers.values():
            counted = playing & self.lessons(tensordict)[1]
            counted = counted if keys.group is None else counted.any(-2)
            reward = read(after, side.reward, "Add InformationMarket.")
            estimate(side, reward, counted)
        optional = PADDING, keys.active, keys.mask, *(each.cost for each in charged)
        self.found = [key for key in optional if key in tensordict.keys(True)]
        return tensordict

    def lessons(self, batch: TensorDictBase) -> tuple[Any, Any]:
        """Where the learner learns, and where an explorer does: each a mask like the price."""
        kind = batch.get(self.sets[0].kind, None) if self.apart else None
        return (True, True) if kind is None else (kind != OWN, kind == OWN)

    def _learners_reward(self, batch: TensorDictBase) -> tuple[Tensor, list[Keys]]:
        """It is charged the expected cost of the second result's messages."""
        keys, after, key = self.sets[0], batch.get("next"), self.learner.reward
        if key != (keys.learner, "reward"):
            return read(after, key), []
        bought = [each for each in self.sets if each.inquiry in batch.keys(True)]
        traded = bought or key in after.keys(True)
        reward = read(after, key if traded else keys.reward, "Add InformationMarket.")
        for each in bought:
            cost = cost_of(batch, each)  # a gate of the user's own may write truth values
            luck = batch.get(each.inquiry).to(cost.dtype) - chance_of(batch, each).to(cost.dtype)
            reward = reward + (luck * cost).where((luck != 0) & batch.get(each.active, True), 0)
        return reward, bought

    def _lambda(self, batch: TensorDictBase, reward: Tensor) -> Tensor:
        """A payment does not make rewards less rare. TD(0) stays as it is."""
        keys = self.sets[0]
        if self.learner.reward == (keys.learner, "reward"):
            reward = batch.get(upcoming(keys.reward), reward)
        rare = reward.count_nonzero() < SPARSE * reward.numel()
        return self.lmbda.where(~rare | (self.lmbda == 0), 1)

    def _ends(self, batch: TensorDictBase) -> list[Ends]:
        """Where a trace is cut, and where nothing follows. A group's learners have a second."""
        keys, after = self.sets[0], read(batch, "next")
        done = read(after, self.tensor_keys.done if keys.group is None else "done")
        cut, terminated = done.clone(), after.get(self.tensor_keys.terminated, done)
        cut[..., -1, :] = True
        for key in (("collector", "traj_ids"), PADDING):  # padding can have a trajectory's id
            if (marks := batch.get(key, None)) is not None:
                cut[..., :-1, 0] |= marks.reshape(batch.shape).diff() != 0
        if (draw := batch.get(keys.draw, None)) is not None:  # a long episode may draw again
            cut[..., :-1, 0] |= draw[..., -1].reshape(*batch.shape, -1)[..., 1:, 0] == 0
        if keys.group is None:
            return [(cut, terminated)]
        flags = keys.learner if (keys.learner, "done") in after else keys.group  # with no market
        own = terminated.reshape(*batch.shape, -1, 1) | after.get((flags, "terminated"), False)
        early = after.get((flags, "done"), False)
        return [(cut, terminated), (cut.unsqueeze(-2) | early, own)]

    def _valued(
        self, batch: TensorDictBase, ends: list[Ends]
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Each step and what follows it, with the critic's values. Time stays a dimension."""
        critic, now = self.value_network, batch.copy()
        with set_recurrent_mode(False):
            carried = [key for key in critic.out_keys if key[:1] == ("next",)]
            if carried and any(isinstance(each, nn.RNNBase) for each in critic.modules()):
                steps, memory = now.unbind(-1), dict[NestedKey, Tensor]()
                for step in steps:
                    critic(step.update(memory))
                    memory = {key[1:]: step.get(key) for key in carried}
                now.update(torch.stack([step.select(*critic.out_keys) for step in steps], -1))
            else:
                critic(now)
            after = self.following(now, read(now, "next"))
            if not (self.stepwise and self.gamma.is_cpu):  # a GPU would have to wait for a count
                return now, critic(after)
        # Elsewhere than at a cut, the following value is the next step's own.
        unknown = torch.zeros(batch.shape, dtype=torch.bool)
        for cut, terminated in ends:
            unknown |= (cut & ~terminated).view(*batch.shape, -1).any(-1)
        unknown[..., -1] = True  # so that a network always has rows
        at = unknown.nonzero(as_tuple=True)
        few = critic(after.select(*critic.in_keys, self.sets[0].observation, strict=False)[at])
        for side in (self.learner, *self.explorers.values()):
            after.set(side.value, read(now, side.value).index_put(at, few.get(side.value)))
        return now, after

    def following(self, now: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        """The step `after`, for the critic. Of what the policy wrote `now`, only prices last."""
        lasting = (
            key for each in self.sets for key in (each.price, each.fee, each.level, each.kind)
        )
        after = now.select(*lasting, strict=False).copy().update(after.copy())
        for key in self.value_network.in_keys:
            if upcoming(key) not in self.value_network.out_keys:  # a memory of the critic's own
                read(after, key, BEFOREHAND)
        return after

    def _estimate(
        self,
        batch: TensorDictBase,
        now: TensorDictBase,
        after: TensorDictBase,
        ends: list[Ends],
        lmbda: Tensor,
        side: Side,
        reward: Tensor,
        counted: Tensor,
    ) -> Tensor:
        """Write one side's results. Returns what its advantage was divided by."""
        value, time = read(now, side.value), batch.ndim - 1
        shaped(reward, value.shape, side.reward)
        cut, terminated = ends[value.ndim > ends[0][0].ndim]
        following = read(after, side.value).where(cut, value.roll(-1, time))
        # A price's noise lasts, so a longer trace would credit one state with another's sale.
        # Along the last dimension, which has a length of 1, each step stands alone.
        traced = side == self.learner or self.lessons(batch)[1] is True
        advantage, target = generalized_advantage_estimate(
            self.gamma, lmbda, value, following, reward.to(value.dtype),
            cut.expand_as(value), terminated.expand_as(value), time_dim=time if traced else -1,
        )  # fmt: skip
        band = _band(batch, self.sets) if side == self.learner else None
        member = counted.unsqueeze(-1) if band is None else counted.unsqueeze(-1) & band
        centred, deviation = centre(advantage.unsqueeze(-1), member, batch.ndim)
        deviation = deviation.cummax(-1).values  # a band with no reward in it is no quieter
        before = self.widths.get(str(side.advantage), deviation.new_zeros(2, *deviation.shape))
        recent, widest = before.to(deviation)
        # Before any reward, all that a critic has to say is noise.
        trifle = sum(TRIFLE * each.scales[0] for each in self.adaptive) + 1e-8
        limited = deviation.minimum(SPIKE * (widest + trifle)).where(widest > 0, deviation)
        recent = recent.lerp(limited, 1 / MEMORY).where(deviation.isfinite(), recent)
        widest = recent.maximum(FORGETTING * widest)
        self.widths[str(side.advantage)] = torch.stack([recent, widest])
        unit = (deviation + self.floor * widest + trifle) * (1 if band is None else band)
        centred, unit = centred.sum(-1), unit.sum(-1)
        batch.update(dict(zip(side[1:], (value, centred / unit, target), strict=True)))
        return unit


def _band(batch: TensorDictBase, sets: Sequence[Keys]) -> Tensor | None:
    """One-hot along a new last dimension, by the level of the lowest price."""
    if sets[0].level not in batch.keys(True):
        return None
    level = torch.stack([batch.get(keys.level) for keys in sets]).amin(0)
    band = (level * PER_LEVEL).floor().clamp(BANDS[0], BANDS[-1]).unsqueeze(-1)
    return band == torch.arange(BANDS.start, BANDS.stop, device=band.device)


def centre(
    values: Tensor, counted: Tensor, dims: int, correction: int = 0
) -> tuple[Tensor, Tensor]:
    """`values` less their mean, and their deviation, over what is `counted` in the first `dims`."""
    over, (values, counted) = tuple(range(dims)), torch.broadcast_tensors(values, counted)
    count = counted.sum(over).clamp(min=1)
    centred = (values - values.where(counted, 0).sum(over) / count).where(counted, 0)
    return centred, (centred.square().sum(over) / (count - correction).clamp(min=1)).sqrt()
