"""Payments and metrics, against worked examples."""

import math
from itertools import product

import own_tasks
import pytest
import torch
from games import Guess
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import MultiStep
from torchrl.envs import (
    Compose,
    FrameSkipTransform,
    ParallelEnv,
    RewardScaling,
    TransformedEnv,
    check_env_specs,
)

from imrl import (
    ChannelFee,
    FixedPrice,
    ImrlError,
    InformationMarket,
    InformationMetrics,
    Keys,
    MetricLog,
    RandomGate,
    equilibrium_quotient,
    evaluate,
    make_env,
    value_of_information,
)


def steps(**columns):
    """One environment's steps, from a list for each key."""
    values = {name: torch.tensor(column)[None, :, None] for name, column in columns.items()}
    after = {name: values.pop(name) for name in ("reward", "done") if name in values}
    return TensorDict(values | {"next": after}, [1, len(columns["reward"])], names=[None, "time"])


def test_the_learner_pays_only_for_what_it_buys_and_the_explorer_earns_it():
    batch = steps(reward=[1.0, 1.0, 0.0], price=[0.3, 0.3, 0.15], inquiry=[0.0, 1, 1])
    after = InformationMarket()(batch)["next"]
    assert after["reward"].flatten().tolist() == [1, 1, 0]
    assert after["learner", "reward"].flatten().tolist() == pytest.approx([1, 0.7, -0.15])
    assert after["explorer", "reward"].flatten().tolist() == pytest.approx([1, 1.3, 0.15])


@pytest.mark.parametrize(("learners", "explorers"), [(1, 1), (2, 2), (5, 3)])
def test_payments_cancel_between_learners_and_explorers(learners, explorers):
    sets = [
        Keys("agents", price=f"p{i}", inquiry=f"i{i}", message=f"m{i}", explorer=f"e{i}")
        for i in range(explorers)
    ]
    shape = (4, 6, learners, 1)
    batch = TensorDict({("next", "agents", "reward"): torch.randn(shape)}, [4, 6])
    batch["agents", "observation"] = torch.zeros(shape)
    batch["next", "done"] = batch["next", "terminated"] = torch.rand(4, 6, 1) < 0.5
    for keys in sets:
        batch[keys.price], batch[keys.inquiry] = torch.rand(shape), torch.rand(shape).round()
    after = InformationMarket(sets)(batch)["next"]
    total = after["learner", "reward"].sum(-2) + sum(
        after[keys.explorer, "reward"] for keys in sets
    )
    torch.testing.assert_close(total, (1 + explorers) * after["agents", "reward"].sum(-2))
    assert (after["learner", "done"] == after["done"][..., None, :].expand(shape)).all()


def test_a_step_with_no_inquiry_bought_nothing():
    after = InformationMarket()(steps(reward=[0.5], price=[9.0]))["next"]
    assert after["learner", "reward"] == after["explorer", "reward"] == 0.5


def test_eq_and_voi_match_worked_examples():
    assert equilibrium_quotient([0, 3, 12], [5, 12, 12]).tolist() == [0, 0.25, 1]
    voi = value_of_information([0.9, 0.5, 0, -1, 0.9], [0.3, 1.0, 0.1, 0.1, 0])
    assert voi[:2].tolist() == pytest.approx([math.log(3), -math.log(2)])
    assert voi[2:].isnan().all()


@pytest.mark.parametrize("cut", range(1, 7))
def test_a_log_row_matches_a_worked_example_wherever_batches_are_cut(cut):
    batch = steps(
        reward=[0, 0, 0, 0.8, 0, 0.6, 5],
        done=[False, False, False, True, False, True, False],
        price=[0.1, 0.3, 0.1, 0.1, 0.1, 0.1, 0.6],
        inquiry=[1.0, 1, 0, 0, 0, 0, 0],
    )
    both = Compose(InformationMarket(), InformationMetrics(consecutive=True))
    log = MetricLog(ceiling=0.3)
    for part in (batch[:, :cut], batch[:, cut:]):
        log.add(both(part.clone()))
    expected = {"return": 0.7, "net_return": 0.5, "paid": 0.2, "inquiries": 1, "eq": 0.25}
    expected |= {"voi": math.log(2), "voi_defined": 0.5, "episodes": 2, "steps": 3}
    assert log.row() == pytest.approx(
        expected | {"price": 0.2, "price_bought": 0.2, "at_ceiling": 0.5}
    )
    assert log.row()["return"] is None


