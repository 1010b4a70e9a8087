"""A kept message and a recurrent learner."""

import pytest
import torch
from games import MLP
from own_tasks import Coin, variant
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical
from torchrl.envs import TransformedEnv
from torchrl.modules import GRUModule

import imrl
from imrl.modules.base import find

pytestmark = pytest.mark.usefixtures("short_frontier", "short_play")
SHORT = {"num_envs": 128, "steps": 4, "minibatch": 512, "lr": 8e-3, "frames": 15_360}
SHORT |= {"final_episodes": 200, "progress": False}
BOTH = {"keep_message": True, "recurrent": True}


def test_the_last_message_is_kept_and_ages():
    memory, kept, seen = imrl.MessageMemory(1), torch.zeros(1, 4), []
    for message, inquiry in [(0.3, 0), (0.5, 1), (torch.nan, 0), (-1, 1)]:
        step = {"message": [[message]], "inquiry": [[inquiry]], "message_kept": kept}
        kept = memory(TensorDict(step, [1]).float())["next", "message_kept"]
        seen.append(kept[0].tolist())
    after = lambda steps: [0.5 ** (steps / half) for half in (1, 4, 16)]  # noqa: E731
    expected = [[0] * 4, [0.5, *after(1)], [0.5, *after(2)], [-1, *after(1)]]
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(expected))


def test_readings_add_up_only_as_they_are_bought_and_their_sum_fades():
    memory, total = imrl.MessageSum(1), torch.zeros(1, 1)
    for message, inquiry in [(8, 1), *[(torch.nan, 0)] * 15, (-2, 1), *[(5, 0)] * 15]:
        step = {"message": [[message]], "inquiry": [[inquiry]], "message_sum": total}
        total = memory(TensorDict(step, [1]).float())["next", "message_sum"]
    assert total.item() == pytest.approx((8 / 4 - 2 / 2) / 4, abs=1e-5)


@pytest.mark.parametrize(
    ("chance", "steps"), [(0.6, range(100)), (0.2, range(4, 100, 5)), (0.05, [])]
)
def test_a_steady_chance_of_asking_opens_the_gate_in_execution_unless_it_is_slight(chance, steps):
    """At 0.2 the log-odds are -1.386, and three waits add 1.28 where four add 1.68."""
    dru = imrl.nn.DRU()
    logit = torch.tensor([[chance]]).logit() / dru.sharpness
    gate = imrl.InquiryGate(lambda seen, price: logit, dru)
    policy, urge, asked = TensorDictSequential(gate, imrl.Impatience(2)), torch.zeros(1, 1), []
    for at in range(100):
        with imrl.execution_mode():
            step = policy(TensorDict(observation=urge, price=urge, inquiry_urge=urge, batch_size=1))
        urge, asked = step["next", "inquiry_urge"], asked + [at] * int(step["inquiry"])
    assert asked == [*steps]


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 0), (BOTH, 1), ({"recurrent": True}, 1), ({"recurrent": True, "preset": "paper"}, 0)],
)
def test_only_a_gate_with_a_memory_is_impatient(settings, count):
    policy = imrl.make_policy(imrl.Config(**settings), imrl.make_env(Coin, 2))
    assert len(find(policy, imrl.Impatience)) == count


def test_a_kept_message_may_not_be_rebuilt_from_the_present_state():
    trunk = imrl.Trunk(MLP(3, 3), "state")
    message, spec = imrl.ExplorerMessage(MLP(3, 4), view=trunk.features), Bounded(0, 1, (3,))
    imrl.MessageMemory(4, TensorDictSequential(trunk, message), spec)
    with pytest.raises(imrl.ImrlError, match="'state' alone, but reads"):
        imrl.MessageMemory(4, message, spec)


def test_a_collector_carries_what_double_weights_write_as_doubles():
    env = imrl.make_env(imrl.tasks.Lake, 2)
    policy = imrl.make_policy(imrl.Config(**BOTH), env).double()
    options = {"frames_per_batch": 4, "auto_register_policy_transforms": False}
    batch = next(iter(Collector(env.carry(policy), policy, **options)))
    for key in ("price_noise", "price_draw", "message_kept", "history_before"):
        assert batch[key].dtype is batch["next", key].dtype is torch.float64


def collected(stock=False, **settings):
    config, env = imrl.Config(**settings), imrl.make_env("MiniGrid-LavaGapS5-v0", 6, 0)
    torch.manual_seed(0)
    policy = imrl.make_policy(config, env)
    imrl.advance_schedules(policy, 10**9)
    loss = imrl.make_loss(config, env, policy)
    collector = Collector(
        TransformedEnv(env) if stock else env.carry(policy),
        policy,
        frames_per_batch=6 * 40,
        postproc=imrl.InformationMarket(),
        auto_register_policy_transforms=stock,
    )
    batches = iter(collector)
    next(batches)
    return loss, loss.advantage(next(batches))


@pytest.mark.parametrize("stock", [False, True])
def test_memory_is_carried_within_episodes_and_cleared_between_them(stock):
    _, batch = collected(stock, **BOTH)
    ended = batch["next", "done"][:, :-1]
    assert ended.sum() > 3
    for key in ("message_kept", "message_since", "history_before"):
        assert batch[key].any() and torch.equal(
            batch[key][:, 1:], batch["next", key][:, :-1] * ~ended
        )


@pytest.mark.parametrize(
    "settings", [{"keep_message": True}, BOTH, {"recurrent": True, "setup": "standard"}]
)
def test_ratios_start_at_one_across_resets_and_batches(settings):
    loss, batch = collected(**settings)
    (actor,) = find(loss, imrl.MosaicActor)
    for weight in actor.parameters():
        weight.data.normal_(std=0.3)  # an undecided actor would hide a wrong memory
    with torch.no_grad():
        batch["action_log_prob"] = actor.get_dist(batch).log_prob(batch["action"])
    for part in imrl.minibatches(batch.select(*loss.in_keys), 80, sequences=loss.recurrent):
        assert loss(part)["kl_approx"] < 1e-9


def test_a_stock_gru_module_is_trained_on_sequences_too():
    env = imrl.make_env(Coin, 8, 0)
    policy = TensorDictSequential(
        GRUModule(1, 5, in_key="state", out_key="trace"),
        imrl.MosaicActor(
            MLP(5, 2), env.action_spec, informed=False, keys=imrl.Keys(observation="trace")
        ),
    )
    loss = imrl.MosaicPPOLoss(
        policy, imrl.MosaicCritic(MLP(1, 1), learner_key="state", keys=policy[1].keys)
    )
    collector = Collector(
        env,
        policy,
        frames_per_batch=80,
        postproc=imrl.InformationMarket(),
        auto_register_policy_transforms=True,
    )
    batch = next(iter(collector))
    assert imrl.PPOUpdate(loss, lr=1e-12, minibatch=20)(batch)["kl_approx"] < 1e-9
    loss(batch)["loss_objective"].backward()
    assert policy[0].gru.weight_hh_l0.grad.any()


def test_flat_minibatches_are_refused_for_a_recurrent_learner():
    loss, batch = collected(recurrent=True)
    with pytest.raises(imrl.ImrlError, match="sequences=True"):
        loss(imrl.minibatches(batch, 80)[0])


def test_a_kept_message_learns_from_steps_on_which_nothing_was_bought():
    loss, batch = collected(keep_message=True)
    batch["inquiry"].zero_()
    loss(batch)["loss_objective"].backward()
    assert find(loss, imrl.ExplorerMessage)[0].net.layers[-1].weight.grad.any()


def test_a_message_stays_kept_in_the_loss_after_its_age_has_faded():
    env = imrl.make_env(Coin, 2, 0)
    policy = imrl.make_policy(imrl.Config(keep_message=True, setup="complete"), env)
    step = env.carry(policy).rollout(2, policy)[:, 1].detach()
    step["message_kept"][:, -3:] = 0
    kept = step["message_kept"].clone()
    find(policy.eval(), imrl.MessageMemory)[0].rescore(step)
    assert kept.any() and torch.allclose(step["message_kept"], kept)


def test_a_relaxed_gate_may_not_keep_what_it_half_buys():
    config, env = imrl.Config(keep_message=True), imrl.make_env(Coin, 2)
    gate = imrl.InquiryGate(imrl.make_network(config, env, "observation", 1), imrl.DRU("relaxed"))
    with pytest.raises(imrl.ImrlError, match="needs the binary DRU"):
        imrl.make_loss(config, env, imrl.make_policy(config, env, gate=gate))


def test_memory_that_nothing_carries_is_an_error():
    env = imrl.make_env("MiniGrid-Empty-5x5-v0", 2)
    with pytest.raises(imrl.ImrlError, match=r"env\.carry"):
        imrl.make_policy(imrl.Config(keep_message=True), env)(env.reset())


@pytest.mark.parametrize("memory", [{"keep_message": True}, {"recurrent": True, "steps": 3}])
def test_with_memory_one_purchase_serves_the_episode(memory, tmp_path):
    means = imrl.train(env=Coin, **SHORT | memory, fixed_price=0.3, out=tmp_path).summary
    assert means["return"] > 2.9 and means["inquiries"] == 1  # of 3 steps


def test_blank_memories_do_not_skew_the_states_moments(tmp_path, monkeypatch):
    monkeypatch.setattr("imrl.envs.random_play.STEPS", 256)  # a short play's mean is too rough
    far = imrl.Task(Coin, state=lambda seen: seen["state"] + 100)
    run = imrl.train(env=far, **SHORT | {"frames": 4096}, keep_message=True, out=tmp_path)
    (moments,) = find(run.policy, imrl.nn.Standardise)
    assert (moments.mean.item(), moments.deviation.item()) == pytest.approx((100, 1), abs=0.1)


def test_the_actions_since_a_purchase_are_kept_latest_first():
    memory = imrl.ActionMemory(Composite(action=Categorical(2)))
    since, seen = torch.zeros(10), []
    for action, inquiry in [(0, 0), (1, 0), (1, 0), (0, 0), (0, 0), (1, 1)]:
        step = TensorDict(action=action, inquiry=[float(inquiry)], message_since=since)
        seen.append(since := memory(step)["next", "message_since"])
    fade = 0.5 ** (1 / 16)
    assert seen[1].tolist() == pytest.approx([fade / 4, 1 / 4, 0, 1, 1, 0, 0, 0, 0, 0])
    assert seen[4][2:].tolist() == [1, 0, 1, 0, 0, 1, 0, 1]
    assert seen[5].tolist() == [0, 1 / 4, 0, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("spec", "action", "code"),
    [
        (MultiCategorical([2, 3]), [1, 2], [0, 1, 0, 0, 1]),
        (Bounded(0, torch.tensor([4, torch.inf])), [3.0, 0.75], [1, 0.5, 0.693147]),
    ],
)
def test_several_choices_and_real_actions_are_kept_too(spec, action, code):
    memory = imrl.ActionMemory(spec)
    step = TensorDict(action=action, inquiry=[1.0], message_since=torch.ones(memory.size))
    since = memory(step)["next", "message_since"].view(5, -1)
    assert since[1].tolist() == pytest.approx(code) and not since[2:].any()


def test_the_history_is_pytorchs_gru_from_each_episodes_start():
    recurrence, seen = imrl.Recurrence(torch.nn.Identity(), 3, informed=False), torch.randn(1, 7, 3)
    first = torch.randn(1, 3)
    before = (first * (torch.arange(7) != 4)[:, None])[None]
    batch = TensorDict(observation=seen, history_before=before, batch_size=[1, 7])
    recurrence.rescore(batch)
    gru = torch.nn.GRU(3, 3)
    gru.load_state_dict(recurrence.gru.state_dict())
    parts = gru(seen[0, :4], first)[0], gru(seen[0, 4:])[0]
    torch.testing.assert_close(batch["history"][0], torch.cat(parts))


@pytest.mark.parametrize("settings", [{"keep_message": True}, BOTH])
@pytest.mark.parametrize(("silent", "moves"), [("explorer", False), ("learner", True)])
def test_a_kept_message_learns_on_the_explorers_advantage_alone(silent, moves, settings):
    loss, batch = collected(**settings, message_advantage="explorer", trust_region=0)
    batch[silent, "advantage"].zero_()
    out = loss(batch.exclude("inquiry_cost"))
    (out["loss_objective"] + (0 if moves else out["loss_entropy"])).backward()
    moved = {
        kind: any(each.grad is not None and each.grad.any() for each in part.net.parameters())
        for kind in (imrl.ExplorerMessage, imrl.MosaicActor, imrl.Recurrence)
        for part in find(loss, kind)
    }
    assert moved.pop(imrl.ExplorerMessage) == moves and set(moved.values()) == {not moves}


@pytest.mark.parametrize(("term", "moves"), [("loss_objective", True), ("loss_critic", False)])
def test_the_gate_trains_the_gru_that_it_reads_and_the_critic_does_not(term, moves):
    loss, batch = collected(recurrent=True)
    find(loss, imrl.MosaicActor)[0].net.layers[-1].weight.data.zero_()  # which passes no gradient
    loss(batch)[term].backward()
    gradient = find(loss, imrl.Recurrence)[0].gru["weight_hh_l0"].grad
    assert (gradient is not None and gradient.any()) == moves


def test_the_critic_alone_gets_a_clock_and_a_purchase_does_not_reset_it():
    config, env = imrl.Config(keep_message=True), imrl.make_env(variant(steps=33), 2, 0)
    policy = imrl.make_policy(config, env)
    batch = env.carry(policy).rollout(34, policy, break_when_any_done=False)
    clock = batch["episode_clock"][0]
    assert batch["inquiry"][0, :8].any() and not clock[[0, 33]].any()
    assert clock[[8, 16, 32], [0, 0, 1]].tolist() == pytest.approx([1.5, 2.25, 1.5], abs=1e-4)
    assert "episode_clock" in imrl.make_loss(config, env, policy).critic_network.in_keys
    assert "episode_clock" not in policy[:-1].in_keys
