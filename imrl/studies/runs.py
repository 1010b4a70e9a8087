"""Finding runs under folders, and reading the few fields that a report needs."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from imrl.errors import ImrlError
from imrl.training.folder import RunFolder, read_json, require_known_format

FINALS = ("return", "net_return", "paid", "inquiries", "eq", "voi", "voi_defined")
CURVES = ("return", "voi", "eq", "price")
FRONTIER = ("price", "return", "net_return", "eq")
WINDOW = 100  # episodes, as in the paper
OF_A_RUN = ("finished-", "wandb")  # how the names of its own folders begin

Columns = dict[str, np.ndarray]


@dataclass
class Record:
    """One run. `final` is `None` until it has finished. A number is NaN where it is undefined."""

    path: Path
    env: str
    setup: str
    seed: int
    settings: dict[str, Any]
    task: str | None  # the digest that tells two tasks of one name apart
    final: dict[str, float] | None
    curves: Columns
    frontier: Columns
    repriced: bool  # its result is at the price that keeps a budget, and its curves are not
    family: str = ""  # the setup's name, without the values of settings that only move EQ

    @property
    def ours(self) -> bool:
        """Whether imrl wrote it, and not another algorithm."""
        return "format_version" in self.settings


def find_runs(
    folders: Iterable[str | os.PathLike[str]], rows: str
) -> tuple[list[Record], list[str]]:
    """The runs under `folders`, with curves from the "train" or "eval" `rows`, and the gaps."""
    records: list[Record] = []
    missing: list[str] = []
    seen = set[Path]()
    roots = [RunFolder(each).path for each in folders]
    for path in [each for root in roots for each in _run_folders(root, seen, missing)]:
        folder = RunFolder(path)
        try:
            record = _read(folder, rows, missing)
            if record.final is None:
                status = _status(folder, record)
                if kept := folder.kept():
                    record = _read(kept[max(kept)], rows, missing)
                    status += f". The table has its earlier result, {record.path.name}"
                missing.append(f"{path}: {status}")
            records.append(record)
        except (ImrlError, OSError) as error:
            missing.append(f"{path}: left out: {error}")
    return records, missing


def _run_folders(root: Path, seen: set[Path], missing: list[str]) -> Iterator[Path]:
    """Follows links, and passes over what is `seen` under another name."""
    if not root.is_dir():
        raise ImrlError(f"{root} is not a folder.")

    def unreadable(error: OSError) -> None:
        missing.append(f"{error.filename}: left out: {error.strerror}")

    for folder, children, files in os.walk(root, onerror=unreadable, followlinks=True):
        real, is_run = Path(folder).resolve(), "config.json" in files
        others = (each for each in children if not (is_run and each.startswith(OF_A_RUN)))
        children[:] = [] if real in seen else sorted(others)
        if is_run and real not in seen:
            yield Path(folder)
        seen.add(real)


def _read(folder: RunFolder, rows: str, missing: list[str]) -> Record:
    settings = read_json(folder.config)
    if (seed := _number(settings, "seed", "config.json")).is_integer():
        settings["seed"] = settings["seed"] if isinstance(settings["seed"], int) else int(seed)
    kinds = {"env": str, "setup": str, "seed": int}
    if "format_version" in settings:
        kinds |= {"format_version": int, "frames": int}
        settings.pop("schedules", None)  # a sweep's note, which sets no run apart
        if isinstance(settings["format_version"], int):
            require_known_format(folder, settings["format_version"])
    for name, kind in kinds.items():
        if not isinstance(settings.get(name), kind):
            raise ImrlError(f"config.json needs {name!r}, of the type {kind.__name__}.")
    summary = _summary(folder, settings)
    logged = folder.read_rows()
    for row in logged:
        if isinstance(row.get("eval/price"), dict):  # several sensors have no one price
            del row["eval/price"]
    keys = {"frames": "frames", "episodes": "episodes"} | {at: f"{rows}/{at}" for at in CURVES}
    curves = _columns(logged, keys, "metrics.jsonl")
    if not (np.diff(curves["frames"], prepend=0) >= 0).all():
        raise ImrlError("every row of metrics.jsonl needs 'frames', in rising order.")
    if "format_version" in settings and "earlier_frames" not in settings:
        settings |= _earlier_frames(settings, logged)
    if summary is not None:
        curves = _until_the_end(folder, curves, summary, "format_version" in settings, missing)
    if rows == "train" and len(curves["frames"]) and "train/episodes" in logged[0]:
        counts = _columns(logged, {"counts": "train/episodes"}, "metrics.jsonl")["counts"]
        curves["return"] = _smoothed(counts[: len(curves["frames"])], curves["return"])
    task = read_json(folder.task).get("digest") if folder.task.exists() else None
    budgeted = "format_version" in settings and settings.get("budget")
    return Record(
        folder.path,
        settings["env"],
        settings["setup"],
        settings["seed"],
        settings,
        task and str(task),
        summary and _finals(summary),
        curves,
        _frontier(summary or {}),
        bool(budgeted and "price" in (summary or ())),
    )


def _summary(folder: RunFolder, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The run's summary, unless there is none or it is from before the run was made longer."""
    if not folder.summary.exists():
        return None
    summary = read_json(folder.summary)
    summary["frames"] = _number(summary, "frames", "summary.json")
    with suppress(ImrlError):  # another algorithm may mean anything by "frames"
        if summary["frames"] < _number(settings, "frames", "config.json"):
            return None
    if math.isnan(_number(summary, "return", "summary.json")):
        raise ImrlError("summary.json needs 'return', as a finite number.")
    return summary


