"""On FourRooms, a learner buys a teacher's advice: the next action on a shortest path.

python recipes/teacher.py [FRAMES]
"""

import sys

import numpy as np
from minigrid.core.constants import OBJECT_TO_IDX
from numba import njit

import imrl

WALL, GOAL, AGENT = (OBJECT_TO_IDX[name] for name in ("wall", "goal", "agent"))
AHEAD = ((1, 0), (0, 1), (-1, 0), (0, -1))


@njit
def advise(states):
    """Left, right or forward, one-hot: by a search backwards from the goal, over poses."""
    advice = np.zeros((len(states), 3), np.float32)
    seen, queue = (
        np.empty((*states.shape[1:3], 4), np.bool_),
        np.empty((states[0].size * 2, 3), np.intp),
    )
    for i, state in enumerate(states):
        seen[:], end = False, 0
        for x, y in np.argwhere(state[:-1, :, 0] == GOAL):
            for heading in range(4):
                seen[x, y, heading], queue[end], end = True, (x, y, heading), end + 1
        at = 0
        while at < end:
            x, y, heading = queue[at, 0], queue[at, 1], queue[at, 2]
            behind = x - AHEAD[heading][0], y - AHEAD[heading][1], heading
            earlier = (x, y, (heading + 1) % 4), (x, y, (heading + 3) % 4), behind
            for action in range(3):
                x, y, heading = earlier[action]
                if state[x, y, 0] != WALL and not seen[x, y, heading]:
                    if state[x, y, 0] == AGENT and state[x, y, 2] == heading:
                        advice[i, action], at = 1, len(queue)
                        break
                    seen[x, y, heading], queue[end], end = True, (x, y, heading), end + 1
            at += 1
    return advice


taught = imrl.Task("MiniGrid-FourRooms-v0", message=lambda seen: advise(seen["state"].numpy()))
SETTINGS = {"fixed_price": 0.01}

if __name__ == "__main__":
    frames = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    bought = imrl.train(env=taught, frames=frames, **SETTINGS).summary
    coin = {"setup": "random", "inquiry_rate": bought["eq"]}
    print("immarl", bought, "\nrandom", imrl.train(env=taught, frames=frames, **coin).summary)
