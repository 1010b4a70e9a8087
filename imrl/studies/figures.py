"""A study's figures. They are built without pyplot, so they need no screen."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from imrl.config import BASELINES
from imrl.studies.runs import Record
from imrl.studies.statistics import Groups, curve, frontier
from imrl.training.console import number

# The paper's hues, in shades that colour-blind readers can tell apart.
COLOURS = {"standard": "#D55E00", "complete": "#7B3294", "random": "#0072B2", "immarl": "#009E73"}
OTHERS = ["#56B4E9", "#E69F00", "#CC79A7", "#555555", "#999933", "#882255", "#332288"]
LABELS = {"return": "Return", "voi": "VoI", "eq": "EQ", "price": "Mean price offered"}
COLUMNS = 4

Styles = dict[str, dict[str, Any]]


def draw(groups: Groups, table: pd.DataFrame, rows: str) -> dict[str, Figure | None]:
    """Every figure by the name of its file, or `None` if the runs have no data for it."""
    styles = _styles(setup for _, setup in groups)
    mode = "training" if rows == "train" else "execution"
    table = table.assign(family=[runs[0].family for runs in groups.values()])
    priced = {key: runs for key, runs in groups.items() if frontier(runs, "eq", "return")}
    has_frontier = table["env"].isin([env for env, _ in priced])
    return {
        "return_by_episodes": _curves(groups, styles, "episodes", "return", mode),
        "return_by_frames": _curves(groups, styles, "frames", "return", mode),
        **{name: _curves(groups, styles, "frames", name, mode) for name in ("voi", "eq", "price")},
        "frontier": _frontiers(priced, table[has_frontier]),
        "return_by_eq": _dialled(table[~has_frontier]),
        "final_return": _points(table, styles, "return"),
        "frames_to_threshold": _points(table, styles, "frames_to_threshold"),
    }


def frames_label(threshold: float) -> str:
    return "Frames to learn" if math.isnan(threshold) else f"Frames to {number(threshold, 3)}"


def _styles(names: Iterable[str]) -> Styles:
    others = cycle([(colour, line) for line in ("--", ":", "-.") for colour in OTHERS])
    styles: Styles = {}
    for name in dict.fromkeys(names):
        colour, line = (COLOURS[name], "-") if name in COLOURS else next(others)
        styles[name] = {"color": colour, "linestyle": line}
    return styles


def _text(name: str) -> str:
    return name.replace("$", r"\$")  # or Matplotlib would read it as mathematics


def _panels(envs: list[str], height: float) -> tuple[Figure, dict[str, Axes]]:
    columns, rows = min(len(envs), COLUMNS), math.ceil(len(envs) / COLUMNS)
    figure = Figure((max(3.1 * columns, 5), height * rows + 0.2), dpi=150, layout="constrained")
    panels = {env: _panel(figure, env, rows, columns, at) for at, env in enumerate(envs, start=1)}
    return figure, panels


def _panel(figure: Figure, env: str, *place: int) -> Axes:
    axes = figure.add_subplot(*place)
    axes.set_title(_text(env.removeprefix("MiniGrid-").removesuffix("-v0")), fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    return axes


def _band(axes: Axes, found: tuple[np.ndarray, ...], style: dict[str, Any]) -> None:
    grid, mean, low, high = found
    axes.plot(grid, mean, linewidth=1.5, marker="o" if len(grid) == 1 else "", **style)
    axes.fill_between(grid, low, high, color=style["color"], alpha=0.18, lw=0)


def _curves(groups: Groups, styles: Styles, x: str, y: str, mode: str) -> Figure | None:
    curves = {key: found for key, runs in groups.items() if (found := curve(runs, x, y))}
    if y == "price":  # free messages have none worth drawing
        curves = {key: found for key, found in curves.items() if found[1].any()}
    if not curves:
        return None
    figure, panels = _panels(list(dict.fromkeys(env for env, _ in curves)), 2.6)
    for (env, setup), found in curves.items():
        _band(panels[env], found, styles[setup])
    for at, axes in enumerate(panels.values()):
        axes.set(xlabel=x.capitalize(), ylabel="" if at % COLUMNS else f"{LABELS[y]} ({mode})")
        if x == "episodes":  # a task is learned in its first few, long episodes
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for env, axes in panels.items() if x == "frames" else ():
        _mark_free(axes, [run for key in curves if key[0] == env for run in groups[key]])
    return _with_legend(figure, {setup: styles[setup] for _, setup in curves})


def _mark_free(axes: Axes, runs: list[Record]) -> None:
    """Shade the frames over which free episodes fell from all to a tenth, in every paying run."""
    paying = [run.settings for run in runs if run.ours and run.settings["setup"] not in BASELINES]
    if end := min((each["free_frames"] for each in paying if each.get("spread")), default=0):
        axes.axvspan(0, end, color="#EEEEEE", linewidth=0, zorder=0)
        axes.set_xlabel("Frames (grey: free episodes fade)")


def _frontiers(priced: Groups, table: pd.DataFrame) -> Figure | None:
    """For each task, return against EQ and net return against price."""
    if not priced:
        return None
    marked = table[[key not in priced for key in zip(table["env"], table["setup"], strict=True)]]
    marked = marked.dropna(subset="eq")
    styles = _styles([*marked["family"], *(setup for _, setup in priced)])
    envs = list(table["env"].unique())
    figure = Figure((8, 3 * len(envs) + 0.2), dpi=150, layout="constrained")
    for at, env in enumerate(envs):
        by_eq, by_price = (_panel(figure, env, len(envs), 2, 2 * at + side) for side in (1, 2))
        by_eq.set(xlabel="EQ (inquiries per step)", ylabel="Return")
        by_price.set(xlabel="Price", ylabel="Net return, paying that price", xscale="log")
        for (task, setup), runs in priced.items():
            for axes, x, y in ((by_eq, "eq", "return"), (by_price, "price", "net_return")):
                if task == env and (found := frontier(runs, x, y)):
                    _band(axes, found, styles[setup])
        _mark(by_eq, others := marked[marked["env"] == env], styles)
        _charge(by_price, others, styles)
    return _with_legend(figure, styles)


def _charge(axes: Axes, table: pd.DataFrame, styles: Styles) -> None:
    """What setups that ask at a rate of their own would net, if they paid each price."""
    prices = np.geomspace(*axes.get_xlim(), 200)
    # Several sellers have no one price, so only a setup that never asks has a line then.
    several = table.filter(like="/revenue").notna().any(axis=1)
    rows = table[(table["inquiries"] == 0) | ((table["inquiries"] > 0) & ~several)]
    # The others fall without bound, so the view holds only their start.
    axes.update_datalim([(prices[100], each) for each in rows["return"]])
    axes.autoscale_view()
    axes.set(xlim=prices[[0, -1]], ylim=axes.get_ylim())
    for row in rows.to_dict("records"):
        net = row["return"] - prices * row["inquiries"]
        axes.plot(prices, net, linewidth=1, zorder=1.5, **styles[row["family"]])


def _dialled(table: pd.DataFrame) -> Figure | None:
    """Return against EQ, if some setup was run at several budgets, rates, prices or fees."""
    table = table.dropna(subset="eq")
    if not table.duplicated(["env", "family"]).any():
        return None
    styles = _styles(table["family"])
    figure, panels = _panels(list(table["env"].unique()), 3.0)
    for at, (env, axes) in enumerate(panels.items()):
        _mark(axes, table[table["env"] == env], styles)
        axes.set(xlabel="EQ (execution)", ylabel="" if at % COLUMNS else "Final return (execution)")
    return _with_legend(figure, styles)


def _mark(axes: Axes, table: pd.DataFrame, styles: Styles) -> None:
    """Each setup's final return at its EQ. Those of one family are joined."""
    for family, rows in table.sort_values("eq", kind="stable").groupby("family", sort=False):
        style = styles[str(family)]
        axes.plot(rows["eq"], rows["return"], marker="o", markersize=5, linewidth=1.5, **style)
        axes.vlines(rows["eq"], rows["return_low"], rows["return_high"], style["color"], lw=1)


