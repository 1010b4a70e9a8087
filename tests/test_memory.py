"""A kept message and a recurrent learner."""

import pytest
import torch
from games import MLP
from own_tasks import Coin
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import TransformedEnv
from torchrl.modules import GRUModule

import imrl

SHORT = {"num_envs": 64, "steps": 8, "minibatch": 256, "lr": 5e-3, "frames": 40_960}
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


def collected(stock=False, **settings):
    config, env = imrl.Config(**settings), imrl.make_env("MiniGrid-LavaGapS5-v0", 6, 0)
    torch.manual_seed(0)
    policy = imrl.make_policy(config, env)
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
    for key in ("message_kept", "history_before"):
        assert batch[key].any() and torch.equal(
            batch[key][:, 1:], batch["next", key][:, :-1] * ~ended
        )


@pytest.mark.parametrize(
    "settings", [{"keep_message": True}, BOTH, {"recurrent": True, "setup": "standard"}]
)
def test_ratios_start_at_one_across_resets_and_batches(settings):
    loss, batch = collected(**settings)
    for weight in loss.actor_network[-1].parameters():
        weight.data.normal_(std=0.3)  # an undecided actor would hide a wrong memory
    with torch.no_grad():
        batch["action_log_prob"] = loss.actor_network[-1].replay(batch).score.log_prob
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
    assert loss.actor_network[2].net.dense.grad.any()


def test_memory_that_nothing_carries_is_an_error():
    env = imrl.make_env("MiniGrid-Empty-5x5-v0", 2)
    with pytest.raises(imrl.ImrlError, match=r"env\.carry"):
        imrl.make_policy(imrl.Config(keep_message=True), env)(env.reset())


@pytest.mark.parametrize(
    ("memory", "inquiries"), [({}, 3), ({"keep_message": True}, 1), ({"recurrent": True}, 1)]
)
def test_with_memory_one_purchase_serves_the_episode(memory, inquiries, tmp_path):
    means = imrl.train(env=Coin, **SHORT, **memory, fixed_price=0.3, out=tmp_path).summary
    assert means["return"] > 2.9 and means["inquiries"] == inquiries


def test_blank_memories_do_not_skew_the_states_moments(tmp_path):
    far = imrl.Task(Coin, state=lambda seen: seen["state"] + 100)
    run = imrl.train(env=far, **SHORT | {"frames": 4096}, keep_message=True, out=tmp_path)
    mean, deviation, _ = run.policy[2].net.encoder.moments.flatten().tolist()
    assert (mean, deviation) == pytest.approx((100, 1), abs=0.1)
