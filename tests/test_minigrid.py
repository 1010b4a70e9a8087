"""The compiled engine, held to MiniGrid itself."""

import itertools
import logging
from collections import deque
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from minigrid.core.world_object import Box, Key
from minigrid.envs import EmptyEnv
from minigrid.wrappers import FullyObsWrapper
from torchrl.envs import EnvBase, check_env_specs

from imrl import ImrlError, make_env
from imrl.envs import TaskEnv
from imrl.envs.grid import kernels, layouts
from imrl.envs.grid.tasks import encode_state, is_compiled
from imrl.envs.identity import identify

TASKS = [
    name
    for name, spec in gymnasium.registry.items()
    if name.startswith("MiniGrid") and "WFC" not in name and is_compiled(gymnasium.make(spec))
]
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE = range(6)
AHEAD = [(1, 0), (0, 1), (-1, 0), (0, -1)]


class Twins:
    """One of our environments and MiniGrid's, on the same level, compared at every step."""

    def __init__(self, name, level):
        self.ours = make_env(name, 1, seed=level, levels=[level])
        self.theirs = gymnasium.make(gymnasium.registry[name]).unwrapped
        self.now = self.ours.reset()
        self.compare(self.theirs.reset(seed=level)[0])
        self.reward, self.done = 0, False

    def compare(self, observation):
        assert np.array_equal(self.now["observation"][0], observation["image"])
        assert np.array_equal(self.now["state"][0], encode_state(self.theirs))

    def step(self, action):
        # MiniGrid's obstacles get the draws that ours are about to use.
        peek = np.random.default_rng()
        peek.bit_generator.state = self.ours.engine.rng.bit_generator.state
        counts = itertools.count(int(peek.integers(2**62)) + 1)
        draws = (by for count in counts for by in kernels.draw_move(count))
        self.theirs._rand_int = lambda low, high: low + 1 + next(draws)

        self.now = self.ours.step(self.now.set("action", torch.tensor([action])))["next"]
        observation, self.reward, terminated, truncated, _ = self.theirs.step(action)
        self.compare(observation)
        assert self.now["reward"].item() == np.float32(self.reward)
        assert (self.now["terminated"].item(), self.now["truncated"].item()) == (
            terminated,
            truncated,
        )
        self.done = terminated or truncated
        assert self.now["done"].item() == self.done


def expert(task):
    """The next action on a shortest path to the goal, or to a key if a door is locked."""

    def route(wanted):
        start = (*map(int, task.agent_pos), task.agent_dir)
        queue, seen = deque([(start, None)]), {start}
        while queue:
            (x, y, heading), first = queue.popleft()
            front = x + AHEAD[heading][0], y + AHEAD[heading][1]
            cell = task.grid.get(*front)
            moves = [(LEFT, (x, y, (heading + 3) % 4)), (RIGHT, (x, y, (heading + 1) % 4))]
            if wanted(cell, front):
                return first if first is not None else PICKUP if isinstance(cell, Key) else FORWARD
            if cell is None and front != getattr(task, "failure_pos", None):
                moves.append((FORWARD, (*front, heading)))
            elif cell and cell.type == "door" and (task.carrying or not cell.is_locked):
                moves.append((FORWARD if cell.is_open else TOGGLE, (*front, heading)))
            for action, pose in moves:
                if pose not in seen:
                    seen.add(pose)
                    queue.append((pose, action if first is None else first))

    end = getattr(task, "success_pos", None)
    action = route(lambda cell, at: at == end or (cell and cell.type == "goal"))
    action = route(lambda cell, at: isinstance(cell, Key)) if action is None else action
    return LEFT if action is None else action


def test_every_task_with_the_base_rules_is_compiled():
    families = (
        "Empty DoorKey Crossing LavaGap DistShift FourRooms MultiRoom LockedRoom Memory Dynamic-"
    )
    for name in gymnasium.registry:
        if name.startswith("MiniGrid") and any(family in name for family in families.split()):
            assert name in TASKS


@pytest.mark.parametrize("name", TASKS)
def test_random_actions_match_minigrid(name):
    rng, twins = np.random.default_rng(0), Twins(name, 3)
    chances = np.array([2, 2, 4, 2, 1, 2, 0.2])[: twins.ours.actions]
    for _ in range(200):
        twins.step(int(rng.choice(len(chances), p=chances / chances.sum())))
        if twins.done:
            break