def test_transforms_on_the_env_and_as_postproc_agree():
    batches = []
    for on_env in (True, False):
        env, both = (
            make_env("MiniGrid-LavaGapS5-v0", 5, 0),
            Compose(InformationMarket(), InformationMetrics()),
        )
        policy = TensorDictSequential(FixedPrice(0.1), RandomGate(), env.rand_action)
        collector = Collector(
            TransformedEnv(env, both) if on_env else env,
            policy,
            trust_policy=True,
            frames_per_batch=200,
            total_frames=600,
            postproc=None if on_env else both,
            auto_register_policy_transforms=False,
        )
        torch.manual_seed(0)
        batches.append(torch.cat(list(collector), 1)["next"])
    assert batches[0]["done"].sum() > 10 and batches[0]["episode", "paid"].max() > 0.5
    for key in batches[1].keys(True, True):
        torch.testing.assert_close(batches[0][key], batches[1][key], equal_nan=True)


@pytest.mark.parametrize("group", [None, "agents"])
def test_the_transforms_declare_their_specs(group):
    keys, env = Keys(group), Guess(count=3, learners=2 if group else None)
    env = TransformedEnv(env, Compose(InformationMarket(keys), InformationMetrics(keys)))
    check_env_specs(env)
    assert {("learner", "reward"), ("explorer", "reward")} < set(env.reward_keys)


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        (lambda: [InformationMarket(), RewardScaling(0, 2)], "RewardScaling comes after"),
        (lambda: [InformationMarket(), FrameSkipTransform(2)], "FrameSkipTransform comes after"),
        (lambda: [InformationMetrics(), InformationMarket()], "before InformationMetrics"),
        (lambda: [InformationMarket(Keys(reward="gain"))], "'gain' is missing"),
    ],
)
@pytest.mark.parametrize("appended", [False, True])
def test_a_harmful_order_is_refused(chain, cause, appended):
    with pytest.raises(ImrlError, match=cause):
        env = TransformedEnv(Guess(count=2), None if appended else Compose(*chain()))
        for transform in chain() if appended else ():
            env.append_transform(transform)
        env.rollout(2)


def test_a_harmful_order_is_refused_in_a_postproc_too():
    with pytest.raises(ImrlError, match="RewardScaling comes after"):
        Compose(InformationMarket(), RewardScaling(0, 2))(steps(reward=[1.0]))


def test_scaling_before_the_market_reaches_both_sides():
    env = TransformedEnv(Guess((1.0,)), Compose(RewardScaling(0, 3), InformationMarket()))
    assert set(env.rollout(1)["next", "learner", "reward"].flatten().tolist()) == {0, 3}


def test_missing_and_mis_shaped_keys_are_named():
    with pytest.raises(ImrlError, match="'price' is missing"):
        InformationMarket()(steps(reward=[1.0], inquiry=[1.0]))
    batch = steps(reward=[1.0, 1.0], inquiry=[1.0, 1.0]).set("price", torch.ones(1, 2))
    with pytest.raises(
        ImrlError, match=r"'price' has the shape \[1, 2\], but must have \[1, 2, 1\]"
    ):
        InformationMarket()(batch)
    with pytest.raises(ImrlError, match="consecutive steps"):
        InformationMetrics()(batch.rename(None))


def test_totals_start_anew_when_a_collector_resets_between_batches():
    collector = Collector(
        make_env("MiniGrid-Empty-8x8-v0", 2),
        frames_per_batch=8,
        total_frames=24,
        reset_at_each_iter=True,
        postproc=Compose(InformationMarket(), InformationMetrics()),
    )
    assert [batch["next", "episode", "steps"].max() for batch in collector] == [4, 4, 4]


