"""The loss as a TorchRL and PyTorch user meets it."""

import copy

import pytest
import torch
from games import MLP, Guess
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, ValueEstimators
from torchrl.objectives.value import GAE

import imrl

pytestmark = pytest.mark.usefixtures("short_play")
TERMS = ("loss_objective", "loss_critic", "loss_entropy")
TEAM = imrl.Task(lambda num_envs: Guess(count=num_envs, learners=2), group="agents")
KINDS = {
    "default": ("MiniGrid-LavaGapS5-v0", {}),
    "paper": ("MiniGrid-LavaGapS5-v0", {"preset": "paper"}),
    "standard": ("MiniGrid-LavaGapS5-v0", {"setup": "standard"}),
    "kept": ("imrl.tasks:Tracking", {"keep_message": True, "channel_cost": 0.1}),
    "recurrent": ("MiniGrid-LavaGapS5-v0", {"recurrent": True, "keep_message": True}),
    "sensors": ("imrl.tasks:diagnosis", {}),
    "team": (TEAM, {"share_parameters": False}),
}


def pipeline(kind="default", cast=None):
    source, settings = KINDS[kind]
    config, env = imrl.Config(**settings), imrl.make_env(source, 8, seed=0)
    policy = imrl.make_policy(config, env)
    loss = imrl.make_loss(config, env, policy).to(cast)
    imrl.advance_schedules(policy, 10**9)
    with torch.no_grad():
        batch = env.carry(policy).rollout(8, policy, break_when_any_done=False)
    return loss, imrl.InformationMarket(env.sets)(batch)


def total(terms):
    return sum(terms[name].sum() for name in TERMS if name in terms.keys())  # noqa: SIM118


def stock_players(real):
    net, names, kind = MLP(2, 2), ["logits"], torch.distributions.Categorical
    if real:
        net, names, kind = nn.Sequential(net, NormalParamExtractor()), ["loc", "scale"], TanhNormal
    head = TensorDictModule(net, ["observation"], names)
    actor = ProbabilisticActor(head, names, distribution_class=kind, return_log_prob=True)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = Guess(count=16, continuous=real).rollout(4, actor, break_when_any_done=False)
    return actor, ValueOperator(MLP(2, 1), ["observation"]), batch


@pytest.mark.filterwarnings("ignore:.*entropy")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"reduction": "sum"},
        {"reduction": "none"},
        {"entropy_bonus": False},
        {"samples_mc_entropy": 3},
        {"normalize_advantage": True},
        {"loss_critic_type": "l1"},
        {"loss_critic_type": "smooth_l1"},
        {"clip_value": 0.05},
        {"clip_value": True},
        {"clip_value": False},
        {"clip_epsilon": (0.1, 0.3)},
    ],
    ids=str,
)
def test_with_no_market_the_loss_and_its_gradient_equal_torchrls(option, real, padded):
    actor, critic, batch = stock_players(real)
    with torch.no_grad():
        batch = GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch).reshape(-1)
        for weight in (weights := [*actor.parameters(), *critic.parameters()]):
            weight += 0.2 * torch.randn_like(weight)
    batch.update({("collector", "mask"): torch.rand(64) < 0.7} if padded else {})
    options = {"clip_epsilon": 0.1, "entropy_coeff": 0.3, "critic_coeff": 0.7}
    options |= {"loss_critic_type": "l2"} | option
    unpadded = padded and "normalize_advantage" in option  # TorchRL's moments include padding
    options |= {"entropy_bonus": False} if unpadded else {}  # whose draws would then differ
    found = []
    for kind in (imrl.MosaicPPOLoss, ClipPPOLoss):
        torch.manual_seed(1)
        if kind is ClipPPOLoss and unpadded:
            batch = batch[batch["collector", "mask"]]
        out = kind(actor, critic, functional=False, **options)(batch)
        terms = {name: term for name, term in out.items() if name.startswith("loss_")}
        found.append((terms, torch.autograd.grad(total(out), weights)))
    assert out["clip_fraction"] > 0.1 and issubclass(imrl.MosaicPPOLoss, ClipPPOLoss)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "lmbda"),
    [(ValueEstimators.GAE, 0.3), (ValueEstimators.TD0, 0), (ValueEstimators.TD1, 1)],
)
def test_make_value_estimator_gives_torchrls_targets_under_the_keys_that_were_set(kind, lmbda):
    actor, critic, batch = stock_players(real=False)
    batch["next", "done"] = batch["next", "terminated"] = torch.rand(16, 4, 1) < 0.2
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    expected = GAE(gamma=0.5, lmbda=lmbda, value_network=critic)(batch.clone())["value_target"]
    loss = imrl.MosaicPPOLoss(actor, critic)
    loss.set_keys(value_target="goal", advantage="edge", reward="pay", done="end", terminated="out")
    loss.make_value_estimator(kind, gamma=0.5, **{"lmbda": 0.3} if lmbda == 0.3 else {})
    for old, new in (("reward", "pay"), ("done", "end"), ("terminated", "out")):
        batch["next"].rename_key_(old, new)
    estimated = loss.value_estimator(batch.clone())
    torch.testing.assert_close(estimated["goal"], expected)
    assert {"goal", "edge"} < set(loss.in_keys)
    assert total(loss(estimated.select(*loss.in_keys))).isfinite()


