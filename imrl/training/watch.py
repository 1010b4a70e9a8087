"""`watch`: pictures of when a learner looks, and of what a look is worth to it."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from imrl.config import is_unnamed, whole
from imrl.envs import make_env
from imrl.seeding import held_out
from imrl.training.evaluation import Demand, Price
from imrl.training.folder import RunFolder
from imrl.training.grid_pictures import draw_map, film
from imrl.training.run import Run, load
from imrl.training.stage import staged
from imrl.training.timeline import draw_timeline, record
from imrl.training.tracking import Tracker

MOST_EPISODES, FILMED_EPISODES = 32, 4
MAPPED_EPISODES = 500
ENOUGH_STEPS = 200  # after which a timeline takes no more episodes, unless they were asked for


@dataclass(repr=False)
class Pictures:
    """On MiniGrid, `frames` of episodes, each shown for its `milliseconds`, and a `map`.

    On any other task, a `timeline`.
    """

    run: Run
    frames: list[Image.Image] = field(default_factory=list)
    milliseconds: list[int] = field(default_factory=list)
    map: Figure | None = None
    timeline: Figure | None = None

    @property
    def files(self) -> list[str]:
        """The names that `save` writes."""
        return ["episodes.png"] if self.timeline else ["episodes.gif", "map.png"]

    def save(self, out: str | os.PathLike[str] | None = None, wandb: str | None = None) -> Path:
        """Write `files`, by default to the run's folder.

        With `wandb`, `"offline"` or `"online"`, also log them to the run in W&B.
        """
        folder = Path(out or self.run.folder).expanduser()
        config = self.run.config.replace(wandb=wandb or "disabled")
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / name for name in self.files]
        if self.frames:
            first, *rest = self.frames
            first.save(
                paths[0], save_all=True, append_images=rest, duration=self.milliseconds, loop=0
            )
        if figure := self.timeline or self.map:
            figure.savefig(paths[-1])
        if wandb:
            tracker = Tracker(config, RunFolder(self.run.folder).read_config()[1], self.run.folder)
            tracker.log_pictures(self.run.frames, *paths)
            tracker.finish(failed=False)
        return folder


def watch(
    subject: Run | str | os.PathLike[str],
    *,
    price: Price | None = None,
    budget: float | None = None,
    greedy: bool = False,
    episodes: int | None = None,
    seed: int = 0,
) -> Pictures:
    """Draw episodes of a run in execution mode. On MiniGrid, also map 500 more.

    Args:
        price, budget, greedy, seed: as in `evaluate`. A run keeps its own price or budget.
        episodes: by default 4 on MiniGrid, and elsewhere as many as fill 200 steps, up to 32.
    """
    episodes = None if episodes is None else whole("episodes", episodes, most=MOST_EPISODES)
    run = subject if isinstance(subject, Run) else load(subject)
    count = MAPPED_EPISODES if run.env.on_grid else run.config.final_episodes  # to find a budget
    with staged(run, None, count, seed, greedy=greedy) as stage:
        demand = Demand(stage)
        changes = demand.changes(demand.prices(price, budget))
        if not run.env.on_grid:
            limits = (episodes, math.inf) if episodes else (MOST_EPISODES, ENOUGH_STEPS)
            played = record(stage, stage.player(changes), *limits)
            title = run.folder.name if is_unnamed(run.config.env) else run.config.env
            figure = draw_timeline(stage, played, title)
            return Pictures(run, timeline=figure)
        figure = draw_map(stage, stage.player(changes))
    drawable = make_env(run.env, 1, held_out(stage.seed), compiled=False)
    with staged(run, drawable, 1, seed, greedy=greedy) as stage:
        player, count = stage.player(changes), episodes or FILMED_EPISODES
        shown = [each for number in range(count) for each in film(stage, player, number)]
    frames, milliseconds = zip(*shown, strict=True)
    return Pictures(run, list(frames), list(milliseconds), figure)
