"""Telling tasks apart by what they do. Source code would change with every harmless edit."""

import hashlib
import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Categorical

from imrl.envs.batched import TaskEnv
from imrl.envs.engine import guarded
from imrl.envs.forms import as_array, leaves
from imrl.envs.make import trial
from imrl.envs.random_play import random_steps
from imrl.envs.sources import time_limit
from imrl.envs.task import Task
from imrl.envs.views import Views
from imrl.errors import ImrlError
from imrl.keys import path_of
from imrl.seeding import seeded

ENVS, STEPS, KEPT_EVERY = 2, 64, 4
MOST_NUMBERS = 20_000  # in a stored sample, unless two observations have more

Arrays = dict[str, np.ndarray]  # by their paths, as JSON

_FACTS = {
    "name": "name",
    "spaces": "observation space",
    "actions": "action space",
    "time_limit": "time limit",
    "levels": "choice of levels",
    "prices": "list of prices",
}


class _Play(NamedTuple):
    facts: dict[str, Any]
    sample: Arrays
    rewards: np.ndarray
    views: Views


def identify(env: TaskEnv) -> dict[str, Any]:
    """What tells the task of `env` from others, as plain JSON values.

    It has the task's name, spaces and time limit, a `"sample"` of raw observations, and what the
    `"views"` return on it. Two runs on one task have the same `"digest"`.
    """
    task = env.task
    if "identity" not in task.measured:
        (facts, sample, rewards, views), again = _played(task), _played(task)
        returned = _returned(views, sample)
        with trial(task, 1, compiled=False) as alone:
            fixed_size = alone.engine.count == views.engine.count
        if not fixed_size and _agree(sample, again.sample):
            evidence = [returned, {"rewards": rewards} if _close(rewards, again.rewards) else {}]
        else:  # another run on this task could have another sample
            evidence = [_returned(views, _made_up(sample, views))]
        rounded = [{key: _rounded(each) for key, each in part.items()} for part in evidence]
        task.measured["identity"] = facts | {
            "sample": _packed(sample),
            "views": _packed(returned),
            "digest": _digest([facts, rounded]),
        }
    return task.measured["identity"]


def require_same_task(env: TaskEnv, stored: dict[str, Any]) -> None:
    """Refuse `env` unless its task is the one for which `identify` gave `stored`."""
    facts, _, _, views = _played(env.task)
    differences = [
        f"its {label} is {facts[name]}, and was {stored[name]}"
        for name, label in _FACTS.items()
        if facts[name] != stored[name]
    ]
    if not differences:
        before, now = _unpacked(stored["views"]), _returned(views, _unpacked(stored["sample"]))
        changed = {key for key in before if key not in now or not _close(before[key], now[key])}
        names = {tuple(json.loads(key)[0]) for key in changed}
        names |= set(map(tuple, facts["keys"])) ^ set(map(tuple, stored["keys"]))
        differences = [f"its view {'/'.join(name)!r} gives other values" for name in sorted(names)]
    if differences:
        raise ImrlError(f"this is not the task that the run began on: {'; '.join(differences)}.")


