"""Which MiniGrid tasks can run, on which engine, and how their state is written down."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from minigrid import envs
from minigrid.core.constants import COLOR_TO_IDX, STATE_TO_IDX
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv

from imrl.envs.forms import leaves
from imrl.envs.grid.kernels import AGENT, BOX, DOOR, EMPTY, VIEW, WALL
from imrl.envs.sources import layers
from imrl.errors import ImrlError
from imrl.seeding import seeded

# Exact classes: a subclass may change the rules.
COMPILED = (
    envs.CrossingEnv,
    envs.DistShiftEnv,
    envs.DoorKeyEnv,
    envs.DynamicObstaclesEnv,
    envs.EmptyEnv,
    envs.FourRoomsEnv,
    envs.LavaGapEnv,
    envs.LockedRoomEnv,
    envs.MazeEnv,
    envs.MemoryEnv,
    envs.MultiRoomEnv,
    envs.PlaygroundEnv,
)
# Their mission text varies, but the grid holds only one thing that could be the goal.
_GOAL_IN_GRID = (
    envs.BlockedUnlockPickupEnv,
    envs.KeyCorridorEnv,
    envs.LockedRoomEnv,
    envs.UnlockPickupEnv,
)
_SAMPLED_LEVELS, _SAMPLED_STEPS = 32, 48
_LIBRARIES = ("minigrid.", "gymnasium.")
_STATES = 8  # that an encoder tells apart
_UNSEEN, _OUTSIDE = (0, 0, 0), (2, 5, 0)

Triple = tuple[int, int, int]


class Contents(NamedTuple):
    """What a task can show, and whether its image holds `codes`.

    `pictures` has the paths of the arrays of bytes that hold something else. It is `worded` if its
    goal is in words that its image lacks. Its state can be read `centred` if only walls are on its
    edge, and no view has the same shape.
    """

    objects: tuple[Triple, ...]
    codes: bool
    pictures: frozenset[tuple[str, ...]]
    worded: bool
    centred: bool


def is_minigrid(env: Any) -> bool:
    """Whether `env` is one MiniGrid environment, under any wrappers."""
    return isinstance(env, gymnasium.Env) and isinstance(env.unwrapped, MiniGridEnv)


def world(task: gymnasium.Env) -> MiniGridEnv:
    """The task without Gymnasium's wrappers."""
    assert isinstance(task.unwrapped, MiniGridEnv)
    return task.unwrapped


def is_bare(env: gymnasium.Env) -> bool:
    """Whether no wrapper changes the task. An entry point's own are not in the registry."""
    *wrappers, _ = layers(env)
    return all(type(each) in (OrderEnforcing, PassiveEnvChecker) for each in wrappers)


def is_compiled(env: gymnasium.Env) -> bool:
    """Whether the compiled engine has all of this task's rules."""
    task = world(env)
    patched = any(callable(getattr(type(task), name, None)) for name in vars(task))
    obstacle = getattr(task, "obstacle_type", None)
    stock = not callable(obstacle) or getattr(obstacle, "__module__", None) == WorldObj.__module__
    usual = type(task) in COMPILED and task.agent_view_size == VIEW
    return usual and stock and is_bare(env) and not patched


def image_of(seen: Any) -> Any:
    """The image in an observation or its spec. Some wrappers give it alone, and some drop it."""
    return seen.get("image", None) if hasattr(seen, "keys") else seen


