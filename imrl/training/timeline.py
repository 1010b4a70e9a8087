"""A picture of any task's episodes over time: reward, each look, and what a look was worth."""

from itertools import islice, product
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from tensordict import NestedKey, TensorDict, TensorDictBase

from imrl.keys import upcoming
from imrl.modules import ChannelFee, PriceSpread
from imrl.modules.base import find
from imrl.training.players import Player
from imrl.training.stage import Stage
from imrl.training.worth import worths

MOST_STEPS, MOST_LEARNERS = 1000, 3  # of an episode, and of a team
WORTH, PRICE, LOOK, SHADE = "#0072B2", "#D55E00", "#009E73", "#EEEEEE"
UNTRAINED: dict[str, Any] = {"fill": False, "hatch": "//", "edgecolor": "#CCCCCC", "linewidth": 0}


def record(stage: Stage, player: Player, episodes: int, enough: float) -> list[TensorDictBase]:
    """The steps of each of `episodes` episodes, or of as few as hold `enough` steps."""
    found: list[TensorDictBase] = []
    while (wanted := episodes - len(found)) > 0:
        steps, lengths = [], torch.zeros((), dtype=torch.long)
        for taken, playing in islice(stage.steps(player, wanted), MOST_STEPS):
            lengths = lengths + playing[:wanted]
            # An episode is not shown, and need not be kept, once those before it are enough.
            shown = sum(map(len, found)) + lengths.cumsum(0) - lengths < enough
            steps.append(taken[: int(shown.sum())].clone())
        for at, length in enumerate(lengths.tolist()):
            found.append(TensorDict.stack([step[at] for step in steps[:length]]))
            if sum(map(len, found)) >= enough:
                return found
    return found


def draw_timeline(stage: Stage, episodes: list[Any], title: str) -> Figure:
    """`episodes`, one after another along one axis."""
    steps: Any = torch.cat(episodes)
    first, worth = stage.sets[0], worths(stage, steps)
    team = first.learners(steps)[1:]
    learners = range(min(MOST_LEARNERS, *team) if team else 1)
    time, edges = np.arange(len(steps)), np.arange(len(steps) + 1) - 0.5

    def series(values: NestedKey | torch.Tensor, learner: int) -> np.ndarray:
        """NaN where the learner was not playing."""
        values = values if isinstance(values, torch.Tensor) else steps[values]
        values = values.float().where(steps.get(first.active, values == values), torch.nan)
        return values.reshape(len(steps), -1)[:, learner].numpy(force=True)

    def named(keys: Any, learner: int) -> str:
        parts = [keys.explorer] * (len(stage.sets) > 1) + [f"learner {learner}"] * bool(team)
        return ", ".join(parts)

    sold = [keys for keys in stage.sets if steps.get(keys.inquiry, None) is not None]
    rows = list(product(sold, learners))
    valued = [(keys, learner) for keys, learner in rows if keys.explorer in worth]
    heights = [1.4, 0.25 + 0.2 * max(len(rows), 2), *[1.5] * len(valued)]
    figure = Figure((10, sum(heights) + 1.3), dpi=120, layout="constrained")
    rewards, looks, *prices = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    figure.suptitle(title, parse_math=False)

    for learner in learners:
        style: Any = (
            {"label": f"learner {learner}", "linewidth": 4 - 1.5 * learner}
            if team
            else {"color": "#333333"}
        )
        rewards.stairs(series(upcoming(first.reward), learner), edges, baseline=None, **style)
    rewards.set(ylabel="Task reward", xlim=edges[[0, -1]])
    if team:
        rewards.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for row, (keys, learner) in enumerate(rows):
        asked = time[series(keys.inquiry, learner) > 0]
        # The outline shows a bar that is narrower than a pixel.
        looks.bar(asked, 0.7, 0.6, row - 0.35, color=LOOK, edgecolor=LOOK, linewidth=0.6)
    looks.set_yticks(range(len(rows)), [named(*each) for each in rows])
    looks.set(ylabel="Inquiries", ylim=(max(len(rows), 1) - 0.5, -0.5))
    trained, beyond = _highest_trained(stage), False
    for axes, (keys, learner) in zip(prices, valued, strict=True):
        value, price = series(worth[keys.explorer], learner), series(keys.price, learner)
        both = np.concatenate([value, price])
        top = 1.1 * both[np.isfinite(both)].max(initial=0) or 1
        value, bought = value.clip(max=top), series(keys.inquiry, learner) > 0
        axes.stairs(value, edges, baseline=None, color=WORTH)
        axes.stairs(price, edges, baseline=None, color=PRICE, linestyle="--")
        axes.plot(time[bought], value[bought], "o", color=LOOK, markersize=3.5)
        axes.set(ylabel=f"Worth\n{named(keys, learner)}".strip(), ylim=(0, top))
        if (highest := trained.get(keys.explorer, top)) < top:
            axes.axhspan(highest, top, **UNTRAINED, zorder=0.5)
            beyond = True
    _label(figure, rewards, episodes, priced=bool(valued), beyond=beyond)
    return figure


def _highest_trained(stage: Stage) -> dict[str, float]:
    """Above these prices, a worth is only the gate's fixed slope carried on."""
    fee = sum(each.cost for each in find(stage.policy, ChannelFee))
    return {
        keys.explorer: high - fee
        for spread in find(stage.policy, PriceSpread)
        for keys, (_, high) in zip(spread.sets, spread.ranges, strict=True)
    }


def _label(figure: Figure, top: Axes, episodes: list[Any], *, priced: bool, beyond: bool) -> None:
    ends = np.cumsum([0, *map(len, episodes)]) - 0.5
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        for start, end in zip(ends[1::2], ends[2::2], strict=False):
            axes.axvspan(start, end, color=SHADE, linewidth=0, zorder=0)
    figure.axes[-1].set_xlabel("Step, one episode after another")
    figure.axes[-1].locator_params("x", integer=True)
    figure.align_ylabels()
    numbers = top.secondary_xaxis("top", xlabel="Episode")
    cuts = ["" if each["next", "done"][-1] else " (cut short)" for each in episodes]
    numbers.set_xticks((ends[:-1] + ends[1:]) / 2, [f"{n}{cut}" for n, cut in enumerate(cuts, 1)])
    numbers.tick_params(length=0)
    numbers.spines["top"].set_visible(False)
    kinds = [
        Line2D([], [], color=WORTH, label="worth: the most it would pay, in reward"),
        Line2D([], [], color=PRICE, linestyle="--", label="price"),
    ] * priced + [
        Line2D([], [], color=LOOK, marker="o", linestyle="", label="a look"),
        Patch(color=SHADE, label="every second episode"),
    ]
    kinds += [Patch(**UNTRAINED, label="above any price in training")] * beyond
    figure.legend(handles=kinds, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