@pytest.mark.parametrize("name", [name for name in TASKS if "Playground" not in name])
def test_goal_reaching_actions_match_minigrid(name):
    rewards = []
    for level in range(3):
        twins = Twins(name, level)
        while not twins.done:
            twins.step(expert(twins.theirs))
        rewards.append(twins.reward)
    assert max(rewards) > 0


def test_objects_are_carried_dropped_and_opened_as_in_minigrid():
    rng, carried = np.random.default_rng(1), set()
    for level in range(25):
        twins = Twins("MiniGrid-Playground-v0", level)
        while not twins.done:
            facing = twins.theirs.grid.get(*twins.theirs.front_pos)
            twins.step(int(rng.choice([0, 3, 3, 5, 2] if facing else [0, 1, 2, 2, 2, 2, 4])))
            carried.add(getattr(twins.theirs.carrying, "type", None))
    assert carried == {None, "key", "ball", "box"}


def test_a_win_on_the_last_step_is_both_terminated_and_truncated():
    twins = Twins("MiniGrid-Empty-5x5-v0", 0)
    for action in [DROP] * 95 + [FORWARD, FORWARD, RIGHT, FORWARD, FORWARD]:
        twins.step(action)
    assert twins.now["terminated"] and twins.now["truncated"]
    assert twins.reward == pytest.approx(0.1)


def test_obstacle_moves_are_uniform():
    moves = np.array([kernels.draw_move(count) for count in range(9000)]) + 1
    pairs = np.bincount(moves[:-1] @ [27, 9] + moves[1:] @ [3, 1], minlength=81)
    assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 125  # chi-square(80) at 0.999


def test_the_state_is_minigrids_full_image_and_what_that_hides():
    task = FullyObsWrapper(gymnasium.make("MiniGrid-DoorKey-8x8-v0"))
    image = task.reset(seed=3)[0]["image"]
    state = make_env("MiniGrid-DoorKey-8x8-v0", 1, levels=[3]).reset()["state"][0]
    assert np.array_equal(state[:-1], image)
    task.unwrapped.carrying = Box("red", contains=Key("blue"))
    assert encode_state(task.unwrapped)[-1, 0].tolist() == [7, 0, 3]


@pytest.mark.parametrize("compiled", [True, False])
def test_the_fast_step_and_reset_equals_torchrls(compiled):
    fast, stock = (make_env("MiniGrid-LavaGapS5-v0", 6, 0, compiled=compiled) for _ in range(2))
    ours, theirs, ends = fast.reset(), stock.reset(), 0
    for actions in torch.randint(3, (60, 6)):
        taken, ours = fast.step_and_maybe_reset(ours.set("action", actions))
        expected, theirs = EnvBase.step_and_maybe_reset(stock, theirs.set("action", actions))
        assert (taken == expected).all() and (ours == theirs.exclude("action")).all()
        ends += taken["next", "done"].sum()
    assert ends > 10


def test_both_engines_give_the_same_rollout():
    rollouts = []
    for compiled in (True, False):
        env = make_env("MiniGrid-DoorKey-5x5-v0", 3, levels=[4], compiled=compiled)
        torch.manual_seed(0)
        rollouts.append(env.rollout(300, break_when_any_done=False))
    assert (rollouts[0] == rollouts[1]).all()


@pytest.mark.parametrize("name", ["MiniGrid-MemoryS7-v0", "MiniGrid-ObstructedMaze-1Dlh-v0"])
def test_specs_describe_the_steps(name):
    env = make_env(name, 3, 0)
    check_env_specs(env)
    assert env.observation_spec.is_in(env.reset().select("observation", "state"))


def test_the_order_of_levels_makes_no_other_task():
    envs = (make_env("MiniGrid-DoorKey-5x5-v0", 1, levels=each) for each in ([3, 7], [7, 3]))
    assert len({identify(env)["digest"] for env in envs}) == 1


def test_levels_restrict_the_layouts():
    task = gymnasium.make("MiniGrid-FourRooms-v0").unwrapped
    expected = set()
    for level in (3, 7):
        task.reset(seed=level)
        expected.add(encode_state(task).tobytes())
    states = make_env("MiniGrid-FourRooms-v0", 32, 0, levels=[3, 7]).reset()["state"]
    assert {state.numpy().tobytes() for state in states} == expected


