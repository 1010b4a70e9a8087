"""The user's own environment, and the user's own message."""

import json
import re
from dataclasses import replace

import gymnasium
import numpy as np
import own_tasks
import pytest
import torch
from games import Guess
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.wrappers import TransformObservation, TransformReward
from own_tasks import Coin
from torchrl.envs import (
    GymWrapper,
    RenameTransform,
    SerialEnv,
    TransformedEnv,
    check_env_specs,
)

import imrl
from imrl import ImrlError, Task, make_env
from imrl.cli import main
from imrl.config import env_name
from imrl.modules.base import find

pytestmark = pytest.mark.usefixtures("short_frontier")
SHORT = {"num_envs": 128, "steps": 4, "minibatch": 512, "lr": 8e-3, "frames": 12_800}
SHORT |= {"final_episodes": 200, "progress": False}
TINY = SHORT | {"num_envs": 64, "frames": 1024, "final_episodes": 4, "checkpoint_every": 512}
WHOLE = {"observation": lambda x: x, "state": lambda x: x}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def vector(mode):
    return gymnasium.vector.SyncVectorEnv([Coin] * 4, autoreset_mode=mode)


@pytest.mark.parametrize(
    "source",
    [
        Coin,
        Coin(),
        "own_tasks:coin",
        lambda: Task(Coin),
        vector("NextStep"),
        vector("SameStep"),
        lambda num_envs: vector("Disabled"),
    ],
)
def test_every_kind_of_source_plays_the_same_game(source):
    env = make_env(source, 4, 0)
    check_env_specs(env)
    steps = env.rollout(40, break_when_any_done=False)
    steps = steps[steps.get("active", torch.ones(4, 40, 1, dtype=torch.bool))[..., 0]]
    calls, after = steps["observation"], steps["next"]
    assert len(steps) >= 120 and torch.equal(after["observation"], calls + 1)  # the true last too
    assert torch.equal(after["done"][:, 0], calls == 2) and torch.equal(
        after["state"], steps["state"]
    )
    assert torch.equal(after["reward"], ((steps["state"] > 0) == steps["action"][:, None]).float())


def test_the_frame_that_a_vector_env_spends_on_a_reset_counts_for_nothing():
    run = imrl.train(
        env=vector("NextStep"),
        **TINY | {"num_envs": 4},
        fixed_price=0.5,
        spread=False,
    )
    row = json.loads((run.folder / "metrics.jsonl").read_text())
    assert row["episodes"] == 1024 / 4 and row["train/inquiries"] == pytest.approx(
        3 * row["train/eq"]
    )
    assert row["train/paid"] == pytest.approx(0.5 * row["train/inquiries"])


def test_gymnasiums_own_vector_cartpole_follows_the_single_one():
    env, single = (
        make_env(Task("CartPole-v1", **WHOLE), 3, 0),
        gymnasium.make("CartPole-v1").unwrapped,
    )
    assert isinstance(env.engine.envs, CartPoleVectorEnv)
    steps = env.rollout(80, break_when_any_done=False).reshape(-1)
    assert steps["next", "done"].sum() > 3
    for step in steps:
        single.state, single.steps_beyond_terminated = step["state"].numpy(), None
        seen, reward, ended, _, _ = single.step(step["action"].item())
        np.testing.assert_allclose(step["next", "state"], seen, atol=1e-5)
        assert (step["next", "reward"], step["next", "terminated"]) == (reward, ended)


@pytest.mark.parametrize("count", [1, 3])
def test_the_vector_pendulum_plays_the_episodes_of_gymnasiums_single_one(count):
    def play(source):
        torch.manual_seed(1)
        env = make_env(Task(source, **WHOLE), count, 7)
        return env.engine.envs, env.rollout(430, break_when_any_done=False)

    (fast, ours), (_, theirs) = play("Pendulum-v1"), play(gymnasium.make("Pendulum-v1"))
    assert type(fast).__name__ == "Pendulums" and theirs["next", "truncated"].sum() == 2 * count
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), atol=1e-3, rtol=1e-3)


def test_a_registered_pendulum_keeps_its_arguments_time_limit_and_wrappers(monkeypatch):
    def first_steps(**changes):
        spec = replace(gymnasium.spec("Pendulum-v1"), id="Mine-v0", **changes)
        monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
        env = make_env(Task("Mine-v0", **WHOLE), 2, 0)
        return env.rollout(9, lambda state, observation: torch.zeros(2, 1))

    weightless = first_steps(kwargs={"g": 0.0}, max_episode_steps=5)
    assert weightless.shape == (2, 5) and not weightless["state"][..., 2].diff().any()
    clipped = gymnasium.wrappers.ClipReward.wrapper_spec(min_reward=-0.01, max_reward=0.0)
    assert first_steps(additional_wrappers=(clipped,))["next", "reward"].min() >= -0.0101
    with pytest.raises(ImrlError, match="would start anew"):
        first_steps(additional_wrappers=(gymnasium.wrappers.NormalizeReward.wrapper_spec(),))


@pytest.mark.parametrize("stake", [0.001, 1000])
def test_the_defaults_follow_the_reward_scale(stake):
    run = imrl.train(env=lambda: Coin(stake), **SHORT)
    means = run.summary
    assert means["return"] > 2.9 * stake and 0.003 < means["paid"] / means["return"] < 0.5
    assert imrl.evaluate(run, price=stake, episodes=200)["return"] < 1.8 * stake


def test_a_torchrl_env_learns_with_real_actions(short_play):
    settings = SHORT | {"num_envs": 256, "steps": 2, "frames": 15_360}
    settings |= {"fixed_price": 0.05}  # so short a run may not settle a learned one
    run = imrl.train(env=lambda num_envs: Guess((1.0,), num_envs, continuous=True), **settings)
    assert run.summary["return"] > 0.95


def test_a_single_torchrl_env_with_one_hot_actions_is_batched():
    task = Task(
        GymWrapper(gymnasium.make("CartPole-v1")), observation="observation", state="observation"
    )
    steps = make_env(task, 3, 0).rollout(60, break_when_any_done=False)
    pushed = (steps["next", "state"] - steps["state"])[..., 1] > 0
    assert torch.equal(pushed, steps["action"] == 1) and steps["next", "done"].any()
    env = make_env(task, 3, 0)
    with pytest.raises(ImrlError, match="a choice is an index"):
        env.step(env.reset().set("action", torch.eye(2)[[0, 1, 0]]))


def shown_as(space, show):
    """`Coin`, with its state shown in another space."""
    both = spaces.Dict(observation=spaces.Box(0, 1, (1,)), state=space, note=spaces.Text(5))
    return lambda: TransformObservation(
        Coin(),
        lambda seen: {
            "observation": np.zeros(1),
            "state": show(int(seen["state"][0] > 0)),
            "note": "a",
        },
        both,
    )


@pytest.mark.parametrize(
    ("space", "show", "encoder"),
    [
        (spaces.Discrete(3, start=-1), lambda coin: coin, "CategoryEncoder"),
        (spaces.MultiDiscrete([2, 4]), lambda coin: np.array([1, 3 * coin]), "CategoryEncoder"),
        (spaces.MultiBinary(2), lambda coin: np.array([coin, 0]), "VectorEncoder"),
        (
            spaces.Box(0, 255, (8, 8, 3), np.uint8),
            lambda coin: np.full((8, 8, 3), 200 * coin, np.uint8),
            "ImageEncoder",
        ),
        (
            spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1e4)]),
            lambda coin: (0, np.array([9000.0 + coin])),
            "DictEncoder",
        ),
    ],
)
def test_the_encoder_follows_the_space_and_can_read_it(space, show, encoder):
    run = imrl.train(env=shown_as(space, show), **SHORT | {"frames": 6144}, setup="complete")
    (message,) = find(run.policy, imrl.ExplorerMessage)
    assert type(message.net.encoder).__name__ == encoder and run.summary["return"] > 2.8


def test_a_sensor_is_bought_only_while_it_is_worth_its_price():
    cheap, dear = (
        imrl.train(env=own_tasks.sensor, **SHORT, fixed_price=price) for price in (0.2, 0.9)
    )
    assert (cheap.summary["eq"], dear.summary["eq"]) == (1, 0) and cheap.summary["return"] > 2.9
    assert not any(isinstance(each, imrl.ExplorerMessage) for each in cheap.policy.modules())


def test_the_learner_gets_its_own_view_and_nothing_else():
    step = make_env(
        Task(Coin, observation=["observation"], state=["state", "observation"]), 2
    ).reset()
    assert set(step["observation"].keys()) == {"observation"} and len(step["state"].keys()) == 2
    assert "state" not in make_env(Coin, 2).drop_state().reset()


def hidden():
    space = spaces.Dict(state=spaces.Box(-1, 1), calls=spaces.Box(0, 9))
    return TransformObservation(
        Coin(), lambda seen: {"state": seen["state"], "calls": np.ones(1)}, space
    )


def acting_in(space):
    env = Coin()
    env.action_space = space
    return env


ONE = Coin()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("Pendulum-v1", r"no 'state', so say what the explorer sees.*imrl\.Task"),
        (Task("Pendulum-v1", state=lambda x: x), "say what the learner sees"),
        (hidden, "say what the learner sees"),
        (lambda: GymWrapper(hidden()), "renames this environment's 'state'"),
        (
            Task(lambda num_envs: SerialEnv(num_envs, lambda: GymWrapper(hidden())), state="calls"),
            "renames this environment's 'state'",
        ),
        (Task(GymWrapper(gymnasium.make("CartPole-v1")), state="observation"), "what the learner"),
        (
            lambda: SerialEnv(4, lambda: GymWrapper(gymnasium.wrappers.NormalizeReward(Coin()))),
            "NormalizeReward would start anew",
        ),
        (lambda: gymnasium.wrappers.NormalizeReward(Coin()), "NormalizeReward would start anew"),
        (Task(Coin, state="stat"), r"'stat' cannot be read.*\['observation', 'state'\]"),
        (Task(Coin, state=lambda seen: seen["state"][0]), r"must begin with \[4\]"),
        (Task(Coin, state=lambda seen: seen["nothing"]), "raised KeyError"),
        (Task(shown_as(spaces.Text(3), str), state="state"), "Text is not supported"),
        (acting_in(spaces.Text(2)), "action space Text"),
        (lambda: ONE, "one environment twice"),
        (lambda: 7, "got int"),
        (lambda: Guess(count=5), "batch of 5, but num_envs is 4"),
        (Task(Coin, group="agents"), "no such group"),
        ("nowhere:factory", "cannot import the environment"),
    ],
)
def test_an_unfit_environment_names_its_cause(source, cause):
    with pytest.raises(ImrlError, match=cause):
        make_env(source, 4)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda: np.nan, "reward that is not finite"),
        (lambda: 1 / 0, "raised ZeroDivisionError at .*test_own_env"),
    ],
)
def test_a_failing_environment_stops_the_run_and_keeps_its_checkpoint(harm, cause, tmp_path, brisk):
    def failing():
        calls = iter(range(10**9))
        return TransformReward(Coin(), lambda reward: harm() if next(calls) == 75 else reward)

    with pytest.raises(ImrlError, match=cause):
        imrl.train(
            env=failing,
            **TINY | {"frames": 768, "num_envs": 8, "steps": 16, "checkpoint_every": 256},
            setup="standard",
            out=tmp_path,
        )
    assert imrl.load(tmp_path, env=Coin).frames == 512
    assert imrl.train(resume=tmp_path, env=lambda: Coin(), progress=False).frames == 768


def test_a_run_on_an_object_needs_it_again_and_keeps_its_measured_scale(tmp_path):
    run = imrl.train(env=Coin(50), **TINY, out=tmp_path)
    with pytest.raises(ImrlError, match="the object <Coin>"):
        imrl.evaluate(tmp_path)
    with pytest.raises(ImrlError, match="not the task that the run began on"):
        imrl.train(resume=tmp_path, env=own_tasks.cartpole)
    assert imrl.evaluate(tmp_path, Coin(50), episodes=9) == imrl.evaluate(run, episodes=9)
    loaded = imrl.load(tmp_path, env=Coin(1))
    ours, theirs = (find(each.policy, imrl.InformationValue)[0].scale for each in (loaded, run))
    assert ours == theirs > 0.5
    assert imrl.evaluate(imrl.load(tmp_path, env=Coin(50)), episodes=9) == imrl.evaluate(
        run, episodes=9
    )
    with pytest.raises(ImrlError, match="function at the top of a module"):
        imrl.sweep(envs=[Coin()], out="study")


def test_a_torchrl_class_that_takes_num_envs_is_a_factory():
    class Sized(Guess):
        def __init__(self, num_envs):
            super().__init__(count=num_envs)

    assert make_env(Sized, 3).batch_size == (3,)


def test_a_batch_of_a_fixed_size_sets_num_envs():
    assert imrl.train(env=Guess(count=5), frames=100, final_episodes=7).config.num_envs == 5


def test_a_torchrl_batch_has_a_label_before_it_has_started():
    assert env_name(SerialEnv(2, lambda: GymWrapper(Coin()))) == "<SerialEnv>"


def test_an_episode_that_never_ends_is_refused_and_costs_no_training(monkeypatch, tmp_path):
    monkeypatch.setattr("imrl.training.stage.LONGEST", 2)
    with pytest.raises(ImrlError, match="time limit"):
        imrl.train(env=Coin, **TINY | {"checkpoint_every": 10**6}, out=tmp_path)
    assert imrl.load(tmp_path, env=Coin).frames == 1024


def test_a_factory_may_not_hand_out_the_batch_that_is_in_training():
    batch = vector("Disabled")
    with pytest.raises(ImrlError, match="one environment twice"):
        imrl.train(env=lambda: batch, frames=8)


def test_a_whole_discrete_observation_keeps_its_categories():
    assert make_env(Task("FrozenLake-v1", **WHOLE), 2).observation_spec["state"].space.n == 16


@pytest.mark.parametrize("draw", [np.random.rand, lambda: torch.rand((), dtype=float).item()])
def test_no_global_draw_recurs_between_training_and_the_rounds_of_an_evaluation(draw):
    drawn = []

    def careless():
        return TransformReward(Coin(), lambda reward: drawn.append(draw()) or reward)

    run = imrl.train(env=careless, **TINY | {"num_envs": 4, "frames": 64})
    trained, drawn[:] = set(drawn), []
    imrl.evaluate(run, episodes=40)
    assert len(set(drawn) - trained) == 40 * 3


def test_a_torchrl_object_is_evaluated_as_it_was_trained(tmp_path, short_play):
    def coins():  # with one-hot actions
        space = spaces.Box(0, 1)
        return GymWrapper(TransformObservation(own_tasks.Plain(), lambda x: x["state"], space))

    env = TransformedEnv(coins(), RenameTransform(["observation"], ["state"], create_copy=True))
    run = imrl.train(
        env=env, **TINY | {"num_envs": 2, "frames": 32}, keep_message=True, out=tmp_path
    )
    assert imrl.evaluate(tmp_path, env, episodes=9) == imrl.evaluate(run, episodes=9)


@pytest.mark.parametrize("odd", [1.5, 300, [1, 2], None])
def test_an_observation_that_does_not_fit_is_quoted(odd):
    shown = []
    env = make_env(shown_as(spaces.Box(0, 255, (), np.uint8), lambda _: (shown or [0]).pop()), 3)
    shown.extend([odd, 0, 0])
    with pytest.raises(ImrlError, match=re.escape(f"the observation {odd} does not fit")):
        env.reset()


def test_an_environment_that_draws_from_numpys_stream_is_paired_in_an_audit():
    def careless():
        return TransformReward(Coin(), lambda reward: reward + np.random.rand())

    before = np.random.get_state()[1].copy()
    found = imrl.audit(imrl.train(env=careless, **TINY, fixed_price=0.1), episodes=40)
    assert found["audit"]["prices_shuffled"]["high"] == 0
    assert np.array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        (
            "own_tasks:cartpole",
            "--keep-message true --recurrent true --budget 0.5 --num-envs 8 --steps 4",
        ),
        ("own_tasks:relay_team", "--share-parameters false"),
    ],
)
def test_the_commands_take_a_users_task(env, flags, one_process, capsys):
    flags = f"--num-envs 2 --steps 8 --final-episodes 2 --out study {flags}".split()
    assert (
        main(["sweep", "--envs", env, "--setups", "standard", "immarl", "--frames", "32", *flags])
        == 0
    )
    folder = f"study/{env.replace(':', '%3A')}/immarl/seed-0"
    assert main(["eval", folder]) == 1 and "--allow-import" in capsys.readouterr().err
    assert main(["train", "--resume", folder, "--frames", "64", "--allow-import"]) == 0
    assert main(["eval", folder, "--allow-import", "--episodes", "3", "--audit"]) == 0
    assert imrl.report("study").table["seeds"].tolist() == [1, 1]


def test_a_float64_state_with_a_large_offset_keeps_its_digits():
    clock = shown_as(spaces.Box(0, np.inf, (1,), np.float64), lambda coin: np.array([1.7e9 + coin]))
    run = imrl.train(env=clock, **SHORT | {"frames": 6144}, setup="complete", keep_message=True)
    assert run.summary["return"] > 2.8
