"""Each term of the loss, and who learns from it."""

import copy
import math

import pytest
import torch
from games import MLP, Guess
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor, ValueOperator

import imrl
from imrl.keys import RANGED
from imrl.modules.base import find
from imrl.objectives.update import NonFiniteLoss


def game(form="binary", gate=None, actor=None, **options):
    env = Guess(count=128)
    policy = TensorDictSequential(
        imrl.InformationValue(MLP(3, 1)),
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


def test_a_plain_random_gate_is_not_drawn_again():
    coin = TensorDictModule(lambda price: torch.rand_like(price).round(), ["price"], ["inquiry"])
    loss, batch = game(gate=coin)
    assert loss(batch)["kl_approx"] < 1e-9


def test_mistakes_name_their_cause():
    loss, batch = game()
    with pytest.raises(imrl.ImrlError, match=r"loss\.advantage"):
        loss(batch.exclude("learner").reshape(-1))
    with pytest.raises(imrl.ImrlError, match="Add InformationMarket"):
        loss.advantage(batch.exclude(("next", "learner")))
    with pytest.raises(imrl.ImrlError, match="give MosaicCritic its net"):
        imrl.MosaicPPOLoss(loss.actor_network, imrl.MosaicCritic(MLP(2, 1)))
    with pytest.raises(TypeError, match="entropy_coef"):
        game(entropy_coef=0.1)


def test_no_step_is_taken_on_a_non_finite_loss():
    loss, batch = game()
    first = loss.actor_network[0]
    first.net = nn.Sequential(nn.BatchNorm1d(3), first.net)  # whose buffers learn too
    before = copy.deepcopy(loss.actor_network.state_dict())
    batch["next", "learner", "reward"][0] = torch.inf
    with pytest.raises(NonFiniteLoss):
        imrl.PPOUpdate(loss)(batch)
    torch.testing.assert_close(loss.actor_network.state_dict(), before)


def test_a_gate_that_the_loss_could_not_train_is_refused():
    with pytest.raises(imrl.ImrlError, match="could never learn"):
        game(gate=TensorDictModule(nn.Linear(1, 1), ["price"], ["inquiry"]))
    with pytest.raises(imrl.ImrlError, match="same Keys"):
        game(gate=imrl.InquiryGate(MLP(3, 1), keys=imrl.Keys(inquiry="ask")))


@pytest.mark.parametrize("owner", ["loss", "update"])
def test_weights_that_are_unfrozen_too_late_to_learn_are_refused(owner):
    gate = imrl.InquiryGate(MLP(3, 1)).requires_grad_(owner == "update")
    loss, batch = game(gate=gate)
    gate.requires_grad_(False)
    update = imrl.PPOUpdate(loss)
    update(batch)
    gate.requires_grad_(True)
    with pytest.raises(imrl.ImrlError, match=f"frozen when the {owner} was built"):
        update(batch) if owner == "update" else loss(batch)


def test_a_gate_may_write_truth_values():
    def estimated(dtype):
        torch.manual_seed(0)
        gate = TensorDictModule(lambda seen: seen[:, :1].to(dtype), ["observation"], ["inquiry"])
        loss, batch = game(gate=gate)
        return loss(batch)["loss_critic"]

    assert estimated(torch.bool) == estimated(torch.float32)


def test_a_stock_price_that_a_spread_would_overwrite_is_refused():
    price = stock((3, 1), ["state"], "price", torch.distributions.Bernoulli)
    _, *rest = game()[0].actor_network
    policy = TensorDictSequential(price, imrl.PriceSpread(), *rest)
    with pytest.raises(imrl.ImrlError, match="PriceSpread overwrites"):
        imrl.MosaicPPOLoss(policy, imrl.MosaicCritic(MLP(2, 1), MLP(3, 1)))


def test_each_stream_can_be_given_another_reward():
    loss, batch = game()
    batch["next", "a"], batch["next", "b"] = torch.randn(2, 128, 2, 1)
    loss.set_keys(reward="a", explorer_reward="b")
    loss.advantage(batch)
    torch.testing.assert_close(batch["learner", "value_target"], batch["next", "a"])
    torch.testing.assert_close(batch["explorer", "value_target"], batch["next", "b"])


def gradient(term, part):
    weights = list(part.parameters())
    found = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def reached(loss, batch):
    """The parts that each loss term sends a gradient to."""
    parts = dict(zip(["price", "gate", "message", "actor"], loss.actor_network.module, strict=True))
    parts["critics"] = loss.critic_network
    return {
        name: {key for key, part in parts.items() if gradient(term, part).any()}
        for name, term in loss(batch).items()
        if name.startswith("loss_")
    }


def test_each_term_reaches_only_its_own_parameters():
    assert reached(*game()) == {
        "loss_objective": {"price", "gate", "message", "actor"},
        "loss_entropy": {"gate", "message", "actor"},
        "loss_critic": {"critics"},
    }
    assert reached(*game(gate_bonus_coeff=0))["loss_entropy"] == {"message", "actor"}


def test_in_the_papers_form_the_gate_learns_through_the_action_and_the_message_does_not():
    loss, batch = game("relaxed", message_advantage="explorer", trust_region=0)
    batch["explorer", "advantage"].zero_()
    batch["inquiry_cost"].zero_()
    assert reached(loss, batch) == {
        "loss_objective": {"gate", "actor"},
        "loss_entropy": {"gate", "actor"},
        "loss_critic": {"critics"},
    }


@pytest.mark.parametrize(
    ("silent", "live"), [("learner", {"price", "message"}), ("explorer", {"gate", "actor"})]
)
def test_each_decision_follows_the_advantage_of_whoever_makes_it(silent, live):
    loss, batch = game(message_advantage="explorer", trust_region=0)
    batch[silent, "advantage"].zero_()
    assert reached(loss, batch.exclude("inquiry_cost"))["loss_objective"] == live


def test_the_rerouted_message_gradient_equals_plain_backpropagation():
    gradients = []
    for whose in ("learner", "explorer"):
        torch.manual_seed(0)
        loss, batch = game(message_advantage=whose)
        batch[whose, "advantage"] = batch["explorer", "advantage"]
        gradients.append(gradient(loss(batch)["loss_objective"], loss.actor_network[2]))
    torch.testing.assert_close(*gradients)


def test_unbought_messages_and_uncharged_prices_do_not_learn():
    loss, batch = game()
    batch["inquiry"].zero_()
    batch["message"] += 0.1
    batch["price_kind"] = torch.full_like(batch["price"], RANGED)
    assert set.union(*reached(loss, batch).values()) == {"gate", "actor", "critics"}
    assert not gradient(loss(batch)["loss_critic"], loss.critic_network.nets[1]).any()


def test_stock_modules_serve_as_gate_and_actor():
    gate = stock((3, 1), ["observation", "price"], "inquiry", torch.distributions.Bernoulli)
    actor = stock((7, 2), ["observation", "received"], "action", torch.distributions.Categorical)
    loss, batch = game(gate=gate, actor=TensorDictSequential(imrl.MessageMask(), actor))
    assert loss(batch)["kl_approx"] < 1e-9 and loss(batch)["gate_kl_approx"] < 1e-9
    assert reached(loss, batch)["loss_objective"] == {"price", "gate", "message", "actor"}


def test_a_gate_learns_in_front_of_a_frozen_actor():
    loss, batch = game()
    _, gate, message, actor = loss.actor_network.module
    frozen = (each.requires_grad_(False) for each in (message, actor))
    policy = TensorDictSequential(imrl.FixedPrice(0.1), gate, *frozen)
    assert gradient(
        imrl.MosaicPPOLoss(policy, loss.critic_network)(batch)["loss_objective"], gate
    ).any()


def test_the_objective_is_the_sum_of_its_parts_and_each_is_clipped_on_its_own_ratio():
    loss, batch = game(clip_epsilon=0.2)
    for name, ratio in (("action", 1.5), ("inquiry", 1.1), ("price", 0.5)):
        batch[f"{name}_log_prob"] -= torch.tensor(ratio).log()
    batch["learner", "advantage"].fill_(2)
    batch["explorer", "advantage"].fill_(-3)
    out = loss(batch.exclude("inquiry_cost"))
    names = "action_objective gate_objective price_objective loss_objective".split()
    assert [out[name].item() for name in names] == pytest.approx([-2.4, -2.2, 2.4, -2.2], abs=1e-5)
    assert out["kl_approx"].item() == pytest.approx(0.5 - math.log(1.5), abs=1e-5)


@pytest.mark.parametrize("form", ["binary", "relaxed"])
def test_the_gate_gets_the_gradient_of_its_expected_payment(form):
    loss, batch = game(form)
    gate, batch = loss.actor_network[1], batch[:1, :1].expand(100, 1).clone()
    batch["learner", "advantage"].zero_()
    batch["inquiry_cost"].fill_(3)
    gate.net.layers[-1].bias.data -= gate.logit(batch)[0, 0].detach()
    if form == "binary":  # a chance of 1 in 4, and exactly that share of purchases
        gate.net.layers[-1].bias.data -= math.log(3) / gate.dru.sharpness
        batch["inquiry"] = (torch.arange(100) < 25).float().view(100, 1, 1)
        batch["inquiry_log_prob"] = (0.75 - batch["inquiry"] / 2).log()
    else:
        batch["inquiry_noise"].zero_()
    slope = 3 * (
        0.25 * 0.75 * math.pi / math.sqrt(3) / gate.dru.sigma if form == "binary" else 0.25
    )
    assert gradient(loss(batch)["loss_objective"], gate)[-1].item() == pytest.approx(
        slope, rel=1e-4
    )


def test_the_entropy_loss_holds_the_actions_entropy_and_the_gates_mean_log_chance():
    loss, batch = game(entropy_coeff=0.5, gate_bonus_coeff=0.25)
    _, gate, _, actor = loss.actor_network.module
    for net, bias in ((gate.net, math.log(9) / gate.dru.sharpness), (actor.net, 0)):
        net.layers[-1].weight.data.zero_()
        net.layers[-1].bias.data.fill_(bias)
    expected = -0.5 * math.log(2) - 0.25 * (math.log(0.9) + math.log(0.1)) / 2
    assert loss(batch)["loss_entropy"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("free_frames", "free_share"), [(1000, 1), (0, 0.1)])
def test_a_price_is_held_in_free_episodes(free_frames, free_share):
    config = imrl.Config(trust_region=0.2, free_frames=free_frames)
    env, move = imrl.make_env(imrl.tasks.Doors, 4000, 0), 0.02
    policy = imrl.make_policy(config, env)
    loss = imrl.make_loss(config, env, policy)
    with torch.no_grad():
        batch = loss.advantage(imrl.InformationMarket()(env.carry(policy).rollout(1, policy)))
        find(policy, imrl.InformationValue)[0].net.layers[-1].bias += move
    # A small move changes a Gaussian's log-density by move / deviation, in the root mean square.
    drift = 4.5 * 0.2 * (move / 0.5) ** 2
    assert loss(batch)["price_drift"].item() == pytest.approx(free_share * drift, rel=0.2)


def test_the_critics_and_the_trust_regions_losses_are_squared_errors():
    loss, batch = game(critic_coeff=0.3, trust_region=0.7)
    critic = imrl.MosaicCritic(*loss.critic_network.nets, scale=10)
    loss = imrl.MosaicPPOLoss(loss.actor_network, critic, critic_coeff=0.3, trust_region=0.7)
    batch["message"] += torch.randn(128, 2, 4)
    batch["learner", "advantage"] = batch["explorer", "advantage"] = torch.zeros(128, 2, 1)
    errors = [
        (net(batch[view]) - batch[side, "value_target"] / 10).square().mean()
        for net, view, side in zip(
            critic.nets, ("observation", "state"), ("learner", "explorer"), strict=True
        )
    ]
    message = loss.actor_network[2].net(batch["state"]).tanh()
    drift = ((message - batch["message"]).square() * batch["inquiry"]).sum(-1).mean()
    out = loss(batch.exclude("inquiry_cost"))
    pair = out["loss_critic"] + out["loss_objective"], 0.3 * sum(errors) + 0.7 * drift
    torch.testing.assert_close(*pair)
    torch.testing.assert_close(*(gradient(each, loss) for each in pair))


def test_the_update_descends_the_sum_of_the_losses_and_a_subclasss_too():
    class Extended(imrl.MosaicPPOLoss):
        def forward(self, batch):
            return super().forward(batch).set("loss_mine", 3 * self.mine)

    loss, batch = game()
    loss = Extended(loss.actor_network, loss.critic_network)
    loss.mine = nn.Parameter(torch.zeros(()))
    total = sum(term for name, term in loss(batch).items() if name.startswith("loss_"))
    slope, before = gradient(total, loss), nn.utils.parameters_to_vector(loss.parameters())
    imrl.PPOUpdate(loss, lr=0.01, epochs=1, minibatch=256, max_grad_norm=1e9).step(batch)
    moved = nn.utils.parameters_to_vector(loss.parameters()) - before
    steep = slope.abs() > 1e-3  # where Adam's first step is the rate
    torch.testing.assert_close(moved[steep], -0.01 * slope[steep].sign(), atol=2e-4, rtol=0)
    assert loss.mine.item() == pytest.approx(-0.01, rel=0.01)


@pytest.mark.parametrize("stock_price", [True, False])
def test_a_price_under_a_key_that_the_loss_was_not_told_about_is_refused(stock_price):
    loss, _ = game()
    price = imrl.InformationValue(MLP(3, 1), keys=imrl.Keys(price="ask"))
    if stock_price:
        price = stock((3, 1), ["state"], "ask", torch.distributions.Bernoulli)
    with pytest.raises(imrl.ImrlError, match="'ask'"):
        imrl.MosaicPPOLoss(TensorDictSequential(price, loss.actor_network), loss.critic_network)


@pytest.mark.parametrize(
    ("old", "new", "penalty"), [(0.5, 0.4, 0), (0.9, 0.9999, 0), (0.9999, 0.9, 27.7)]
)
def test_a_sure_choice_that_turns_unsure_is_held(old, new, penalty):
    # ln((0.0001 - ln 0.9) / (0.0001 - ln 0.9999)) is 6.267, and (6.267 - 1) squared is 27.7.
    loss, batch = game(hold=0.5)
    chances = torch.tensor([new, 1 - new]).log().expand(128, 2, 2)
    loss.actor_network[-1].net.forward = lambda *_: chances
    batch["action"].zero_(), batch["action_log_prob"].fill_(old).log_()
    batch["learner", "advantage"].zero_()
    assert loss(batch)["action_objective"].item() == pytest.approx(0.5 * penalty, rel=0.01)


def test_a_minibatch_keeps_each_frames_text_with_its_numbers():
    frames = TensorDict(at=torch.arange(6), name=NonTensorStack(*"012345"), batch_size=[6])
    for part in imrl.minibatches(frames, 3):
        assert list(part["name"]) == [str(at) for at in part["at"].tolist()]


def test_a_stock_critics_large_errors_do_not_shrink_the_policys_step():
    def moved(stake):
        torch.manual_seed(0)
        env = Guess((stake,))
        actor = imrl.MosaicActor(MLP(1, 2), env.action_spec, informed=False)
        loss = imrl.MosaicPPOLoss(actor, ValueOperator(MLP(1, 1), ["observation"]))
        with torch.no_grad():
            batch = env.rollout(1, actor)
        before = torch.nn.utils.parameters_to_vector(actor.parameters())
        imrl.PPOUpdate(loss, epochs=1)(batch)
        return torch.nn.utils.parameters_to_vector(actor.parameters()) - before

    torch.testing.assert_close(moved(1e6), moved(1.0), atol=1e-5, rtol=0)


def test_a_critic_that_reads_a_trunk_must_hold_it_or_it_would_bootstrap_from_the_wrong_step():
    env, trunk = Guess(), imrl.Trunk(MLP(2, 3), "observation")
    actor = imrl.MosaicActor(MLP(3, 2), env.action_spec, view=trunk.features, informed=False)
    critic = imrl.MosaicCritic(MLP(3, 1), learner_key=trunk.features)
    batch = env.rollout(1, TensorDictSequential(trunk, actor))
    imrl.MosaicAdvantage(TensorDictSequential(trunk, critic))(batch)
    with pytest.raises(imrl.ImrlError, match="must itself hold"):
        imrl.MosaicAdvantage(critic)(batch)