@pytest.mark.parametrize("joined", [False, True])
def test_totals_follow_trajectories_when_workers_batches_come_in_turns_or_end_to_end(joined):
    workers = []
    for worker in range(2):
        env = make_env(own_tasks.variant(steps=7 + worker), 3, worker)
        workers.append(
            [each.clone() for each in Collector(env, frames_per_batch=9, total_frames=54)]
        )
        for batch in workers[-1]:
            batch["collector", "traj_ids"] += 100 * worker  # real workers share one counter
    both, lengths = Compose(InformationMarket(), InformationMetrics()), []
    for pair in zip(*workers, strict=True):
        for batch in [torch.cat(pair, -1).refine_names(None, "time")] if joined else pair:
            after = both(batch)["next"]
            lengths += after["episode", "steps"][after["done"]].tolist()
    assert sorted(lengths) == [7] * 6 + [8] * 6


def test_a_later_collector_does_not_inherit_totals():
    both = Compose(InformationMarket(), InformationMetrics())
    for frames in (30, 60):
        env = make_env(own_tasks.Plain, 2)
        collector = Collector(env, frames_per_batch=6, total_frames=frames, postproc=both)
        after = torch.cat([batch["next"].clone() for batch in collector], 1)
        assert set(after["episode", "steps"][after["done"]].tolist()) == {4}


def test_a_later_rollout_does_not_inherit_totals():
    both, env = Compose(InformationMarket(), InformationMetrics()), make_env(own_tasks.Plain, 2)
    for length in (4, 6):  # the first leaves no episode unfinished
        after = both(env.rollout(length, break_when_any_done=False))["next"]
        assert after["episode", "steps"].max() == 4
    with pytest.raises(ImrlError, match="consecutive=True"):
        both(env.rollout(4))


def test_summed_steps_are_each_charged_or_else_refused():
    batch = steps(reward=[1.0] * 3, done=[False] * 3, price=[0.25] * 3, inquiry=[1.0, 0, 1])
    market, summed = InformationMarket(), MultiStep(gamma=1.0, n_steps=3)
    with pytest.raises(ImrlError, match="Put the market first"):
        market(summed(batch.clone()))
    summed.reward_keys = ("reward", *market.out_keys)
    assert summed(market(batch))["next", "learner", "reward"][0, 0] == 2.5


def test_padding_is_no_offer():
    batch = steps(reward=[1.0, 0], done=[True, False], price=[0.2, 0], inquiry=[1.0, 0])
    batch = Compose(InformationMarket(), InformationMetrics())(batch)
    batch["collector", "mask"] = torch.tensor([[True, False]])
    assert MetricLog().add(batch).row()["price"] == pytest.approx(0.2)


def test_a_learner_that_is_not_active_earns_nothing_and_one_that_never_is_counts_in_no_mean():
    keys, ones = Keys("agents"), torch.ones(1, 3, 3, 1)
    batch = TensorDict({("next", "agents", "reward"): ones}, [1, 3], names=[None, "time"])
    batch["agents", "observation"] = ones
    batch["agents", "active"] = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 0]]).view_as(ones) > 0
    batch["next", "done"] = batch["next", "terminated"] = torch.arange(3).view(1, 3, 1) == 2
    batch = Compose(InformationMarket(keys), InformationMetrics(keys))(batch)
    assert batch["next", "explorer", "reward"].flatten().tolist() == [2, 1, 1]
    row = MetricLog(keys).add(batch).row()
    assert [row[f"learner_{at}/return"] for at in range(3)] == [3, 1, None]
    assert (row["return"], row["team/return"]) == (2, 4)


@pytest.mark.parametrize("option", ["set_truncated", "split_trajs"])
def test_collector_options_that_would_falsify_the_totals_are_refused(option):
    both, env = Compose(InformationMarket(), InformationMetrics()), make_env(own_tasks.Plain, 2)
    collector = Collector(env, frames_per_batch=6, total_frames=12, postproc=both, **{option: True})
    with pytest.raises(ImrlError, match=option):
        list(collector)