def contents_of(env: gymnasium.Env, name: str, *, played: bool = True) -> Contents:
    """Look through some of the task's levels, and at what may appear as they are `played`."""
    task, missions, seen, edge = world(env), set(), set[Triple](), set[int]()
    # In MiniGrid's own tasks, nothing appears that a reset does not tell of.
    stock = all(type(each).__module__.startswith(_LIBRARIES) for each in layers(env))
    player, steps = (env, _SAMPLED_STEPS) if played and not stock else (task, 0)
    for seed in range(_SAMPLED_LEVELS):
        try:
            player.reset(seed=seed)
        except (ImportError, gymnasium.error.Error) as error:
            raise ImrlError(f"{name} cannot be built: {error}") from error
        missions.add(task.mission)
        for _ in _moments(player, seed, steps):
            cells = [cell for cell in task.grid.grid if cell is not None]
            cells += [cell.contains for cell in cells if cell.contains is not None]
            seen |= {cell.encode() for cell in cells} | {_encode(cell) for cell in cells}
            kinds = encode_state(task)[:-1, :, 0]
            edge |= {*kinds[[0, -1]].flat, *kinds[:, [0, -1]].flat}
    varies = len(missions) > 1 and type(task) not in _GOAL_IN_GRID

    objects = set()
    for kind in {kind for kind, _, _ in seen}:
        colours = {colour for each, colour, _ in seen if each == kind}
        states = {state for each, _, state in seen if each == kind}
        states |= set(range(_STATES) if played and kind > AGENT else ())  # a type of the user's own
        objects |= {
            (kind, colour, state)
            for colour in (colours if len(colours) == 1 else COLOR_TO_IDX.values())
            for state in (STATE_TO_IDX.values() if kind == DOOR else states)
        }
    first = env.reset()[0]
    image = np.asarray(image_of(first))
    arrays = {at: x for at, x in leaves(first if played else image) if isinstance(x, np.ndarray)}
    poses = {(AGENT, 0, heading) for heading in range(4)}
    known = objects | poses | {_UNSEEN, _OUTSIDE, _encode(None)}
    coded = {at: shown for at, x in arrays.items() if (shown := _triples(x)) and shown <= known}
    objects |= poses if any(shown & poses for shown in coded.values()) else set()
    codes = not coded.keys().isdisjoint([(), ("image",)])
    pictures = {at for at, x in arrays.items() if x.dtype == np.uint8 and at not in coded}
    worded = (varies or isinstance(task, RoomGridLevel)) and image.ndim == 3
    alike = any(each.shape == (task.width + 1, task.height, 3) for each in arrays.values())
    centred = edge <= {EMPTY, WALL} and not alike
    return Contents(tuple(sorted(objects)), codes, frozenset(pictures), worded, centred)


def _triples(array: np.ndarray) -> set[Triple]:
    return set(map(tuple, array.reshape(-1, 3).tolist())) if array.shape[2:] == (3,) else set()


def _moments(task: gymnasium.Env, seed: int, steps: int) -> Iterator[None]:
    """Pauses now, and after each of up to `steps` random ones, which are the same at every call."""
    yield
    if steps:
        (space := deepcopy(task.action_space)).seed(seed)
        with seeded(seed):
            for _ in range(steps):
                # It may refuse what a mask would keep from it. Real play reports real faults.
                with suppress(Exception):
                    _, _, terminated, truncated, _ = task.step(space.sample())
                    yield
                    if terminated or truncated:
                        return


def encode_state(task: MiniGridEnv) -> np.ndarray:
    """The `"state"` of a task, `[width + 1, height, 3]`.

    It is the image of MiniGrid's `FullyObsWrapper`, and one more column for what that hides: the
    carried object, then the cell under the learner. A box's third number is 1 + the colour of
    the key inside it, or 0.
    """
    nothing = bytes(_encode(None))
    rows = b"".join([nothing if cell is None else bytes(_encode(cell)) for cell in task.grid.grid])
    state = np.zeros((task.width + 1, task.height, 3), np.uint8)
    state[:-1] = np.frombuffer(rows, np.uint8).reshape(task.height, task.width, 3).swapaxes(0, 1)
    x, y = task.agent_pos
    state[-1, 0], state[-1, 1] = _encode(task.carrying), state[x, y]
    state[x, y] = AGENT, 0, task.agent_dir
    return state


def _encode(cell: WorldObj | None) -> Triple:
    if cell is None:
        return EMPTY, 0, 0
    if cell.contains is not None:
        return BOX, COLOR_TO_IDX[cell.color], 1 + COLOR_TO_IDX[cell.contains.color]
    return cell.encode()
