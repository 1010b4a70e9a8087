"""What a finished run can tell is wrong with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imrl.config import BASELINES
from imrl.keys import read
from imrl.metrics import per_episode
from imrl.modules import FixedPrice, InformationValue, InquiryGate
from imrl.modules.base import find
from imrl.training.run import Run
from imrl.training.stage import Stage
from imrl.transforms.metrics import sellers

FRONTIER_EPISODES = 128  # at each price, in a summary
PAGE = "docs/troubleshooting.md"
FEWEST_FRAMES, FEWEST_EPISODES = 10_000, 50  # a smaller run is a trial, and shows nothing
FEWEST_LATE = 10  # episodes in the last tenth of training, which are few if they are long
RANDOM_EPISODES, RANDOM_STEPS = 512, 5000
SOLVED = 0.9  # a return on MiniGrid
ALWAYS = 0.99  # an EQ
MUCH = 0.25  # of all that messages gain
OVER = 1.2  # times a budget, which chance would not explain

Row = dict[str, Any]
AtPrice = Callable[[float], Tensor]  # the totals of the same episodes, at any price of the frontier


class Returns(NamedTuple):
    """Of some episodes."""

    mean: float
    deviation: float
    episodes: int

    def beaten_by(self, mean: float, count: int) -> bool:
        """Whether `count` other episodes with that `mean` are better, by more than chance."""
        return mean > self.mean + 2 * self.deviation * math.sqrt(1 / self.episodes + 1 / count)


def random_returns(stage: Stage) -> Returns | None:
    """Those of random play, unless its episodes are too long to wait for."""
    count, ends = min(stage.episodes, stage.env.batch_size.numel()), []
    for _ in range(0, stage.episodes, count):
        totals = torch.zeros(count)
        for length, (step, playing) in enumerate(stage.steps(stage.env.rand_action, count)):
            if length == RANDOM_STEPS:
                return None
            reward = read(step, ("next", stage.sets[0].reward)).cpu()
            totals += (reward.flatten(1).mean(1) * playing)[:count]
        ends.append(totals)
    every = torch.cat(ends)
    return Returns(every.mean().item(), every.std().item(), len(every))


def symptom(
    run: Run, rows: list[Row], by_chance: Callable[[], Returns | None], at_price: AtPrice
) -> str | None:
    """One line on what is wrong with `run`, if anything. `by_chance` plays at random."""
    config, summary = run.config, run.summary or {}
    too_small = run.frames < FEWEST_FRAMES or config.final_episodes < FEWEST_EPISODES
    if too_small or config.setup in BASELINES:
        return None
    found = _overspending(run, summary) or _overpaying(run, summary)
    if not found and not (run.env.on_grid and summary["return"] >= SOLVED):
        chance = by_chance()
        found = chance and (_disagreeing(run, summary, rows, chance) or _idle(run, summary, chance))
        found = found or _outdone(run, summary, at_price)
    return f"{found}. See {PAGE}." if found else None


def _overspending(run: Run, summary: Row) -> str | None:
    """No price holds a gate of the user's own to its budget."""
    budget = run.config.budget
    if budget and not run.budget and summary["eq"] > OVER * budget:
        return f"The learner breaks its budget of {budget:g}: its EQ is {summary['eq']:.3g}"
    return None


def _overpaying(run: Run, summary: Row) -> str | None:
    frontier = summary.get("frontier")
    if not frontier or summary["eq"] < ALWAYS or not find(run.policy, InquiryGate):
        return None
    if frontier[-1]["eq"] >= ALWAYS and frontier[-1]["paid"]:  # a sensor may be free
        return "The learner always asks, at every price"
    if (
        summary["paid"]
        > 2 * abs(summary["return"] - frontier[-1]["return"])
        > abs(summary["return"]) / 5
    ):
        return "The learner always asks, and pays far more than its messages gain it"
    return None


def _disagreeing(run: Run, summary: Row, rows: list[Row], chance: Returns) -> str | None:
    late = [row for row in rows if row["frames"] > 0.9 * run.frames and row.get("train/episodes")]
    count = sum(row["train/episodes"] for row in late)
    if count < FEWEST_LATE or run.config.budget:  # a budget sets another price
        return None
    # A gate that is sampled buys some messages at a loss, which raises its gross return.
    trained = sum(row["train/net_return"] * row["train/episodes"] for row in late) / count
    halfway = (trained + chance.mean) / 2
    if chance.beaten_by(halfway, count) and summary["net_return"] < halfway:
        return (
            f"Training and evaluation disagree: the net return was {trained:.3g} at the end of "
            f"training, and is {summary['net_return']:.3g} in evaluation"
        )
    return None


def _idle(run: Run, summary: Row, chance: Returns) -> str | None:
    frontier = summary.get("frontier") or []
    cheapest = frontier[0]["return"] if frontier else -math.inf
    if not (
        chance.beaten_by(summary["return"], summary["episodes"])
        or chance.beaten_by(cheapest, min(summary["episodes"], FRONTIER_EPISODES))
    ):
        return (
            f"The learner did not learn: its return is {summary['return']:.3g}, and random play "
            f"gets {chance.mean:.3g}"
        )
    if frontier and not any(point["inquiries"] for point in frontier):
        return "The learner never asks, at any price"
    overpriced = not (summary["inquiries"] or run.budget) and find(run.policy, InformationValue)
    as_it_is = chance._replace(mean=summary["return"], episodes=summary["episodes"])
    if overpriced and as_it_is.beaten_by(cheapest, min(summary["episodes"], FRONTIER_EPISODES)):
        return "The learner never asks at the explorer's price, but gains by asking at lower ones"
    return None


def _outdone(run: Run, summary: Row, at_price: AtPrice) -> str | None:
    """Whether another point of the frontier nets more, when it is charged the run's own price."""
    frontier, listed = (
        summary.get("frontier"),
        [each.price for each in find(run.policy, FixedPrice)],
    )
    if not frontier or len(listed) < len(run.env.sets) or run.budget or run.config.channel_cost:
        return None
    price, returns = sum(listed) / len(listed), [each["return"] for each in frontier]

    def net(played: Any, at: float) -> Any:
        return played["return"] - (played["paid"] * price / at if at else 0)

    best, much = (
        max(frontier, key=lambda row: net(row, row["price"])),
        MUCH * (max(returns) - min(returns)),
    )
    if not net(best, best["price"]) - summary["net_return"] > much > 0:
        return None
    ours, theirs = (net(per_episode(at_price(at)), at) for at in (price, best["price"]))
    deviation, gain = torch.std_mean((theirs - ours).reshape(len(ours), -1).mean(1))
    if gain < max(much, 3 * deviation / math.sqrt(len(ours))):
        return None
    named = {name: float(f"{best[f'{name}/price']:.3g}") for name in sellers(run.env.sets)}
    return (
        f"The learner misjudges its price: it would net {gain:.3g} more by asking as it does at "
        f"price={named or format(best['price'], '.3g')}"
    )
