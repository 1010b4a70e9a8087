"""The pictures, on policies whose answers are known."""

import dataclasses

import gymnasium
import numpy as np
import own_tasks
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation
from own_tasks import Coin
from PIL import Image
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import imrl
from imrl.cli import main
from imrl.tasks import diagnosis
from imrl.training.stage import staged
from imrl.training.timeline import record

pytestmark = pytest.mark.usefixtures("short_frontier", "short_play", "small_film")
BRIEF = {"num_envs": 4, "steps": 4, "frames": 16, "final_episodes": 2, "eval_episodes": 2}


def scripted(run, *modules):
    return dataclasses.replace(run, policy=TensorDictSequential(*modules))


def drawn(axes):
    """The values of each stepped line."""
    return [each.get_data().values.tolist() for each in axes.patches if hasattr(each, "get_data")]


def looks(axes):
    """The step and the row of each look."""
    return [tuple(round(at) for at in bar.get_center()) for row in axes.containers for bar in row]


def test_the_pictures_show_where_the_learner_asks_and_what_it_pays(tiny, tmp_path):
    run = imrl.train(**tiny | {"env": "MiniGrid-Empty-5x5-v0"}, fixed_price=0.25, out=tmp_path)

    def walk(state):
        """Along the top row, then down to the goal, asking in the corner."""
        corner = state[:, 3, 1, 0] == 10
        return corner[:, None].float(), torch.where(corner & (state[:, 3, 1, 2] == 0), 1, 2)

    walker = TensorDictModule(walk, ["state"], ["inquiry", "action"])
    pictures = imrl.watch(scripted(run, imrl.FixedPrice(0.25), walker), episodes=2)
    assert pictures.milliseconds == [150, 150, 600, 600, 150, 1200] * 2
    rates, paid = (axes.images[1].get_array().filled(-1) for axes in pictures.map.axes[:2])
    assert rates[1].tolist() == [-1, 0, 0, 1, -1] and paid[1].tolist() == [-1, -1, -1, 0.25, -1]
    with Image.open(pictures.save() / "episodes.gif") as gif:
        assert gif.n_frames == 12

    def gate(view, price):
        """A look is worth 0.1 for each cell that is free ahead."""
        free = (view[:, 3, 4:6, 0] != 2).flip(-1).cumprod(-1).sum(-1, keepdim=True)
        return (price < free / 10).float()

    actor = TensorDictModule(lambda state: walk(state)[1], ["state"], ["action"])
    gated = TensorDictModule(gate, ["observation", "price"], ["inquiry"])
    pictures = imrl.watch(scripted(run, imrl.FixedPrice(0.25), gated, actor), price=0.15)
    rates, paid, worth = (axes.images[1].get_array().filled(-1) for axes in pictures.map.axes[:3])
    assert rates[1].tolist() == [-1, 1, 0, 0.5, -1] and paid[1, 1] == pytest.approx(0.15)
    assert worth[1] == pytest.approx([-1, 0.2, 0.1, 0.1, -1], rel=0.002)
    assert pictures.milliseconds[:5] == [600, 150, 150, 600, 150]


def test_the_map_is_of_the_grid_where_a_wrapper_has_a_state_of_its_own(tmp_path, monkeypatch):
    def make():
        env = gymnasium.make("MiniGrid-Empty-5x5-v0", max_steps=4)
        space = Dict(image=env.observation_space["image"], state=Box(0, 1, (2,)))
        return TransformObservation(env, lambda seen: seen | {"state": np.zeros(2, "f")}, space)

    monkeypatch.setattr("imrl.training.watch.MAPPED_EPISODES", 2)
    run = imrl.train(env=make, setup="standard", **BRIEF, out=tmp_path)
    assert imrl.watch(run, episodes=1).map.axes[0].images[0].get_array().sum() == 16  # walls


def test_walls_that_move_between_levels_are_on_the_map(tmp_path):
    run = imrl.train(env="MiniGrid-FourRooms-v0", setup="standard", **BRIEF, out=tmp_path)
    axes = imrl.watch(run, episodes=1).map.axes[0]
    fixed = {(x, y) for y, x in np.argwhere(axes.images[0].get_array())}
    moving = {tuple(each.get_center()) for each in axes.patches}
    assert fixed | moving == {(x, y) for x in range(19) for y in range(19) if not x % 9 * (y % 9)}