def buyer(keys, rate=1.0):
    act = TensorDictModule(lambda price: price[..., 0].long(), [keys.price], [keys.action])
    parts = FixedPrice(0.25, keys=keys), ChannelFee(0.5, keys=keys), RandomGate(rate, keys=keys)
    return TensorDictSequential(*parts, act)


def with_market(group=None):
    env = Guess(count=3, learners=2 if group else None)
    both = InformationMarket(Keys(group)), InformationMetrics(Keys(group))
    return TransformedEnv(env, Compose(*both))


@pytest.fixture(scope="module")
def parallel():
    env = ParallelEnv(1, with_market, mp_start_method="fork")
    yield env
    env.close()


def paid(env, policy, reward="reward"):
    after = env.rollout(3, policy, break_when_any_done=False)["next"]
    return (after[reward] - after["learner", "reward"]).mean().item()


def test_a_market_inside_a_worker_process_charges_for_what_was_bought(parallel):
    check_env_specs(parallel)
    assert paid(parallel, buyer(Keys())) == pytest.approx(0.75)
    assert paid(parallel, None) == paid(parallel, buyer(Keys(), rate=0)) == 0


def test_a_market_on_a_group_charges_for_what_was_bought():
    env, keys = with_market("agents"), Keys("agents")
    assert paid(env, buyer(keys), keys.reward) == pytest.approx(0.75)
    assert paid(env, None, keys.reward) == 0


OTHER_KEYS = [
    Keys(price=price, inquiry=inquiry, fee=fee)
    for price, inquiry, fee in product(("price", "ask"), ("inquiry", "buy"), ("fee", "toll"))
][1:]


@pytest.mark.parametrize("keys", OTHER_KEYS)
def test_a_purchase_under_other_keys_than_the_markets_is_refused(keys, parallel):
    policy = buyer(keys)
    for play in (
        lambda: with_market().rollout(2, policy),
        lambda: parallel.rollout(2, policy),
        lambda: InformationMarket()(Guess(count=3).rollout(2, policy)),
        lambda: evaluate(policy, with_market(), episodes=3),
        lambda: evaluate(policy, Guess(count=3), episodes=3, keys=Keys()),
    ):
        with pytest.raises(ImrlError, match=r"Keys|'price' is missing"):
            play()
    assert evaluate(policy, Guess(count=3), episodes=3)["paid"] == 0.75


def test_a_fee_or_a_gate_with_other_keys_than_the_rest_of_the_policy_is_refused():
    for odd in (ChannelFee(1, keys=Keys(fee="toll")), RandomGate(keys=Keys(inquiry="buy"))):
        price, fee, *rest = buyer(Keys()).module
        with pytest.raises(ImrlError, match="same Keys"):
            evaluate(TensorDictSequential(price, fee, odd, *rest), Guess(count=3), episodes=3)


def test_an_inquiry_with_no_price_is_refused_on_an_environment():
    ask = TensorDictModule(
        lambda seen: (seen[:, :1] + 1, seen[:, 0].long()), ["observation"], ["inquiry", "action"]
    )
    with pytest.raises(ImrlError, match="FixedPrice"):
        with_market().rollout(1, ask)


def relay():
    env = make_env(own_tasks.relay_team, 2)
    return TransformedEnv(env, Compose(InformationMarket(env.sets), InformationMetrics(env.sets)))


@pytest.mark.filterwarnings("ignore:PettingZoo")
def test_a_worker_keeps_a_groups_totals_and_charges_only_those_who_play():
    env = ParallelEnv(1, relay, mp_start_method="fork")
    try:
        check_env_specs(env)
        last = env.rollout(3, buyer(Keys("agent")))[0, 0, -1]
    finally:
        env.close()
    assert last["next", "episode", "paid"].flatten().tolist() == [0.75, 1.5, 2.25]


def test_a_purchase_is_not_charged_again_on_a_step_without_one(parallel):
    for env in (with_market(), parallel):
        step = env.step_mdp(env.step(buyer(Keys())(env.reset())))
        after = env.rand_step(step)["next"]
        assert torch.equal(after["learner", "reward"], after["reward"])
