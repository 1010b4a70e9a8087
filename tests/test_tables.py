"""Tasks made from a dataset: one that is read in order, and a held-out one."""

from contextlib import nullcontext

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from own_tasks import Plain, variant

import imrl
from imrl import ImrlError, Sensor, Task
from imrl.envs.make import trial
from imrl.envs.replays import replays

pytestmark = pytest.mark.usefixtures("brisk")


def table(cells, noise=0, rewinds=False):
    """Each reset shows the next of `cells`."""

    def reset(self, seed=None):
        self.row = 0 if rewinds and seed is not None else getattr(self, "row", -1) + 1
        return Plain.reset(self, seed=seed)

    return variant(
        reset=reset,
        draw=lambda self: cells[self.row % len(cells)],
        pay=lambda self, action: action + noise * self.np_random.random(),
    )


def walking(cells):
    """Each step moves on to the next of `cells`, and a reset stays where it is."""

    def pay(self, action):
        self.row += 1
        return 0.0

    return variant(row=0, pay=pay, draw=lambda self: cells[self.row % len(cells)])


def remember(self, action):
    self.last = int(action)
    return 0.0


SHUFFLED = np.random.default_rng(0).random(500)
LONG = np.linspace(0, 1, 500)


@pytest.mark.parametrize(
    ("source", "refused"),
    [
        (table(LONG), True),
        (table(LONG, rewinds=True), True),
        (table(np.random.default_rng(0).integers(2, size=500)), True),
        (Task(table(LONG), state=lambda x: x["state"] + torch.randn_like(x["state"])), True),
        (table(SHUFFLED, noise=1), True),
        (walking(SHUFFLED), True),
        (table(LONG[:3]), False),
        (table(LONG[:8]), False),
        (variant(last=0, pay=remember, draw=lambda self: self.last), False),
        (table(LONG, noise=1), False),
    ],
)
def test_a_long_table_that_each_copy_reads_from_the_top_is_refused(source, refused, tiny, tmp_path):
    with pytest.raises(ImrlError, match="np_random") if refused else nullcontext():
        imrl.train(**tiny | {"env": source}, out=tmp_path / "run")
    assert (tmp_path / "run").exists() != refused


@pytest.mark.parametrize(
    "clock",
    [
        lambda k: [k % 7, k],
        lambda k: [np.sin(2 * np.pi * k / 7), np.cos(2 * np.pi * k / 7)],
        lambda k: [k // 5 == 1, k // 5 == 2],
        lambda k: [k % 9, k % 24],
        lambda k: [k % 7, k % 3],
    ],
)
def test_a_clock_or_a_curriculum_is_no_table(clock):
    counting = table(range(99))

    def show(self):
        return {"observation": np.float32(clock(self.row)), "state": self.np_random.random(1)}

    spaces = Dict(observation=Box(-1, 99, (2,)), state=Box(0, 1))
    source = type("Clocked", (counting,), {"observation_space": spaces, "show": show})
    with trial(Task(source), 4) as views:
        assert not replays(views)


def test_a_batch_that_shares_one_scenario_drawn_from_its_seed_is_no_table():
    class Shared(gymnasium.vector.SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=[seed] * self.num_envs, options=options)

    smooth = variant(draw=lambda self: self.np_random.random())
    with trial(Task(Shared([smooth] * 4)), 4) as views:
        assert not replays(views)


def clinic(sites=3, first=1, actions=2, sensor="test", price=0.1):
    source = variant(
        observation_space=Dict(site=Discrete(sites, start=first), result=Box(0, 1)),
        action_space=Discrete(actions),
        show=lambda self: {"site": 2, "result": np.float32([self.bit])},
    )
    return Task(source, observation="site", sensors={sensor: Sensor("result", price)})


@pytest.fixture
def run(tiny, tmp_path):
    return imrl.train(**tiny | {"env": clinic(), "frames": 128}, out=tmp_path)


def test_a_held_out_table_that_is_read_in_order_is_refused(tiny, tmp_path):
    run = imrl.train(**tiny | {"env": Plain, "frames": 128}, out=tmp_path)
    for subject in (run, run.folder, run.policy):
        with pytest.raises(ImrlError, match="np_random"):
            imrl.evaluate(subject, table(LONG), episodes=4)


def test_a_held_out_task_with_other_spaces_is_refused_by_what_differs(run):
    for changes, cause in [
        ({"first": 2}, "'observation' is a choice among 3 from 2, and was .* 1"),
        ({"sites": 2}, "'observation' is a choice among 2"),
        ({"actions": 3}, "'action' is a choice among .3"),
        ({"sensor": "scan"}, "'test_message' is missing"),
    ]:
        for subject in (run, run.folder):
            with pytest.raises(ImrlError, match=cause):
                imrl.evaluate(subject, clinic(**changes), episodes=4)


def test_a_held_out_task_with_other_action_bounds_is_refused(tiny, tmp_path):
    own, other = (variant(action_space=Box(low, low + 1)) for low in (0, 20))
    run = imrl.train(**tiny | {"env": own, "frames": 128}, out=tmp_path)
    with pytest.raises(ImrlError, match=r"from .20.0. to .21.0., and was .* from .0.0."):
        imrl.evaluate(run, other)


def test_a_run_opened_on_another_grid_names_the_new_objects_and_knows_its_own(
    tiny, tmp_path, caplog
):
    imrl.train(**tiny | {"frames": 128}, setup="standard", out=tmp_path)
    run = imrl.load(tmp_path, env="MiniGrid-LavaGapS5-v0")  # which has more actions
    assert "red lava" in caplog.text
    assert imrl.evaluate(run, tiny["env"], episodes=4) == imrl.evaluate(tmp_path, episodes=4)


def test_a_run_keeps_its_prices_on_a_task_that_lists_others_and_says_so(run, caplog):
    own = imrl.evaluate(run, episodes=9)
    for subject in (run, run.folder):
        caplog.clear()
        assert imrl.evaluate(subject, clinic(price=30), episodes=9) == own
        assert caplog.text.count("keeps {'test': 0.1}") == 1
    assert imrl.load(run.folder, env=clinic(price=30)).agent().price == 0.1


def test_an_agent_takes_a_row_of_a_table(tiny, tmp_path):
    row = pd.DataFrame({"observation": [2.0], "state": [True]}).iloc[0]
    views = {
        "named": (["observation", "state"], row),
        "plain": (lambda x: torch.cat([x["observation"], x["state"]], 1), row.to_numpy()),
    }
    for name, (view, given) in views.items():
        task = Task(Plain, observation=view)
        agent = imrl.train(**tiny | {"env": task, "frames": 128}, out=tmp_path / name).agent()
        floats = {"observation": 2.0, "state": 1.0} if name == "named" else [2.0, 1.0]
        assert agent.worth(given) == agent.worth(floats)
