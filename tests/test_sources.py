"""The environment that runs is the one that the user gave, and a run knows which that was."""

import json
import random
import threading
from contextlib import nullcontext
from dataclasses import replace

import gymnasium
import numpy as np
import own_tasks
import pandas as pd
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import (
    FilterObservation,
    FlattenObservation,
    RescaleAction,
    TimeLimit,
    TransformObservation,
    TransformReward,
)
from minigrid import wrappers
from minigrid.envs import EmptyEnv
from own_tasks import Coin, Plain, play, variant
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, StepCounter

import imrl
from imrl import ImrlError, Sensor, Task, make_env
from imrl.envs import identify, require_same_task
from imrl.envs.grid.tasks import encode_state
from imrl.tasks import diagnosis

EMPTY = "MiniGrid-Empty-5x5-v0"
CARTPOLE = own_tasks.cartpole
INNER = Plain()


@pytest.fixture
def register(monkeypatch):
    def register(entry_point, **options):
        monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", entry_point, **options))
        return "Own-v0"

    return register


def test_an_entry_points_wrappers_and_patches_are_kept(register):
    def patched():
        env = EmptyEnv(size=5)
        env._reward = lambda: 7
        return env

    taxed = register(lambda: TransformReward(EmptyEnv(size=5), lambda reward: reward - 1))
    assert play(taxed, 4)["next", "reward"].unique().tolist() == [-1]
    env = make_env(register(patched), 1)
    actions = iter(torch.tensor([2, 2, 1, 2, 2])[:, None])
    steps = env.rollout(5, lambda state, observation: next(actions))
    assert steps["next", "reward"].sum() == 7


@pytest.mark.parametrize(
    ("wrap", "codes"),
    [
        (lambda env: wrappers.ViewSizeWrapper(env, 3), True),
        (wrappers.FullyObsWrapper, True),
        (wrappers.ImgObsWrapper, True),
        (wrappers.RGBImgPartialObsWrapper, False),
        (wrappers.OneHotPartialObsWrapper, False),
        (wrappers.SymbolicObsWrapper, False),
        (wrappers.FlatObsWrapper, False),
    ],
)
@pytest.mark.parametrize("by_id", [True, False])
def test_the_learner_sees_what_minigrids_wrappers_give(wrap, codes, by_id, register, short_play):
    own = wrap(EmptyEnv(size=5))
    env = make_env(register(lambda: wrap(EmptyEnv(size=5))) if by_id else own, 2)
    step, seen = env.reset(), own.reset()[0]
    assert np.array_equal(step["observation"][0], seen["image"] if isinstance(seen, dict) else seen)
    assert np.array_equal(step["state"][0], encode_state(own.unwrapped))
    assert env.on_grid and (step["observation"].dtype is torch.uint8) == codes
    imrl.make_policy(imrl.Config(), env)(step)


def test_a_wrappers_extra_action_reaches_minigrid(register):
    class Jump(gymnasium.ActionWrapper):
        action_space = Discrete(8, start=1)

        def action(self, action):
            return 2 if action == 8 else 6

    env = make_env(register(lambda: Jump(EmptyEnv(size=5))), 2)
    after = env.step(env.reset().set("action", torch.tensor([7, 2])))["next", "state"]
    assert env.actions == 8 and after[:, 2, 1, 0].tolist() == [10, 1]


def test_a_minigrid_object_is_read_as_its_id_is_and_keeps_its_changes():
    own, by_id = gymnasium.make(EMPTY), make_env(EMPTY, 2)
    own.unwrapped.max_steps = 3
    env = make_env(own, 2)
    assert env.objects == by_id.objects and (env.reset() == by_id.reset()).all()
    assert env.rollout(9).shape == (2, 3)
    step = make_env(Task(own, observation=["image", "direction"]), 2).reset()
    assert step["observation", "direction"].tolist() == [0, 0]


def test_a_function_of_minigrids_bare_image_is_not_handed_the_state():
    whole = Task(wrappers.ImgObsWrapper(EmptyEnv()), observation=lambda x: x, state=lambda x: x)
    env = make_env(whole, 2)
    assert imrl.make_policy(imrl.Config(), env)(env.reset())["observation"].shape == (2, 7, 7, 3)


@pytest.mark.parametrize(
    "batch",
    [lambda make: SyncVectorEnv([make] * 2), lambda make: GymWrapper(make())],
    ids=["vector", "torchrl"],
)
def test_minigrids_codes_are_categories_inside_any_batch(batch):
    def images():
        return FilterObservation(gymnasium.make(EMPTY), ["image", "direction"])

    env = make_env(Task(lambda: batch(images), observation="image", state="image"), 2)
    assert env.observation_spec["state"].nvec[0, 0, 0].tolist() == [11, 6, 7]
    assert np.array_equal(env.reset()["state"][0], images().reset()[0]["image"])


