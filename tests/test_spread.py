"""Training across a spread of prices."""

from functools import cache
from itertools import product

import own_tasks
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import MultiStep
from torchrl.envs import Compose

import imrl
from imrl.keys import FREE, OWN, RANGED
from imrl.modules.base import find
from imrl.modules.spread import SHORTEST_LIFE


class Blank(torch.nn.Module):
    def forward(self, observation, price):
        return torch.zeros_like(price)


def offered(frames=100, count=40_000):
    spread = imrl.PriceSpread(free_frames=100)
    parts = imrl.FixedPrice(0.02), imrl.ChannelFee(0.01), spread, imrl.InquiryGate(Blank())
    policy = TensorDictSequential(*parts)
    imrl.advance_schedules(policy, frames)
    return policy, policy(TensorDict(observation=torch.zeros(count, 1), batch_size=[count]))


@pytest.mark.parametrize(("frames", "free"), [(0, 1), (50, 0.5), (10**9, 0.1)])
def test_free_episodes_give_way_to_ranged_ones_and_those_at_the_own_price(frames, free):
    kind = offered(frames)[1]["price_kind"]
    shares = [(kind == each).float().mean().item() for each in (FREE, RANGED, OWN)]
    expected = [free, (1 - free) * 0.8, (1 - free) * 0.2]
    assert shares == pytest.approx(expected, abs=0.01)


def test_each_kind_has_its_own_cost():
    policy, step = offered(50)
    free, ranged, own = (step[step["price_kind"][:, 0] == each] for each in (FREE, RANGED, OWN))
    assert not (free["price"].any() or free["fee"].any() or ranged["fee"].any())
    assert free["inquiry"].mean().item() == pytest.approx(0.75, abs=0.02)
    assert (own["price"] == 0.02).all() and (own["fee"] == 0.01).all()
    ((low, high),) = policy[2].ranges
    assert (ranged["price"].min(), ranged["price"].max()) == pytest.approx((low, high), rel=0.01)
    # Away from the usual price, each decade of the three has a third of the widely drawn prices.
    lowest = (ranged["price"] < 10 * low).float().mean().item()
    assert lowest == pytest.approx(0.6 / 3, abs=0.015)
    assert (
        torch.corrcoef(torch.cat([ranged["price"].log(), ranged["price_level"]], 1).T).min() > 0.999
    )


def test_in_training_a_price_of_zero_pulls_no_harder_than_the_lowest_that_the_gate_tells_apart():
    spread = imrl.PriceSpread(free_frames=0)
    policy = TensorDictSequential(imrl.FixedPrice(0), spread)
    env = imrl.make_env(own_tasks.Coin, 60, 0).carry(policy)
    acting = TensorDictSequential(policy, imrl.RandomGate(1), env.rand_action)
    imrl.advance_schedules(policy, 1, env.rollout(3, acting))
    step = policy(env.reset())
    trained = step["price_pull"][step["price_kind"] == OWN]
    with imrl.execution_mode():
        policy[0].price = spread.ranges[0][0]
        lowest = policy(env.reset())["price_pull"][0]
    torch.testing.assert_close(trained, lowest.expand_as(trained))


def test_demand_falls_with_price_before_anything_is_learned():
    policy, step = offered()
    ranged = step[step["price_kind"][:, 0] == RANGED]
    chances = policy[-1].get_dist(ranged).probs[ranged["price"][:, 0].argsort(), 0]
    assert chances[0] > 0.9 and chances[-1] < 0.2 and chances.diff().max() < 1e-6


def test_execution_charges_the_own_price():
    with imrl.execution_mode():
        step = offered(0)[1]
    assert (step["price"] == 0.02).all() and (step["fee"] == 0.01).all()


@pytest.mark.parametrize("worth", [0.005, 30])
def test_the_window_moves_until_it_holds_the_price_at_which_demand_ends(worth):
    policy, _ = offered()
    for count in range(1, 41):
        step = policy(TensorDict(observation=torch.zeros(500, 1), batch_size=[500]))
        step["inquiry"], step["next", "done"] = (
            (step["price"] < worth).float(),
            torch.ones(500, 1) > 0,
        )
        step["next", "reward"], step["next", "price_draw"] = torch.ones(500, 1), step["price_draw"]
        imrl.advance_schedules(policy, 100 * count, step.exclude("inquiry_log_prob"))
    step = policy(TensorDict(observation=torch.zeros(5000, 1), batch_size=[5000]))
    assert worth < step["price"][step["price_kind"] == RANGED].max() < 5 * worth


def endless(spread, draw, length):
    """A batch of `length` steps that go on from `draw`, each with a reward."""
    steps, ones = [], torch.ones(len(draw), 1)
    for _ in range(length):
        step = spread(TensorDict(price=0 * ones, price_draw=draw, batch_size=[len(draw)]))
        draw = step["price_draw"]
        steps.append(step.update({"next": {"price_draw": draw, "reward": ones, "done": ones < 0}}))
    return torch.stack(steps, 1)


