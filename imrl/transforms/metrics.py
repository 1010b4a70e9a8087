"""Per-episode totals of the game, and their means as a log row."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from imrl.config import MAX_ENVS, MAX_PROCESSES
from imrl.errors import ImrlError
from imrl.keys import KEYS, OWN, PADDING, Keys, key_sets, read, require_charged
from imrl.metrics import equilibrium_quotient, summarise, value_of_information
from imrl.transforms.market import earnings, purchase, with_states

TOTALS = ("return", "paid", "inquiries", "steps")
_NEEDS_MARKET = "Put InformationMarket, with the same keys, before InformationMetrics."


def sellers(sets: Sequence[Keys]) -> list[str]:
    """The explorers that have totals of their own: all of them, if there are several."""
    return [keys.explorer for keys in sets] if len(sets) > 1 else []


def _columns(sets: Sequence[Keys]) -> list[str]:
    return [
        *TOTALS,
        *(f"{name}_{each}" for name in sellers(sets) for each in ("inquiries", "revenue")),
    ]


def step_totals(tensordict: TensorDictBase, reward: Tensor, sets: Sequence[Keys]) -> Tensor:
    """What one step adds to each learner's totals, as `summarise` takes them."""
    require_charged(tensordict, sets)
    inquiries, paid, revenue = zip(
        *(purchase(tensordict, keys, reward) for keys in sets), strict=True
    )
    active = tensordict.get(sets[0].active, None)
    steps = torch.ones_like(reward) if active is None else active.to(reward.dtype)
    earned = earnings(tensordict, sets[0], reward)
    columns = [earned, sum(paid[1:], paid[0]), sum(inquiries[1:], inquiries[0]), steps]
    if len(sets) > 1:
        columns += chain(*zip(inquiries, revenue, strict=True))
    return torch.cat(columns, -1)