def test_a_reseed_wrapper_chooses_the_levels():
    def level():
        return wrappers.ReseedWrapper(gymnasium.make("MiniGrid-FourRooms-v0"), seeds=[3])

    expected = make_env("MiniGrid-FourRooms-v0", 4, levels=[3]).reset()["state"]
    assert torch.equal(make_env(level, 4).reset()["state"], expected)


def peeking(inner, peek):
    """Its observation is the bit, as `peek` reads it from inside."""
    inner.reset(seed=0)
    return TransformObservation(inner, peek, inner.observation_space)


def through_a_closure():
    inner = Plain()
    return peeking(inner, lambda seen: seen | {"observation": np.float32([inner.bit])})


def through_a_default():
    inner = Plain()
    return peeking(inner, lambda seen, env=inner: seen | {"observation": np.float32([env.bit])})


def through_a_global():
    return peeking(INNER, lambda seen: seen | {"observation": np.float32([INNER.bit])})


@pytest.mark.parametrize("make", [through_a_closure, through_a_default, through_a_global])
def test_a_wrappers_function_reads_the_copy_that_it_is_in(make):
    steps = play(env := make())
    assert torch.equal(steps["observation"], steps["state"]) and steps["state"].std() > 0.3
    assert env.unwrapped.t == 0


def bit_of_inner():
    return np.float32([INNER.bit])


def test_a_copy_that_still_reaches_the_original_is_refused_and_leaves_it_whole():
    env = peeking(INNER, lambda seen: seen | {"observation": bit_of_inner()})
    with pytest.raises(ImrlError, match=r"still uses the original.*factory"):
        make_env(env, 2)
    assert env.step(0)[0]["state"] == INNER.bit


def test_gymnasiums_own_wrappers_can_be_copied():
    env = RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(1))
    assert play(Task(env, observation=lambda x: x, state=lambda x: x))["action"].min() >= 0


class Built(Plain, EzPickle):
    def __init__(self, stake=1):
        EzPickle.__init__(self, stake)
        self.stake = stake

    def pay(self, action):
        return self.stake


