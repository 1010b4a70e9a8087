"""Training reaches answers that are known on paper."""

import pytest
import torch
from games import MLP, Guess
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Unbounded

import imrl
from imrl import Keys

SCHEDULE = {"warmup": 15_000, "ramp": 10_000}


def fit(env, policy, critic, batches, keys=None):
    """Train, then play one round in execution mode."""
    update = imrl.PPOUpdate(imrl.MosaicPPOLoss(policy, critic), lr=5e-3, epochs=2)
    collector = Collector(
        env.append_transform(imrl.InformationMarket(keys or Keys())),
        policy,
        frames_per_batch=1024,
        total_frames=1024 * batches,
        auto_register_policy_transforms=False,
    )
    for count, batch in enumerate(collector, start=1):
        update(batch)
        imrl.advance_schedules(policy, 1024 * count)
    with torch.no_grad(), imrl.execution_mode():
        return env.step(policy(env.reset()))


def players(env, price, tables):
    return TensorDictSequential(
        price,
        imrl.InquiryGate(MLP(tables + 1, 1)),
        imrl.ExplorerMessage(MLP(tables + 1, 4)),
        imrl.MosaicActor(MLP(tables + 5, 2), env.action_spec),
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("price", "buys"), [(0.2, [0, 1, 1]), (0.4, [0, 0, 1])])
def test_the_gate_inquires_only_where_information_is_worth_its_price(price, buys, continuous, seed):
    torch.manual_seed(seed)
    env = Guess((0.2, 0.6, 1.2), 1024, continuous=continuous)  # worth 0.1, 0.3 and 0.6
    policy = players(env, imrl.FixedPrice(price, **SCHEDULE), 3)
    step = fit(env, policy, imrl.MosaicCritic(MLP(3, 1)), 80)
    assert step["inquiry"][:, 0].tolist() == [buys[table] for table in env.table]
    assert step["next", "reward"][env.table == 2].mean() > 1.1


class PricePerTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Parameter(torch.zeros(2, 1))

    def forward(self, state):
        return 4 * state[..., :2] @ self.means


class WillingnessToPay(MLP):
    def forward(self, observation, price):
        return super().forward(observation, price) - 30 * price


@pytest.mark.parametrize("seed", range(3))
def test_with_no_ceiling_the_price_is_higher_where_information_is_worth_more(seed):
    torch.manual_seed(seed)
    env = Guess((0.3, 1.2), 1024)
    policy = players(
        env, imrl.InformationValue(PricePerTable(), scale=0.1, ceiling=None, **SCHEDULE), 2
    )
    policy[1].net = WillingnessToPay(3, 1)
    step = fit(env, policy, imrl.MosaicCritic(MLP(2, 1), MLP(3, 1)), 130)
    for table, worth in enumerate([0.15, 0.6]):
        assert step["price"][env.table == table].mean().item() == pytest.approx(worth, rel=0.35)


@pytest.mark.parametrize("seed", range(2))
def test_a_gate_that_always_bought_stops_when_the_price_passes_the_worth(seed):
    torch.manual_seed(seed)
    env = Guess((1.0,), 1024)
    policy = players(env, imrl.FixedPrice(0.7, warmup=60_000, ramp=0), 1)
    assert not fit(env, policy, imrl.MosaicCritic(MLP(1, 1)), 120)["inquiry"].any()


@pytest.mark.parametrize("seed", range(2))
def test_two_learners_buy_from_the_one_of_two_explorers_that_knows(seed):
    torch.manual_seed(seed)
    env = Guess((1.0,), 1024, learners=2)
    knows = Keys("agents")
    blind = Keys("agents", state="blank", price="v", inquiry="i", message="m", explorer="blind")
    env.observation_spec = env.observation_spec.clone().set("blank", Unbounded((1024, 4)))
    look = env.look
    env.look = lambda **flags: look(**flags).set("blank", torch.zeros(1024, 4))
    modules = [
        module
        for keys in (knows, blind)
        for module in (
            imrl.InformationValue(MLP(4, 2, (2, 1)), scale=0.1, ceiling=0.1, keys=keys, **SCHEDULE),
            imrl.InquiryGate(MLP(2, 1), keys=keys),
            imrl.ExplorerMessage(MLP(4, 8, (2, 4)), keys=keys),
        )
    ]
    both = [knows, blind]
    policy = TensorDictSequential(
        *modules, imrl.MosaicActor(MLP(11, 2), env.action_spec, keys=both)
    )
    step = fit(
        env, policy, imrl.MosaicCritic(MLP(1, 1), [MLP(4, 1), MLP(4, 1)], keys=both), 60, both
    )
    assert step[knows.inquiry].all() and not step[blind.inquiry].any()
    assert step["next", "agents", "reward"].mean() > 0.95
    means = imrl.evaluate(policy, env, episodes=100)
    assert means["eq"] == 1 and means["return"] > 0.9


def test_a_policy_trained_on_the_compiled_engine_scores_the_same_on_minigrid(tmp_path):
    run = imrl.train(
        env="MiniGrid-MemoryS7-v0",
        frames=250_000,
        warmup=100_000,
        ramp=50_000,
        out=tmp_path,
        progress=False,
    )
    on_minigrid = imrl.evaluate(
        run, imrl.make_env(run.config.env, 100, 7, compiled=False), episodes=200
    )
    assert run.summary["return"] > 0.95 and run.summary["paid"] > 0
    assert on_minigrid["return"] == pytest.approx(run.summary["return"], abs=0.01)
    assert on_minigrid["inquiries"] == pytest.approx(run.summary["inquiries"], abs=0.1)
