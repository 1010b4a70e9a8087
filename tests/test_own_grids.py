"""MiniGrid tasks of a user's own, whose shapes and objects the default encoders must cover."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformAction, TransformObservation
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Goal, Key, Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import RGBImgPartialObsWrapper

import imrl
from imrl import make_env
from imrl.envs import blank_env
from imrl.envs.grid.tasks import encode_state
from imrl.modules.base import find

pytestmark = pytest.mark.usefixtures("short_play")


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
    assert told_apart(env, key, shown)


def told_apart(env, key, shown):
    """Whether the default encoder of `key` tells two arrays apart, in `env` and in its stand-in."""
    shown = torch.tensor(np.stack(shown)).to(env.observation_spec[key].dtype)
    for shapes in (env, blank_env(env.describe())):
        encoder = imrl.make_network(imrl.Config(), shapes, key, 1).encoder
        if torch.allclose(*encoder(shown)):
            return False
    return True


def adding(key, show):
    """An empty room of 6 by 6, whose observation also has `show(env)` at `key`."""

    def make():
        env = gymnasium.make("MiniGrid-Empty-6x6-v0")
        env.reset()
        space = Dict({**env.observation_space, key: Box(0, 255, show(env).shape, np.uint8)})
        return TransformObservation(env, lambda seen: seen | {key: show(env)}, space)

    return make


class Telling(gymnasium.Wrapper):
    """Its `info` is its observation."""

    def reset(self, **options):
        return (seen := self.env.reset(**options)[0]), seen

    def step(self, action):
        return *(outcome := self.env.step(action))[:4], outcome[0]


def test_a_state_of_the_users_own_is_read_to_its_last_column():
    make = adding("state", lambda env: encode_state(env.unwrapped)[:-1])
    shown = [make().reset()[0]["state"] for _ in range(2)]
    shown[1][4, [1, 4]] = shown[1][4, [4, 1]]  # the goal moves up
    assert told_apart(make_env(make, 2), "state", shown)


@pytest.mark.parametrize("view", ["camera", lambda _, info: info["camera"]])
def test_pixels_under_any_key_are_not_read_as_codes(view):
    make = adding("camera", lambda env: env.unwrapped.get_frame(tile_size=2))
    env = make_env(imrl.Task(lambda: Telling(make()), observation=view), 2)
    green, blue = (np.tile(colour, (12, 12, 1)) for colour in ([0, 255, 0], [0, 0, 255]))
    assert told_apart(env, "observation", [green, blue])


def test_codes_beside_a_number_from_info_stay_codes():
    def view(seen, info):
        return {"image": seen["image"], "told": info["direction"]}

    env = make_env(imrl.Task(lambda: Telling(room()()), observation=view), 2)
    assert find(imrl.make_network(imrl.Config(), env, "observation", 1), imrl.nn.GridEncoder)


def test_play_goes_on_past_an_action_that_is_refused():
    class Picky(room(stepped=lambda room: room.step_count == 7 and spawn(room))):
        def step(self, action):
            assert action < 3
            return super().step(action)

    env = make_env(lambda: TransformAction(Picky(), lambda action: action, Discrete(3)), 2)
    assert env.rollout(9)["next", "done"].any()
    assert {Key("red").encode(), Ball("blue").encode()} <= set(make_env(Picky, 1).objects)


def test_a_function_that_hands_on_its_input_shows_the_learner_no_state():
    views = {"observation": lambda seen: seen, "state": lambda seen: seen.get("state")}
    env = make_env(imrl.Task(lambda: gymnasium.make("MiniGrid-Empty-5x5-v0"), **views), 2)
    assert set(env.reset()["observation"].keys()) == {"direction", "image"}
    assert env.observation_spec["observation", "direction"].space.n == 4
    assert env.reset()["state"].shape == (2, 6, 5, 3)


def test_what_a_wrapper_puts_on_the_grid_is_among_its_objects():
    class Cued(gymnasium.Wrapper):
        def reset(self, **options):
            first = self.env.reset(**options)
            spawn(self.unwrapped)
            return first

    env = make_env(lambda: Cued(gymnasium.make("MiniGrid-Empty-Random-6x6-v0")), 2)
    assert {Key("red").encode(), Ball("blue").encode()} <= set(env.objects)


def test_a_class_that_is_registered_again_has_its_new_objects(monkeypatch):
    for thing in (Key("red"), Ball("blue")):
        spec = EnvSpec("Room-v0", room(first=(3, 2, thing)))
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        assert thing.encode() in make_env(spec.id, 1).objects


def test_an_obstacle_of_the_users_own_keeps_its_rules(monkeypatch):
    class Curtain(Wall):
        def can_overlap(self):
            return True

    spec = EnvSpec(
        "Gap-v0", "minigrid.envs:LavaGapEnv", kwargs={"size": 7, "obstacle_type": Curtain}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    steps = make_env(spec.id, 8, 0).rollout(4, lambda state, observation: torch.full((8,), 2))
    assert (steps["next", "state"][:, -1, 5, 1, 0] == OBJECT_TO_IDX["agent"]).all()


def test_a_goal_in_words_is_refused_in_pixels_too():
    with pytest.raises(imrl.ImrlError, match="mission text"):
        make_env(lambda: RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-Fetch-5x5-N2-v0"), 2), 2)


def test_a_code_that_an_encoder_cannot_hold_is_refused():
    with pytest.raises(imrl.ImrlError, match="state under 8"):
        imrl.make_policy(imrl.Config(), make_env(room(first=(3, 2, Lamp(9))), 2))