def test_a_copy_keeps_a_change_made_after_the_constructor_or_is_refused():
    env = Built()
    env.stake = 5
    assert (play(env)["next", "reward"] == 5).all()
    env.handle = threading.Lock()
    with pytest.raises(ImrlError, match=r"cannot be copied.*factory"):
        play(env)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.integers(2)),
        (lambda: np.random.default_rng(0), lambda rng: rng.integers(2)),
        (lambda: np.random.RandomState(0), lambda rng: rng.randint(2)),
        (lambda: random.Random(0), lambda rng: rng.randrange(2)),
        (torch.Generator, lambda rng: torch.randint(2, (), generator=rng)),
    ],
)
@pytest.mark.parametrize("as_object", [True, False])
def test_environments_with_their_own_generators_differ_and_follow_the_seed(make, draw, as_object):
    own = variant(
        __init__=lambda self: setattr(self, "parts", {"rng": make()}),
        draw=lambda self: int(draw(self.parts["rng"])),
    )
    first, again, other = (play(own() if as_object else own, 24, 4, s)["state"] for s in (0, 0, 1))
    assert len(first.unique(dim=0)) == 4
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("batch", "key"),
    [
        (lambda make: lambda num_envs: SyncVectorEnv([make] * num_envs), "state"),
        (lambda make: lambda: GymWrapper(FlattenObservation(make())), "observation"),
        (
            lambda make: (
                lambda num_envs: GymWrapper(
                    SyncVectorEnv(
                        [lambda: FlattenObservation(make())] * num_envs, autoreset_mode="SameStep"
                    )
                )
            ),
            "observation",
        ),
    ],
    ids=["vector", "torchrl", "both"],
)
def test_the_seed_reaches_own_generators_inside_a_batch(batch, key):
    own = variant(
        __init__=lambda self: setattr(self, "rng", np.random.default_rng(0)),
        draw=lambda self: self.rng.random(),
    )
    task = Task(batch(own), observation="observation", state=key)
    first, again, other = (make_env(task, 3, seed).reset()["state"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and len(torch.cat([first, other]).unique(dim=0)) == 6


class Walk(EnvBase):
    """Counts to 3. As TorchRL's own tasks can, it starts from any state that a reset is given."""

    def __init__(self, *batch):
        super().__init__(batch_size=batch)
        one = Unbounded((*batch, 1))
        self.observation_spec = Composite(state=one, observation=one, shape=batch)
        self.action_spec, self.reward_spec = Categorical(2, batch), one

    def _set_seed(self, seed):
        pass

    def _reset(self, given=None):
        zero = self.observation_spec.zero()
        return zero if given is None else zero.update(given.select("state", strict=False))

    def _step(self, given):
        state = given["state"] + 1
        return self.observation_spec.zero().update(
            {"state": state, "reward": state, "done": state >= 3, "terminated": state >= 3}
        )


@pytest.mark.parametrize("source", [Walk(), Walk(4), Walk(4).append_transform(StepCounter())])
def test_a_torchrl_task_does_not_begin_an_episode_where_the_last_one_ended(source):
    assert play(source)["state"][..., 0].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] * 4


def test_a_state_that_torchrl_would_not_reset_is_refused():
    env, each = Walk(4), Composite(shape=(4, 2))
    env.action_spec = Composite(team=each.clone().set("action", Categorical(2, (4, 2))), shape=[4])
    done = Categorical(2, (4, 2, 1), dtype=torch.bool)
    env.done_spec = Composite(team=each.clone().set("done", done), shape=[4])
    with pytest.raises(ImrlError, match="'done' at its root"):
        make_env(Task(env, group="team"))


def test_a_vector_environment_must_say_when_it_resets_and_then_do_as_it_says():
    envs = SyncVectorEnv([Plain] * 4)
    envs.metadata = {}
    with pytest.raises(ImrlError, match="autoreset_mode"):
        play(envs)
    envs.metadata = {"autoreset_mode": "SameStep"}
    with pytest.raises(ImrlError, match="must give final_obs"):
        play(envs)


def test_an_id_whose_vector_form_does_not_say_when_it_resets_is_stepped_singly(register):
    def silent(num_envs):
        envs = SyncVectorEnv([Plain] * num_envs)
        envs.metadata = {}
        return envs

    with pytest.warns(UserWarning, match="AutoresetMode"):
        steps = play(register(Plain, vector_entry_point=silent))
    assert steps["observation"][0, :, 0].tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(
    ("zero", "mode", "refused"),
    [
        (0, "NextStep", True),
        (0, "SameStep", True),
        (0, "Disabled", False),
        (0.0, "NextStep", False),
    ],
)
def test_a_vector_environment_cannot_cut_the_fractions_in_info_unseen(zero, mode, refused):
    worn = variant(info=lambda self: {"wear": 0.25 * self.t or zero, "unread": {1: 0.5}})
    task = Task(lambda: SyncVectorEnv([worn] * 4, autoreset_mode=mode), state=("info", "wear"))
    with pytest.raises(ImrlError, match="give a float") if refused else nullcontext():
        assert play(task)["state"][0, :4].tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"reset": lambda self, seed: Plain.reset(self)[0]}, r"reset must return \(observation, i"),
        ({"step": lambda self, action: Plain.step(self, action)[1:]}, "step must return"),
    ],
)
def test_the_old_gym_interface_is_named(members, cause):
    with pytest.raises(ImrlError, match=cause):
        play(variant(**members))


@pytest.mark.parametrize(
    "table",
    [
        np.zeros(2**17),
        torch.zeros(2**18),
        [[0.0] for _ in range(9999)],
        pd.Series(["a long text " * 9] * 2**17, dtype=object),
    ],
)
def test_an_object_whose_copies_would_not_fit_is_refused_at_the_first(table, monkeypatch):
    monkeypatch.setenv("IMRL_MAX_GB", "0.1")
    (env := Plain()).table = table
    with pytest.raises(ImrlError, match=r"of 1 MB each.* a factory"):
        make_env(env, 128)
    assert make_env(env, 2).batch_size == (2,)


