"""Which runs a study has, and their folders."""

import math
import os
import tomllib
from collections.abc import Iterable
from itertools import islice, product
from numbers import Real
from pathlib import Path
from typing import Any

from filelock import FileLock

from imrl.config import DEFAULTS, MOVABLE, SETUPS, Config, unused_by, whole
from imrl.errors import ImrlError, suggestion
from imrl.training import format_1
from imrl.training.folder import RunFolder, safe_name, whole_batches
from imrl.training.tracking import PLACE

MAX_RUNS = 100_000
MAX_FILE = 2**20
AXES = {"envs": "env", "setups": "setup", "seeds": "seed"}


def read_study(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a study's TOML file."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE + 1)
    if len(content) > MAX_FILE:
        raise ImrlError(f"{path} is over the 1 MiB limit for a study's file.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ImrlError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ImrlError(f"{path} is not valid TOML: {error}") from None


def plan(settings: dict[str, Any]) -> list[Config]:
    """One `Config` for each combination of the values given, with its folder as `out`.

    A list is an axis of the study. `seeds` may also be a count.
    """
    known = [*AXES, *(name for name in Config.model_fields if name not in AXES.values())]
    for name in settings.keys() - known:
        raise ImrlError(f"unknown key {name!r}.{suggestion(name, known)}")
    settings = {"envs": DEFAULTS.env, "setups": SETUPS, "seeds": 1} | settings
    if not isinstance(out := settings.pop("out", None), str | os.PathLike) or not out:
        raise ImrlError("a study needs a folder: give out as text, or --out.")
    if isinstance(settings["seeds"], Real):
        settings["seeds"] = range(whole("seeds", settings["seeds"]))
    root = Path(out).expanduser().absolute()
    fixed = {
        "wandb_group": Path(os.path.normpath(root)).name,
        "wandb_tags": settings.pop("wandb_tags", ()),
    }

    axes = {AXES.get(name, name): _values(name, given) for name, given in settings.items()}
    if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise ImrlError(f"this study has {size:,} runs; the limit is {MAX_RUNS:,}.")
    varied = sorted(name for name in axes.keys() - AXES.values() if len(axes[name]) > 1)
    # Seeds vary slowest, so that an unfinished study already has every setup.
    names = sorted(axes, key=lambda name: name != "seed")
    configs: dict[Path, Config] = {}
    for values in product(*(axes[name] for name in names)):
        chosen = dict(zip(names, values, strict=True))
        # A setup runs once for all the values of a setting that it has no use for.
        unused = unused_by(chosen) & {*varied, "budget"} & chosen.keys()
        if any(chosen.pop(name) != axes[name][0] for name in unused):
            continue
        config = Config(**fixed | chosen)
        shown = (f"{name}={getattr(config, name)}" for name in varied if name in chosen)
        variant = [config.setup_name, *shown]
        folder = root / safe_name(config.env) / safe_name(",".join(variant)) / f"seed-{config.seed}"
        if folder in configs:
            raise ImrlError(f"two runs would share {folder}: a value or a name is given twice.")
        configs[folder] = config.replace(out=folder)
    return list(configs.values())


def _values(name: str, given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    values = list(islice(given, MAX_RUNS + 1)) if several else [given]
    if not values:
        raise ImrlError(f"{name} needs at least one value.")
    return [None if value == "none" else value for value in values]  # TOML has no null


def root_of(config: Config) -> Path:
    """The folder of the study that planned `config`."""
    return Path(str(config.out)).parents[2]


def lay_out(configs: list[Config]) -> None:
    """Give each run its folder and config.json, so that a report can say which are missing.

    Nothing is written if a folder already holds a run with other settings. A run that has begun
    takes a new length only once it trains towards it.
    """
    # The shards of a job array all do this at once.
    with FileLock(root_of(configs[0]) / ".study.lock"):
        changes: list[tuple[RunFolder, Config, str | None]] = []
        for config in configs:
            folder = RunFolder(str(config.out))
            if not folder.config.exists():
                folder.require_unused()
                changes.append((folder, config, None))
                continue
            stored, run_id = folder.read_config()
            _require_same(folder, stored, config)
            outdated = config.frames != stored.frames or "format_1" in folder.notes()
            if outdated and not folder.checkpoint.exists():
                changes.append((folder, config, run_id))
            elif config.frames < stored.frames:
                _require_not_past(folder, stored, config.frames)
        for folder, config, known_id in changes:
            with folder.locked():
                schedules = config.model_dump(include={*config.schedules}, exclude_none=True)
                folder.write_config(config, known_id, schedules=schedules)


def _require_same(folder: RunFolder, stored: Config, wanted: Config) -> None:
    # A schedule may be asked for as it first was, though a longer run has stretched it since.
    given = folder.notes().get("schedules", {})
    unchanged = {name for name in wanted.schedules if given.get(name) == getattr(wanted, name)}
    unplaced = {name for name in PLACE if getattr(wanted, name) is None}
    held = dict(stored.extended(max(stored.frames, wanted.frames)))
    asked = dict(wanted) | wanted.schedules
    free = {"out", "frames", "wandb_group", *MOVABLE, *unchanged, *unplaced}  # a study may move
    free |= unused_by(dict(wanted))
    if old := folder.notes().get("format_1"):  # it was laid out with that format's defaults
        old, given = format_1.defaults() | old, wanted.model_dump(exclude_unset=True)
        held |= {name: old[name] for name in format_1.defaults()}
        restated = given.keys() & format_1.RESTATED if folder.checkpoint.exists() else set()
        if restated:
            from imrl.training.checkpoint import read_checkpoint  # which imports torch

            unit = format_1.unit_of(old, read_checkpoint(folder))
            held |= format_1.for_weights(stored, old, unit).model_dump(include=restated)
        asked = format_1.defaults(wanted.preset) | given
        free |= format_1.RESTATED - restated
    for name, value in asked.items():
        if name in Config.model_fields and name not in free and value != held[name]:
            raise ImrlError(
                f"{folder.path} holds a run with {name}={held[name]}, not {value}. "
                "Give the study another folder."
            )


def _require_not_past(folder: RunFolder, stored: Config, frames: int) -> None:
    """A shorter length needs a run that has yet to reach it, or that once finished there."""
    if frames not in folder.kept() and folder.frames_logged() > whole_batches(frames, stored.batch):
        raise ImrlError(
            f"{folder.path} holds a run with frames={stored.frames}, which is already past "
            f"{frames}. Give the study another folder, or move that run away."
        )
