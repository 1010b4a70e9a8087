"""Sending a run's rows to Weights & Biases, in such a way that its failures cost no training."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from imrl.config import Config

PATIENCE = 30  # seconds to wait for the service, at the start and at the end
PLACE = {"wandb_project": "imrl", "wandb_entity": None}  # unless W&B's variables say otherwise

_log = logging.getLogger("imrl")


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """W&B keeps a table until it is uploaded, by default under a home that may be read-only."""
    chosen = "WANDB_DATA_DIR" in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder.absolute()))
    try:
        yield
    finally:
        if not chosen:
            del os.environ["WANDB_DATA_DIR"]


def sweep_settings() -> dict[str, Any]:
    """The settings among the values of the W&B sweep's run that this process is in, if any."""
    active, values = getattr(sys.modules.get("wandb"), "run", None), {}
    # The agent leaves a run's values in this file, where `wandb.init` finds them.
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if active is not None and (active.sweep_id or path):
        values = dict(active.config)
    elif path:
        from wandb.sdk.lib.config_util import dict_from_config_file

        values = dict_from_config_file(path) or {}
    named = {name.replace("-", "_"): value for name, value in values.items()}
    return {name: value for name, value in named.items() if name in Config.model_fields}


def trial_id() -> str | None:
    """The id that a W&B sweep gives this process's run, whichever it asks for."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _mode(config: Config) -> str:
    # A sweep chooses its next trial by the results that reach the service.
    default = "online" if os.environ.get("WANDB_SWEEP_ID") else "offline"
    return config.wandb or os.environ.get("WANDB_MODE") or default


def placed(config: Config) -> Config:
    """`config` with the project and entity that it logs to now, which it keeps when resumed."""
    if _mode(config) == "disabled":
        return config
    found = {name: os.environ.get(name.upper()) or usual for name, usual in PLACE.items()}
    return config.replace(**{name: getattr(config, name) or found[name] for name in PLACE})


class Tracker:
    """A W&B run that starts with its first row. One that is already active is used instead."""

    def __init__(self, config: Config, run_id: str, folder: Path) -> None:
        self.config, self.run_id, self.folder = placed(config), run_id, folder
        self.mode: Any = _mode(config)
        self.run: Any = None
        self.borrowed = False

    def log(self, row: dict[str, Any], *, new_frame: bool = True) -> None:
        values = {name: value for name, value in row.items() if value is not None}
        # With frames as the step, the service drops the rows that a resumed run repeats.
        self._send(lambda: values, row["frames"] if new_frame else None)

    def log_frontier(self, frontier: list[dict[str, Any]]) -> None:
        def plots() -> dict[str, Any]:
            from wandb import Table, plot

            def line(x: str, y: str, title: str) -> Any:
                points = [[point[x], point[y]] for point in frontier]
                return plot.line(Table([x, y], points), x, y, title=title)

            return {
                "frontier/return": line("eq", "return", "Return by EQ"),
                "frontier/net_return": line("price", "net_return", "Net return by price"),
            }

        with nullcontext() if self.borrowed else _staging_in(self.folder / "wandb"):
            self._send(plots, None)

    def log_pictures(self, frames: int, *files: Path) -> None:
        def media() -> dict[str, Any]:
            from wandb import Image, Video

            return {
                f"watch/{file.stem}": Video(str(file), format="gif")
                if file.suffix == ".gif"
                else Image(str(file))
                for file in files
            }

        # Offline, steps would start again at 0. A summary and a frontier follow the last row.
        self._send(media, frames + 3 if self.mode == "offline" else None)

    def _send(self, values: Callable[[], dict[str, Any]], step: int | None) -> None:
        if self.mode == "disabled":
            return
        try:
            self.run = self.run or self._start()
            self.run.log(values(), step=None if self.borrowed else step, commit=True)
        except Exception as error:
            _log.warning("W&B failed (%s). The run's folder still gets everything.", error)
            self.mode = "disabled"

    def finish(self, *, failed: bool) -> None:
        if self.run is not None and not self.borrowed:
            try:
                self.run.finish(exit_code=int(failed))
            except Exception as error:
                _log.warning("W&B could not finish (%s). Upload later with `wandb sync`.", error)

    def _start(self) -> Any:
        if self.mode != "online":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or offline runs send reports
        import wandb

        settings = self.config.model_dump(exclude={"out"}) | {"setup": self.config.setup_name}
        self.borrowed = wandb.run is not None
        try:
            run = wandb.run or self._init(self.mode)
        except wandb.Error as error:
            if self.mode != "online":
                raise
            _log.warning("W&B is out of reach (%s). Logging offline, for `wandb sync`.", error)
            wandb.teardown()  # frees the id, which the failed start still holds
            run = self._init("offline")
        if self.borrowed:
            # The user's values stay. In a sweep, any that we added would steer the next `train`.
            if not sweep_settings():
                run.config.setdefaults(settings)
            settings = {"imrl": settings}
        else:
            locked = sweep_settings()
            settings = {name: value for name, value in settings.items() if name not in locked}
        run.config.update(settings, allow_val_change=True)
        run.define_metric("frames")
        for pattern in ("episodes", "train/*", "eval/*", "loss/*", "speed/*"):
            run.define_metric(pattern, step_metric="frames")
        return run

    def _init(self, mode: Any) -> Any:
        import wandb

        config = self.config
        return wandb.init(
            mode=mode,
            dir=self.folder,
            id=self.run_id,
            resume="allow",  # offline, it marks a second folder as the first one's continuation
            project=config.wandb_project,
            entity=config.wandb_entity,
            group=config.wandb_group,
            job_type=config.setup_name,
            name=f"{config.env} {config.setup_name} seed {config.seed}",
            tags=config.wandb_tags or None,
            settings=wandb.Settings(
                silent=mode != "online",
                console="off",
                init_timeout=PATIENCE,
                finish_timeout=PATIENCE,
            ),
        )
