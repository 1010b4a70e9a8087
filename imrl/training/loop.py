"""`train`: the loop that logs, evaluates and saves around a `Trainer`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torchrl.checkpoint import StopOnSignal
from tqdm import tqdm

from imrl.config import MOVABLE, Config
from imrl.errors import ImrlError, Interrupted
from imrl.objectives.update import NonFiniteLoss
from imrl.training.assembly import forked_streams
from imrl.training.checkpoint import read_checkpoint, write_checkpoint
from imrl.training.evaluation import evaluate, evaluation_env
from imrl.training.folder import RunFolder, write_json
from imrl.training.run import Run, require_trust
from imrl.training.tracking import Tracker
from imrl.training.trainer import Trainer


def train(
    config: Config | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    allow_import: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train one run, and write its folder.

    Args:
        config: the settings. Keyword `settings` override them, or stand in for them.
        resume: the folder of a run to go on with. Of the settings, only `frames`, `device`,
            `threads` and `wandb` may then be given.
        allow_import: let a resumed run import the setup that its folder names.
        progress: show a progress bar on stderr.
    """
    settings = (config.model_dump(exclude_unset=True) if config else {}) | settings
    if resume is None:
        config = Config(**settings)
        if config.fixed_price is not None and config.setup in ("standard", "complete", "random"):
            raise ImrlError(f"fixed_price has no use in {config.setup!r}, which pays nothing.")
        if config.out is not None:
            RunFolder(config.out).require_unused()
        with _isolated(config):
            trainer = Trainer(config)  # first, so that bad settings leave no folder behind
            folder = RunFolder.for_new_run(config)
            with folder.locked():
                folder.require_unused()
                folder.write_config(config)
                write_checkpoint(folder, trainer.state_dict())
                return _run(trainer, folder, progress)

    folder = RunFolder(resume)
    require_trust(folder.read_config()[0], allow_import)
    if fixed := settings.keys() - MOVABLE - {"frames"}:
        raise ImrlError(f"a resumed run keeps its settings. Leave out: {', '.join(sorted(fixed))}.")
    with folder.locked():
        stored, run_id = folder.read_config()
        config = stored.extended(settings.pop("frames", stored.frames)).replace(**settings)
        with _isolated(config):
            trainer = Trainer(config)
            if folder.checkpoint.exists() or folder.read_rows() or folder.summary.exists():
                with read_checkpoint(folder) as state:
                    trainer.load_state_dict(state)
                folder.drop_rows_after(trainer.frames)
            else:
                write_checkpoint(folder, trainer.state_dict())
            folder.write_config(config, run_id)
            folder.error.unlink(missing_ok=True)
            return _run(trainer, folder, progress)


@contextmanager
def _isolated(config: Config) -> Iterator[None]:
    """Set PyTorch's threads, and leave them and its random stream as they were found."""
    threads = torch.get_num_threads()
    torch.set_num_threads(config.threads)
    try:
        with forked_streams():
            yield
    finally:
        torch.set_num_threads(threads)


class _Stop(StopOnSignal):
    def __call__(self, number: int, frame: Any) -> None:
        # A scheduler and a sweep may both send SIGTERM. Only a second Ctrl-C means "at once".
        if not self.requested or number == signal.SIGINT:
            super().__call__(number, frame)


def _run(trainer: Trainer, folder: RunFolder, progress: bool) -> Run:
    config, first = trainer.config, trainer.frames + trainer.config.batch
    tracker = Tracker(config, folder.read_config()[1], folder.path)
    bar = tqdm(
        total=-(-config.frames // config.batch) * config.batch,
        initial=trainer.frames,
        unit=" frames",
        unit_scale=True,
        disable=not progress,
        mininterval=0.2 if sys.stderr.isatty() else 2,
    )

    def due(interval: int) -> bool:
        return trainer.frames % interval < config.batch or trainer.frames >= config.frames

    try:
        with bar, _Stop() as stop:
            while trainer.frames < config.frames:
                trainer.step()
                bar.update(config.batch)
                if trainer.frames == first:  # at once, however rarely the bar redraws
                    bar.refresh()
                if due(config.log_every) or due(config.eval_every):
                    row = trainer.row() | (_evaluation(trainer) if due(config.eval_every) else {})
                    folder.append_row(row)
                    tracker.log(row)
                    _show(bar, row)
                stopping = stop.signal_name
                if stopping or due(config.checkpoint_every):
                    write_checkpoint(folder, trainer.state_dict())
                if stopping and trainer.frames < config.frames:
                    message = (
                        f"stopped at frame {trainer.frames}. Go on with: {folder.resume_command}"
                    )
                    raise Interrupted(message, signal.Signals[stopping])
            summary = _summary(folder.read_rows(), trainer)
            write_json(folder.summary, summary)
    except NonFiniteLoss as error:
        write_checkpoint(folder, trainer.state_dict())
        raise NonFiniteLoss(
            f"after frame {trainer.frames}, {error} The last good weights are in "
            f"{folder.checkpoint}. A new run with a lower --lr may do better."
        ) from None
    finally:
        tracker.finish(failed=trainer.frames < config.frames)
    return Run(config, trainer.policy, trainer.frames, folder.path, summary)


def _evaluation(trainer: Trainer) -> dict[str, Any]:
    config, frames = trainer.config, trainer.frames
    episodes = config.eval_episodes if frames < config.frames else config.final_episodes
    env = evaluation_env(config, episodes, (frames, config.seed))
    means = evaluate(trainer.policy, env, episodes=episodes, seed=(config.seed + frames) % 2**32)
    return {f"eval/{name}": value for name, value in means.items()}


def _summary(rows: list[dict[str, Any]], trainer: Trainer) -> dict[str, Any]:
    """The last evaluation, which a run killed just after its last checkpoint has in its rows."""
    last = rows[-1] if rows and rows[-1]["frames"] == trainer.frames else {}
    evaluated = {name: value for name, value in last.items() if name.startswith("eval/")}
    if evaluated.get("eval/episodes") != trainer.config.final_episodes:
        evaluated = _evaluation(trainer)
    means = {name.removeprefix("eval/"): value for name, value in evaluated.items()}
    return means | {"frames": trainer.frames, "frames_per_second": trainer.frames / trainer.seconds}


def _show(bar: tqdm, row: dict[str, Any]) -> None:
    if row["train/return"] is not None:
        text = f"return {row['train/return']:.3f}, EQ {row['train/eq']:.2f}"
        price = row["train/price_bought"] or row["train/price"]
        bar.set_postfix_str(text if price is None else f"{text}, price {price:.4f}", refresh=False)