class InformationMetrics(Transform):
    """Writes the episode so far under `("next", "episode")`, each entry shaped like the reward.

    The entries are `return`, `paid`, `inquiries`, `steps`, `eq` and `voi`, which is NaN where it
    is undefined. Each of several explorers adds `NAME_inquiries` and `NAME_revenue`. Read them
    where `("next", "done")` is set, or give the batch to a `MetricLog`.

    Put it after the market: on an environment, or in one collector's `postproc`. There it
    reads `[*B, T]` batches, and keeps the totals of unfinished episodes from one to the next.

    Args:
        consecutive: each batch goes on from the last, though it has no collector's `"traj_ids"`.
    """

    def __init__(
        self,
        keys: Keys | Sequence[Keys] = KEYS,
        *,
        out_key: str = "episode",
        consecutive: bool = False,
    ) -> None:
        sets = key_sets(keys)
        fields = [*_columns(sets), "eq", "voi"]
        super().__init__(in_keys=[sets[0].reward], out_keys=[(out_key, name) for name in fields])
        self.fields, self.columns = fields, _columns(sets)
        self.sets, self.keys, self.out_key = sets, sets[0], out_key
        self.carried = torch.zeros((), dtype=torch.float64)
        self.paused = OrderedDict[int, Any]()  # by trajectory, where batches name those
        self.begun, self.consecutive = False, consecutive

    def _added(self, tensordict: TensorDictBase, after: TensorDictBase) -> Tensor:
        read(after, (self.keys.learner, "reward"), _NEEDS_MARKET)
        return step_totals(tensordict, read(after, self.keys.reward), self.sets)

    def _write(self, tensordict: TensorDictBase, totals: Tensor) -> TensorDictBase:
        task_return, paid, inquiries, steps, *_ = columns = totals.float().split(1, -1)
        eq = equilibrium_quotient(inquiries, steps.clamp(min=1))
        values = (*columns, eq, value_of_information(task_return, paid))
        return tensordict.set(self.out_key, dict(zip(self.fields, values, strict=True)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        split = PADDING in tensordict.keys(True)
        if split or not tensordict.ndim or tensordict.names[-1] != "time":
            raise ImrlError(
                "InformationMetrics needs consecutive steps, in a last dimension named 'time' "
                "as a collector gives them. For shuffled samples or split_trajs, put it on the "
                "environment."
            )
        if not self.consecutive and self.carried.any():
            raise ImrlError(
                "the last batch left episodes unfinished, and had no 'traj_ids' to know them by. "
                "Give each rollout that resets a new InformationMetrics. If each batch goes on "
                "from the last, pass consecutive=True."
            )
        time, after = tensordict.ndim - 1, read(tensordict, "next")
        added = self._added(tensordict, after).double().movedim(time, 0)
        done = read(after, "done").movedim(time, 0)
        done = (done if self.keys.group is None else done.unsqueeze(-2)).expand_as(added)
        carried, going_on, totals = self.carried.to(added.device), (~done).double(), []
        if (ids := tensordict.get(("collector", "traj_ids"), None)) is not None:
            # Workers' batches come in turns or end to end, and a collector may reset between two.
            ids = ids.reshape(tensordict.shape).movedim(time, 0)
            last = ids != ids.roll(-1, 0)
            last[-1] = True
            first, going_on[last] = last.roll(1, 0), 0
            added[first] += self._resumed(ids[first], added[first])
        for step, kept in zip(added, going_on, strict=True):
            totals.append(carried + step)
            carried = totals[-1] * kept
        self.carried = carried
        if ids is not None:
            ended = done.reshape(*ids.shape, -1)[..., 0]
            last[:-1] &= ~ended[:-1]
            self._pause(ids[last], torch.stack(totals)[last], ended[last])
        self._write(after, torch.stack(totals, time))
        return tensordict

    def _resumed(self, ids: Tensor, like: Tensor) -> Tensor:
        """The totals that these trajectories had in earlier batches."""
        listed, blank = ids.tolist(), torch.zeros_like(like[0]).tolist()
        if 0 in listed:
            if self.begun and 0 not in self.paused:  # another collector, which counts from 0 again
                self.paused.clear()
            self.begun = True
        found = [self.paused.pop(each, blank) for each in listed]
        if None in found:
            raise ImrlError(
                "an episode went on after its end. Turn off set_truncated, and give each "
                "collector an InformationMetrics of its own."
            )
        return like.new_tensor(found)

    def _pause(self, ids: Tensor, totals: Tensor, ended: Tensor) -> None:
        for each, row, over in zip(ids.tolist(), totals.tolist(), ended.tolist(), strict=True):
            self.paused[each] = None if over else row
        while len(self.paused) > MAX_PROCESSES * len(ids) + MAX_ENVS:  # some never come back
            self.paused.popitem(last=False)

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        before = read(tensordict, self.out_key, "Reset the environment first.")
        totals = torch.cat([before.get(name) for name in self.columns], -1)
        return self._write(after, totals + self._added(tensordict, after))

    def _call(self, after: TensorDictBase) -> TensorDictBase:
        return after

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        # TorchRL keeps the old entries of the environments that were not reset.
        shape = (*self.keys.learners(reset), len(self.columns))
        return self._write(reset, torch.zeros(shape, device=reset.device))

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        reward = read(self.parent.full_reward_spec, (self.keys.learner, "reward"), _NEEDS_MARKET)
        totals = {key: Unbounded(reward.shape, reward.device) for key in self.out_keys}
        return with_states(input_spec, totals)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = output_spec.clone()
        reward = read(output_spec["full_reward_spec"], (self.keys.learner, "reward"), _NEEDS_MARKET)
        for key in self.out_keys:
            output_spec["full_observation_spec"][key] = Unbounded(reward.shape, reward.device)
        return output_spec


class MetricLog:
    """Gathers batches that passed `InformationMetrics`, and gives their means as one row.

    After a `PriceSpread`, the means cover the episodes at the policy's own price. `ended` counts
    the episodes of every kind.

    Args:
        ceiling: the price ceiling, to report the share of purchases made at it.
    """

    def __init__(
        self,
        keys: Keys | Sequence[Keys] = KEYS,
        *,
        ceiling: float | None = None,
        episode_key: str = "episode",
    ) -> None:
        self.sets, self.ceiling, self.episode_key = key_sets(keys), ceiling, episode_key
        self.episodes: list[Tensor] = []
        self.ended = 0
        self.trade = torch.zeros(5 * len(self.sets), dtype=torch.float64)

    def add(self, batch: TensorDictBase) -> "MetricLog":
        """Take in the episodes that end in `batch`, and all of its offers."""
        episode = read(batch, ("next", self.episode_key), "Add InformationMetrics.")
        totals = torch.cat([episode.get(name) for name in _columns(self.sets)], -1)
        ended, kind = read(batch, ("next", "done")).squeeze(-1), batch.get(self.sets[0].kind, None)
        own = torch.ones_like(totals[..., :1], dtype=torch.bool) if kind is None else kind == OWN
        if (real := batch.get(PADDING, None)) is not None:
            own = own & real.reshape(*batch.shape, *[1] * (own.ndim - batch.ndim))
        begun = (episode.get("steps") > 0).reshape(*ended.shape, -1).any(-1)
        self.ended += int((ended & begun).sum())
        draw = batch.get(self.sets[0].draw, None)  # which tells an episode that was wholly `OWN`
        whole = own if draw is None else own & (draw[..., :1] == OWN)
        self.episodes.append(totals[ended & whole.reshape(*ended.shape, -1).any(-1)].cpu())
        for keys, trade in zip(self.sets, self.trade.view(-1, 5), strict=True):
            price, inquiry = batch.get(keys.price, None), batch.get(keys.inquiry, None)
            if price is not None and inquiry is not None:
                capped = price >= (self.ceiling or torch.inf)
                offered = (own & batch.get(keys.active, True) & ~price.isnan()).to(price.dtype)
                price = price.nan_to_num()
                inquiry = inquiry * offered
                parts = [offered, offered * price, inquiry, inquiry * price, inquiry * capped]
                trade += torch.stack(parts).flatten(1).sum(1, dtype=torch.float64).cpu()
        return self

    def row(self) -> dict[str, Any]:
        """The means since the last row. One with nothing to average is `None`."""
        offers, asked, bought, spent, capped = self.trade.view(-1, 5).sum(0).tolist()
        row = summarise(
            torch.cat(self.episodes or [torch.empty(0, len(_columns(self.sets)))]),
            sellers(self.sets),
        ) | {
            "price": asked / offers if offers else None,
            "price_bought": spent / bought if bought else None,
            "at_ceiling": capped / bought if bought and self.ceiling else None,
        }
        for name, (offers, asked, *_) in zip(
            sellers(self.sets), self.trade.view(-1, 5).tolist(), strict=False
        ):
            row[f"{name}/price"] = asked / offers if offers else None
        self.episodes.clear()
        self.trade.zero_()
        return row
