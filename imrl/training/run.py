"""A trained run, and loading one from its folder."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensordict.nn import TensorDictSequential

from imrl.config import Config
from imrl.envs import Scales, TaskEnv
from imrl.modules import InquiryGate, PriceSpread
from imrl.modules.base import find
from imrl.seeding import forked_rngs
from imrl.training.checkpoint import fitting, read_checkpoint
from imrl.training.environments import FEW, obstacle, open_env, recorded_env, stand_in
from imrl.training.folder import RunFolder
from imrl.training.migration import migration
from imrl.training.other_task import require_alike, require_same_order
from imrl.training.own import stored_factory
from imrl.training.setups import Factory, make_policy

if TYPE_CHECKING:
    from imrl.training.agent import Agent


@dataclass(frozen=True, repr=False)
class Run:
    """What `train` and `load` return. `summary` is `None` until the run has finished.

    `env` is there for its `task`, specs and `scales`. `make_env(run.env)` makes one to step.
    A run can be pickled if its task and its modules can, so a worker process may return one.
    """

    config: Config
    policy: TensorDictSequential
    env: TaskEnv
    frames: int
    folder: Path
    summary: dict[str, Any] | None
    settled: bool = False  # its gate keeps the budget at its own price, as in format 1
    trained_on: TaskEnv | None = None  # its task's shapes, which format 1 did not record

    @property
    def budget(self) -> float | None:
        """The budget that evaluations keep by their price. `random` keeps it by its rate."""
        priced = find(self.policy, PriceSpread) or find(self.policy, InquiryGate)
        return self.config.budget if priced and not self.settled else None

    def agent(
        self,
        price: float | Mapping[str, float] | None = None,
        budget: float | None = None,
        greedy: bool = False,
    ) -> "Agent":
        """The trained learner, to act in one environment of your own. See `Agent`."""
        from imrl.training.agent import Agent  # which takes a `Run`

        return Agent(self, price=price, budget=budget, greedy=greedy)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, frames={self.frames}, summary={self.summary})"


def load(
    folder: str | os.PathLike[str],
    *,
    env: Any = None,
    setup: Factory | None = None,
    allow_import: bool = False,
) -> Run:
    """The run in `folder`, at its last checkpoint, on the CPU.

    Unless version 0.1.0 began it, it opens without its environment, which is enough for
    `Run.agent`. To be played, a run that was trained on an object needs that again as `env`, and
    one on your own `package.module:name` needs `allow_import`. A policy of your own needs its
    function as `setup`, or `allow_import` if the run has a name to import it by.
    """
    files = RunFolder(folder).absolute()
    config = files.read_config()[0].replace(device="cpu")
    factory = stored_factory(files, config, setup, allow_import)
    state, trained = read_checkpoint(files), recorded_env(files)
    if env is None and (why := obstacle(config, allow_import)):
        opened = stand_in(trained, why)
    else:
        source = config.env if env is None else env
        count = config.num_envs if config.factory else FEW  # a user's modules may go by it
        opened = open_env(config, source, None, 0, state.get("scales", Scales()), usual=count)
    with closing(opened), forked_rngs():
        with fitting(files):
            old = migration(files, state, opened)
        config = old.settings(config) if old else config
        if trained:
            opened.deadline = trained.deadline
        # The checkpoint holds all that random play would tell the default networks.
        shapes = trained if trained and not config.factory else opened
        policy = (factory or make_policy)(config, shapes)
        if trained:
            require_same_order(opened, trained)
            require_alike(opened, trained, policy)
    with fitting(files):
        if old:
            old.fill_policy(policy)
        else:
            policy.load_state_dict(state["policy"])
        frames = state["frames"]
    summary = files.read_summary(config.frames)
    return Run(config, policy, opened, frames, files.path, summary, old is not None, trained)
