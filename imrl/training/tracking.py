"""Sending a run's rows to Weights & Biases, in such a way that its failures cost no training."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from imrl.config import Config

PATIENCE = 30  # seconds to wait for the service, at the start and at the end

_log = logging.getLogger("imrl")


class Tracker:
    """A W&B run that starts with its first row. One that is already active is used instead."""

    def __init__(self, config: Config, run_id: str, folder: Path) -> None:
        self.config, self.run_id, self.folder = config, run_id, folder
        self.mode: Any = config.wandb or os.environ.get("WANDB_MODE") or "offline"
        self.run: Any = None
        self.borrowed = False

    def log(self, row: dict[str, Any]) -> None:
        values = {name: value for name, value in row.items() if value is not None}
        # With frames as the step, the service drops the rows that a resumed run repeats.
        self._send(lambda: values, row["frames"])

    def log_pictures(self, gif: Path, picture: Path) -> None:
        def media() -> dict[str, Any]:
            from wandb import Image, Video

            return {
                "watch/episodes": Video(str(gif), format="gif"),
                "watch/map": Image(str(picture)),
            }

        self._send(media, None)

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
            resume="allow" if mode == "online" else None,
            project=config.wandb_project or os.environ.get("WANDB_PROJECT", "imrl"),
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