@pytest.mark.parametrize("draw", [np.random.rand, random.random, lambda: torch.rand(()).item()])
def test_a_seed_covers_what_a_constructor_draws(draw):
    tilted = variant(__init__=lambda self: setattr(self, "tilt", draw()), pay=lambda s, _: s.tilt)
    first, again, other = (play(tilted, seed=seed)["next", "reward"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and len(torch.cat([first, other]).unique()) == 8


def test_one_vmas_environment_does_not_change_anothers_episodes():
    from torchrl.envs import VmasEnv

    task = Task(
        lambda num_envs: VmasEnv("navigation", num_envs=num_envs, n_agents=2, max_steps=2),
        group="agents",
        observation=("agents", "observation"),
        state=("agents", "observation"),
    )

    def episodes(meanwhile):
        env = make_env(task, 2, 0)
        step = env.reset()
        meanwhile()
        for _ in range(3):
            _, step = env.step_and_maybe_reset(step.update(env.full_action_spec.zero()))
        return step["state"]

    assert identify(make_env(task, 2))["name"] == "navigation"
    assert torch.equal(episodes(lambda: None), episodes(lambda: make_env(task, 3, 1).reset()))


@pytest.mark.parametrize("name", ["Plant-v0", "farm/Plant-v1", "Plant"])
def test_gymnasiums_module_and_id_form_is_an_id(name, tmp_path, monkeypatch):
    module = f"plant_{len(name)}"
    code = f"import gymnasium\ngymnasium.register({name!r}, 'own_tasks:Plain')"
    (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert play(f"{module}:{name}")["state"].any()
    with pytest.raises(ImrlError, match="unknown environment 'Plnt-v0'"):
        make_env(f"{module}:Plnt-v0")
    del gymnasium.registry[name]


def test_reset_gets_no_options_that_the_user_did_not_give():
    given = []
    noting = variant(
        reset=lambda self, seed, options=None: given.append(options) or Plain.reset(self)
    )
    assert play(noting)["next", "done"].any() and given == [None] * len(given)


def test_an_id_is_built_once_for_each_environment(register):
    built = []
    make_env(register(lambda: built.append(1) or Plain()), 3)
    make_env(register(lambda: built.append(1) or EmptyEnv()), 3)
    assert len(built) == 3 + 2  # the compiled engine's, and one whose objects are listed


@pytest.mark.parametrize(
    "source",
    ["CartPole-v1", "Pendulum-v1"]
    + [
        SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, autoreset_mode=mode)
        for mode in ("NextStep", "SameStep")
    ],
)
def test_a_step_counter_begins_new_episodes(source):
    env = make_env(replace(CARTPOLE, source=source), 4, 0).append_transform(StepCounter(15))
    steps = env.rollout(100, break_when_any_done=False)
    assert steps["next", "step_count"].max() == 15
    cut = steps["next", "truncated"][:, :-1, 0]
    assert (steps["state"][:, 1:] != steps["next", "state"][:, :-1])[cut].all()


def stored(source, count=2, seed=0):
    return json.loads(json.dumps(identify(make_env(source, count, seed)), allow_nan=False))


def unseedable():
    return variant(draw=lambda self: random.SystemRandom().randrange(2))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (CARTPOLE, Task("CartPole-v1", observation=lambda y: y[:, [0, 2]], state=lambda y: y + 0)),
        (CARTPOLE, replace(CARTPOLE, source=gymnasium.make("CartPole-v1"))),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", Task("MiniGrid-Dynamic-Obstacles-5x5-v0")),
        (Coin, Coin()),
        (diagnosis, "imrl.tasks:diagnosis"),
        (own_tasks.relay_team, own_tasks.relay_team),
        (unseedable(), unseedable()),
        2 * [Task(Plain, state=lambda x: x["state"] + torch.randn_like(x["state"]))],
        2 * [Task(variant(info=lambda self: {"bit": self.bit}), state="bit")],
    ],
)
def test_one_task_has_one_digest_whatever_its_seed_batch_or_spelling(one, other):
    before, env = stored(one), make_env(other, 3, 7).drop_state()
    assert identify(env)["digest"] == before["digest"] and len(json.dumps(before)) < 10_000
    require_same_task(env, before)


def test_batches_of_two_fixed_sizes_are_one_task():
    assert len({stored(SyncVectorEnv([Plain] * n), n)["digest"] for n in (2, 3, 40)}) == 1


def noted(**views):
    return Task(variant(info=lambda self: {"bit": self.bit, "time": self.t}), **views)


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (CARTPOLE, replace(CARTPOLE, observation=lambda x: x[:, 1::2]), "view 'observation'"),
        (CARTPOLE, replace(CARTPOLE, state=lambda x: 1.01 * x), "view 'state'"),
        (CARTPOLE, replace(CARTPOLE, message=lambda x: x), "view 'message'"),
        (EMPTY, "MiniGrid-Empty-Random-5x5-v0", "name is MiniGrid-Empty-Random-5x5-v0"),
        (EMPTY, Task(EMPTY, levels=[1]), "choice of levels"),
        (Plain, lambda: TimeLimit(Plain(), 3), "time limit is 3, and was None"),
        (Plain, variant(action_space=Discrete(3)), "action space"),
        (
            Plain,
            variant(observation_space=Dict(observation=Box(0, 9, (1, 1)), state=Box(0, 1))),
            "observation space",
        ),
        (noted(state="bit"), noted(state="time"), "view 'state'"),
        (*(noted(sensors={"eye": Sensor("bit", price)}) for price in (1, 2)), "list of prices"),
        (unseedable(), Task(unseedable(), state="observation"), "view 'state'"),
    ],
)
def test_another_task_has_another_digest_and_is_refused_by_what_differs(one, other, cause):
    before, env = stored(one), make_env(other, 2)
    assert identify(env)["digest"] != before["digest"]
    with pytest.raises(ImrlError, match=cause):
        require_same_task(env, before)


def test_tasks_that_pay_differently_have_different_digests():
    assert stored(Coin(1))["digest"] != stored(Coin(50))["digest"]