@pytest.mark.parametrize(
    ("worth", "envs", "busy"), [(0.02, 400, False), (0.6, 400, False), (0.02, 16, True)]
)
def test_the_window_finds_a_messages_worth_in_episodes_that_never_end(worth, envs, busy):
    """A draw lasts five batches. The learner buys in the first, or at every step if `busy`."""
    torch.manual_seed(0)
    spread, draw, tops = imrl.PriceSpread(free_frames=4000), torch.zeros(envs, 3), []
    for count in range(150):
        batch = endless(spread, draw * (count % 5 > 0), 2)[:, [0] + [1] * 500 * busy]
        batch["inquiry"] = ((batch["price"] < worth) & (busy or count % 5 == 0)).float()
        spread.advance(4000 + 100 * count, batch)
        draw = batch["price_draw"][:, -1]
        tops.append(spread.ranges[0][1])
    assert worth < torch.tensor(tops[75:]).median() < 5 * worth


@pytest.mark.parametrize(("urge", "rises"), [(0.5, False), (1.5, True)])
def test_the_window_follows_a_gate_that_would_open_after_a_wait(urge, rises):
    spread = imrl.PriceSpread(free_frames=0)
    batch, before = endless(spread, torch.zeros(2000, 3), 1), spread.top.item()
    for key, value in {"inquiry": 1, "inquiry_log_prob": -1.4, "inquiry_urge": urge}.items():
        batch[key] = torch.full_like(batch["price"], value)  # log-odds of -1.12
    spread.advance(1600, batch)
    assert (spread.top > before) == rises


def test_multi_step_returns_do_not_move_the_window():
    spread = imrl.PriceSpread(free_frames=0)
    batch, before = endless(spread, torch.zeros(2000, 3), 4), spread.top.item()
    batch["inquiry"] = torch.zeros_like(batch["price"])
    batch["inquiry"][batch["price"][:, 0].argmax(), 0] = 1  # one buyer among dozens of dear draws
    spread.advance(1600, MultiStep(0.9, 3)(batch))
    assert spread.top < before


@cache
def policy_for(name):
    return imrl.make_policy(imrl.Config(free_frames=0), imrl.make_env(f"own_tasks:{name}", 2))


@pytest.mark.filterwarnings("ignore:PettingZoo")
@pytest.mark.parametrize(
    ("source", "carried_by"),
    [*product(["coin", "two_explorers", "relay_team"], ["carry", "primers"]), ("coin", "nothing")],
)
def test_a_level_lasts_an_episode(source, carried_by, short_play):
    env = imrl.make_env(f"own_tasks:{source}", 16, 0)
    policy, sets = policy_for(source), env.sets
    policy = policy[:-1] if carried_by == "nothing" else policy  # a clock must be carried
    collector = Collector(
        env.carry(policy) if carried_by == "carry" else env,
        policy,
        frames_per_batch=16 * 30,
        auto_register_policy_transforms=carried_by == "primers",
    )
    episodes = next(iter(collector)).reshape(160, 3)
    kinds = episodes[sets[0].kind]
    assert (kinds == kinds[:, :1]).all() and (kinds[1:] != kinds[:-1]).float().mean() > 0.3
    ranged = kinds.flatten(1)[:, 0] == RANGED
    prices = torch.cat([episodes[keys.price][ranged].flatten(2) for keys in sets], -1)
    assert (prices == prices[:, :1]).all()
    assert len(prices.unique()) > 0.7 * prices[:, 0].numel()  # for each learner and each explorer
    noise = episodes[find(policy, imrl.InformationValue)[0].noise_key]
    assert (noise == noise[:, :1]).all() and len(noise.unique()) == noise[:, 0].numel()


def test_several_prices_are_often_all_dear_and_often_unlike():
    sets = imrl.Task(None, explorers=dict.fromkeys("abcdef", "state")).keys
    step = TensorDict({keys.price: torch.ones(20_000, 1) for keys in sets}, [20_000])
    step = imrl.PriceSpread(free_frames=0, keys=sets)(step)
    prices = torch.cat([step[keys.price] for keys in sets], 1)[step[sets[0].kind][:, 0] == RANGED]
    dear = prices > prices.quantile(0.9)  # which six draws apart are once in a million
    assert dear.all(1).float().mean() > 0.03 and (dear[:, 0] & ~dear[:, 1]).float().mean() > 0.03


