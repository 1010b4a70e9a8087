import math

import pytest
import torch
from games import MLP
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

import imrl
from imrl import Keys


def chain(keys=None, form="binary", **price):
    keys = keys or Keys()
    return TensorDictSequential(
        imrl.InformationValue(MLP(3, 1), keys=keys, **price),
        imrl.InquiryGate(MLP(3, 1), imrl.DRU(form), keys=keys),
        imrl.ExplorerMessage(MLP(3, 4), keys=keys),
        imrl.MosaicActor(MLP(7, 5), Categorical(5), keys=keys),
    )


def frames(*batch):
    return TensorDict(
        observation=torch.randn(*batch, 2), state=torch.randn(*batch, 3), batch_size=batch
    )


@pytest.mark.parametrize("batch", [(), (6,), (2, 3)])
def test_the_chain_writes_the_documented_shapes(batch):
    out = chain()(frames(*batch))
    shapes = [out[key].shape[len(batch) :] for key in ("price", "inquiry", "message", "action")]
    assert shapes == [(1,), (1,), (4,), ()]
    assert out["message"].abs().max() <= 1 and 0 < out["price"].min() <= out["price"].max() <= 0.05


def test_every_key_can_be_renamed():
    keys = Keys(None, "o", ("world", "s"), "v", ("ask", "i"), "m", "u")
    out = chain(keys)(TensorDict({"o": torch.randn(2, 2), keys.state: torch.randn(2, 3)}, [2]))
    assert {"v", ("ask", "i"), "m", "u", "u_log_prob", "v_charge"} < set(out.keys(True))
    assert not {"price", "inquiry", "message", "action"} & set(out.keys())


@pytest.mark.parametrize("other", [-1.0, math.nan, math.inf])
def test_an_unbought_message_cannot_change_the_action(other):
    actor, outputs = chain()[-1], []
    batch = frames(200).set("inquiry", (torch.arange(200) < 100).float()[:, None])
    for message in (1.0, other):
        torch.manual_seed(1)
        outputs.append(actor(batch.clone().set("message", torch.full((200, 4), message))))
    for key in ("action", "action_log_prob"):
        assert torch.equal(outputs[0][key][100:], outputs[1][key][100:])
    assert not torch.equal(outputs[0]["action_log_prob"][:100], outputs[1]["action_log_prob"][:100])


def test_the_mask_works_alone():
    batch = TensorDict(message=[[0.5, -1.0]] * 2, inquiry=[[1.0], [0.0]], batch_size=[2])
    assert imrl.MessageMask()(batch)["received"].tolist() == [[0.5, -1, 1], [0, 0, 0]]


@pytest.mark.parametrize("form", ["binary", "relaxed"])
def test_execution_thresholds_the_gate_and_stills_the_price_but_samples_actions(form):
    policy, batch = chain(form=form, ceiling=None), frames(300)
    with imrl.execution_mode():
        first, second = policy(batch.clone()), policy(batch.clone())
    price = 0.01 * torch.log1p(policy[0].net(batch["state"]).exp())
    torch.testing.assert_close(first["price"], price)
    assert torch.equal(first["inquiry"], (policy[1].net(batch["observation"], price) > 0).float())
    assert not torch.equal(first["action"], second["action"])
    assert not torch.equal(policy(batch.clone())["inquiry"], first["inquiry"])


def test_eval_and_the_exploration_type_change_nothing():
    policy, batch = chain(), frames(50)
    torch.manual_seed(1)
    expected = policy(batch.clone())
    torch.manual_seed(1)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert (policy.eval()(batch.clone()) == expected).all()


def test_the_charge_follows_the_warm_up_and_the_ramp():
    policy, charges = chain(warmup=100, ramp=200), []
    for count in (0, 100, 150, 300, 999):
        imrl.advance_schedules(policy, count)
        charges.append(policy(frames(1))["price_charge"].item())
    assert charges == [0, 0, 0.25, 1, 1]


def test_real_actions_keep_to_their_bounds():
    spec = Bounded(torch.tensor([0.0, -5]), torch.tensor([1.0, -3])).expand(9, 2)
    action = imrl.MosaicActor(MLP(2, 4), spec, informed=False)(frames(500))["action"]
    assert action.amin(0).tolist() == pytest.approx([0, -5], abs=0.05)
    assert action.amax(0).tolist() == pytest.approx([1, -3], abs=0.05)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: chain()(frames(2).exclude("state")), "'state' is missing"),
        (lambda: chain()[1](frames(2)), "'price' is missing"),
        (lambda: imrl.InformationValue(MLP(3, 2))(frames(4)), r"'price' has the shape \[4, 2\]"),
        (
            lambda: imrl.MosaicActor(MLP(2, 4), Categorical(5), informed=False)(frames(4)),
            "actor's net",
        ),
        (lambda: imrl.MosaicActor(MLP(2, 4), OneHot(4)), "not OneHot"),
        (lambda: imrl.MessageMask(keys=[Keys(), Keys()]), "its own 'price'"),
        (lambda: imrl.RandomGate(1.5), "inquiry_rate cannot be 1.5"),
        (lambda: imrl.FixedPrice(-1), "fixed_price cannot be -1"),
    ],
)
def test_mistakes_name_their_cause(mistake, cause):
    with pytest.raises(imrl.ImrlError, match=cause):
        mistake()


def worker_env():
    env = imrl.make_env("MiniGrid-Empty-5x5-v0", 4)
    return env.append_transform(imrl.InformationMarket())


def test_workers_get_new_weights_and_the_ramped_charge():
    policy = imrl.make_policy(imrl.Config(fixed_price=0.2, warmup=100, ramp=100), worker_env())
    collector = MultiSyncCollector(
        [worker_env] * 2, policy, frames_per_batch=128, auto_register_policy_transforms=False
    )
    try:
        batches = iter(collector)
        first = next(batches).clone()
        with torch.no_grad():
            policy[1].net.dense[-1] = 100  # the gate's last bias
        imrl.advance_schedules(policy, 150)
        collector.update_policy_weights_()
        second = next(batches).clone()
    finally:
        collector.shutdown()
    assert 0.2 < first["inquiry"].mean() < 0.8 and second["inquiry"].all()
    assert torch.equal(first["next", "learner", "reward"], first["next", "reward"])
    torch.testing.assert_close(second["next", "learner", "reward"], second["next", "reward"] - 0.1)
