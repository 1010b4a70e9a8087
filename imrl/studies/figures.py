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

from imrl.studies.statistics import Groups, curve

# The paper's hues, in shades that colour-blind readers can tell apart.
COLOURS = {"standard": "#D55E00", "complete": "#7B3294", "random": "#0072B2", "immarl": "#009E73"}
OTHERS = ["#56B4E9", "#E69F00", "#CC79A7", "#555555", "#999933", "#882255", "#332288"]
LABELS = {"return": "Return", "voi": "VoI", "eq": "EQ", "price": "Mean price offered"}
COLUMNS = 4

Styles = dict[str, dict[str, Any]]


def draw(groups: Groups, table: pd.DataFrame, rows: str, threshold: float) -> dict[str, Figure]:
    """Every figure that the runs have data for, by the name of its file."""
    styles = _styles(setup for _, setup in groups)
    mode = "training" if rows == "train" else "execution"
    figures = {
        "return_by_episodes": _curves(groups, styles, "episodes", "return", mode),
        "return_by_frames": _curves(groups, styles, "frames", "return", mode),
        **{name: _curves(groups, styles, "frames", name, mode) for name in ("voi", "eq", "price")},
        "return_by_eq": _frontiers(groups, table),
        "final_return": _points(table, styles, "return", "Final return (execution)"),
        "frames_to_threshold": _points(
            table, styles, "frames_to_threshold", f"Frames to return {threshold:g}"
        ),
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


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
    panels = {env: figure.add_subplot(rows, columns, at) for at, env in enumerate(envs, start=1)}
    for env, axes in panels.items():
        axes.set_title(_text(env.removeprefix("MiniGrid-").removesuffix("-v0")), fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.6)
    return figure, panels


def _curves(groups: Groups, styles: Styles, x: str, y: str, mode: str) -> Figure | None:
    curves = {key: found for key, runs in groups.items() if (found := curve(runs, x, y))}
    if y == "price":  # free messages have none worth drawing
        curves = {key: found for key, found in curves.items() if found[1].any()}
    if not curves:
        return None
    figure, panels = _panels(list(dict.fromkeys(env for env, _ in curves)), 2.6)
    for (env, setup), (grid, mean, low, high) in curves.items():
        panels[env].plot(grid, mean, linewidth=1.5, **styles[setup])
        panels[env].fill_between(grid, low, high, color=styles[setup]["color"], alpha=0.18, lw=0)
    for at, axes in enumerate(panels.values()):
        axes.set(xlabel=x.capitalize(), ylabel="" if at % COLUMNS else f"{LABELS[y]} ({mode})")
        if x == "episodes":  # a task is learned in its first few, long episodes
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _with_legend(figure, {setup: styles[setup] for _, setup in curves})


def _frontiers(groups: Groups, table: pd.DataFrame) -> Figure | None:
    """Return against EQ, if some setup was run at several budgets, rates, prices or fees."""
    table = table.assign(family=[runs[0].family for runs in groups.values()]).dropna(subset="eq")
    lines = table.sort_values("eq", kind="stable").groupby(["env", "family"], sort=False)
    if not (lines.size() > 1).any():
        return None
    styles = _styles(table["family"])
    figure, panels = _panels(list(table["env"].unique()), 3.0)
    for _, rows in lines:
        axes, style = panels[rows["env"].iloc[0]], styles[rows["family"].iloc[0]]
        axes.plot(rows["eq"], rows["return"], marker="o", markersize=4, linewidth=1.5, **style)
        axes.vlines(rows["eq"], rows["return_low"], rows["return_high"], style["color"], lw=1)
    for at, axes in enumerate(panels.values()):
        axes.set(xlabel="EQ (execution)", ylabel="" if at % COLUMNS else "Final return (execution)")
    return _with_legend(figure, styles)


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


def _points(table: pd.DataFrame, styles: Styles, column: str, label: str) -> Figure | None:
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
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)
        if column != "return":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_xlim(left=0)
    return figure