@pytest.mark.parametrize("listed", [0, 1e6])
def test_a_listed_price_outside_its_window_does_not_tell_the_other_prices(listed):
    sets = imrl.Task(None, explorers=dict.fromkeys("ab", "state")).keys
    spread = imrl.PriceSpread(free_frames=0, keys=sets)
    spread.trained[:, 0] = torch.tensor([-20, 20])  # as it stretches to take that price in
    prices = {"a_price": torch.full((20_000, 1), float(listed)), "b_price": torch.ones(20_000, 1)}
    step = spread(TensorDict(prices, [20_000]))
    own, ranged = (step[sets[0].level][step[sets[0].kind] == kind] for kind in (OWN, RANGED))
    assert (own[0] - ranged).abs().min() < 0.01


def test_the_log_reports_the_episodes_at_the_own_price_and_counts_all():
    env = imrl.make_env(own_tasks.Coin, 60, 0)
    config, gate = imrl.Config(fixed_price=0.25, free_frames=0), imrl.RandomGate(1)
    policy, log = imrl.make_policy(config, env, gate), imrl.MetricLog()
    batch = env.carry(policy).rollout(6, policy, break_when_any_done=False)
    row = log.add(Compose(imrl.InformationMarket(), imrl.InformationMetrics())(batch)).row()
    assert (row["price"], row["paid"], log.ended) == (0.25, 0.75, 120)
    assert row["episodes"] == (batch["price_kind"] == OWN).sum() / 3 < 100


@pytest.mark.parametrize(("reward", "shares"), [(1.0, [0.5, 0.1, 0.1]), (0.0, [1, 1, 0.5])])
def test_episodes_stay_free_while_rewards_are_rare_but_not_for_ever(reward, shares):
    (policy, step), found = offered(0, 50), []
    after = {"reward": torch.full((50, 1), reward), "done": torch.ones(50, 1) > 0}
    step["next"] = after | {"price_draw": step["price_draw"]}
    for frames in (50, 100, 150):
        imrl.advance_schedules(policy, frames, step)
        found.append(policy[2].free_share.item())
    assert found == pytest.approx(shares)


def test_no_gate_is_sure_enough_to_buy_far_above_its_trained_range():
    policy, _ = offered(count=1)
    policy[-1].net.forward = lambda observation, level: torch.full_like(level, 30)
    for factor, buys in [(1, True), (5, False)]:
        policy[0].price = factor * policy[2].ranges[0][1]
        with imrl.execution_mode():
            assert policy(TensorDict(observation=[[0.0]], batch_size=[1]))["inquiry"] == buys


@pytest.fixture
def market():
    return of_every_kind()


def of_every_kind(**settings):
    """A default loss, and a batch with episodes of every kind."""
    config = imrl.Config(free_frames=0, **settings)
    env = imrl.make_env("imrl.tasks:Doors", 2000, 0)
    policy = imrl.make_policy(config, env)
    with torch.no_grad():
        batch = imrl.InformationMarket()(env.carry(policy).rollout(1, policy))
    return imrl.make_loss(config, env, policy), batch


@pytest.mark.parametrize("dru", ["binary", "relaxed"])
def test_the_learner_learns_nothing_where_the_explorer_sets_the_price(dru):
    loss, batch = of_every_kind(dru=dru)
    own = loss.advantage(batch)[batch["price_kind"][..., 0] == OWN]
    sum(term for name, term in loss(own).items() if name.startswith("loss_")).backward()
    learners = [*find(loss, imrl.InquiryGate), *find(loss, imrl.MosaicActor)]
    learners.append(find(loss, imrl.MosaicCritic)[0].nets[0])
    assert not any(each.grad.any() for part in learners for each in part.parameters())
    assert all(each.grad.any() for each in find(loss, imrl.InformationValue)[0].parameters())


def test_normalising_a_minibatch_gives_the_learner_no_advantage_at_the_explorers_price(market):
    loss, batch = market
    loss.normalize_advantage, loss.reduction = True, "none"
    loss.advantage(batch)["explorer", "advantage"].zero_()
    batch["learner", "advantage"] += batch["price_kind"] != OWN
    loss.markdown_coeff = 0
    assert not loss(batch)["loss_objective"][batch["price_kind"][..., 0] == OWN].any()


def test_dear_episodes_do_not_drown_cheap_ones(market):
    loss, batch = market
    ranged = batch["price_kind"] == RANGED
    dear = batch["price"] > 0.017  # where two bands of a unit scale meet
    batch["next", "learner", "reward"] = torch.randn(2000, 1, 1) * torch.where(dear, 1000, 1)
    advantage = loss.advantage(batch)["learner", "advantage"]
    for part in (dear, batch["price"] < 0.005):
        assert advantage[ranged & part].std().item() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("price", "chance", "slope"), [(1, 0.5, 0), (1, 0.001, 0.1), (1e-5, 0.001, -0.5)]
)
def test_an_unsold_price_is_marked_down_as_far_as_a_reserve(market, price, chance, slope):
    loss, batch = market
    own = loss.advantage(batch)[batch["price_kind"][..., 0] == OWN]
    own["explorer", "advantage"].zero_(), own["price"].fill_(price), own["inquiry"].fill_(1)
    own["inquiry_log_prob"].fill_(chance).log_()
    loss(own)["loss_objective"].backward()
    bias = find(loss, imrl.InformationValue)[0].net.layers[-1].bias
    assert bias.grad.item() == pytest.approx(slope, abs=1e-5)


