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


@njit(inline="always")
def _move(grid: np.ndarray, x: int, y: int, to_x: int, to_y: int) -> None:
    """Move what is at (x, y), and leave that cell empty."""
    for channel in range(3):
        grid[to_x, to_y, channel] = grid[x, y, channel]
    grid[x, y, 0], grid[x, y, 1], grid[x, y, 2] = EMPTY, 0, 0


@njit(cache=True)
def draw_move(count: int) -> tuple[np.int64, np.int64]:
    """Draw number `count` of a stream of uniform moves in {-1, 0, 1} x {-1, 0, 1}.

    It is SplitMix64, since a NumPy generator takes longer over the obstacles than all else.
    """
    bits = np.uint64(count) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    move = np.int64((bits ^ bits >> np.uint64(31)) % np.uint64(9))
    return move // 3 - 1, move % 3 - 1


@njit(cache=True)
def move_obstacles(
    grids: np.ndarray, facts: np.ndarray, actions: np.ndarray, draw: int
) -> np.ndarray:
    """Move every obstacle, with the draws after `draw`. Returns who collides, decided first."""
    collides = np.empty(len(grids), np.bool_)
    for i in range(len(grids)):
        grid, fact = grids[i], facts[i]
        ahead = grid[fact[X] + AHEAD_X[fact[HEADING]], fact[Y] + AHEAD_Y[fact[HEADING]], 0]
        collides[i] = actions[i] == FORWARD and ahead != EMPTY and ahead != GOAL
        for at in range(OBSTACLES, len(fact), 2):
            x, y = fact[at], fact[at + 1]
            for _ in range(PLACEMENT_TRIES):
                draw += 1
                by_x, by_y = draw_move(draw)
                to_x, to_y = np.uintp(x + by_x), np.uintp(y + by_y)
                if grid[to_x, to_y, 0] == EMPTY:
                    _move(grid, np.uintp(x), np.uintp(y), to_x, to_y)
                    fact[at], fact[at + 1] = to_x, to_y
                    break
    return collides


@njit(inline="always")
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


def _spread_light() -> np.ndarray:
    """The cells of a view's row that are seen, by which are lit and which clear: a bit for each."""
    lit, clear = np.indices((1 << VIEW, 1 << VIEW))
    for _ in range(VIEW):
        lit |= (lit & clear) << 1 | (lit & clear) >> 1
    return (lit % (1 << VIEW)).astype(np.uint8)


_SEEN = _spread_light()


@njit(cache=True)
def observe(
    grids: np.ndarray, facts: np.ndarray, which: np.ndarray, x_ray: bool, views: np.ndarray
) -> None:
    """Write the views of the environments `which`. With `x_ray`, walls hide nothing."""
    width, height, everything = grids.shape[1] - 1, grids.shape[2], (1 << VIEW) - 1
    cells, pixels = grids.reshape(-1), views.reshape(-1)
    for i in which:
        ahead_x, ahead_y = AHEAD_X[facts[i, HEADING]], AHEAD_Y[facts[i, HEADING]]
        left_x, left_y = facts[i, X] + VIEW // 2 * ahead_y, facts[i, Y] - VIEW // 2 * ahead_x
        grid, view = i * (width + 1) * height * 3, i * VIEW * VIEW * 3
        pixels[view : view + VIEW * VIEW * 3] = 0
        lit = 1 << VIEW // 2
        for ahead in range(VIEW):
            row, clear = view + (VIEW - 1 - ahead) * 3, 0
            for column in range(VIEW):
                x = left_x + ahead * ahead_x - column * ahead_y
                y = left_y + ahead * ahead_y + column * ahead_x
                kind, colour, state = WALL, GREY, 0
                if (np.uintp(x) < np.uintp(width)) & (np.uintp(y) < np.uintp(height)):
                    kind, colour, state = _get(cells, grid + (x * height + y) * 3)
                _put(pixels, row + column * VIEW * 3, kind, colour, state)
                clear |= ((kind != WALL) & ((kind != DOOR) | (state == OPEN))) << column
            if x_ray:
                continue
            # Light spreads sideways through clear cells, then to the three cells beyond each.
            lit = _SEEN[lit, clear]
            for column in range(VIEW):
                if not lit >> column & 1:
                    _put(pixels, row + column * VIEW * 3, 0, 0, 0)
            lit &= clear
            lit = (lit | lit << 1 | lit >> 1) & everything
            if not lit:
                break
        kind, colour, state = _get(cells, grid + (width * height + CARRIED) * 3)
        _put(pixels, view + (VIEW // 2 * VIEW + VIEW - 1) * 3, kind, colour, state)


# Unsigned indices spare Numba a check for negative ones.
@njit(inline="always")
def _get(flat: np.ndarray, at: int) -> tuple[int, int, int]:
    return flat[np.uintp(at)], flat[np.uintp(at + 1)], flat[np.uintp(at + 2)]


@njit(inline="always")
def _put(flat: np.ndarray, at: int, kind: int, colour: int, state: int) -> None:
    flat[np.uintp(at)], flat[np.uintp(at + 1)], flat[np.uintp(at + 2)] = kind, colour, state
