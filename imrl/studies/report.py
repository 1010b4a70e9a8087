"""`report`: a table, figures and a summary, from whatever runs are there."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from imrl.errors import ImrlError, suggestion
from imrl.studies.figures import draw
from imrl.studies.runs import find_runs
from imrl.studies.statistics import group, tabulate

MOST_LISTED = 50  # missing runs in the summary
_FORMULA = r"^(?=\s*[=+\-@]|[\t\r])"  # the start of a name that a spreadsheet would run


@dataclass(repr=False)
class Report:
    """`table` has one row per task and setup. `missing` has one line per run that is not in it."""

    table: pd.DataFrame
    figures: dict[str, Figure]
    missing: list[str]
    markdown: str

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write results.csv, summary.md, and each figure as PNG and PDF."""
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        table = self.table.copy()
        for name in ("env", "setup"):
            table[name] = table[name].str.replace(_FORMULA, "'", regex=True)
        table.columns = table.columns.str.replace(_FORMULA, "'", regex=True)
        table.to_csv(folder / "results.csv", index=False, float_format="%.6g")
        (folder / "summary.md").write_text(self.markdown, encoding="utf-8")
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            for name, figure in self.figures.items():
                figure.savefig(folder / f"{name}.png")
                figure.savefig(folder / f"{name}.pdf")
        return folder


def report(
    *folders: str | os.PathLike[str],
    versus: str | None = None,
    threshold: float = 0.9,
    curves: Literal["train", "eval"] = "train",
) -> Report:
    """Report on the runs under `folders`, finished or not.

    Args:
        versus: the setup that the others are compared with. By default, the table's first.
        threshold: the return that `frames_to_threshold` counts to.
        curves: follow the rows of training, as the paper does, or those of periodic evaluation.
    """
    if curves not in ("train", "eval") or not math.isfinite(threshold):
        raise ImrlError("curves must be 'train' or 'eval', and threshold a finite number.")
    records, missing = find_runs(folders, curves)
    if not records:
        places = ", ".join(map(str, folders))
        raise ImrlError(" ".join([f"found no readable run under {places}.", *missing[:3]]))
    groups = group(records)
    setups = [setup for _, setup in groups]
    if (versus := versus or setups[0]) not in setups:
        raise ImrlError(f"no run has the setup {versus!r}.{suggestion(versus, setups)}")
    table = tabulate(groups, threshold, versus)
    summary = _markdown(table, missing, versus, threshold, curves)
    return Report(table, draw(groups, table, curves, threshold), missing, summary)


def _markdown(
    table: pd.DataFrame, missing: list[str], versus: str, threshold: float, rows: str
) -> str:
    lines = [
        "# Results",
        "",
        "Return, EQ, paid and VoI are final, in execution mode. Area is the mean return over the",
        f"`{rows}` rows, and frames are a median. Gains are over {_escape(versus)}.",
        "Brackets hold 95% bootstrap intervals over seeds, which run narrow below ten seeds.",
    ]
    for env, setups in table.groupby("env", sort=False):
        lines += ["", f"## {_escape(str(env))}", ""]
        lines += [
            f"| Setup | Seeds | Return | Gain | Area gain | Frames to {threshold:g} "
            "| EQ | Paid | VoI |"
        ]
        lines += ["|---" * 9 + "|"]
        for row in setups.to_dict("records"):
            cells = [
                _escape(row["setup"]),
                f"{row['seeds']}"
                + (f" of {row['planned']}" if row["planned"] > row["seeds"] else ""),
                _cell(row, "return", ".3f"),
                _cell(row, "return_gain", "+.3f"),
                _cell(row, "area_gain", "+.3f"),
                _cell(row, "frames_to_threshold", ",.0f"),
                *(_cell(row, name, ".3f") for name in ("eq", "paid", "voi")),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    if missing:
        lines += ["", f"## Missing: {len(missing)}", ""]
        lines += [f"- {_escape(line)}" for line in missing[:MOST_LISTED]]
        lines += [f"- and {len(missing) - MOST_LISTED} more"] * (len(missing) > MOST_LISTED)
    return "\n".join(lines) + "\n"


def _cell(row: dict[Any, Any], name: str, digits: str) -> str:
    value, low, high = (
        "" if math.isnan(each) else "never" if math.isinf(each) else format(each, digits)
        for each in (row.get(name + suffix, math.nan) for suffix in ("", "_low", "_high"))
    )
    return f"{value} [{low}; {high}]" if low and low != "never" else value


def _escape(text: str) -> str:
    """`text` as Markdown that shows just that."""
    return re.sub(
        r"[\\`*\[\]<>|&#$~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )
