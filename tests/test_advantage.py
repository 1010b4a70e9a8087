"""The value estimator, against worked examples and TorchRL's own."""

import pytest
import torch
from games import MLP, Guess
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import MultiStep
from torchrl.modules import GRUModule
from torchrl.objectives.value.functional import generalized_advantage_estimate

import imrl
from imrl.keys import OWN, RANGED


def three_steps(**ending):
    """Values 1, 2, 3, then 4; every reward is 1. An episode may end on the second step, in 10."""
    flags = {name: torch.tensor([False, name in ending, False]) for name in ("done", "terminated")}
    after = {"observation": torch.tensor([2.0, 10 if ending else 3, 4]), "reward": torch.ones(3)}
    batch = TensorDict({"observation": torch.tensor([1.0, 2, 3]), "next": after | flags}, [3])
    return imrl.InformationMarket()(batch.apply(lambda each: each[:, None]))


@pytest.mark.parametrize(
    ("ending", "targets"),
    [
        ({}, [2.125, 2.5, 3]),  # errors 1, 0.5, 0
        ({"done": 1}, [3, 6, 3]),  # errors 1, 1 + 5 - 2, 0
        ({"done": 1, "terminated": 1}, [1.75, 1, 3]),  # errors 1, 1 - 2, 0
    ],
)
def test_time_outs_bootstrap_and_ends_do_not(ending, targets):
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.5, lmbda=0.5)
    assert advantage(three_steps(**ending))["learner", "value_target"].flatten().tolist() == targets


def test_joined_trajectories_do_not_run_into_each_other():
    batch = three_steps(other=1).set(("collector", "traj_ids"), torch.tensor([0, 0, 1]))
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.5, lmbda=0.5)
    assert advantage(batch)["learner", "value_target"].flatten().tolist() == [3, 6, 3]


def test_one_faulty_reward_is_forgotten_whatever_its_size():
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0)
    batch = three_steps()[:2].set("observation", torch.zeros(2, 1))
    for size in [1.0] * 30 + [1e12] + [1.0] * 200:
        batch["next", "learner", "reward"] = torch.tensor([[size], [-size]])
        found = advantage(batch.clone())["learner", "advantage"]
    assert found.max() > 0.8


def test_small_advantages_count_in_full_unless_wide_ones_were_lately_seen():
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0, floor=0.1)
    batch, sizes = three_steps()[:2].set("observation", torch.zeros(2, 1)), []
    for spread in [0.01] * 100 + [1] * 100 + [0.01] * 100:
        batch["next", "learner", "reward"] = torch.tensor([[spread], [-spread]]).float()
        sizes.append(advantage(batch)["learner", "advantage"][0].item())
    assert sizes[99::100] == pytest.approx(
        [1 / 1.1, 1 / 1.1, 0.01 / (0.01 + 0.1 * 0.98**100)], rel=1e-3
    )


def test_the_advantage_equals_torchrls():
    flags = torch.rand(2, 5, 30, 1) < 0.1
    seen = torch.randn(5, 31, 1)
    after = {"reward": torch.randn(5, 30, 1), "terminated": flags[0], "done": flags.any(0)}
    batch = TensorDict(
        {"observation": seen[:, :-1], "next": after | {"observation": seen[:, 1:]}}, [5, 30]
    )
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.9, lmbda=0.8)
    _, expected = generalized_advantage_estimate(0.9, 0.8, seen[:, :-1], seen[:, 1:], **after)
    ours = advantage(imrl.InformationMarket()(batch))["learner", "value_target"]
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("key", [("learner", "reward"), "shaped"])
@pytest.mark.parametrize(
    ("rewards", "given", "lmbda"), [(0, 0.8, 1), (2, 0.8, 1), (4, 0.8, 0.8), (2, 0, 0)]
)
def test_traces_are_whole_while_rewards_are_rare(rewards, given, lmbda, key):
    seen, reward = torch.randn(100, 31, 1), torch.zeros(100, 30, 1)
    reward[:rewards, 20] = 1
    after = {"reward": reward, "terminated": reward > 0, "done": reward > 0}
    batch = TensorDict(
        {"observation": seen[:, :-1], "next": after | {"observation": seen[:, 1:]}}, [100, 30]
    )
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.9, lmbda=given)
    advantage.set_keys(reward=key)
    if key == "shaped":
        batch["next"].update({"shaped": reward, "reward": torch.zeros_like(reward)})
    _, expected = generalized_advantage_estimate(0.9, lmbda, seen[:, :-1], seen[:, 1:], **after)
    ours = advantage(imrl.InformationMarket()(batch))["learner", "value_target"]
    torch.testing.assert_close(ours, expected)


def test_padding_neither_follows_a_step_nor_counts_in_the_deviation():
    batch = three_steps(other=1).set(("collector", "mask"), torch.tensor([True, True, False]))
    batch["collector", "traj_ids"] = torch.zeros(3, dtype=torch.long)  # as a collector pads them
    batch["next", "learner", "reward"][2] = 1000
    critic = imrl.MosaicCritic(nn.Identity())
    found = imrl.MosaicAdvantage(critic, gamma=0.5, lmbda=0.5, floor=0)(batch)["learner"][:2]
    assert found["value_target"].flatten().tolist() == [3, 6]
    assert found["advantage"].flatten().tolist() == pytest.approx([-1, 1])