def _with_legend(figure: Figure, styles: Styles) -> Figure:
    setups = list(styles)
    widest = max(map(len, setups)) * 0.075 + 0.7  # inches
    columns = max(1, int(figure.get_figwidth() / widest))
    figure.set_size_inches(
        max(figure.get_figwidth(), widest),
        figure.get_figheight() + 0.22 * math.ceil(len(setups) / columns),
    )
    legend = figure.legend(
        [Line2D([], [], **styles[setup]) for setup in setups],
        ["setup"] * len(setups),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
    )
    for label, setup in zip(legend.get_texts(), setups, strict=True):
        label.set_text(_text(setup))  # a legend would drop a label that starts with "_"
    return figure


def _points(table: pd.DataFrame, styles: Styles, column: str) -> Figure | None:
    table = table[table["seeds"] > 0]
    if not np.isfinite(table[column]).any():
        return None
    tasks = table.groupby("env", sort=False)
    figure, panels = _panels(list(table["env"].unique()), 0.7 + 0.3 * tasks.size().max())
    figure.set_figwidth(
        figure.get_figwidth() + 0.07 * table["setup"].str.len().max() * min(len(panels), COLUMNS)
    )
    for env, axes in panels.items():
        rows = tasks.get_group(env)
        for y, row in enumerate(rows.to_dict("records")):
            colour, value = styles[row["setup"]]["color"], row[column]
            if math.isinf(value):
                note = f"reached by {row['reached']} of {row['seeds']} seeds"
                axes.annotate(
                    note, (0.03, y), xycoords=axes.get_yaxis_transform(), va="center", fontsize=8
                )
                continue
            low, high = row[f"{column}_low"], row[f"{column}_high"]
            axes.plot([low, value if math.isinf(high) else high], [y, y], color=colour, linewidth=2)
            axes.plot(value, y, ">" if math.isinf(high) else "o", color=colour, markersize=5)
        axes.set_yticks(range(len(rows)), [_text(setup) for setup in rows["setup"]])
        threshold = frames_label(rows["threshold"].iloc[0])
        label = "Final return (execution)" if column == "return" else threshold
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)
        if column != "return":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_xlim(left=0)
    return figure
