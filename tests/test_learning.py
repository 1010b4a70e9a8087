"""Training reaches answers that are known on paper."""

import pytest
import torch
from games import MLP, Guess
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Unbounded

import imrl
from imrl import Keys, tasks
from imrl.training.trainer import Trainer

SHORT = {"num_envs": 512, "steps": 4, "minibatch": 512, "lr": 8e-3, "progress": False}
SHORT |= {"final_episodes": 2, "eval_episodes": 2}
pytestmark = pytest.mark.usefixtures("short_frontier")


def fit(env, policy, critic, batches, keys=None):
    """Train, then play one round in execution mode."""
    update = imrl.PPOUpdate(imrl.MosaicPPOLoss(policy, critic), lr=5e-3, epochs=2)
    collector = Collector(
        env.append_transform(imrl.InformationMarket(keys or Keys())),
        policy,
        frames_per_batch=1024,
        total_frames=1024 * batches,
        auto_register_policy_transforms=True,
    )
    for count, batch in enumerate(collector, start=1):
        update(batch)
        imrl.advance_schedules(policy, 1024 * count, batch)
    with torch.no_grad(), imrl.execution_mode():
        return env.step(policy(env.reset()))


def players(env, price, tables):
    return TensorDictSequential(
        price,
        imrl.PriceSpread(10, free_frames=30_000),
        imrl.InquiryGate(MLP(tables + 1, 1)),
        imrl.ExplorerMessage(MLP(tables + 1, 4)),
        imrl.MosaicActor(MLP(tables + 5, 2), env.action_spec),
    )


def test_two_learners_buy_from_the_one_of_two_explorers_that_knows():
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
            imrl.InformationValue(MLP(4, 2, (2, 1)), scale=0.1, ceiling=0.1, keys=keys),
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
        frames=100_000,
        steps=16,
        lr=3e-3,
        final_episodes=400,
        out=tmp_path,
        progress=False,
    )
    on_minigrid = imrl.evaluate(
        run, imrl.make_env(run.config.env, 100, 7, compiled=False), episodes=200
    )
    assert run.summary["return"] > 0.95 and run.summary["paid"] > 0
    assert on_minigrid["return"] == pytest.approx(run.summary["return"], abs=0.01)
    assert on_minigrid["inquiries"] == pytest.approx(run.summary["inquiries"], abs=0.1)


def test_with_real_actions_the_gate_inquires_only_where_information_is_worth_its_price():
    env = Guess((0.2, 0.6, 1.2), 1024, continuous=True)  # worth 0.1, 0.3 and 0.6
    policy = players(env, imrl.FixedPrice(0.2), 3)
    fit(env, policy, imrl.MosaicCritic(MLP(4, 1), context=["price_level"]), 100)
    for policy[0].price, buys in [(0.2, [0, 1, 1]), (0.4, [0, 0, 1])]:
        with torch.no_grad(), imrl.execution_mode():
            step = env.step(policy(env.reset()))
        assert step["inquiry"][:, 0].tolist() == [buys[table] for table in env.table]
        assert step["next", "reward"][env.table == 2].mean() > 1.1


def test_a_gate_that_always_bought_stops_when_the_price_passes_the_worth():
    env, critic = Guess((1.0,), 1024), imrl.MosaicCritic(MLP(1, 1))
    price, _, *rest = players(env, imrl.FixedPrice(0), 1).module
    assert fit(env, policy := TensorDictSequential(price, *rest), critic, 40)["inquiry"].all()
    price.price = 0.7
    assert not fit(env, policy, critic, 60)["inquiry"].any()


def test_each_sensor_in_raw_units_is_bought_where_it_is_worth_its_price(tmp_path):
    run = imrl.train(env=tasks.diagnosis, frames=61_440, **SHORT, out=tmp_path)
    means, prices = imrl.evaluate(run, greedy=True, episodes=3000), run.env.prices
    assert means["net_return"] > 0.9 * tasks.Diagnosis.best(prices)  # guessing nets 0.55 of it
    assert means["pulse/inquiries"] < 0.3 and 0.2 < means["scan/inquiries"] < 0.55
    dear = imrl.evaluate(run, price={"scan": 400}, greedy=True, episodes=1000)
    assert dear["scan/inquiries"] == 0 and dear["swab/inquiries"] > 0.4


def test_a_flat_penalty_leads_to_unfamiliar_states():
    task = imrl.Task("Acrobot-v1", observation=lambda x: x, state=lambda x: x)
    config = imrl.Config(setup="standard", num_envs=32, frames=100_000)
    trainer, successes = Trainer(config, imrl.make_env(task, 32, 0)), 0
    while successes < 10 and trainer.frames < 60_000:  # random play seldom has one
        trainer.update(batch := trainer.collect())
        trainer.frames += config.batch
        successes += batch["next", "terminated"].sum()
    assert successes >= 10
