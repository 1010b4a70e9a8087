"""What a policy earns in execution mode: at its own price, at another, or at each."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from imrl.config import DEFAULTS, number
from imrl.errors import ImrlError, suggestion
from imrl.keys import Keys
from imrl.metrics import summarise
from imrl.modules import ChannelFee, FixedPrice, PriceSpread
from imrl.modules.base import find
from imrl.training.stage import Stage, Subject, staged
from imrl.transforms.metrics import sellers

FRONTIER = ("return", "net_return", "paid", "inquiries", "eq")
POINTS = 9  # of a frontier, within the trained range
ROUGH_EPISODES = 128  # with which a search finds its way
DEAREST = 1e30  # price, so that its sums fit a float32
FARTHEST = 20  # in log price from the trained range, that a search goes
SPENT = 0.8  # of a budget, under which a coarse price may be wasting it
FINEST = 0.001  # in log price, that a search then tells apart

_log = logging.getLogger("imrl")

Price = float | Mapping[str, float]


class Unkept(ImrlError):
    """No price keeps a budget."""


def evaluate(
    subject: Subject,
    env: Any = None,
    *,
    price: Price | None = None,
    budget: float | None = None,
    greedy: bool = False,
    episodes: int = DEFAULTS.final_episodes,
    seed: int = 0,
    keys: Keys | Sequence[Keys] | None = None,
) -> dict[str, Any]:
    """Means over `episodes` episodes in execution mode, under the keys of `summary.json`.

    With no `price` and no `budget`, a run keeps the price or the budget that it was trained with.

    Args:
        subject: a run, a run's folder, or a live policy.
        env: by default the run's task, on levels that training did not draw. One from `make_env`,
            or any TorchRL environment for a live policy, is used as it is, and reset: do not pass
            one that a collector is using. Anything else goes to `make_env`, as in training.
        price: of every message, in the task's reward; or of some sensors or explorers, by name.
        budget: play at the lowest price that keeps EQ within this, and report it as `"price"`.
        greedy: take the likeliest action, in place of a sampled one.
        seed: seeds the sampled actions, and the default `env`. The caller's generators are kept.
        keys: by default, those of the policy's modules.
    """
    with staged(subject, env, episodes, seed, keys, greedy=greedy, paired=False) as stage:
        demand = Demand(stage)
        return demand.means(demand.prices(price, budget))


def frontier(
    subject: Subject,
    env: Any = None,
    *,
    prices: Sequence[float] | None = None,
    greedy: bool = False,
    episodes: int = DEFAULTS.final_episodes,
    seed: int = 0,
    keys: Keys | Sequence[Keys] | None = None,
) -> list[dict[str, Any]]:
    """The `price`, `return`, `net_return`, `paid`, `inquiries` and `eq` at each of several prices.

    By default, `prices` rise from the lowest that the learner was trained on, until it never asks.
    The listed prices of several sensors rise together: `price` is their mean, and `NAME/price` each
    one's. The other arguments are those of `evaluate`.
    """
    given = np.array(() if prices is None else prices, object)
    if given.ndim != 1:
        raise ImrlError(f"prices must be a list of numbers, not {prices!r}.")
    listed = [float(number("a price", each, most=DEAREST)) for each in given]
    with staged(subject, env, episodes, seed, keys, greedy=greedy) as stage:
        demand = Demand(stage)
        for price in listed:
            warn_outside_range(stage.policy, demand.along(price))
        return demand.frontier() if prices is None else [demand.row(price) for price in listed]


def prices_by_name(price: Price, sets: Sequence[Keys]) -> dict[str, float]:
    """`price`, checked, for each explorer or sensor that it names. A number names them all."""
    names = [keys.explorer for keys in sets]
    prices = dict(price) if isinstance(price, Mapping) else dict.fromkeys(names, price)
    for name in prices.keys() - set(names):
        raise ImrlError(
            f"{name!r} has no price: the names are {names}.{suggestion(str(name), names)}"
        )
    return {name: float(number("price", each, most=DEAREST)) for name, each in prices.items()}


def warn_outside_range(policy: torch.nn.Module, prices: Mapping[str, float]) -> None:
    """Say so, in one line each, where a price is outside the range that `policy` trained on."""
    fee = sum(each.cost for each in find(policy, ChannelFee))
    for spread in find(policy, PriceSpread):
        for keys, (low, high) in zip(spread.sets, spread.ranges, strict=True):
            if not 0.99 * low <= prices.get(keys.explorer, low - fee) + fee <= 1.01 * high:
                _log.warning(
                    "Paying %g is outside the trained range, %.3g to %.3g. The learner still asks "
                    "less as the price rises, but may not do its best.",
                    *(prices[keys.explorer] + fee, low, high),
                )


class Demand:
    """Plays a stage at any prices. Frontiers and budgets move along one line of them."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.names = stage, [keys.explorer for keys in stage.sets]
        self.fixed = {each.keys.explorer: each.price for each in find(stage.policy, FixedPrice)}
        listed = np.array([self.fixed.get(name, 0.0) for name in self.names])
        self.shares = listed / listed.mean() if listed.any() else np.ones(len(listed))
        self.spreads = find(stage.policy, PriceSpread)
        scale = stage.run.env.scales.value if stage.run else 1.0
        ranges = self.spreads[0].ranges if self.spreads else [(scale / 1000, scale)] * len(listed)
        ends = np.array(ranges)[self.shares > 0] / self.shares[self.shares > 0, None]
        self.low, self.high = ends.min(), ends.max()

    def along(self, price: float) -> dict[str, float]:
        """The prices whose mean is `price`."""
        return dict(zip(self.names, (price * self.shares).tolist(), strict=True))

    def changes(self, prices: Mapping[str, float]) -> dict[Any, float]:
        """What makes the stage charge `prices`."""
        sets = self.stage.sets
        return {keys.price: prices[keys.explorer] for keys in sets if keys.explorer in prices}

    def means(self, prices: Mapping[str, float], episodes: int | None = None) -> dict[str, Any]:
        """`evaluate`'s result, where an explorer that `prices` leaves out has its own."""
        return self.summary(self.stage.totals(self.changes(prices), episodes), prices)

    def summary(self, totals: torch.Tensor, prices: Mapping[str, float]) -> dict[str, Any]:
        names = sellers(self.stage.sets)
        means, each = summarise(totals, names), self.fixed | dict(prices)
        alike = len(each) == len(self.names) and len(set(each.values())) == 1
        if prices:
            means["price"] = each[self.names[0]] if alike else each
            means |= {f"{name}/price": each[name] for name in names if name in each}
        return means

    def prices(self, price: Price | None, budget: float | None) -> dict[str, float]:
        """The prices that `evaluate`'s arguments ask for."""
        if price is not None and budget is not None:
            raise ImrlError("give a price or a budget, not both: a budget finds its own price.")
        if price is not None:
            warn_outside_range(self.stage.policy, prices := prices_by_name(price, self.stage.sets))
            return prices
        if budget is not None:
            return self.within(number("budget", budget, above=0, most=len(self.names)))
        if (run := self.stage.run) and run.budget:  # which lowers no price that it was given
            try:
                return self.within(run.budget, sum(self.fixed.values()) / len(self.names))
            except Unkept as error:  # which must not keep a run from ending, or from playing
                _log.warning("%s It plays at the run's own price.", error)
        return {}

    def within(self, budget: float, least: float = 0) -> dict[str, float]:
        """The lowest prices, from `least` up, at which EQ is at most `budget`."""
        self.stage.paired = True  # or the result could break the budget that the search kept

        @cache
        def eq(episodes: int, logarithm: float) -> float:
            return self.means(self.along(math.exp(logarithm)), episodes)["eq"]

        def fits(episodes: int, logarithm: float) -> bool:
            return eq(episodes, logarithm) <= budget

        low, high, episodes = math.log(self.low), math.log(self.high), self.stage.episodes
        limits = math.log(least) if least else low - FARTHEST, high + FARTHEST
        found = _lowest(
            partial(fits, min(episodes, ROUGH_EPISODES)), (low + high) / 2, 2.0, *limits
        )
        if episodes > ROUGH_EPISODES and found < math.inf:
            found = _lowest(partial(fits, episodes), found, 0.04, *limits)
        if found == math.inf:
            free = [name for name, price in self.along(1).items() if not price]
            cause = "this gate does not answer to price"
            cause = f"it scales the listed prices, so {free} would stay free" if free else cause
            raise Unkept(f"no price keeps a budget of {budget:g}: {cause}.")
        if eq(episodes, found) < SPENT * budget:  # demand is steep here
            found = _lowest(partial(fits, episodes), found, 0.02, *limits, FINEST)
        if found > limits[0] and eq(episodes, found) < SPENT * budget:
            _log.warning(
                "EQ jumps from %.3g to %.3g at a price of %.4g, so that price leaves much of the "
                "budget of %g unspent. To spend it, play some episodes at a lower one.",
                *(eq(episodes, found - FINEST), eq(episodes, found), math.exp(found), budget),
            )
        return self.along(least if found == limits[0] else math.exp(found))

    def frontier(self) -> list[dict[str, Any]]:
        rows = [self.row(price) for price in np.geomspace(self.low, self.high, POINTS).tolist()]
        while self.spreads and rows[-1]["paid"] and len(rows) < 2 * POINTS:
            rows.append(self.row(rows[-1]["price"] * 2 ** (1 + len(rows) - POINTS)))
        return rows

    def row(self, price: float) -> dict[str, Any]:
        means, names = self.means(self.along(price)), sellers(self.stage.sets)
        own = (f"{name}/{field}" for name in names for field in ("price", "inquiries"))
        return {"price": price} | {name: means[name] for name in (*FRONTIER, *own)}


def _lowest(
    fits: Callable[[float], bool],
    start: float,
    stride: float,
    least: float,
    most: float,
    slack: float = 0.02,
) -> float:
    """The lowest number that `fits`, within `slack`: by doubling strides, then by halves."""
    low, high, at = -math.inf, math.inf, min(max(start, least), most)
    while high - low > slack and high > least and low < most:
        low, high = (low, at) if fits(at) else (at, high)
        at = (
            (low + high) / 2
            if high - low < math.inf
            else at + (stride if high == math.inf else -stride)
        )
        at, stride = min(max(at, least), most), 2 * stride
    return high
