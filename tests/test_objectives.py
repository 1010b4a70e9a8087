import copy

import pytest
import torch
from games import MLP, Guess
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

import imrl
from imrl.objectives.update import ClippedAdam, NonFiniteLoss


def game(form="binary", gate=None, actor=None, **options):
    env = Guess(count=128)
    policy = TensorDictSequential(
        imrl.InformationValue(MLP(3, 1), warmup=0, ramp=0),
        gate or imrl.InquiryGate(MLP(3, 1), imrl.DRU(form)),
        imrl.ExplorerMessage(MLP(3, 4)),
        actor or imrl.MosaicActor(MLP(7, 2), env.action_spec),
    )
    loss = imrl.MosaicPPOLoss(policy, imrl.MosaicCritic(MLP(2, 1), MLP(3, 1)), **options)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = imrl.InformationMarket()(env.rollout(2, policy, break_when_any_done=False))
    return loss, loss.advantage(batch)


def stock(inputs, in_keys, out_key, distribution):
    logits = TensorDictModule(MLP(*inputs), in_keys, ["logits"])
    return ProbabilisticActor(
        logits, ["logits"], [out_key], distribution_class=distribution, return_log_prob=True
    )


def reached(loss, batch):
    """The parts that each loss term sends a gradient to."""
    parts = dict(zip(["price", "gate", "message", "actor"], loss.actor_network.module, strict=True))
    parts["critics"] = loss.critic_network

    def moves(term, part):
        weights = list(part.parameters()) if term.requires_grad else []
        found = weights and torch.autograd.grad(term, weights, allow_unused=True, retain_graph=True)
        return any(each is not None and each.any() for each in found)

    batch["message"] = batch["message"] + 0.1  # as after an update, so that the trust region pulls
    terms = {name: term for name, term in loss(batch).items() if name.startswith("loss_")}
    return {
        name: {key for key, part in parts.items() if moves(term, part)}
        for name, term in terms.items()
    }


SHARED = {"loss_price": {"price"}, "loss_critic": {"critics"}, "loss_trust_region": {"message"}}


def test_each_term_reaches_only_its_own_parameters():
    assert reached(*game()) == SHARED | {
        "loss_objective": {"actor", "message"},
        "loss_entropy": {"actor", "message"},
        "loss_gate": {"gate"},
        "loss_gate_bonus": {"gate"},
    }


def test_each_term_reaches_only_its_own_parameters_in_the_papers_form():
    assert reached(*game("relaxed", message_advantage="explorer")) == SHARED | {
        "loss_objective": {"actor", "gate"},
        "loss_entropy": {"actor", "gate"},
        "loss_cost": {"gate"},
        "loss_message": {"message"},
    }


def test_each_decision_follows_the_advantage_of_whoever_makes_it():
    for silent, live in [
        ("learner", {"loss_price", "loss_message"}),
        ("explorer", {"loss_gate", "loss_objective"}),
    ]:
        loss, batch = game(message_advantage="explorer")
        batch[silent, "advantage"].zero_()
        moving = {name for name, parts in reached(loss, batch).items() if parts}
        assert moving & {"loss_price", "loss_message", "loss_gate", "loss_objective"} == live


def test_the_rerouted_message_gradient_equals_plain_backpropagation():
    gradients = []
    for whose, term in [("learner", "loss_objective"), ("explorer", "loss_message")]:
        torch.manual_seed(0)
        loss, batch = game(message_advantage=whose)
        batch["learner", "advantage"] = batch["explorer", "advantage"]
        gradients.append(
            torch.autograd.grad(loss(batch)[term], list(loss.actor_network[2].parameters()))
        )
    torch.testing.assert_close(*gradients)


def test_unbought_messages_and_uncharged_prices_do_not_learn():
    loss, batch = game()
    batch["inquiry"].zero_()
    batch["price_charge"].zero_()
    out = loss(batch)
    out = sum(term for name, term in out.items() if name.startswith("loss_"))
    out.backward()
    for module in (loss.actor_network[0], loss.actor_network[2]):
        assert not any(each.grad is not None and each.grad.any() for each in module.parameters())


