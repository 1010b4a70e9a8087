"""`train`: starting a run in a new folder, or going on with the one in an old folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from inspect import getattr_static
from typing import Any

from imrl.config import BASELINES, MOVABLE, PAYMENTS, Config, env_name, is_unnamed
from imrl.envs import Scales, TaskEnv, require_drawn_episodes
from imrl.errors import ImrlError
from imrl.seeding import forked_rngs
from imrl.training.checkpoint import fitting, read_checkpoint, write_checkpoint
from imrl.training.environments import (
    MOST_ENVS,
    obstacle,
    open_env,
    record_task,
    require_recorded_task,
)
from imrl.training.folder import RunFolder, whole_batches
from imrl.training.footprint import require_room
from imrl.training.loop import Callback, Loop
from imrl.training.migration import migration
from imrl.training.own import objects, require_critic, require_legal, setup_name, stored_factory
from imrl.training.run import Run
from imrl.training.setups import Factory, checked
from imrl.training.threads import threads
from imrl.training.tracking import placed, sweep_settings, trial_id
from imrl.training.trainer import Trainer


def train(
    config: Config | None = None,
    *,
    env: Any = None,
    setup: str | Factory | None = None,
    critic: Any = None,
    resume: str | os.PathLike[str] | None = None,
    allow_import: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train one run, and write its folder.

    Args:
        config: the settings. Keyword `settings` override them, or stand in for them. In a run of
            a W&B sweep, that run's values stand in for the settings that neither gives.
        env: anything that `make_env` takes.
        setup: the setting of that name, or a function from `(config, env)` to a policy.
        critic: a TensorDict module, or a function from `(config, env, policy)` to one.
        resume: the folder of a run to go on with. Give it again the `env`, `setup` and `critic`
            that were objects. Of the settings, only `frames`, `device`, `threads`, `env_processes`,
            `compile` and `wandb` may be given.
        allow_import: let a resumed run import the setup and environment that its folder names.
        progress: show a progress bar on stderr.
        callback: gets each row of metrics. If it returns True the run ends there, saved and
            evaluated. Resume it with `frames` to go further.
    """
    if callback is not None and not callable(callback):
        raise ImrlError(f"callback must be a function that takes a row, not {callback!r}.")
    settings = (config.model_dump(exclude_unset=True) if config else {}) | settings
    own = setup if callable(setup) else None
    if setup is not None and not (own and resume is not None):
        settings["setup"] = setup_name(own) if own else setup
    loop = partial(Loop, progress=progress, callback=callback)
    if resume is not None:
        return _resume(RunFolder(resume).absolute(), settings, env, own, critic, allow_import, loop)
    settings = sweep_settings() | settings
    config = Config(**settings | ({} if env is None else {"env": env_name(env)}))
    return _start(config, config.env if env is None else env, own, critic, loop)


def _start(
    config: Config, source: Any, setup: Factory | None, critic: Any, loop: Callable[..., Loop]
) -> Run:
    if config.setup in BASELINES:
        for name in PAYMENTS:
            if getattr(config, name) != Config.model_fields[name].default:
                raise ImrlError(f"{name} has no use in {config.setup!r}, which pays nothing.")
    if config.out is not None:
        RunFolder(config.out).require_unused()
    count = config.num_envs if "num_envs" in config.model_fields_set else None
    with _opened(config, source, count) as env:
        config = placed(config).replace(num_envs=env.engine.count)
        # First, so that bad settings leave no folder behind.
        trainer = _untrained(config, env, setup and checked(setup), critic)
        folder = RunFolder.for_new_run(config).absolute()
        with folder.locked():
            folder.require_unused()
            record_task(folder, env)
            folder.write_config(config, trial_id(), objects=objects(setup, critic))
            write_checkpoint(folder, trainer.state_dict())
            return loop(trainer, folder).run()


def _untrained(config: Config, env: TaskEnv, factory: Factory | None, critic: Any) -> Trainer:
    trainer = Trainer(config, env, factory, critic)
    if config.factory:
        require_legal(trainer.rollouts, config.steps)
    return trainer


