"""Evaluating at a price, within a budget and along the frontier."""

import json
import math

import numpy as np
import pytest
import torch
from games import Guess
from own_tasks import Plain
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Unbounded
from torchrl.envs import GymWrapper, SerialEnv, TensorDictPrimer, TransformedEnv
from torchrl.modules import ProbabilisticActor

import imrl
from imrl.cli import main
from imrl.training.stage import staged

STAKES = (0.2, 0.4, 0.8, 1.6)


class Worth(nn.Module):
    """The best gate's logit: a message is worth half the stake."""

    def forward(self, observation, price):
        return observation @ price.new_tensor(STAKES)[:, None] / 2 - price


class Follow(nn.Module):
    def forward(self, observation, received):
        return torch.cat([-received[:, :1], received[:, :1] + 0.01], -1)


def best(gate=None):
    """It plays `Guess` at best if it is greedy. Sampled, it follows a message 88% of the time."""
    return TensorDictSequential(
        imrl.FixedPrice(0.15),
        gate or imrl.InquiryGate(Worth()),
        TensorDictModule(lambda state: state[:, -1:], ["state"], ["message"]),
        imrl.MosaicActor(Follow(), Guess().action_spec),
    )


def play(function=imrl.evaluate, policy=None, **options):
    return function(policy or best(), Guess(STAKES, 4000), episodes=4000, **options)


@pytest.mark.parametrize(("price", "eq"), [(None, 0.75), (0, 1), (0.3, 0.5), (9, 0)])
def test_a_price_is_charged_and_answered(price, eq):
    means, charged = play(price=price, greedy=True), 0.15 if price is None else price
    net = sum(max(stake / 2, stake - charged) for stake in STAKES) / 4
    assert (means["eq"], means["net_return"]) == pytest.approx((eq, net), abs=0.025)
    assert means["paid"] == pytest.approx(charged * means["eq"]) and means.get("price") == price


def test_a_price_that_the_environment_writes_is_replaced_for_the_gate_and_for_the_market():
    def at_five(*first):
        listed = TensorDictPrimer(price=Unbounded(1), default_value=1e-3, expand_specs=True)
        policy = TensorDictSequential(*first, *[*best()][2:])
        return imrl.evaluate(policy, TransformedEnv(Guess(STAKES), listed), price=5, episodes=256)

    always = TensorDictModule(lambda seen: seen.sum(-1, True), ["observation"], ["inquiry"])
    assert at_five(always)["paid"] == 5
    assert at_five(imrl.PriceSpread(), imrl.InquiryGate(Worth()))["eq"] == 0


def test_actions_are_sampled_unless_greedy():
    ratio = play(price=0)["return"] / play(price=0, greedy=True)["return"]
    assert ratio == pytest.approx(1 / (1 + math.exp(-2)), abs=0.03)


@pytest.mark.parametrize(("budget", "price"), [(0.9, 0.1), (0.6, 0.2), (0.01, 0.8)])
def test_a_budget_finds_the_lowest_price_that_keeps_it(budget, price, caplog):
    means = play(budget=budget)
    assert ("EQ jumps from 0.2" in caplog.text) == ("unspent" in caplog.text) == (budget == 0.01)
    assert means["eq"] <= budget and price * 0.999 <= means["price"] < price * 1.03
    if means["eq"] < 0.8 * budget:  # a price only 2% lower could spend the rest
        assert means["price"] < price * 1.002


def test_the_frontier_runs_from_asking_most_to_never_and_is_the_audits_demand():
    rows = play(imrl.frontier, greedy=True)
    assert (rows[0]["eq"], rows[-1]["eq"]) == (1, 0)
    assert [row["price"] for row in rows] == sorted({row["price"] for row in rows})
    for row in rows:
        assert list(row) == ["price", "return", "net_return", "paid", "inquiries", "eq"]
        share = sum(stake / 2 > row["price"] for stake in STAKES) / 4
        assert row["eq"] == pytest.approx(share, abs=0.025)
    assert play(imrl.audit, greedy=True)["demand"] == rows


def test_a_frontier_takes_any_prices():
    rows = play(imrl.frontier, prices=np.array([0.3, 0, 9]), greedy=True)
    assert [row["price"] for row in rows] == [0.3, 0, 9]
    assert [row["eq"] for row in rows] == pytest.approx([0.5, 1, 0], abs=0.025)
    for prices in (np.array(5), "5", [-1], {"explorer": 5}):
        with pytest.raises(imrl.ImrlError, match="price"):
            play(imrl.frontier, prices=prices)


def test_each_worker_of_a_torchrl_batch_plays_its_own_episodes():
    env = SerialEnv(16, lambda: GymWrapper(Plain(), categorical_action_encoding=True))
    blind = TensorDictModule(lambda seen: seen[:, 0].long() * 0, ["observation"], ["action"])
    with staged(blind, env, 16, 0) as stage:
        assert len(stage.totals()[:, 0].unique()) > 2


def test_a_stock_gate_is_thresholded():
    logits = TensorDictModule(Worth(), ["observation", "price"], ["logits"])
    bernoulli = {"distribution_class": torch.distributions.Bernoulli, "return_log_prob": True}
    gate = ProbabilisticActor(logits, ["logits"], ["inquiry"], **bernoulli)
    for options in ({}, {"price": 0.3}, {"greedy": True}):
        assert play(policy=best(gate), **options) == play(**options)


@pytest.mark.parametrize("function", [imrl.evaluate, imrl.audit])
def test_a_policy_on_another_device_gets_its_inputs_there(function):
    class Elsewhere(nn.Linear):
        def forward(self, observation, price):
            raise NotImplementedError(f"{observation.device} {price.device}")

    policy = best(imrl.InquiryGate(Elsewhere(1, 1))).to("meta")
    with pytest.raises(NotImplementedError, match="meta meta"):
        play(function, policy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"price": -1}, "price cannot be -1"),
        ({"price": math.nan}, "price cannot be nan"),
        ({"price": math.inf}, "price cannot be inf"),
        ({"price": "1"}, "price cannot be '1'"),
        ({"price": {"explorr": 1}}, "Did you mean 'explorer'"),
        ({"price": 1, "budget": 0.5}, "not both"),
        ({"budget": 1.5}, "budget cannot be 1.5"),
        ({"budget": 0.1, "policy": best(imrl.RandomGate(0.5))}, "does not answer to price"),
    ],
)
def test_impossible_terms_are_refused(options, cause):
    with pytest.raises(imrl.ImrlError, match=cause):
        play(**options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"num_envs": 8, "steps": 8, "frames": 64, "final_episodes": 8, "fixed_price": 1e-3}
    task = "MiniGrid-Dynamic-Obstacles-5x5-v0"
    return imrl.train(env=task, **settings, out=tmp_path_factory.mktemp("run")).folder


@pytest.fixture
def printed(folder, capsys):
    def run(flags=""):
        assert main(["eval", str(folder), "--episodes", "8", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_flags_give_what_python_does(folder, printed, brisk, monkeypatch):
    for flags, options in [
        ("", {}),
        ("--price 0.5", {"price": 0.5}),
        ("--price explorer=0.5", {"price": 0.5}),
        ("--budget 0.3 --greedy", {"budget": 0.3, "greedy": True}),
    ]:
        means = printed(flags)
        assert means == imrl.evaluate(folder, episodes=8, **options)
        assert ("price" in means) == bool(flags)
    monkeypatch.setattr("imrl.training.evaluation.POINTS", 3)
    rows = printed("--frontier")["frontier"]
    assert rows == imrl.frontier(folder, episodes=8) and rows[0]["eq"] > rows[-1]["eq"] == 0


def test_a_plain_evaluation_keeps_the_fixed_price(printed):
    means = printed()
    assert means["paid"] == pytest.approx(1e-3 * means["inquiries"]) and means["paid"] > 0


@pytest.mark.parametrize(("price", "eq", "lines"), [(0, 1, 1), (1e-3, 1, 0), (1e6, 0, 1)])
def test_a_price_outside_the_trained_range_gets_an_answer_and_a_line(
    price, eq, lines, printed, caplog
):
    assert printed(f"--price {price}")["eq"] == eq
    assert caplog.text.count("outside the trained range") == lines


@pytest.mark.parametrize("flags", ["--price -1", "--price nan", "--price 1 --budget 0.5"])
def test_the_command_refuses_impossible_terms(flags, folder, capsys):
    assert main(["eval", str(folder), *flags.split()]) == 1
    assert "price" in capsys.readouterr().err


@pytest.mark.parametrize(("trained", "played"), [(1, 1), (64, 2)])
def test_a_run_plays_with_its_own_threads_but_no_more_than_the_callers(trained, played, request):
    config, env, seen = imrl.Config(threads=trained), imrl.make_env(imrl.tasks.Doors, 2), set()
    policy = imrl.make_policy(config, env)
    policy.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    imrl.evaluate(imrl.Run(config, policy, env, 0, None, None), env, episodes=2)
    assert seen == {played} and torch.get_num_threads() == 2