@pytest.mark.parametrize(
    "settings", [{}, {"preset": "paper"}, {"setup": "random"}, {"setup": "standard"}]
)
def test_ratios_start_at_one(settings):
    config, env = imrl.Config(**settings), imrl.make_env("MiniGrid-MemoryS7-v0", 8, 0)
    policy = imrl.make_policy(config, env)
    loss = imrl.make_loss(config, env, policy)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        batch = imrl.InformationMarket()(env.rollout(16, policy, break_when_any_done=False))
    minibatch = loss.advantage(batch).reshape(-1)[torch.randperm(128)[:50]]
    divergences = [value for name, value in loss(minibatch).items() if "kl_approx" in name]
    assert divergences and max(divergences) < 1e-9
    imrl.PPOUpdate(loss, lr=0.01)(batch)
    assert loss(minibatch)["kl_approx"] > 1e-5


def test_the_objective_equals_torchrls_clipped_loss():
    actor = stock((2, 2), ["observation"], "action", torch.distributions.Categorical)
    loss, batch = game(actor=actor)
    batch["action_log_prob"] += 0.3 * torch.randn(128, 2)
    theirs = ClipPPOLoss(actor, None, functional=False)
    theirs.set_keys(advantage=("learner", "advantage"))
    ours, expected = loss(batch)["loss_objective"], theirs(batch)["loss_objective"]
    assert isinstance(loss, ClipPPOLoss) and theirs(batch)["clip_fraction"] > 0.2
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, list(actor.parameters())) for each in (ours, expected))
    )


def test_stock_modules_serve_as_gate_and_actor():
    gate = stock((3, 1), ["observation", "price"], "inquiry", torch.distributions.Bernoulli)
    actor = stock((7, 2), ["observation", "received"], "action", torch.distributions.Categorical)
    loss, batch = game(gate=gate, actor=TensorDictSequential(imrl.MessageMask(), actor))
    assert loss(batch)["kl_approx"] < 1e-9 and loss(batch)["gate_kl_approx"] < 1e-9
    parts = reached(loss, batch)
    assert parts["loss_gate"] == {"gate"} and parts["loss_objective"] == {"actor", "message"}


def test_a_plain_random_gate_is_not_drawn_again():
    coin = TensorDictModule(lambda price: torch.rand_like(price).round(), ["price"], ["inquiry"])
    loss, batch = game(gate=coin)
    assert loss(batch)["kl_approx"] < 1e-9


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


def test_small_advantages_count_in_full_only_until_wide_ones_are_seen():
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0, floor=0.1)
    batch, sizes = three_steps()[:2].set("observation", torch.zeros(2, 1)), []
    for spread in [0.01] * 100 + [1] * 100 + [0.01] * 100:
        batch["next", "learner", "reward"] = torch.tensor([[spread], [-spread]]).float()
        sizes.append(advantage(batch)["learner", "advantage"][0].item())
    assert sizes[99::100] == pytest.approx([1 / 1.1, 1 / 1.1, 0.01 / 0.11], rel=1e-3)


def test_each_stream_can_be_given_another_reward():
    loss, batch = game()
    batch["next", "a"], batch["next", "b"] = torch.randn(2, 128, 2, 1)
    loss.set_keys(reward="a", explorer_reward="b")
    loss.advantage(batch)
    torch.testing.assert_close(batch["learner", "value_target"], batch["next", "a"])
    torch.testing.assert_close(batch["explorer", "value_target"], batch["next", "b"])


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


@pytest.mark.parametrize("options", [{}, {"form": "relaxed", "message_advantage": "explorer"}])
def test_the_update_descends_the_sum_of_the_losses_and_a_subclasss_too(options):
    class Extended(imrl.MosaicPPOLoss):
        def forward(self, batch):
            return super().forward(batch).set("loss_mine", 3 * self.mine)

    loss, batch = game(**options)
    total = sum(term for name, term in loss(batch).items() if name.startswith("loss_"))
    weights = list(loss.parameters())
    torch.testing.assert_close(
        loss.terms(batch).gradient(weights), torch.autograd.grad(total, weights)
    )
    extended = Extended(loss.actor_network, loss.critic_network)
    extended.mine = nn.Parameter(torch.zeros(()))
    imrl.PPOUpdate(extended, lr=0.01, epochs=1)(batch)
    assert extended.mine.item() == pytest.approx(-0.01, rel=0.01)