def test_a_learner_is_charged_its_chance_of_inquiring():
    batch = three_steps()
    batch["price"], batch["fee"] = torch.full((3, 1), 0.3), torch.full((3, 1), 0.2)
    batch["inquiry"] = torch.tensor([[1.0], [0], [1]])
    batch["inquiry_log_prob"] = torch.tensor([[0.2], [0.4], [1]]).log()
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0, floor=0)
    advantage(imrl.InformationMarket()(batch))
    targets = torch.tensor([[0.9], [0.7], [0.5]])
    torch.testing.assert_close(batch["learner", "value_target"], targets)
    deviation = (targets - batch["observation"]).std(correction=0)
    torch.testing.assert_close(batch["inquiry_cost"], (0.5 / deviation).expand(3, 1))


def test_rewards_that_are_already_summed_over_steps_are_refused():
    batch = MultiStep(0.5, 2)(three_steps()[None])
    with pytest.raises(imrl.ImrlError, match="MultiStep"):
        imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()))(batch)


def two_learners(active, done):
    """Three steps with rewards of 1 and values of 10. The flags are those of the second learner."""
    ones, flags = torch.ones(3, 2, 1), torch.tensor([[[1] * 3, active], [[0] * 3, done]])
    active, done = flags.bool().mT.unsqueeze(-1)
    after = {"observation": 10 * ones, "reward": ones, "done": done, "terminated": done}
    steps = {"agents": {"observation": 10 * ones, "active": active}}
    going_on = dict.fromkeys(["done", "terminated"], ones[:, 0] < 0)
    return TensorDict(steps | {"next": going_on | {"agents": after}}, [3])


@pytest.mark.parametrize("market", [False, True])
def test_nothing_follows_a_learner_that_ends_before_its_team(market):
    keys, batch = imrl.Keys("agents"), two_learners([1, 1, 0], [0, 1, 1])
    critic = imrl.MosaicCritic(nn.Identity(), keys=keys)
    advantage = imrl.MosaicAdvantage(critic, gamma=0.5, lmbda=1)
    advantage(imrl.InformationMarket(keys)(batch) if market else batch)
    assert batch["learner", "value_target"][:2, 1, 0].tolist() == [1.5, 1]


def test_the_coin_of_a_learner_that_sits_out_a_step_costs_nothing():
    keys, batch = imrl.Keys("agents"), two_learners([1, 0, 1], [0, 0, 0])
    ones = torch.ones(3, 2, 1)
    batch[keys.price], batch[keys.inquiry] = 4 * ones, 0 * ones
    batch["agents", "inquiry_log_prob"] = (ones / 2).log()
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity(), keys=keys), gamma=0)
    advantage(imrl.InformationMarket(keys)(batch))
    assert batch["learner", "value_target"][:, 1, 0].tolist() == [-1, 0, -1]


def test_each_learner_is_normalised_alone():
    keys = imrl.Keys("agents")
    batch = Guess(count=99, learners=2).rollout(3, break_when_any_done=False)
    batch["next", "agents", "reward"] = torch.randn(99, 3, 2, 1) * torch.tensor([[100.0], [1]]) + 7
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(MLP(2, 1), keys=keys), floor=0)
    found = advantage(imrl.InformationMarket(keys)(batch))["learner", "advantage"]
    moments = torch.cat(torch.std_mean(found, (0, 1), correction=0))
    assert moments.flatten().tolist() == pytest.approx([1, 1, 0, 0], abs=1e-4)


def test_an_explorer_is_normalised_over_the_episodes_at_its_own_price():
    batch = three_steps().set("price_kind", torch.tensor([[OWN], [RANGED], [OWN]]))
    batch["state"] = batch["next", "state"] = torch.zeros(3, 1)
    batch["next", "explorer", "reward"] = torch.tensor([[5.0], [1000], [3]])
    critic = imrl.MosaicCritic(nn.Identity(), nn.Identity())
    found = imrl.MosaicAdvantage(critic, gamma=0, floor=0)(batch)["explorer", "advantage"]
    assert found.flatten().tolist() == pytest.approx([1, 0, -1])


def test_a_recurrent_critic_starts_anew_in_each_environment_and_episode():
    gru, head = GRUModule(1, 4, in_key="observation", out_key="trace"), MLP(4, 1)
    critic = TensorDictSequential(gru, imrl.MosaicCritic(head, learner_key="trace"))
    seen, first = torch.randn(3, 7, 1), (torch.arange(7) % 4 == 0).expand(3, 7)[..., None]
    after = {"observation": seen[:, 1:], "reward": torch.zeros(3, 6, 1), "done": first[:, 1:]}
    after["is_init"] = torch.zeros_like(after["done"])
    batch = TensorDict(observation=seen[:, :6], is_init=first[:, :6], next=after, batch_size=[3, 6])
    expected = torch.cat([head(gru.gru(part)[0]) for part in seen[:, :6].split(4, 1)], 1)
    torch.testing.assert_close(imrl.MosaicAdvantage(critic)(batch)["learner", "value"], expected)