def _finals(summary: dict[str, Any]) -> dict[str, float]:
    # A name with a slash is a team's, one learner's or one explorer's.
    others = (name for name in summary if "/" in name or name == "price")
    numbers = (name for name in others if isinstance(summary[name], int | float | None))
    return {name: _number(summary, name, "summary.json") for name in (*FINALS, *numbers)}


def _frontier(summary: dict[str, Any]) -> Columns:
    points = summary.get("frontier") or []
    if not isinstance(points, list) or not all(isinstance(each, dict) for each in points):
        raise ImrlError("summary.json: 'frontier' must be a list of objects.")
    return _columns(points, dict(zip(FRONTIER, FRONTIER, strict=True)), "summary.json's frontier")


def _columns(rows: list[dict[str, Any]], keys: dict[str, str], where: str) -> Columns:
    return {
        name: np.array([_number(row, key, f"{where}, row {at}") for at, row in enumerate(rows, 1)])
        for name, key in keys.items()
    }


def _number(values: dict[str, Any], name: str, where: str) -> float:
    """One of `values`, which may be in quotes. It is NaN if absent or not finite."""
    if (value := values.get(name)) in (None, ""):
        return math.nan
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else math.nan
    raise ImrlError(f"{where}: {name!r} must be a number, not {value!r:.40}.")


def _until_the_end(
    folder: RunFolder, curves: Columns, summary: dict[str, Any], ours: bool, missing: list[str]
) -> Columns:
    """A finished run's rows, less any past its end. None, if the file has lost its last ones."""
    frames, end = curves["frames"], summary["frames"]
    last = frames[-1] if len(frames) else 0
    lines = folder.metrics.read_bytes().split(b"\n") if folder.metrics.exists() else []
    torn = sum(bool(line.strip()) for line in lines) > len(frames) and not last >= end
    cut = torn or lines == [b""] or (ours and last < end)
    if cut:
        missing.append(
            f"{folder.path}: no curves: metrics.jsonl is cut short after frame {last:,.0f}"
        )
    kept = ~(frames > end) & (not cut)
    return {name: column[kept] for name, column in curves.items()}


def _earlier_frames(settings: dict[str, Any], logged: list[dict[str, Any]]) -> dict[str, Any]:
    """Where a run of format 1, which kept no such record, ended before it was extended.

    The last evaluation of a run has more episodes than a periodic one, or is off their beat.
    """
    needed = {"num_envs", "steps", "eval_every", "eval_episodes"}
    if settings["format_version"] > 1 or needed - settings.keys():
        return {}
    batch = settings["num_envs"] * settings["steps"]
    ends = [
        row["frames"]
        for row in logged
        if "eval/episodes" in row
        and row["frames"] < settings["frames"]
        and (
            row["eval/episodes"] != settings["eval_episodes"]
            or row["frames"] % settings["eval_every"] >= batch
        )
    ]
    return {"earlier_frames": ends} if ends else {}


def _smoothed(counts: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Each row's return over its last `WINDOW` episodes or more.

    A row may hold only a few, and the first to end in a round of long episodes are the lucky ones.
    Episodes that were free or at other prices are in no row's return, nor in `counts`.
    """
    counts = np.nan_to_num(counts) * ~np.isnan(returns)
    episodes = counts.cumsum()
    window = max(1, min(WINDOW, episodes[-1]))
    totals, spans = np.cumsum(np.nan_to_num(returns) * counts), np.maximum(counts, window)
    before = np.interp(episodes - spans, np.append(0, episodes), np.append(0, totals))
    return np.where(episodes >= window, (totals - before) / spans, np.nan)


def _status(folder: RunFolder, record: Record) -> str:
    if folder.error.exists():
        error = folder.error.read_text(encoding="utf-8", errors="replace").strip()
        return f"failed: {error.rpartition(chr(10))[2]}"
    frames = record.curves["frames"]
    return f"unfinished, at frame {frames[-1]:,.0f}" if len(frames) else "not started"
