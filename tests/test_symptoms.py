"""A run says what it can see is wrong with it, and a sound one says nothing."""

from dataclasses import replace

import pytest
import torch
from old_tasks import vectors

import imrl
from imrl.training.symptoms import Returns, symptom

CHANCE = Returns(mean=0.5, deviation=0.5, episodes=500)


def point(earned, eq):
    return {"return": earned, "eq": eq, "inquiries": eq, "paid": eq, "price": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config, env = imrl.Config(), imrl.make_env(vectors, 1)
    policy = imrl.make_policy(config, env)
    return imrl.Run(config, policy, env, config.frames, tmp_path_factory.mktemp("run"), None)


def said(run, earned, eq, frontier, trained=None, paid=0.0, at_price=None):
    summary = point(earned, eq) | {"paid": paid, "episodes": 1000, "frontier": frontier}
    summary["net_return"] = earned - paid
    net = trained or summary["net_return"]
    rows = [{"frames": run.frames, "train/episodes": 40, "train/net_return": net}]
    return symptom(replace(run, summary=summary), rows, lambda: CHANCE, at_price)


SELLS = [point(1.0, 1.0), point(0.5, 0.0)]


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((0.7, 0.0, [point(0.7, 0.0)] * 2), "never asks"),
        ((0.5, 0.0, SELLS), "never asks at the explorer's price"),
        ((1.0, 1.0, [point(1.0, 1.0)] * 2), "always asks"),
        ((1.0, 1.0, SELLS, None, 3.0), "always asks"),
        ((0.51, 0.3, [point(0.52, 1.0), point(0.5, 0.0)]), "did not learn"),
        ((0.6, 0.3, SELLS, 1.0), "disagree"),
    ],
)
def test_each_symptom_gets_one_line_that_names_the_page(run, figures, words):
    line = said(run, *figures)
    assert words in line and "docs/troubleshooting.md" in line and "\n" not in line
    assert said(replace(run, config=imrl.Config(setup="standard")), *figures) is None


@pytest.mark.parametrize(
    "figures",
    [
        (1.0, 1.0, SELLS, None, 0.2),  # every message is worth its price
        (0.7, 0.0, [point(0.7, 1.0), point(0.7, 0.0)]),  # none is worth anything
        (0.95, 0.5, SELLS, 1.0),
        (1.0, 2.0, [point(1.0, 2.0), point(0.9, 1.0) | {"paid": 0}]),  # one sensor is free
    ],
)
def test_sound_figures_get_no_line(run, figures):
    assert said(run, *figures) is None


def test_not_asking_at_a_price_that_the_user_or_a_budget_set_is_no_symptom(run):
    assert said(replace(run, config=imrl.Config(budget=0.1)), 0.5, 0.0, SELLS) is None
    policy = imrl.make_policy(imrl.Config(fixed_price=0.9), run.env)
    assert said(replace(run, policy=policy), 0.5, 0.0, SELLS) is None


@pytest.mark.parametrize(
    ("price", "gain", "told"), [(0.3, 0.5, True), (0.3, 0, False), (0.6, 0.5, False)]
)
def test_a_price_at_which_it_should_still_ask_is_noticed_unless_by_a_fluke(run, price, gain, told):
    def at_price(at):
        asks = at < 0.2
        return torch.tensor([[0.5 + gain * asks, at * asks, asks, 1]] * 9)

    frontier = [point(1.0, 1.0) | {"price": 0.1, "paid": 0.1}, point(0.5, 0.0) | {"price": 0.2}]
    fixed = replace(run, policy=imrl.make_policy(imrl.Config(fixed_price=price), run.env))
    line = said(fixed, 0.5, 0.0, frontier, at_price=at_price)
    assert ("net 0.2 more by asking as it does at price=0.1" in line) if told else not line


def test_a_gate_of_the_users_own_is_checked_against_its_budget(run):
    config = imrl.Config(budget=0.1, spread=False)
    policy = imrl.make_policy(config.replace(setup="random"), run.env)
    own = replace(run, config=config, policy=policy)
    assert "breaks its budget" in said(own, 1.0, 0.13, None) and not said(own, 1.0, 0.1, None)


@pytest.mark.parametrize(("lr", "lines"), [(1e-12, 1), (0.01, 0)])
def test_a_real_run_says_that_it_did_not_learn_only_if_so(lr, lines, tmp_path, caplog):
    size = {"frames": 16_384, "num_envs": 64, "steps": 16, "final_episodes": 100}
    imrl.train(env="imrl.tasks:Doors", **size, lr=lr, out=tmp_path, progress=False)
    told = [each for each in caplog.messages if "troubleshooting" in each]
    assert ["did not learn" in each for each in told] == [True] * lines
