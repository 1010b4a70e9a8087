"""Finding runs under folders, and reading the few fields that a report needs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from imrl.config import BOOKKEEPING, DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.training.folder import RunFolder, read_json, require_known_format

FINALS = ("return", "net_return", "paid", "inquiries", "eq", "voi", "voi_defined")
CURVES = ("return", "voi", "eq", "price")
WINDOW = 100  # episodes, as in the paper
DIALS = ("budget", "inquiry_rate", "fixed_price", "channel_cost")  # settings that move EQ
_NOT_A_VARIANT = BOOKKEEPING | {"env", "setup", "seed", "format_version", "run_id"}


@dataclass
class Record:
    """One run. `final` is `None` until it has finished. A curve is NaN where it is undefined."""

    path: Path
    env: str
    setup: str
    seed: int
    settings: dict[str, Any]
    variant: dict[str, str]
    final: dict[str, float] | None
    curves: dict[str, np.ndarray]
    family: str = ""  # the setup's name, without the values of any `DIALS`


def find_runs(
    folders: Iterable[str | os.PathLike[str]], rows: str
) -> tuple[list[Record], list[str]]:
    """The runs under `folders`, with curves from the "train" or "eval" `rows`, and the gaps."""
    records, missing = [], []
    paths = {path.resolve(): path for folder in folders for path in _run_folders(Path(folder))}
    for path in paths.values():
        folder = RunFolder(path)
        try:
            records.append(_read(folder, rows))
        except (ImrlError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            missing.append(f"{path}: left out: {error}")
            continue
        if records[-1].final is None:
            missing.append(f"{path}: {_status(folder, records[-1])}")
    _name_variants(records)

    unique: dict[tuple[str, str, int], Record] = {}
    for record in sorted(records, key=lambda record: record.final is None):
        first = unique.setdefault((record.env, record.setup, record.seed), record)
        if first is not record:
            missing.append(f"{record.path}: left out: the same settings and seed as {first.path}")
    return list(unique.values()), missing


def _run_folders(root: Path) -> Iterator[Path]:
    if not root.expanduser().is_dir():
        raise ImrlError(f"{root} is not a folder.")
    for folder, children, files in os.walk(root.expanduser()):
        children.sort()
        if "config.json" in files:
            children.clear()
            yield Path(folder)


def _read(folder: RunFolder, rows: str) -> Record:
    settings = read_json(folder.config)
    require_known_format(folder, settings.get("format_version", 1))
    for name, kind in (("env", str), ("setup", str), ("seed", int)):
        if not isinstance(settings.get(name), kind):
            raise ImrlError(f"config.json needs {name!r}, of the type {kind.__name__}.")
    summary = folder.read_summary(settings.get("frames", 0))
    if summary is not None and summary.get("return") is None:
        raise ImrlError("summary.json needs 'return'.")
    # A name with a slash is a team's, one learner's or one explorer's.
    names = [*FINALS, *(name for name in summary or () if "/" in name)]
    final = summary and {name: float(np.array(summary.get(name), float)) for name in names}
    logged = folder.read_rows()
    columns = {"frames": "frames", "episodes": "episodes"} | {
        name: f"{rows}/{name}" for name in CURVES
    }
    curves = {
        name: np.array([row.get(key) for row in logged], float) for name, key in columns.items()
    }
    if not (np.diff(curves["frames"], prepend=0) >= 0).all():
        raise ImrlError("every row of metrics.jsonl needs 'frames', in rising order.")
    if rows == "train" and logged and "train/episodes" in logged[0]:
        curves["return"] = _smoothed(curves["episodes"], curves["return"])
    setup = _split_setup(settings)[0]
    return Record(
        folder.path,
        settings["env"],
        setup,
        settings["seed"],
        settings,
        _variant(settings),
        final,
        curves,
    )


def _smoothed(episodes: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Each row's return over its last `WINDOW` episodes or more.

    A row may hold only a few, and the first to end in a round of long episodes are the lucky ones.
    """
    counts, window = np.diff(episodes, prepend=0), max(1, min(WINDOW, episodes[-1]))
    totals, spans = np.cumsum(np.nan_to_num(returns) * counts), np.maximum(counts, window)
    before = np.interp(episodes - spans, np.append(0, episodes), np.append(0, totals))
    return np.where(episodes >= window, (totals - before) / spans, np.nan)


def _status(folder: RunFolder, record: Record) -> str:
    if folder.error.exists():
        error = folder.error.read_text(encoding="utf-8", errors="replace").strip()
        return f"failed: {error.rpartition(chr(10))[2]}"
    frames = record.curves["frames"]
    return f"unfinished, at frame {frames[-1]:,.0f}" if len(frames) else "not started"


def _name_variants(records: list[Record]) -> None:
    """Add to each setup's name the settings that tell it from the others on its task.

    Runs that differ in a setting are thus never pooled as seeds, nor compared as if alike. Another
    algorithm's settings are its own, so they are held only against each other.
    """
    groups, factories = defaultdict(list), defaultdict(set)
    for record in records:
        factories[record.setup].add(_split_setup(record.settings)[1])
    for record in records:
        variant = dict(record.variant)
        if len(factories[record.setup]) > 1:
            variant["factory"] = _split_setup(record.settings)[1]
        ours = "format_version" in record.settings
        groups[record.env, None if ours else record.setup].append((record, variant))
    for group in groups.values():
        variants = {frozenset(variant.items()) for _, variant in group}
        counts = Counter(item for variant in variants for item in variant)
        given = Counter(name for variant in variants for name, _ in variant)
        # A value needs no mention if every variant chose that setting, and most chose that value.
        usual = {
            (name, value)
            for (name, value), count in counts.items()
            if given[name] == len(variants) < 2 * count
        }
        for record, variant in group:
            shown = {name: f"{name}={value}" for name, value in sorted(variant.items() - usual)}
            # Selling at a fixed price, or for a fee, is another method than keeping a budget.
            methods = [name for name in DIALS[2:] if name in shown]
            rest = [text for name, text in shown.items() if name not in DIALS]
            record.family = " ".join([record.setup, *methods, *rest])
            record.setup = " ".join([record.setup, *shown.values()])


def _variant(settings: dict[str, Any]) -> dict[str, str]:
    """The settings that were chosen, and do not follow from the defaults or from one another."""
    basis = ("preset", "frames") if "format_version" in settings else ()
    implied = Config(**{name: settings[name] for name in basis}).model_dump()
    end = settings.get("anneal_end") or 0
    implied |= {"preset": "default", "frames": DEFAULTS.frames}
    implied |= {"anneal_end": settings.get("frames"), "anneal_start": end // 2}
    return {
        name: str(value)
        for name, value in settings.items()
        if name not in _NOT_A_VARIANT and (name not in implied or value != implied[name])
    }


def _split_setup(settings: dict[str, Any]) -> tuple[str, str]:
    """A setup's name and factory. Another algorithm's name is all name, whatever it holds."""
    name, _, factory = settings["setup"].partition("=")
    return (name, factory) if "format_version" in settings else (settings["setup"], "")
