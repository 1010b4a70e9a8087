"""MiniGrid tasks of a user's own, whose shapes and objects the default encoders must cover."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Goal, Key, WorldObj
from minigrid.minigrid_env import MiniGridEnv

import imrl
from imrl import make_env
from imrl.envs import blank_env
from imrl.envs.grid.tasks import encode_state


class Lamp(WorldObj):
    def __init__(self, level=0):
        super().__init__("floor", "red")
        self.level = level

    def encode(self):
        return 11, 0, self.level


def room(width=7, height=5, stepped=lambda room: None, first=(3, 2, None)):
    class Room(MiniGridEnv):
        def __init__(self):
            super().__init__(MissionSpace(lambda: "go"), width=width, height=height, max_steps=9)

        def _gen_grid(self, *size):
            self.grid, self.agent_pos, self.agent_dir = Grid(*size), (2, 2), 0
            self.grid.wall_rect(0, 0, *size)
            self.grid.set(*first)

        def step(self, action):
            stepped(self)
            return super().step(action)

    return Room


def spawn(room):
    room.grid.set(1, 1, room._rand_elem([Key("red"), Ball("blue")]))


@pytest.mark.parametrize(
    ("source", "key", "changes"),
    [
        (room(6, 7), "observation", [(2, 3, Goal()), (2, 1, Goal())]),  # has the state's shape
        (room(first=(6, 2, Goal())), "state", [(6, 1, Goal()), (6, 3, Goal())]),
        (room(stepped=spawn), "state", [(1, 1, Key("red")), (1, 1, Ball("blue"))]),
        (room(first=(3, 2, Lamp())), "state", [(3, 2, Lamp(1)), (3, 2, Lamp(2))]),
    ],
)
def test_the_default_encoder_tells_apart_what_a_users_grid_can_show(source, key, changes):
    env, shown = make_env(source, 2), []
    for change in changes:
        (task := source()).reset()
        task.grid.set(*change)
        shown.append(encode_state(task) if key == "state" else task.gen_obs()["image"])
    for shapes in (env, blank_env(env.describe())):
        encoder = imrl.make_network(imrl.Config(), shapes, key, 1).encoder
        assert not torch.allclose(*encoder(torch.tensor(np.stack(shown))))


def test_a_task_may_refuse_the_actions_that_its_wrapper_never_gives():
    class Picky(room()):
        def step(self, action):
            assert action < 3
            return super().step(action)

    env = make_env(lambda: TransformAction(Picky(), lambda action: action, Discrete(3)), 2)
    assert env.rollout(9)["next", "done"].any()


def test_a_code_that_an_encoder_cannot_hold_is_refused():
    with pytest.raises(imrl.ImrlError, match="state under 8"):
        imrl.make_policy(imrl.Config(), make_env(room(first=(3, 2, Lamp(9))), 2))
