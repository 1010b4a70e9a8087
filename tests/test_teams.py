"""Groups of learners and several explorers, through `train`."""

import json
import re
import runpy
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import own_tasks
import pytest
import torch
from games import Guess
from tensordict import TensorDict
from torchrl.data import Binary
from torchrl.envs import TensorDictPrimer, TransformedEnv, check_env_specs

import imrl
from imrl import Config, ImrlError, Task, make_env
from imrl.modules.base import find

pytestmark = pytest.mark.usefixtures("short_frontier", "short_play")
SHORT = {"num_envs": 256, "steps": 2, "minibatch": 512, "lr": 8e-3, "frames": 10_240}
SHORT |= {"final_episodes": 200, "progress": False}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def three(num_envs):
    return Guess((1.0,), num_envs, learners=3)


def own_states(seen):
    return seen["state"].view(-1, 3, 2)


@pytest.mark.parametrize(
    ("views", "share"), [({}, True), ({"state": own_states, "shared_state": False}, False)]
)
def test_each_learner_gets_its_own_message_and_pays_for_itself(views, share):
    task = Task(three, group="agents", **views)
    means = imrl.train(env=task, **SHORT, fixed_price=0.1, share_parameters=share).summary
    assert all(means[f"learner_{at}/return"] > 0.93 for at in range(3)) and means["episodes"] == 200
    assert (means["paid"], means["team/paid"]) == pytest.approx((0.1, 0.3))
    assert means["team/return"] == pytest.approx(3 * means["return"])


@pytest.mark.parametrize("share", [True, False])
def test_a_team_with_shared_weights_plays_at_another_size(share, brisk):
    def team(size):
        own = {"state": lambda seen: seen["state"].view(-1, size, 2), "shared_state": False}
        return Task(lambda num_envs: Guess((1.0,), num_envs, learners=size), group="agents", **own)

    small = {"num_envs": 8, "frames": 16, "final_episodes": 4, "keep_message": True}
    run = imrl.train(env=team(3), **SHORT | small, share_parameters=share)
    for subject in (run, run.folder):
        with nullcontext() if share else pytest.raises(ImrlError, match=r"team of .3., not .5."):
            assert "learner_4/return" in imrl.evaluate(subject, team(5), episodes=4)


@pytest.mark.filterwarnings("ignore:PettingZoo")
def test_each_learner_of_a_group_has_its_own_memory():
    own = {"state": lambda seen: seen["state"].view(-1, 3, 1), "shared_state": False}
    env = make_env(replace(own_tasks.relay_team, **own), 8, 0)
    config = Config(keep_message=True, recurrent=True)
    policy = imrl.make_policy(config, env, gate=imrl.RandomGate(0.5, keys=env.sets[0]))
    with torch.no_grad():
        batch = env.carry(policy).rollout(6, policy, break_when_any_done=False)
    now, after = batch["agent"], batch["next", "agent"]
    ended = batch["next", "done"][:, :-1, None]
    for key in ("message_kept", "history_before"):
        assert now[key].any() and torch.equal(now[key][:, 1:], after[key][:, :-1] * ~ended)
    assert torch.equal(after["message_kept"][:, 0].any(-1), now["inquiry"][:, 0, :, 0] > 0)
    update = imrl.PPOUpdate(imrl.make_loss(config, env, policy), lr=1e-12, epochs=1)
    assert update(imrl.InformationMarket(env.sets)(batch))["kl_approx"] < 1e-7


def test_unshared_learners_have_weights_of_their_own():
    env = make_env(Task(three, group="agents"), 2)
    shared, apart = (
        find(imrl.make_policy(Config(share_parameters=each), env), imrl.MosaicActor)[0]
        for each in (True, False)
    )
    assert len(list(apart.parameters())) == 3 * len(list(shared.parameters()))


def test_a_learner_that_has_finished_earns_pays_and_teaches_nothing():
    config = Config(fixed_price=0.25, spread=False)
    env = make_env(own_tasks.relay_team, 2, 0)
    check_env_specs(env)
    always = imrl.RandomGate(1, keys=env.sets[0])
    policy = imrl.make_policy(config, env, gate=always)
    means = imrl.evaluate(policy, env, episodes=4)
    assert [means[f"learner_{at}/paid"] for at in range(3)] == [0.25, 0.5, 0.75]
    assert (means["eq"], means["team/inquiries"]) == (1, 6)

    loss = imrl.make_loss(config, env, policy)
    with torch.no_grad():
        batch = env.rollout(6, policy, break_when_any_done=False)
    batch = loss.advantage(imrl.InformationMarket(env.sets)(batch))
    active = batch["agent", "active"]
    assert active[0, :, :, 0].int().tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]] * 2
    earned = batch["next", "explorer", "reward"] - batch["next", "agent", "reward"].sum(-2)
    assert earned[0, :, 0].tolist() == [0.75, 0.5, 0.25] * 2
    with torch.no_grad():
        before = loss(batch)
        for name in ("advantage", "value_target"):
            batch["learner", name][~active] = 100
        assert (loss(batch) == before).all()


def flagged(key, value, shape):
    """Three learners, and one more flag at `key`."""

    def make(num_envs):
        flag = {key: Binary(shape=shape, dtype=torch.bool)}
        primer = TensorDictPrimer(flag, default_value=value, expand_specs=True)
        return TransformedEnv(three(num_envs), primer)

    return Task(make, group="agents")


@pytest.mark.parametrize(("name", "shape"), [("mask", (3,)), ("active", (3, 1))])
def test_a_learner_that_is_away_before_it_has_finished_is_refused(name, shape):
    make_env(flagged(("agents", name), True, shape), 2).rollout(2)
    with pytest.raises(ImrlError, match="a learner is away"):
        make_env(flagged(("agents", name), False, shape), 2)


@pytest.mark.parametrize("key", ["action_mask", ("agents", "info", "action_mask")])
def test_a_mask_at_another_key_is_not_ignored(key):
    task = flagged(key, True, (3, 2))
    with pytest.raises(ImrlError, match=re.escape(f"mask={key!r}")):
        make_env(task, 2)
    assert make_env(replace(task, mask=key), 2).reset()["agents", "action_mask"].all()


def test_a_learner_that_is_not_active_receives_and_keeps_nothing():
    step = {"message": [[7.0], [8]], "inquiry": [[1.0], [1]], "active": [[True], [False]]}
    step = TensorDict(step | {"message_kept": torch.zeros(2, 4)}, [2])
    assert imrl.MessageMask()(step)["received"].tolist() == [[7, 1], [0, 0]]
    assert imrl.MessageMemory(1)(step)["next", "message_kept"][:, 0].tolist() == [7, 0]


def test_a_state_with_a_row_for_each_of_many_learners_is_no_picture():
    task = Task(
        lambda: Guess([1.0] * 8, 4, learners=8),
        group="agents",
        state=lambda seen: seen["state"].view(-1, 8, 9),
    )
    policy = imrl.make_policy(Config(), make_env(task))
    assert find(policy, imrl.nn.VectorEncoder) and not find(policy, imrl.nn.ImageEncoder)


def test_a_vmas_learner_moves_as_it_acts_and_does_not_see_its_goal():
    task = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "team.py"))["navigation"]
    env = make_env(task, 4, 0)
    steps = env.rollout(52, break_when_any_done=False)
    agents, after = steps["agents"], steps["next", "agents"]
    assert torch.equal(agents["observation"], agents["state"][..., :4])
    gained = agents["state"][..., 4:].norm(dim=-1) - after["state"][..., 4:].norm(dim=-1)
    torch.testing.assert_close(after["reward"][..., 0], gained, atol=1e-5, rtol=0)
    assert steps["next", "truncated"][:, 49].all() and not steps["next", "terminated"].any()


def test_the_learner_buys_from_the_explorer_that_knows():
    longer = {"num_envs": 128, "steps": 4, "frames": 30_720}
    run = imrl.train(env=own_tasks.two_explorers, **SHORT | longer)
    means = imrl.evaluate(run, price=0.2, episodes=200)
    assert (means["blind/inquiries"], means["knows/inquiries"]) == (0, 3) and means["return"] > 2.9
    assert means["knows/revenue"] == means["paid"] > 0 == means["blind/revenue"]
    assert run.summary["blind/revenue"] < 0.1 * run.summary["knows/revenue"]  # at their own prices
    assert imrl.report(run.folder).table["knows/inquiries"].item() == 3
    row = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert row["train/price"] == pytest.approx(
        (row["train/blind/price"] + row["train/knows/price"]) / 2
    )


def test_an_explorer_that_sees_part_of_the_state_can_sell_only_that():
    views = {
        "state": own_states,
        "explorers": {"scout": lambda seen: own_states(seen) * torch.tensor([1, 1, 0])[:, None]},
    }
    means = imrl.train(
        env=Task(three, group="agents", shared_state=False, **views), **SHORT, setup="complete"
    ).summary
    assert (
        min(means["learner_0/return"], means["learner_1/return"]) > 0.93
        and means["learner_2/return"] < 0.6
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group": "agent"}, r"\('agent', 'action'\) is missing.*group='agents'"),
        ({}, "group='agents'"),
        (
            {"group": "agents", "observation": "state"},
            r"\('agents', 'observation'\) has the shape \[2, 6\]",
        ),
        (
            {"group": "agents", "state": "state", "shared_state": False},
            r"\('agents', 'state'\) has the shape",
        ),
        ({"group": "agents", "explorers": {"learner": "state"}}, "cannot be named 'learner'"),
    ],
)
def test_a_wrong_group_or_shape_names_the_key(options, cause):
    with pytest.raises(ImrlError, match=cause):
        make_env(Task(three, **options), 2)
