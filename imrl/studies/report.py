"""`report`: a table, figures and a summary, from whatever runs are there."""

import math
import os
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from imrl.errors import ImrlError, suggestion
from imrl.studies.figures import draw, frames_label
from imrl.studies.runs import find_runs
from imrl.studies.statistics import group, tabulate
from imrl.studies.variants import tell_apart
from imrl.training.console import number

KINDS = ("png", "pdf")
MOST_LISTED = 50  # missing runs in the summary
_FORMULA = r"^(?=\s*[=+\-@]|[\t\r])"  # the start of a name that a spreadsheet would run
_REPRICED = (
    "A price keeps a budget only in a run's last evaluation. Such a run's curves are at its own "
    "price, so it has no area and no frames."
)


@dataclass(repr=False)
class Report:
    """`table` has one row per task and setup. `missing` has a line per run with a gap."""

    table: pd.DataFrame
    figures: dict[str, Figure]
    missing: list[str]
    markdown: str
    undrawn: tuple[str, ...] = ()  # the figures that these runs have no data for

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write results.csv, summary.md, and each figure as PNG and PDF, over any old report."""
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "results.csv").exists():
            for name, kind in product(self.undrawn, KINDS):
                (folder / f"{name}.{kind}").unlink(missing_ok=True)
        table = self.table.copy()
        for name in ("env", "setup"):
            table[name] = table[name].str.replace(_FORMULA, "'", regex=True)
        table.columns = table.columns.str.replace(_FORMULA, "'", regex=True)
        table.to_csv(folder / "results.csv", index=False, float_format="%.10g")
        (folder / "summary.md").write_text(self.markdown, encoding="utf-8")
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            for (name, figure), kind in product(self.figures.items(), KINDS):
                figure.savefig(folder / f"{name}.{kind}")
        return folder


def report(
    *folders: str | os.PathLike[str],
    versus: str | None = None,
    threshold: float | None = None,
    curves: Literal["train", "eval"] = "train",
) -> Report:
    """Report on the runs under `folders`, finished or not.

    Args:
        versus: the setup that the others are compared with. By default, the table's first.
        threshold: the return that `frames_to_threshold` counts to. By default 0.9 on a MiniGrid
            id, and else 90% of the way from the worst first return to the best setup's final one.
        curves: follow the rows of training, as the paper does, or those of periodic evaluation.
    """
    if curves not in ("train", "eval") or not math.isfinite(threshold or 0):
        raise ImrlError("curves must be 'train' or 'eval', and threshold a finite number.")
    records, missing = find_runs(folders, curves)
    if not records:
        places = ", ".join(map(str, folders))
        raise ImrlError(" ".join([f"found no readable run under {places}.", *missing[:3]]))
    records, repeats, notes = tell_apart(records)
    groups, missing = group(records), missing + repeats
    notes += [_REPRICED] * any(run.repriced for run in records)
    setups = [setup for _, setup in groups]
    if (versus := versus or setups[0]) not in setups:
        raise ImrlError(f"no run has the setup {versus!r}.{suggestion(versus, setups)}")
    table = tabulate(groups, threshold, versus)
    summary = _markdown(table, missing, notes, versus, curves)
    every = draw(groups, table, curves)
    figures = {name: figure for name, figure in every.items() if figure is not None}
    return Report(table, figures, missing, summary, tuple(every.keys() - figures.keys()))


def _markdown(
    table: pd.DataFrame, missing: list[str], notes: list[str], versus: str, rows: str
) -> str:
    lines = [
        "# Results",
        "",
        "Return, net return, EQ, paid and VoI are final, in execution mode. Net return is the",
        "return less what was paid; `complete` and `random` pay nothing. Area is the mean return",
        f"over the `{rows}` rows, and frames are a median. Gains are over {_escape(versus)}.",
        "Brackets hold 95% bootstrap intervals over seeds, which run narrow below ten seeds.",
        *map(_escape, notes),
    ]
    for env, setups in table.groupby("env", sort=False):
        lines += ["", f"## {_escape(str(env))}", "", *_span(setups.iloc[0])]
        lines += [
            "| Setup | Seeds | Return | Net return | Gain | Area gain "
            f"| {frames_label(setups['threshold'].iloc[0])} | EQ | Paid | VoI |"
        ]
        lines += ["|---" * 10 + "|"]
        for row in setups.to_dict("records"):
            cells = [
                _escape(row["setup"]),
                f"{row['seeds']}"
                + (f" of {row['planned']}" if row["planned"] > row["seeds"] else ""),
                *(
                    _cell(row, name)
                    for name in ("return", "net_return", "return_gain", "area_gain")
                ),
                *(_cell(row, name) for name in ("frames_to_threshold", "eq", "paid", "voi")),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    if missing:
        lines += ["", f"## Missing: {len(missing)}", ""]
        lines += [f"- {_escape(line)}" for line in missing[:MOST_LISTED]]
        lines += [f"- and {len(missing) - MOST_LISTED} more"] * (len(missing) > MOST_LISTED)
    return "\n".join(lines) + "\n"


def _span(row: pd.Series) -> list[str]:
    """One short run cuts every setup's area, so the reader is told where."""
    start, end = row["area_from"], row["area_to"]
    if end == math.inf:
        return []
    if end <= start:
        return [f"There is no area: a run ends at frame {end:,.0f}, before all have a return.", ""]
    return [f"Area covers frames {start:,.0f} to {end:,.0f}, where the shortest run ends.", ""]


def _cell(row: dict[Any, Any], name: str) -> str:
    def shown(value: float) -> str:
        if not math.isfinite(value):
            return "" if math.isnan(value) else "never"
        if name == "frames_to_threshold":
            return f"{value:,.0f}"
        return number(value, 3, "+" if name.endswith("_gain") else "")

    value, low, high = (shown(row.get(name + end, math.nan)) for end in ("", "_low", "_high"))
    return f"{value} [{low}; {high}]" if low and low != "never" else value


def _escape(text: str) -> str:
    """`text` as Markdown that shows just that."""
    return re.sub(
        r"[\\`*\[\]<>|&#$~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )
