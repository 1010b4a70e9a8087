"""The channel fee, the budget, and payments on replayed samples."""

import math
from itertools import product

import pytest
import torch
from games import MLP, Guess
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

import imrl
from imrl import Config, ImrlError
from imrl.objectives.ppo import GATE_DRIFT
from imrl.studies.plan import plan

SHORT = {"num_envs": 256, "steps": 2, "minibatch": 256, "lr": 5e-3, "frames": 81_920}
SHORT |= {"final_episodes": 2000, "progress": False}


def sale():
    step = {"observation": [[0.0]] * 2, "inquiry": [[1.0], [0.0]], ("next", "reward"): [[1.0]] * 2}
    return TensorDict(step, [2])


def test_the_learner_pays_the_fee_and_the_explorer_does_not_earn_it():
    policy = TensorDictSequential(imrl.FixedPrice(0.25, warmup=0, ramp=0), imrl.ChannelFee(0.5))
    after = imrl.InformationMarket()(policy(sale()))["next"]
    assert after["learner", "reward"].tolist() == [[0.25], [1]]
    assert after["explorer", "reward"].tolist() == [[1.25], [1]]


def test_a_replayed_sample_pays_the_present_charge_and_fee_on_its_own_price():
    policy = TensorDictSequential(imrl.FixedPrice(0.25, warmup=10, ramp=10), imrl.ChannelFee(0.125))
    market, old = imrl.InformationMarket(), policy(sale())
    imrl.advance_schedules(policy, 15)
    policy[0].price, policy[1].cost = 9, 0.75
    assert market(old)["next", "learner", "reward"][0] == 1
    assert market(imrl.recharge(policy, old))["next", "learner", "reward"][0] == 0.5


class Constant(MLP):
    def forward(self, observation, price):
        return torch.full_like(price, 0.01)


def test_the_fee_is_steered_on_the_thresholded_gate():
    fee = imrl.ChannelFee(budget=0.75)
    policy = TensorDictSequential(
        imrl.FixedPrice(0, warmup=5, ramp=0), fee, imrl.InquiryGate(Constant(1, 1))
    )
    batch = policy(TensorDict(observation=torch.zeros(500, 1), batch_size=[500]))
    imrl.advance_schedules(policy, 0, batch)
    assert batch["inquiry"].mean() < 0.6 and fee.fee == 0
    imrl.advance_schedules(policy, 5, batch)
    assert fee.fee > 0  # sampled, it asks half the time; thresholded, always
    with pytest.raises(ImrlError, match="batch"):
        imrl.advance_schedules(policy, 5)


def tables(num_envs):
    return Guess([0.1 * stake for stake in range(1, 21)], num_envs)


@pytest.mark.parametrize("budget", [0.25, 0.5])
def test_a_budget_is_held_and_spent_where_information_is_worth_most(budget, tmp_path):
    means = imrl.train(env=tables, **SHORT, budget=budget, out=tmp_path).summary
    assert 0.7 * budget <= means["eq"] <= budget
    # Knowing adds half the stake. A coin would add 0.525 EQ, and the best gate this:
    best = means["eq"] * (2.05 - means["eq"]) / 2
    assert means["return"] - 0.525 == pytest.approx(best, abs=0.05)


def test_a_budget_that_does_not_bind_costs_nothing(tmp_path):
    run = imrl.train(env=tables, **SHORT, fixed_price=0.9, budget=0.6, out=tmp_path)
    assert run.policy[1].fee == 0 and 0 < run.summary["eq"] < 0.4


def test_a_sweep_over_budgets_runs_the_two_ends_of_the_curve_once():
    planned = [(each.setup, each.budget) for each in plan({"budget": [0.1, 0.2], "out": "x"})]
    assert planned == [
        ("standard", None),
        ("complete", None),
        *product(["random", "immarl"], [0.1, 0.2]),
    ]


def test_a_budget_of_one_binds_only_with_several_explorers(tmp_path):
    settings = SHORT | {"frames": 8192, "final_episodes": 100, "fixed_price": 0, "budget": 1}
    both = imrl.Task(tables, explorers={"first": "state", "second": "state"})
    assert imrl.train(env=both, **settings, out=tmp_path / "two").summary["eq"] <= 1
    assert imrl.train(env=tables, **settings, out=tmp_path / "one").policy[1].fee == 0


def test_settling_finds_the_budget_or_says_that_it_cannot(caplog):
    fee = imrl.ChannelFee(budget=0.1)
    imrl.settle(fee, lambda: math.exp(-fee.pressure.item()))
    assert 0.088 <= math.exp(-fee.pressure.item()) <= 0.096 and not caplog.messages
    imrl.settle(fee, lambda: float(fee.pressure < 5))  # it asks on all steps or on none
    assert fee.pressure >= 5 and "no fee brings EQ near" in caplog.text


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


def test_a_gate_that_is_seldom_sampled_learns_from_those_steps_alone():
    env, gate = Guess(count=2000), imrl.InquiryGate(MLP(3, 1), sampling=0.2, fade=(0, 100))
    actor = imrl.MosaicActor(MLP(7, 2), env.action_spec)
    policy = TensorDictSequential(imrl.FixedPrice(0), gate, imrl.ExplorerMessage(MLP(3, 4)), actor)
    imrl.advance_schedules(policy, 50)
    loss = imrl.MosaicPPOLoss(policy, imrl.MosaicCritic(MLP(2, 1)))
    with torch.no_grad():
        batch = loss.advantage(imrl.InformationMarket()(env.rollout(1, policy)))
    sampled = batch["inquiry_sampled"] > 0
    assert sampled.float().mean() == pytest.approx(0.6, abs=0.04)
    with imrl.execution_mode():
        assert torch.equal(gate(batch.copy())["inquiry"][~sampled], batch["inquiry"][~sampled])
    before = loss(batch)["loss_gate"]
    batch["learner", "advantage"][~sampled] = 100
    assert loss(batch)["loss_gate"] == before
    batch["inquiry_log_prob"] += 0.5 * ~sampled[..., 0]
    expected = GATE_DRIFT * 0.25 * (~sampled).float().mean()
    torch.testing.assert_close(loss(batch)["loss_gate_drift"], expected)