def test_a_batch_in_time_order_is_estimated_by_the_loss_itself():
    loss, batch = pipeline()
    twin = copy.deepcopy(loss)
    torch.testing.assert_close(total(loss(batch)), total(twin(twin.value_estimator(batch))))


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        (lambda *nets: imrl.MosaicPPOLoss(*nets, separate_losses=True), "separate_losses"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets, functional=True), "functional"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets, reduction="max"), "reduction"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets, loss_critic_type="l3"), "loss_critic_type"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets, entropy_coeff={"action": 1}), "entropy_coeff"),
        (
            lambda *nets: imrl.MosaicPPOLoss(*nets).make_value_estimator(ValueEstimators.VTrace),
            "VTrace",
        ),
        (lambda *nets: imrl.MosaicPPOLoss(*nets).make_value_estimator(shifted=True), "shifted"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets).set_keys(sample_log_prob="p"), "sample_log_prob"),
        (lambda *nets: imrl.MosaicPPOLoss(*nets).set_keys(action="move"), "'action'"),
    ],
)
def test_what_the_loss_cannot_honour_is_refused_by_name(mistake, name):
    with pytest.raises(imrl.ImrlError, match=name):
        mistake(*stock_players(real=False)[:2])


@pytest.mark.parametrize("kind", KINDS)
def test_in_keys_are_enough_and_out_keys_are_the_outputs(kind):
    loss, batch = pipeline(kind)
    out = loss.eval()(loss.value_estimator(batch))
    assert sorted(out.keys()) == sorted(loss.out_keys)
    assert {name for name in loss.out_keys if name.startswith("loss_")} == set(TERMS)
    assert (loss(batch.select(*loss.in_keys)) == out).all()
    assert max(each for name, each in out.items() if "kl_approx" in name) < 1e-7
    assert all(each is not None for each in torch.autograd.grad(total(out), loss.parameters()))


def test_padding_is_not_trained_on():
    loss, batch = pipeline()
    frames = loss.advantage(batch).reshape(-1)
    frames["collector", "mask"] = torch.arange(len(frames)) < 20
    torch.testing.assert_close(loss(frames).to_dict(), loss(frames[:20]).to_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_the_game_runs_in_float64(kind):
    loss, batch = pipeline(kind, torch.float64)
    out = loss(loss.value_estimator(batch))
    assert {each.dtype for each in out.values()} == {torch.float64} and out["kl_approx"] < 1e-14
    imrl.PPOUpdate(loss, epochs=1)(batch)


@pytest.mark.parametrize("kind", KINDS)
def test_the_game_runs_under_autocast(kind):
    with torch.autocast("cpu", cache_enabled=False):
        loss, batch = pipeline(kind)
        out = loss.eval()(loss.value_estimator(batch))
    total(out).backward()
    assert out["kl_approx"] < 1e-4 and all(each.grad.isfinite().all() for each in loss.parameters())
    torch.testing.assert_close(total(out), total(loss(batch)), atol=0.02, rtol=0.02)


class NoWaiting(TorchDispatchMode):
    """Fails at each operator that would make the host wait for a device."""

    WAITS = "_local_scalar_dense item nonzero masked_select equal is_nonzero _unique2".split()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list | tuple) and args[1]
        assert name not in self.WAITS
        assert not any(each is not None and each.dtype is torch.bool for each in masks or ())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_of_an_update_copies_to_the_host(kind):
    loss, batch = pipeline(kind)
    update, frames = imrl.PPOUpdate(loss), loss.value_estimator(batch).select(*loss.in_keys)
    with NoWaiting():
        for minibatch in imrl.minibatches(frames, 32, sequences=loss.recurrent):
            update.step(minibatch)


@pytest.mark.parametrize("kind", KINDS)
def test_the_policy_the_estimate_and_the_loss_stay_on_their_own_device(kind):
    loss, batch = pipeline(kind)
    loss, batch = loss.to("meta"), batch.to("meta")  # which mixes with no other, and has no values
    assert loss.actor_network(batch[:, 0].exclude("next"))[loss.sets[0].action].is_meta
    with NoWaiting():
        assert total(loss(loss.value_estimator(batch))).is_meta


def test_the_policy_and_the_loss_compile_whole():
    loss, batch = pipeline("recurrent")
    policy, frames = loss.eval().actor_network, loss.advantage(batch)
    step = torch.compile(policy, fullgraph=True, backend="eager")(
        batch[:, 0].exclude("action", "next")
    )
    assert "action" in step
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(total(compiled(frames)), total(loss(frames)))


def test_an_update_is_the_same_in_any_memory_layout():
    class Convolutional(nn.Sequential):
        def forward(self, image):
            planes = image.float().movedim(-1, -3).reshape(-1, 3, 7, 7)
            return super().forward(planes).view(*image.shape[:-3], -1)

    def stepped(layout):
        torch.manual_seed(0)
        env = imrl.make_env("MiniGrid-LavaGapS5-v0", 8, 0)
        nets = [Convolutional(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(100, n)) for n in (7, 1)]
        actor = imrl.MosaicActor(nets[0], env.action_spec, informed=False)
        loss = imrl.MosaicPPOLoss(actor, imrl.MosaicCritic(nets[1])).to(memory_format=layout)
        with torch.no_grad():
            batch = env.rollout(32, actor, break_when_any_done=False)
        imrl.PPOUpdate(loss, epochs=3)(batch)
        return nets[0][0].weight.detach()

    torch.testing.assert_close(
        stepped(torch.channels_last), stepped(torch.contiguous_format), rtol=1e-2, atol=1e-4
    )