def test_the_critics_and_the_trust_regions_losses_are_squared_errors():
    loss, batch = game(critic_coeff=0.3, trust_region=0.7)
    batch["message"] += torch.randn(128, 2, 4)
    values, message = loss.critic_network.values(batch), loss.actor_network[2].of(batch["state"])
    errors = [
        (value - batch[name, "value_target"]).square().mean() for name, value in values.items()
    ]
    drift = ((message - batch["message"]).square() * batch["inquiry"]).sum(-1).mean()
    out = loss(batch)
    pair = out["loss_critic"] + out["loss_trust_region"], 0.3 * sum(errors) + 0.7 * drift
    torch.testing.assert_close(*pair)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, list(loss.parameters()), allow_unused=True) for each in pair)
    )


def test_mistakes_name_their_cause():
    loss, batch = game()
    with pytest.raises(imrl.ImrlError, match=r"loss\.advantage"):
        loss(batch.exclude("learner"))
    with pytest.raises(imrl.ImrlError, match="Add InformationMarket"):
        loss.advantage(batch.exclude(("next", "learner")))
    with pytest.raises(imrl.ImrlError, match="give MosaicCritic its net"):
        imrl.MosaicPPOLoss(loss.actor_network, imrl.MosaicCritic(MLP(2, 1)))(batch)
    with pytest.raises(TypeError, match="entropy_coef"):
        game(entropy_coef=0.1)


@pytest.mark.parametrize("max_norm", [0.01, 100])
def test_the_optimiser_equals_pytorchs_adam_with_clipping(max_norm):
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    theirs = copy.deepcopy(ours)
    adam, reference = (
        ClippedAdam(ours.parameters(), max_norm),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5),
    )
    for images in torch.randn(5, 4, 3, 3, 2).permute(0, 1, 4, 2, 3):
        norm = adam.step(torch.autograd.grad(ours(images).square().mean(), adam.parameters), 0.01)
        reference.zero_grad()
        theirs(images).square().mean().backward()
        assert norm == pytest.approx(
            nn.utils.clip_grad_norm_(theirs.parameters(), max_norm).item(), rel=1e-3
        )
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_no_step_is_taken_on_a_non_finite_loss():
    loss, batch = game()
    before = copy.deepcopy(loss.actor_network.state_dict())
    batch["next", "learner", "reward"][0] = torch.inf
    with pytest.raises(NonFiniteLoss):
        imrl.PPOUpdate(loss)(batch)
    torch.testing.assert_close(loss.actor_network.state_dict(), before)


def test_a_payment_on_every_step_of_an_endless_task_lowers_no_value():
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.5, lmbda=0.5)
    batch = three_steps()
    batch["next", "learner", "reward"] = batch["next", "reward"] - 0.25
    assert advantage(batch)["learner", "value_target"].flatten().tolist() == [2.125, 2.5, 3]


def test_the_rebate_moves_every_return_by_the_same_amount():
    advantage = imrl.MosaicAdvantage(imrl.MosaicCritic(nn.Identity()), gamma=0.5, lmbda=1)
    batch = three_steps(done=1, terminated=1)[:2]
    batch["next", "learner", "reward"] = torch.tensor([[0.7], [1.0]])
    moved = advantage(batch)["learner", "value_target"].flatten() - torch.tensor([1.2, 1.0])
    assert moved.tolist() == pytest.approx([0.2, 0.2])


def test_a_gate_that_the_loss_could_not_train_is_refused():
    with pytest.raises(imrl.ImrlError, match="could never learn"):
        game(gate=TensorDictModule(nn.Linear(1, 1), ["price"], ["inquiry"]))
    with pytest.raises(imrl.ImrlError, match="same Keys"):
        game(gate=imrl.InquiryGate(MLP(3, 1), keys=imrl.Keys(inquiry="ask")))
