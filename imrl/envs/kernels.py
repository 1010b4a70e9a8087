"""MiniGrid's step and view for a batch of environments, compiled with Numba.

`grids` holds each environment's `"state"` (see `tasks.encode_state`). `facts` holds one row of
integers each: the columns named below, then the x and y of each moving obstacle.
"""

import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from numba import njit

X, Y, HEADING, CLOCK, WIN_X, WIN_Y, LOSE_X, LOSE_Y, OBSTACLES = range(9)
CARRIED, UNDERFOOT = 0, 1  # cells of a grid's last column
VIEW = 7

EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = (
    OBJECT_TO_IDX[name]
    for name in ("empty", "wall", "floor", "door", "key", "ball", "box", "goal", "lava", "agent")
)
OPEN, CLOSED, LOCKED = (STATE_TO_IDX[name] for name in ("open", "closed", "locked"))
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE = (
    int(Actions[name]) for name in ("left", "right", "forward", "pickup", "drop", "toggle")
)
GREY = COLOR_TO_IDX["grey"]
AHEAD_X, AHEAD_Y = (1, 0, -1, 0), (0, 1, 0, -1)
PLACEMENT_TRIES = 101


@njit(cache=True, inline="always")
def _move(grid: np.ndarray, x: int, y: int, to_x: int, to_y: int) -> None:
    """Move what is at (x, y), and leave that cell empty."""
    for channel in range(3):
        grid[to_x, to_y, channel] = grid[x, y, channel]
    grid[x, y, 0], grid[x, y, 1], grid[x, y, 2] = EMPTY, 0, 0


@njit(cache=True)
def move_obstacles(
    grids: np.ndarray, facts: np.ndarray, actions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Move every obstacle with MiniGrid's draws. Returns who collides, decided before the move."""
    collides = np.empty(len(grids), np.bool_)
    for i in range(len(grids)):
        grid, fact = grids[i], facts[i]
        ahead = grid[fact[X] + AHEAD_X[fact[HEADING]], fact[Y] + AHEAD_Y[fact[HEADING]], 0]
        collides[i] = actions[i] == FORWARD and ahead != EMPTY and ahead != GOAL
        for at in range(OBSTACLES, len(fact), 2):
            x, y = fact[at], fact[at + 1]
            for _ in range(PLACEMENT_TRIES):
                to_x, to_y = rng.integers(x - 1, x + 2), rng.integers(y - 1, y + 2)
                if grid[to_x, to_y, 0] == EMPTY:
                    _move(grid, x, y, to_x, to_y)
                    fact[at], fact[at + 1] = to_x, to_y
                    break
    return collides


@njit(cache=True, inline="always")
def _act(grid: np.ndarray, fact: np.ndarray, action: int) -> int:
    """Apply one action under the base rules. Returns the type of the cell walked onto, or 0."""
    last = grid.shape[0] - 1
    x, y = fact[X] + AHEAD_X[fact[HEADING]], fact[Y] + AHEAD_Y[fact[HEADING]]
    ahead, carried, entered = grid[x, y, 0], grid[last, CARRIED, 0], 0
    if action in (LEFT, RIGHT):
        fact[HEADING] = (fact[HEADING] + (1 if action == RIGHT else 3)) % 4
    elif action == FORWARD:
        if ahead in (EMPTY, FLOOR, GOAL, LAVA) or (ahead == DOOR and grid[x, y, 2] == OPEN):
            _move(grid, last, UNDERFOOT, fact[X], fact[Y])
            _move(grid, x, y, last, UNDERFOOT)
            grid[x, y, 0], fact[X], fact[Y], entered = AGENT, x, y, ahead
    elif action == PICKUP and carried == EMPTY and ahead in (KEY, BALL, BOX):
        _move(grid, x, y, last, CARRIED)
    elif action == DROP and ahead == EMPTY:
        _move(grid, last, CARRIED, x, y)
    elif action == TOGGLE and ahead == BOX:  # no compiled task puts anything in a box
        grid[x, y, 0], grid[x, y, 1] = EMPTY, 0
    elif action == TOGGLE and ahead == DOOR:
        if grid[x, y, 2] != LOCKED:
            grid[x, y, 2] = CLOSED if grid[x, y, 2] == OPEN else OPEN
        elif carried == KEY and grid[last, CARRIED, 1] == grid[x, y, 1]:
            grid[x, y, 2] = OPEN
    grid[fact[X], fact[Y], 2] = fact[HEADING]
    return entered


@njit(cache=True)
def step(
    grids: np.ndarray, facts: np.ndarray, actions: np.ndarray, max_steps: int, memory: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Step in place. Returns reward, terminated and truncated."""
    reward = np.zeros((len(grids), 1), np.float32)
    terminated = np.empty((len(grids), 1), np.bool_)
    truncated = np.empty((len(grids), 1), np.bool_)
    for i in range(len(grids)):
        fact = facts[i]
        fact[CLOCK] += 1
        entered = _act(grids[i], fact, TOGGLE if memory and actions[i] == PICKUP else actions[i])
        won, lost = entered == GOAL, entered == LAVA
        if memory:
            won = fact[X] == fact[WIN_X] and fact[Y] == fact[WIN_Y]
            lost = fact[X] == fact[LOSE_X] and fact[Y] == fact[LOSE_Y]
        if won:
            reward[i, 0] = 1 - 0.9 * (fact[CLOCK] / max_steps)
        terminated[i, 0], truncated[i, 0] = won or lost, fact[CLOCK] >= max_steps
    return reward, terminated, truncated


@njit(cache=True)
def observe(
    grids: np.ndarray, facts: np.ndarray, which: np.ndarray, x_ray: bool, views: np.ndarray
) -> None:
    """Write the views of the environments `which`. With `x_ray`, walls hide nothing."""
    width, height = grids.shape[1] - 1, grids.shape[2]
    for i in which:
        grid, fact, view = grids[i], facts[i], views[i]
        ahead_x, ahead_y = AHEAD_X[fact[HEADING]], AHEAD_Y[fact[HEADING]]
        lit = 1 << VIEW // 2  # one bit per column of the row in hand
        for row in range(VIEW - 1, -1, -1):
            clear = 0
            for column in range(VIEW if lit else 0):
                ahead, right = VIEW - 1 - row, column - VIEW // 2
                x = fact[X] + ahead * ahead_x - right * ahead_y
                y = fact[Y] + ahead * ahead_y + right * ahead_x
                kind, colour, state = WALL, GREY, 0
                if 0 <= x < width and 0 <= y < height:
                    kind, colour, state = grid[x, y, 0], grid[x, y, 1], grid[x, y, 2]
                view[column, row, 0], view[column, row, 1] = kind, colour
                view[column, row, 2] = state
                clear |= ((kind != WALL) & ((kind != DOOR) | (state == OPEN))) << column
            if x_ray:
                continue
            # Light spreads sideways through clear cells, then on to the three cells beyond each.
            for _ in range(VIEW - 1):
                lit |= (lit & clear) << 1 | (lit & clear) >> 1
            for column in range(VIEW):
                for channel in range(3):
                    view[column, row, channel] *= lit >> column & 1
            lit &= clear
            lit |= lit << 1 | lit >> 1
        for channel in range(3):
            view[VIEW // 2, VIEW - 1, channel] = grid[width, CARRIED, channel]