@pytest.mark.parametrize("options", [{}, {"compiled": False}, {"compiled": False, "processes": 2}])
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_level_fixes_the_layout_and_not_what_happens_on_it(options):
    with closing(make_env("MiniGrid-Dynamic-Obstacles-8x8-v0", 8, 0, [3], **options)) as env:
        states = env.rollout(10, lambda state, observation: torch.zeros(8, dtype=torch.long))[
            "state"
        ]
    assert [len(states[:, at].unique(dim=0)) for at in (0, -1)] == [1, 8]


def test_new_layouts_keep_coming_and_a_full_reset_reuses_none(monkeypatch):
    monkeypatch.setattr(layouts, "FIRST_LAYOUTS", 0)
    env = make_env("MiniGrid-FourRooms-v0", 64, 0)
    steps = env.rollout(101, break_when_any_done=False)
    first, later, anew = (
        {state.numpy().tobytes() for state in states}
        for states in (steps["state"][:, 0], steps["state"][:, -1], env.reset()["state"])
    )
    assert later - first and later & first
    assert len(anew) == 64 and not anew & (first | later)


def test_only_the_first_layouts_are_kept_for_a_seed_that_comes_again(monkeypatch):
    monkeypatch.setattr(layouts, "FIRST_LAYOUTS", 8)
    generate, levels = layouts._generate, []
    monkeypatch.setattr(layouts, "_generate", lambda *a: levels.append(a[1]) or generate(*a))
    env = make_env("MiniGrid-DoorKey-8x8-v0", 12)
    for _ in range(2):
        levels.clear()
        env.set_seed(3)
        env.reset()
    assert len(levels) == 4


def test_a_seed_repeats_an_env_that_has_been_used():
    env, rollouts = make_env("MiniGrid-Dynamic-Obstacles-6x6-v0", 4), []
    for _ in range(2):
        env.set_seed(5)
        torch.manual_seed(0)
        rollouts.append(env.rollout(50, break_when_any_done=False))
    assert (rollouts[0] == rollouts[1]).all()


def test_other_rules_run_on_minigrid_and_say_so_once(caplog):
    class Harder(EmptyEnv):
        pass

    gymnasium.register("Harder-v0", entry_point=Harder)
    with caplog.at_level(logging.WARNING, "imrl"):
        assert not any(make_env("Harder-v0", 1).compiled for _ in range(2))
    assert caplog.messages == ["Harder-v0 runs on MiniGrid itself: the slow path."]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["MiniGrid-Doorkey-8x8"], "Did you mean 'MiniGrid-DoorKey-8x8-v0'"),
        (["CartPole-v1"], "say what the explorer sees"),
        (["MiniGrid-Fetch-5x5-N2-v0"], "mission text"),
        (["MiniGrid-GoToDoor-5x5-v0"], "mission text"),
        (["BabyAI-GoToLocal-v0"], "mission text"),
        (["MiniGrid-Empty-5x5-v0", 0], "num_envs"),
        (["MiniGrid-Empty-5x5-v0", 1, -1], "seed"),
        (["MiniGrid-Empty-5x5-v0", 1, 0, []], "levels"),
        (["MiniGrid-Empty-5x5-v0", 1, 0, 5], "levels"),
        (["MiniGrid-Empty-5x5-v0", 1, 0, itertools.count()], "levels"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    with pytest.raises(ImrlError, match=cause):
        make_env(*arguments)


@pytest.mark.parametrize("action", [[7, 0], [-1, 0], [0.0, 1.0], [[0], [1]]])
def test_bad_actions_are_refused(action):
    env = make_env("MiniGrid-Empty-5x5-v0", 2)
    with pytest.raises(ImrlError, match="'action'"):
        env.step(env.reset().set("action", torch.tensor(action)))


@pytest.mark.parametrize("written", ["last_price", ("next", "last_price")])
def test_what_a_policy_carries_is_kept_and_cleared_as_by_torchrl(written):
    seen = []
    for step_and_reset in (TaskEnv.step_and_maybe_reset, EnvBase.step_and_maybe_reset):
        env = make_env("MiniGrid-LavaGapS5-v0", 6, 0)
        now, counts = env.reset().set("last_price", torch.zeros(6, 1)), []
        torch.manual_seed(0)
        for actions in torch.randint(3, (40, 6)):
            now.set(written, now["last_price"] + 1).set("action", actions)
            taken, now = step_and_reset(env, now)
            counts.append(torch.cat([taken[written], now["last_price"]]))
        seen.append(torch.stack(counts))
    assert torch.equal(*seen) and seen[0].any() and not seen[0].all()
