"""Pictures of a MiniGrid learner: a film of its episodes, and a map of where it asks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image, ImageDraw, ImageFont
from tensordict import TensorDictBase

from imrl.envs.grid.kernels import AGENT, WALL
from imrl.envs.grid.tasks import world
from imrl.training.players import Player
from imrl.training.stage import Stage
from imrl.training.worth import worths
from imrl.transforms.metrics import step_totals

MOST_STEPS = 100  # of an episode, in the film and in the map of worth
WIDTH, CAPTION = 380, 44  # pixels
MARK, GREY = (255, 200, 0), "#999999"
MOSTLY_WALL: dict[str, Any] = {"fill": False, "hatch": "/////", "edgecolor": GREY, "linewidth": 0}


def film(stage: Stage, player: Player, number: int) -> list[tuple[Image.Image, int]]:
    """The next episode of MiniGrid's own environment: each frame, and its milliseconds."""
    env: Any = stage.env
    task, step = world(env.engine.envs[0]), env.reset()
    tile = max(8, WIDTH // task.width)
    frames: list[tuple[Image.Image, int]] = []
    totals, ended = np.zeros(3), False
    while not ended and len(frames) < MOST_STEPS:
        picture, place = task.get_frame(tile_size=tile), task.agent_pos
        taken = env.step(player(step))
        _, paid, asked = added = _added(taken, stage)[0]
        totals += added
        line = f"asks, and pays {paid:.3g}" if asked else ""
        frames.append(
            (
                _captioned(picture, number, totals, line, place if asked else None, tile),
                600 if asked else 150,
            )
        )
        step, ended = env.step_mdp(taken), bool(taken["next", "done"])
    line = f"return {totals[0]:.2f}" if ended else f"cut after {MOST_STEPS} steps"
    return [
        *frames,
        (_captioned(task.get_frame(tile_size=tile), number, totals, line, None, tile), 1200),
    ]


def _captioned(
    picture: np.ndarray, number: int, totals: np.ndarray, line: str, ring: Any, tile: int
) -> Image.Image:
    height, width, _ = picture.shape
    frame = Image.new("RGB", (width, height + CAPTION))
    frame.paste(Image.fromarray(picture))
    draw, font = ImageDraw.Draw(frame), ImageFont.load_default(15)
    if ring is not None:
        draw.circle([(at + 0.5) * tile for at in ring], 0.8 * tile, outline=MARK, width=3)
    so_far = f"episode {number + 1}    inquiries {totals[2]:.0f}    paid {totals[1]:.3g}"
    draw.text((6, height + 3), so_far, "white", font)
    draw.text((6, height + 23), line, "white" if ring is None else MARK, font)
    return frame.quantize(64, Image.Quantize.FASTOCTREE)


def _added(taken: TensorDictBase, stage: Stage) -> np.ndarray:
    """Each environment's reward, payment and inquiries in one step."""
    return step_totals(taken, taken["next", "reward"], stage.sets)[:, :3].numpy(force=True)


def draw_map(stage: Stage, player: Player) -> Figure:
    """What the learner asked, paid and would have paid in each cell, over one round of `stage`."""
    env: Any = stage.env
    grids: np.ndarray = env.engine.grids[:, :-1, :, 0]  # it changes in place
    places: list[np.ndarray] = []

    def placed(step: TensorDictBase) -> TensorDictBase:
        places.append(np.nonzero(grids.reshape(len(grids), -1) == AGENT)[1])
        return player(step)

    sums = np.zeros((3, grids[0].size))
    valued: list[pd.DataFrame] = []
    for taken, playing in stage.steps(placed, stage.episodes):
        cells, added = places[-1][playing.numpy()], _added(taken, stage)[playing.numpy()]
        added[:, 0] = 1
        np.add.at(sums.T, cells, added)
        if len(valued) < MOST_STEPS:
            found = worths(stage, taken[playing])
            valued.append(pd.DataFrame({n: w[:, 0].cpu() for n, w in found.items()}, index=cells))
    visits, paid, asked = sums
    with np.errstate(invalid="ignore"):
        panels = [
            ("Where it asks", "Inquiries per visit", asked / visits),
            ("What it pays", "Paid per inquiry, in reward", paid / asked),
        ]
    medians = pd.concat(valued).groupby(level=0).median().reindex(range(len(visits)))
    for name, column in medians.items():
        title = f"Worth of a look: {name}" if len(stage.sets) > 1 else "Worth of a look"
        panels.append((title, "Median, in reward", column.to_numpy()))

    figure = Figure((4 * len(panels), 3.9), dpi=120, layout="constrained")
    for axes, (title, unit, values) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        _walls(axes, (grids == WALL).mean(0))
        top = values[np.isfinite(values)].max(initial=0) or 1
        image = axes.imshow(values.clip(max=top).reshape(grids.shape[1:]).T, vmin=0, vmax=top)
        figure.colorbar(image, ax=axes, shrink=0.85, label=unit)
        axes.set(title=title, xlabel="Column", ylabel="Row")
        axes.locator_params(integer=True)
    kinds = [
        Patch(color=GREY, label="wall"),
        Patch(**MOSTLY_WALL, label="wall in most levels"),
        Patch(facecolor="white", edgecolor=GREY, label="no visit, or no inquiry"),
    ]
    figure.legend(handles=kinds, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _walls(axes: Axes, share: np.ndarray) -> None:
    """A wall that some levels lack is hatched, over whatever happened there in those."""
    axes.imshow(share.T == 1, cmap=ListedColormap(["white", GREY]), vmin=0, vmax=1)
    for corner in np.argwhere((share > 0.5) & (share < 1)) - 0.5:
        axes.add_patch(Rectangle(corner, 1, 1, **MOSTLY_WALL))