def test_a_price_is_marked_down_beside_a_critic_of_the_users_own(market):
    ours, batch = market
    sides = [("learner", "value"), ("explorer", "value")]
    critic = TensorDictModule(lambda level: (0 * level, 0 * level), ["price_level"], sides)
    loss = imrl.MosaicPPOLoss(ours.actor_network, critic)
    own = loss.advantage(batch)[batch["price_kind"][..., 0] == OWN]
    own["explorer", "advantage"].zero_(), own["price"].fill_(1), own["inquiry"].fill_(1)
    own["inquiry_log_prob"].fill_(0.001).log_()
    loss(own)["loss_objective"].backward()
    bias = find(loss, imrl.InformationValue)[0].net.layers[-1].bias
    assert bias.grad.item() == pytest.approx(0.1, abs=1e-5)


@pytest.mark.parametrize(
    ("rewards", "origin"), [((0, 2), 10), ((0, -2), 0), ((1, 1), 6), ((-1, -1), -14)]
)
def test_a_critics_origin_starts_once_from_the_first_rewards(rewards, origin):
    critic = imrl.MosaicCritic(torch.nn.Identity(), adaptive=True)
    after = {"reward": torch.tensor(rewards).float()[:, None], "done": torch.zeros(2, 1).bool()}
    critic.begin(TensorDict(next=after, batch_size=[2]), torch.tensor(0.9))
    assert critic.origins.item() == pytest.approx(origin)
    critic.origins.fill_(3)
    critic.begin(TensorDict(next=after, batch_size=[2]), torch.tensor(0.9))
    assert critic.origins.item() == 3


def test_a_critics_unit_and_origin_follow_its_targets():
    critic = imrl.MosaicCritic(torch.nn.Identity(), scale=3000, adaptive=True)
    targets = torch.tensor([8.0, 12.0, torch.nan])
    for reward, unit in [(0.0, 3000), (0.5, 2), (7.0, 7)]:
        for _ in range(300):
            critic.follow(0, targets, torch.tensor([0.0, reward]))
        assert critic.scales.item() == pytest.approx(unit, rel=1e-3)
    step = critic(TensorDict(observation=torch.ones(1, 1), batch_size=[1]))
    assert step["learner", "value"].item() == pytest.approx(10 + 7, rel=1e-3)


def test_an_episode_that_outlasts_the_fade_draws_again():
    policy, step = offered(0, 50)
    imrl.advance_schedules(policy, 100)
    free = [
        (policy(step)["price_kind"] == FREE).float().mean().item() for _ in range(SHORTEST_LIFE)
    ]
    assert set(free[:-1]) == {1} and free[-1] < 0.3


def test_the_log_counts_a_long_episode_only_if_it_was_at_the_own_price_throughout(monkeypatch):
    monkeypatch.setattr("imrl.modules.spread.SHORTEST_LIFE", 2)
    parts = imrl.FixedPrice(0.25), imrl.PriceSpread(free_frames=0), imrl.RandomGate(1)
    act = TensorDictModule(lambda price: price[..., 0].long() * 0, ["price"], ["action"])
    policy, env = TensorDictSequential(*parts, act), imrl.make_env(own_tasks.Plain, 400, 0)
    batch = env.carry(policy).rollout(4, policy)
    own = (batch["price_kind"] == OWN)[..., 0]
    row = imrl.MetricLog().add(imrl.InformationMetrics()(imrl.InformationMarket()(batch))).row()
    assert row["paid"] == 4 * 0.25 and row["episodes"] == own[:, 0].sum() < own[:, -1].sum()


def test_frames_spent_on_a_reset_are_no_episodes():
    policy, step = offered(0, 10)
    active = torch.arange(10).view(10, 1) < 5
    after = {"reward": active * 1.0, "done": torch.ones(10, 1) > 0, "terminated": ~active}
    step.update({"active": active, "next": after | {"price_draw": step["price_draw"]}})
    critic = imrl.MosaicCritic(torch.nn.Identity(), adaptive=True)
    critic.begin(step, torch.tensor(0.9))
    assert critic.origins.item() == pytest.approx(0.6 / (1 - 0.9))
    step["next", "reward"][2:] = 0  # two rewards in five episodes, which is not rare
    imrl.advance_schedules(policy, 50, step)
    assert policy[2].free_share == 0.5
