"""Which MiniGrid tasks can run, on which engine, and how their state is written down."""

from contextlib import closing
from functools import cache

import gymnasium
import numpy as np
from minigrid import envs
from minigrid.core.constants import COLOR_TO_IDX, STATE_TO_IDX
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv

from imrl.envs.grid.kernels import AGENT, BOX, DOOR, EMPTY, VIEW
from imrl.errors import ImrlError, suggestion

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
_SURVEYED_LEVELS = 32


def open_task(env_id: str) -> gymnasium.Env:
    """The registered environment `env_id`."""
    if env_id not in gymnasium.registry:
        raise ImrlError(f"unknown environment {env_id!r}.{suggestion(env_id, gymnasium.registry)}")
    try:
        return gymnasium.make(gymnasium.registry[env_id], disable_env_checker=True)
    except (ImportError, gymnasium.error.Error) as error:
        raise ImrlError(f"{env_id} cannot be built: {error}") from error


def is_minigrid(env_id: str) -> bool:
    """Whether the registered environment `env_id` is one of MiniGrid's, with its own image."""
    with closing(open_task(env_id)) as task:
        space = task.observation_space
    has_image = isinstance(space, gymnasium.spaces.Dict) and "image" in space.spaces
    return isinstance(task.unwrapped, MiniGridEnv) and has_image


def world(task: gymnasium.Env) -> MiniGridEnv:
    """The task without Gymnasium's wrappers."""
    assert isinstance(task.unwrapped, MiniGridEnv)
    return task.unwrapped


def is_compiled(env_id: str) -> bool:
    """Whether the compiled engine has all of this task's rules."""
    task, spec = world(open_task(env_id)), gymnasium.registry[env_id]
    wrapped = spec.additional_wrappers or spec.max_episode_steps
    return type(task) in COMPILED and task.agent_view_size == VIEW and not wrapped


@cache
def objects_of(env_id: str) -> tuple[tuple[int, int, int], ...]:
    """The objects that a task can show. Refuses a task that states its goal only in words."""
    task = world(open_task(env_id))
    refusal = ImrlError(
        f"{env_id} states its goal in its mission text, which is not part of the observation, "
        "so no learner could know what to do. Choose a task with a fixed goal."
    )
    if isinstance(task, RoomGridLevel):
        raise refusal
    missions, seen = set(), set()
    for seed in range(_SURVEYED_LEVELS):
        try:
            task.reset(seed=seed)
        except (ImportError, gymnasium.error.Error) as error:
            raise ImrlError(f"{env_id} cannot be built: {error}") from error
        missions.add(task.mission)
        cells = [cell for cell in task.grid.grid if cell is not None]
        cells += [cell.contains for cell in cells if cell.contains is not None]
        seen |= {cell.encode() for cell in cells} | {_encode(cell) for cell in cells}
    if len(missions) > 1 and type(task) not in _GOAL_IN_GRID:
        raise refusal

    objects = set()
    for kind in {kind for kind, _, _ in seen}:
        colours = {colour for each, colour, _ in seen if each == kind}
        states = {state for each, _, state in seen if each == kind}
        objects |= {
            (kind, colour, state)
            for colour in (colours if len(colours) == 1 else COLOR_TO_IDX.values())
            for state in (STATE_TO_IDX.values() if kind == DOOR else states)
        }
    return tuple(sorted(objects))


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


def _encode(cell: WorldObj | None) -> tuple[int, int, int]:
    if cell is None:
        return EMPTY, 0, 0
    if cell.contains is not None:
        return BOX, COLOR_TO_IDX[cell.color], 1 + COLOR_TO_IDX[cell.contains.color]
    return cell.encode()
