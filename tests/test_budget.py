"""The channel fee, and runs with a budget."""

import copy
import dataclasses
from itertools import product

import pytest
import torch
from games import Guess
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import imrl
from imrl import Config, ImrlError
from imrl.studies.plan import plan

SHORT = {"num_envs": 256, "steps": 2, "minibatch": 512, "lr": 8e-3, "frames": 81_920}
SHORT |= {"final_episodes": 2000, "progress": False}


def sale():
    step = {"observation": [[0.0]] * 2, "inquiry": [[1.0], [0.0]], ("next", "reward"): [[1.0]] * 2}
    return TensorDict(step, [2])


def test_the_learner_pays_the_fee_and_the_explorer_does_not_earn_it():
    policy = TensorDictSequential(imrl.FixedPrice(0.25), imrl.ChannelFee(0.5))
    after = imrl.InformationMarket()(policy(sale()))["next"]
    assert after["learner", "reward"].tolist() == [[0.25], [1]]
    assert after["explorer", "reward"].tolist() == [[1.25], [1]]


def tables(num_envs):
    return Guess([0.1 * stake for stake in range(1, 21)], num_envs)


def test_a_sweep_over_budgets_runs_the_two_ends_of_the_curve_once():
    planned = [(each.setup, each.budget) for each in plan({"budget": [0.1, 0.2], "out": "x"})]
    assert planned == [
        ("standard", None),
        ("complete", None),
        *product(["random", "immarl"], [0.1, 0.2]),
    ]


def test_random_spends_its_budget_on_a_coin(tiny, tmp_path):
    run = imrl.train(**tiny | {"final_episodes": 400}, setup="random", budget=0.2, out=tmp_path)
    assert run.summary["eq"] == pytest.approx(0.2, abs=0.04) and run.summary["paid"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 0},
        {"budget": 1.01},
        {"budget": "half"},
        {"budget": 0.5, "setup": "complete"},
        {"channel_cost": -1},
    ],
)
def test_an_impossible_budget_or_fee_is_refused(settings):
    with pytest.raises(ImrlError, match=next(iter(settings))):
        Config(**settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return imrl.train(env=tables, **SHORT, budget=0.25, out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("budget", [0.25, 0.5])
def test_a_budget_is_held_and_spent_where_information_is_worth_most(budget, run):
    means = run.summary if budget == 0.25 else imrl.evaluate(run, budget=budget, episodes=2000)
    assert 0.7 * budget <= means["eq"] <= budget
    # Knowing adds half the stake. A coin would add 0.525 EQ, and the best gate this:
    best = means["eq"] * (2.05 - means["eq"]) / 2
    assert means["return"] - 0.525 == pytest.approx(best, abs=0.05)


def test_a_plain_evaluation_keeps_the_runs_budget(run):
    means = imrl.evaluate(imrl.load(run.folder, env=tables), episodes=300)
    assert means == imrl.evaluate(run, budget=0.25, episodes=300) and 0.15 < means["eq"] <= 0.25


def test_a_greedy_agent_finds_the_price_that_keeps_the_budget_in_greedy_play(run):
    misleading = dataclasses.replace(run, summary=run.summary | {"price": 1e-9})
    assert misleading.agent().price == 1e-9
    assert imrl.evaluate(run, price=misleading.agent(greedy=True).price, greedy=True)["eq"] <= 0.25


def test_a_runs_budget_is_held_on_a_given_environment(run):
    env = imrl.make_env(tables, 40)
    spent = [imrl.evaluate(run, env, episodes=40, seed=seed)["eq"] for seed in range(8)]
    assert min(spent) >= 0.1 and max(spent) <= 0.25


def test_the_papers_preset_keeps_a_budget(tmp_path):
    small = SHORT | {"frames": 1024, "final_episodes": 100, "fixed_price": 0.01, "budget": 0.25}
    run = imrl.train(env=tables, preset="paper", **small, out=tmp_path)
    assert run.summary["eq"] <= 0.25 and run.config.spread and not Config(preset="paper").spread


def test_a_run_that_cannot_keep_its_budget_says_so_and_still_plays(run, caplog):
    always = TensorDictModule(torch.ones_like, ["price"], ["inquiry"])
    deaf = dataclasses.replace(
        run, policy=imrl.make_policy(run.config, run.env, gate=always), summary=None
    )
    assert imrl.evaluate(deaf, episodes=8)["eq"] == 1 and "no price keeps" in caplog.text
    assert deaf.agent().price > 0
    with pytest.raises(ImrlError, match="no price keeps"):
        imrl.evaluate(deaf, budget=0.25, episodes=8)


def test_a_budget_that_does_not_bind_costs_nothing(run):
    config, policy = run.config.replace(fixed_price=0.8, budget=0.6), copy.deepcopy(run.policy)
    seller = next(at for at, each in enumerate(policy.module) if "price" in each.out_keys)
    policy.module[seller] = imrl.FixedPrice(0.8)
    means = imrl.evaluate(dataclasses.replace(run, config=config, policy=policy), episodes=300)
    assert means["price"] == pytest.approx(0.8) and 0 < means["eq"] < 0.5


def test_a_budget_of_one_binds_only_with_several_explorers(tmp_path):
    settings = SHORT | {"frames": 1024, "final_episodes": 100, "fixed_price": 0, "budget": 1}
    both = imrl.Task(tables, explorers={"first": "state", "second": "state"})
    two = imrl.train(env=both, **settings, out=tmp_path / "two")
    assert two.summary["eq"] <= 1 < imrl.evaluate(two, price=0, episodes=100)["eq"]
    one = imrl.train(env=tables, **settings, out=tmp_path / "one").summary
    assert (one["eq"], one["price"]) == (1, pytest.approx(0, abs=1e-9))


def test_a_runs_budget_lowers_no_listed_price_and_a_callback_does_not_skip_it(tmp_path):
    small = {"frames": 2048, "num_envs": 16, "steps": 8, "eval_every": 512, "progress": False}
    small |= {"eval_episodes": 50, "final_episodes": 50, "callback": lambda row: "eval/eq" in row}
    loose = imrl.train(env=imrl.tasks.diagnosis, **small, budget=1, out=tmp_path / "loose")
    assert all(
        loose.summary["price"][name] >= 0.999 * each for name, each in loose.env.prices.items()
    )
    assert loose.summary["scan/price"] == loose.summary["price"]["scan"]
    assert loose.agent(price={"scan": 1}).price == loose.env.prices | {"scan": 1}
    tight = imrl.train(
        env=imrl.tasks.Doors, **small, fixed_price=1e-6, budget=0.1, out=tmp_path / "tight"
    )
    assert tight.frames == 512 and tight.summary["eq"] <= 0.1 and tight.summary["price"] > 1e-6


def test_a_budget_that_a_free_sensor_breaks_names_it(brisk):
    sensors = {"swab": imrl.Sensor("swab", 0), "scan": imrl.Sensor("scan", 40)}
    env = imrl.make_env(imrl.Task(imrl.tasks.Diagnosis, sensors=sensors), 8)
    with pytest.raises(ImrlError, match=r"\['swab'\] would stay free"):
        imrl.evaluate(imrl.make_policy(Config(), env), env, budget=0.5, episodes=8)


def test_a_sensors_reading_is_kept_with_its_age():
    env = imrl.make_env(imrl.tasks.diagnosis, 2)
    kept = {("next", f"{name}_message_kept") for name in env.prices}
    assert kept < set(imrl.make_policy(imrl.Config(), env).out_keys)
