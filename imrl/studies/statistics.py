"""Statistics over seeds. Intervals are 95% percentile bootstraps, and need two seeds."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from imrl.config import SETUPS
from imrl.studies.runs import FINALS, Record

RESAMPLES = 2000
GRID = 100  # points on a curve

Groups = dict[tuple[str, str], list[Record]]


def group(records: Iterable[Record]) -> Groups:
    """The runs of each task and setup, with the paper's setups first."""

    def order(record: Record) -> tuple[Any, ...]:
        base = record.setup.split(" ")[0]
        return (
            record.env,
            SETUPS.index(base) if base in SETUPS else len(SETUPS),
            record.setup,
            record.seed,
        )

    groups: Groups = defaultdict(list)
    for record in sorted(records, key=order):
        groups[record.env, record.setup].append(record)
    return dict(groups)


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """The mean of what is defined."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def _resampled(
    values: np.ndarray, statistic: Callable[..., np.ndarray], stream: int = 0
) -> np.ndarray:
    picks = np.random.default_rng(stream).integers(len(values), size=(RESAMPLES, len(values)))
    return np.concatenate([statistic(values[few], axis=1) for few in np.array_split(picks, 50)])


def _interval(resampled: np.ndarray) -> np.ndarray:
    # A choice among the values, since some may be infinite.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all undefined
        return np.nanquantile(resampled, [0.025, 0.975], axis=0, method="closest_observation")


def estimate(
    values: np.ndarray, statistic: Callable[..., np.ndarray] = _mean
) -> tuple[Any, Any, Any]:
    """A statistic over the first dimension, and its interval."""
    if values.ndim == 1:
        values = values[~np.isnan(values)]
    if not len(values):
        return np.nan, np.nan, np.nan
    point = statistic(values, axis=0)
    low, high = (
        _interval(_resampled(values, statistic)) if len(values) > 1 else (point * np.nan,) * 2
    )
    return point, low, high


def difference(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """The difference of two means, and its interval. Setups share no luck, so it is unpaired."""
    point = estimate(ours)[0] - estimate(theirs)[0]
    if min(len(ours), len(theirs)) < 2:
        return point, np.nan, np.nan
    low, high = _interval(_resampled(ours, _mean) - _resampled(theirs, _mean, stream=1))
    return point, low, high


def default_threshold(env: str, setups: list[list[Record]]) -> float:
    """A return that means "learned" on the task `env`, or NaN if no setup has learned anything.

    Off MiniGrid the scale is unknown, so it is 90% of the way from the worst start to the best
    setup's final return.
    """
    if env.startswith("MiniGrid-"):
        return 0.9
    done = [finished for runs in setups if (finished := [run for run in runs if run.final])]
    starts = (_defined(run, "frames", "return")[1][:1] for runs in done for run in runs)
    start = min((value for first in starts for value in first), default=np.nan)
    finals = (np.mean([run.final["return"] for run in runs if run.final]) for runs in done)
    best = max(finals, default=np.nan)
    return float(start + 0.9 * (best - start)) if best > start else np.nan


def frames_to(record: Record, threshold: float) -> float:
    """The first frame from which three rows in succession have the return; infinite if none does.

    One row would not do: the first episodes to end are the lucky ones. The final evaluation
    stands for the rows after the last, and is enough by itself for the last frame.
    """
    frames, returns = _defined(record, "frames", "return")
    if not len(frames) or np.isnan(threshold) or record.repriced:
        return np.nan
    returns = np.append(returns, record.final["return"] if record.final else -np.inf)
    for row, frame in enumerate(frames):
        if returns[row : row + 3].min() >= threshold:
            return frame
    return frames[-1] if returns[-1] >= threshold else np.inf


def area(record: Record, start: float, end: float) -> float:
    """The mean return by frames, from `start` to `end`: higher for a run that learns sooner."""
    frames, returns = _defined(record, "frames", "return")
    weights = np.diff(frames.clip(start, max(start, end)), prepend=start)
    return np.average(returns, weights=weights) if weights.any() and not record.repriced else np.nan


def _if_complete(values: Any) -> np.ndarray:
    """All NaN if one is. The runs that lack a curve may be the ones that learned nothing."""
    return np.where(np.isnan(values).any(), np.nan, values)


def _shared_span(runs: list[Record]) -> tuple[float, float]:
    """The frames for which every run has a return. One with free episodes has none at first."""
    start, end = 0, np.inf
    for run in runs:
        frames, known = run.curves["frames"], ~np.isnan(run.curves["return"])
        if known.any():
            start, end = frames[: known.argmax()].max(initial=start), min(end, frames[-1])
    return start, end


def _defined(record: Record, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    # An undefined VoI is a gap. Any other NaN is a row in which no episode ended.
    known = ~np.isnan(record.curves[x] + record.curves["return" if y == "voi" else y])
    return record.curves[x][known], record.curves[y][known]


def curve(runs: list[Record], x: str, y: str) -> tuple[np.ndarray, ...] | None:
    """`y` against `x`: a grid, the mean over seeds, and its interval.

    It ends where half of the runs have. A run that ends sooner keeps its last value, since dropping
    it would flatter the rest. VoI is drawn where at least half of the seeds define it. Finished
    runs are used if there are any.
    """
    runs = [run for run in runs if run.final] or runs
    series = [pair for run in runs if len((pair := _defined(run, x, y))[0])]
    if not series:
        return None
    start, end = max(1, *(xs[0] for xs, _ in series)), np.median([xs[-1] for xs, _ in series])
    if end < start:
        return None
    grid = (np.geomspace if x == "episodes" else np.linspace)(start, end, GRID)
    values = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    values[:, np.isnan(values).mean(0) > 0.5] = np.nan
    return None if np.isnan(values).all() else (grid, *estimate(values))


def frontier(runs: list[Record], x: str, y: str) -> tuple[np.ndarray, ...] | None:
    """`y` against "eq" or "price" over the runs' frontiers: a grid, the mean and its interval.

    Each run has its own prices, so the grid starts where all of them have. A run keeps its last
    value at a higher EQ than it ever uses, and at higher prices once it has stopped asking.
    """
    lines, ends = [], []
    for run in runs:
        points = pd.DataFrame(run.frontier).dropna(subset=[x, y])
        if len(points):
            lines.append(line := points.groupby(x)[y].mean())
            flat = x == "eq" or points["eq"].iloc[-1] == 0
            ends.append(np.inf if flat else line.index[-1])
    if not lines:
        return None
    # Each line is straight between its points, so the mean is straight between all of theirs.
    grid = np.unique(np.concatenate([line.index for line in lines]))
    grid = grid[(grid >= max(line.index[0] for line in lines)) & (grid <= min(ends))]
    if x == "price" and (grid > 0).any():  # on a log axis, a straight line is a curve
        grid = np.union1d(grid[grid > 0], np.geomspace(grid[grid > 0][0], grid[-1], GRID))
    values = np.array([np.interp(grid, line.index, line) for line in lines])
    return (grid, *estimate(values)) if len(grid) else None


def tabulate(groups: Groups, threshold: float | None, versus: str) -> pd.DataFrame:
    """One row for each task and setup, over its finished runs."""
    done = {key: [run for run in runs if run.final] for key, runs in groups.items()}
    names = [
        *dict.fromkeys(
            [*FINALS, *(name for runs in done.values() for run in runs for name in run.final or ())]
        )
    ]
    spans = {
        env: _shared_span([run for key in done if key[0] == env for run in done[key]])
        for env in {env for env, _ in groups}
    }
    finals = {
        key: {
            name: np.array([run.final.get(name, np.nan) for run in runs if run.final])
            for name in names
        }
        | {"area": _if_complete([area(run, *spans[key[0]]) for run in runs])}
        for key, runs in done.items()
    }
    thresholds = {
        env: default_threshold(env, [runs for key, runs in groups.items() if key[0] == env])
        if threshold is None
        else threshold
        for env in spans
    }
    rows = []
    for (env, setup), final in finals.items():
        reached = np.array([frames_to(run, thresholds[env]) for run in done[env, setup]])
        repriced = any(run.repriced for run in done[env, setup])
        other = finals.get((env, versus)) if setup != versus else None
        estimates = {
            "return": estimate(final["return"]),
            "net_return": estimate(final["net_return"]),
            "area": estimate(final["area"]),
            "frames_to_threshold": estimate(_if_complete(reached), np.median),
        } | {
            f"{name}_gain": difference(final[name], other[name] if other else np.empty(0))
            for name in ("return", "area")
        }
        rows.append(
            {"env": env, "setup": setup, "seeds": len(reached), "planned": len(groups[env, setup])}
            | {
                name + suffix: float(value)
                for name, values in estimates.items()
                for suffix, value in zip(("", "_low", "_high"), values, strict=True)
            }
            | {
                "return_min": min(final["return"], default=np.nan),
                "area_from": float(spans[env][0]),
                "area_to": float(spans[env][1]),
                "threshold": thresholds[env],
                "reached": np.nan if repriced else int(np.isfinite(reached).sum()),
            }
            | {name: float(_mean(final[name], 0)) for name in names[2:]}
        )
    return pd.DataFrame(rows)