def _resume(
    folder: RunFolder,
    settings: dict[str, Any],
    given: Any,
    setup: Factory | None,
    critic: Any,
    allow_import: bool,
    loop: Callable[..., Loop],
) -> Run:
    stored = folder.read_config()[0]
    factory = stored_factory(folder, stored, setup, allow_import)
    require_critic(folder, critic)
    if given is None and (why := obstacle(stored, allow_import)):
        raise ImrlError(why)
    source = stored.env if given is None else given
    fixed = settings.keys() - MOVABLE - {"frames"}
    # A name to import may no longer lead anywhere, and an object is known by what it does.
    # Format 1 labelled a class or a function by its type.
    by_type = type(getattr_static(given, "source", given)).__name__
    renamable = ":" in stored.env or (is_unnamed(stored.env) and folder.task.exists())
    renamable = renamable or stored.env in ("<type>", "<function>", "<ABCMeta>", f"<{by_type}>")
    if given is not None and env_name(given) != stored.env and not renamable:
        fixed.add("env")
    if fixed:
        raise ImrlError(f"a resumed run keeps its settings. Leave out: {', '.join(sorted(fixed))}.")
    with folder.locked():
        begun = folder.checkpoint.exists() or folder.read_rows() or folder.summary.exists()
        state = read_checkpoint(folder) if begun else {}  # a sweep may have laid the folder out
        with fitting(folder):
            trained = state["frames"] if begun else 0
        config = _with_length(folder, settings.pop("frames", None), trained)
        config = placed(config.replace(**settings))
        scales = state.get("scales", Scales()) if begun else ()
        with _opened(config, source, config.num_envs, scales) as env:
            if begun:
                require_recorded_task(folder, env)
                with fitting(folder):
                    old = migration(folder, state, env)
                trainer = Trainer(old.settings(config) if old else config, env, factory, critic)
                with fitting(folder):
                    if old:
                        old.fill_trainer(trainer)
                    else:
                        trainer.load_state_dict(state)
                folder.drop_rows_after(trainer.frames)
            else:
                trainer = _untrained(config, env, factory, critic)
                record_task(folder, env)
                notes = folder.notes() | {"format_1": None}  # it has no old weights
                folder.write_config(config, folder.read_config()[1], **notes)
                write_checkpoint(folder, trainer.state_dict())
            folder.error.unlink(missing_ok=True)
            run = loop(trainer, folder, row=state.get("row", "null")).run()
            return replace(run, settled=bool(begun and old) and run.frames == trained)


def _with_length(folder: RunFolder, frames: int | None, trained: int) -> Config:
    """The run's settings at the length `frames`, which may be any that it has not passed."""
    stored = folder.read_config()[0]
    if frames is None:
        return stored
    frames = stored.replace(frames=frames, anneal_start=None, anneal_end=None).frames
    if frames >= stored.frames:
        return stored.extended(frames)
    if whole_batches(frames, stored.batch) < trained:
        kept = folder.kept().get(frames)
        raise ImrlError(
            f"frames can only grow from the {trained} that this run has trained, not be {frames}."
            + (f" Its result at that length is in {kept.path}." if kept else "")
        )
    start, end = (each * frames // stored.frames for each in stored.anneal)
    shorter = stored.replace(frames=frames, anneal_start=min(start, end - 1), anneal_end=end)
    follows = stored.free_end == stored.replace(free_frames=None).free_end
    return shorter.replace(free_frames=None) if follows else shorter


@contextmanager
def _opened(
    config: Config, source: Any, num_envs: int | None, scales: Sequence[float] = ()
) -> Iterator[TaskEnv]:
    """The run's environment, with PyTorch's threads and random streams put back afterwards."""
    with threads(config.threads):
        if (num_envs or 0) > MOST_ENVS:  # so many may be too large or too slow to make
            with closing(open_env(config, source, None, config.seed)) as few:
                require_room(config, few)
        env = open_env(config, source, num_envs, config.seed, scales, config.env_processes)
        with forked_rngs(), closing(env):
            require_room(config.replace(num_envs=env.engine.count), env)
            if not scales:  # which a run has once it has begun
                require_drawn_episodes(env)
            yield env