@pytest.fixture
def caller(tmp_path):
    """A look is worth a tenth of the call's number. It calls the coin on the last call alone."""
    return scripted(
        imrl.train(env=Coin, **BRIEF, out=tmp_path),
        imrl.FixedPrice(0.25),
        TensorDictModule(
            lambda calls, price: (price < calls[:, None] / 10).float(),
            ["observation", "price"],
            ["inquiry"],
        ),
        TensorDictModule(
            lambda calls, coin: ((coin[:, 0] > 0) == (calls == 2)).long(),
            ["observation", "state"],
            ["action"],
        ),
    )


def test_any_task_gets_its_rewards_looks_and_worth_over_time(caller):
    pictures = imrl.watch(caller, price=0.05, episodes=5)
    rewards, asked, worth = pictures.timeline.axes
    assert drawn(rewards) == [[0, 0, 1] * 5]
    assert looks(asked) == [(step, 0) for step in range(15) if step % 3]
    assert np.array(drawn(worth)) == pytest.approx(
        np.array([[0, 0.1, 0.2] * 5, [0.05] * 15]), 0.002
    )
    assert all(axes.get_ylabel() for axes in pictures.timeline.axes) and worth.get_xlabel()
    with Image.open(pictures.save() / "episodes.png") as picture:
        assert picture.width > 600
    with pytest.raises(imrl.ImrlError, match="up to 32"):
        imrl.watch(caller, episodes=33)


def test_episodes_that_will_not_be_shown_are_not_kept(tmp_path, monkeypatch):
    run = imrl.train(env=own_tasks.variant(steps=400), **BRIEF, setup="random", out=tmp_path)
    kept, clone = [], TensorDict.clone

    def counted(steps, *arguments, **options):
        kept.append(len(steps) * ("next" in steps))
        return clone(steps, *arguments, **options)

    with staged(run, None, 32, 0) as stage:
        monkeypatch.setattr(TensorDict, "clone", counted)
        (episode,) = record(stage, stage.player({}), 32, 200)
    # The n-th episode is dropped once those before it hold 200 steps.
    assert len(episode) == 400 and 400 <= sum(kept) <= 400 + sum(200 // n for n in range(1, 32))


def test_each_inquiry_of_a_long_episode_is_in_the_picture(tmp_path):
    run = imrl.train(env=own_tasks.variant(steps=1000), **BRIEF, setup="random", out=tmp_path)
    ask = TensorDictModule(
        lambda time: ((time % 100 == 50).float(), time[:, 0].long() % 2),
        ["observation"],
        ["inquiry", "action"],
    )
    pictures = imrl.watch(scripted(run, imrl.FixedPrice(0.0), ask))
    with Image.open(pictures.save(tmp_path) / "episodes.png") as picture:
        pixels = np.asarray(picture.convert("RGB"), dtype=int)
    left, y = pictures.timeline.axes[1].transData.transform((0, 0)).astype(int)
    coloured = np.ptp(pixels[-y, left:], axis=-1) > 40
    assert np.diff(coloured, prepend=0).clip(0).sum() == 10


def test_a_budget_sets_the_price_and_a_run_keeps_its_own(caller, tmp_path):
    assert looks(imrl.watch(caller, budget=0.4, episodes=2).timeline.axes[1]) == [(2, 0), (5, 0)]
    run = imrl.train(env=Coin, **BRIEF, budget=0.4, out=tmp_path / "budget")
    asked, worth = imrl.watch(run, episodes=4).timeline.axes[1:]
    assert len(looks(asked)) <= 4
    assert drawn(worth)[1] == pytest.approx([run.summary["price"]] * 12, rel=0.05)


@pytest.mark.parametrize(
    ("env", "setup", "rows", "worths"),
    [
        (diagnosis, "immarl", ["swab", "scan", "pulse"], 3),
        (own_tasks.relay_team, "immarl", ["learner 0", "learner 1", "learner 2"], 3),
        (Coin, "random", [""], 0),
        (Coin, "standard", [], 0),
    ],
)
def test_each_sensor_and_learner_has_a_row(env, setup, rows, worths, tmp_path):
    run = imrl.train(env=env, setup=setup, **BRIEF, out=tmp_path)
    figure = imrl.watch(run, episodes=2).timeline
    assert [each.get_text() for each in figure.axes[1].get_yticklabels()] == rows
    assert len(figure.axes) == 2 + worths


def test_the_command_takes_a_price_a_budget_and_greedy(tmp_path, capsys):
    imrl.train(env="imrl.tasks:diagnosis", **BRIEF, out=tmp_path)
    command = ["watch", str(tmp_path), "--allow-import", "--greedy", "--price", "scan=3"]
    assert main(command) == 0 and (tmp_path / "episodes.png").exists()
    assert main([*command, "--budget", "0.5"]) != 0
    assert "not both" in capsys.readouterr().err
