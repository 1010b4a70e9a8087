"""A trained run, and loading one from its folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensordict.nn import TensorDictSequential

from imrl.config import Config
from imrl.errors import ImrlError
from imrl.training.assembly import forked_streams, make_policy, open_env
from imrl.training.checkpoint import read_checkpoint
from imrl.training.folder import RunFolder


@dataclass(frozen=True, repr=False)
class Run:
    """What `train` and `load` return. `summary` is `None` until the run has finished."""

    config: Config
    policy: TensorDictSequential
    frames: int
    folder: Path
    summary: dict[str, Any] | None

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, frames={self.frames}, summary={self.summary})"


def load(folder: str | os.PathLike[str], *, allow_import: bool = False) -> Run:
    """The run in `folder`, at its last checkpoint, on the CPU.

    A run with a setup of the user's own names code to import, which needs `allow_import`.
    """
    files = RunFolder(folder)
    config = files.read_config()[0].replace(device="cpu")
    require_trust(config, allow_import)
    with forked_streams():
        policy = make_policy(config, open_env(config, 1, 0))
    with read_checkpoint(files) as state:
        policy.load_state_dict(state["policy"])
        frames = state["frames"]
    return Run(config, policy, frames, files.path, files.read_summary(config.frames))


def require_trust(config: Config, allow_import: bool) -> None:
    """Refuse to import code on the word of a run's folder alone."""
    if config.factory and not allow_import:
        raise ImrlError(
            f"this run's setup would import and call {config.factory!r}. If you trust it, "
            "pass --allow-import, or allow_import=True in Python."
        )