def _played(task: Task) -> _Play:
    # An id and its object have the same episodes only on the environments themselves.
    with trial(task, ENVS, compiled=False) as views:
        engine, rows, rewards = views.engine, [], []

        def play() -> None:
            for step, (reward, *_) in enumerate(islice(random_steps(views), STEPS)):
                rewards.append(reward)
                if step % KEPT_EVERY == 0:
                    rows.append({json.dumps(key): each for key, each in views.raw().items()})

        guarded(play)
        limit = time_limit(engine.first)
    sample = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
    size = sum(each[0].size for each in sample.values())
    kept = max(2, min(ENVS * len(rows), MOST_NUMBERS // size))
    spread = np.linspace(0, engine.count * len(rows) - 1, kept).astype(int)
    facts = {
        "name": task.measured["name"],
        "spaces": {
            "/".join(path[1:]): {"shape": list(each.shape[1:]), "sizes": _sizes(views, path)}
            for key, each in sample.items()
            if (path := json.loads(key))[0] == "seen"
        },
        "actions": {name: each for name, each in asdict(engine.actions).items() if each},
        "time_limit": limit,
        "levels": task.levels and _digest(sorted(task.levels)),
        "prices": {name: float(each.price) for name, each in (task.sensors or {}).items()},
        "keys": sorted(list(path_of(key)) for key in views.lenses),
    }
    return _Play(
        facts, {key: each[spread] for key, each in sample.items()}, np.array(rewards), views
    )


def _sizes(views: Views, path: list[str]) -> list[list[int]] | None:
    """The count and the first value of each category at `path`, if it holds categories."""
    engine, inner = views.engine, tuple(path[1:])
    if path[0] != "seen" or not isinstance(
        spec := engine.spec[inner] if inner else engine.spec, Categorical
    ):
        return None
    counts = spec.nvec.expand(spec.shape)[0] if hasattr(spec, "nvec") else spec.space.n
    return [np.ravel(np.asarray(each)).tolist() for each in (counts, engine.starts.get(inner, 0))]


def _returned(views: Views, sample: Arrays) -> Arrays:
    """What each view gives on `sample`, less the views that fail on it or do not repeat."""
    found: Arrays = {}
    for key, lens in views.lenses.items():
        tries = []
        for _ in range(2):
            raw = _nested(sample)
            try:
                with seeded(0), torch.no_grad():
                    parts = leaves(lens.pick(raw["seen"], raw.get("info", {})))
                    tries.append(
                        {json.dumps([path_of(key), at]): as_array(x, "") for at, x in parts}
                    )
            except Exception:  # the user's code, on observations that it may never have met
                break
        if len(tries) == 2 and _agree(*tries):
            found |= tries[0]
    return found


def _nested(sample: Arrays) -> Any:
    """The sample as the views take it. A TensorDict also takes a tuple as a key."""
    tensors = {tuple(json.loads(key)): torch.tensor(each) for key, each in sample.items()}
    return TensorDict(tensors, [len(next(iter(tensors.values())))])


def _made_up(sample: Arrays, views: Views) -> Arrays:
    """Fixed observations of the same shapes, with real numbers of many sizes."""
    rng, made = np.random.default_rng(0), {}
    for key, real in sample.items():
        shape = real.shape
        if sizes := _sizes(views, json.loads(key)):
            counts, starts = sizes
            numbers = rng.integers(counts, size=(len(real), real[0].size)) + starts
        elif real.dtype.kind == "f":
            numbers = rng.normal(size=shape) * 10.0 ** rng.integers(-1, 4, shape)
        else:
            numbers = rng.integers(2, size=shape)
        made[key] = numbers.reshape(shape).astype(real.dtype)
    return made


def _close(one: np.ndarray, other: np.ndarray) -> bool:
    """Equal, but for the last digits, in which two machines may differ."""
    if one.shape != other.shape:
        return False
    one, other = one.astype(np.float64), other.astype(np.float64)
    spread = np.nan_to_num(one, posinf=0, neginf=0).std(0)
    blur = 1e-4 * spread + np.minimum(1e-6 * np.abs(np.nan_to_num(one)), 1e-2)
    return bool(np.isclose(one, other, rtol=0, atol=blur, equal_nan=True).all())


def _agree(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(_close(one[key], other[key]) for key in one)


def _rounded(array: np.ndarray) -> list[Any]:
    """To three digits, with the steps between rows, which a large offset would hide."""
    numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    fractions, exponents = np.frexp(np.concatenate([numbers[:1], numbers - numbers[:1]]))
    return [array.shape, np.ldexp(np.round(fractions * 1024), exponents - 10).tolist()]


def _digest(value: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _packed(arrays: Arrays) -> dict[str, Any]:
    return {
        key: [each.dtype.str, list(each.shape), b64encode(zlib.compress(each.tobytes())).decode()]
        for key, each in arrays.items()
    }


def _unpacked(packed: dict[str, Any]) -> Arrays:
    return {
        key: np.frombuffer(zlib.decompress(b64decode(text)), dtype).reshape(shape)
        for key, (dtype, shape, text) in packed.items()
    }
