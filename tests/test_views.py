"""Sensors, masks, kinds of action and of number, and the stand-in for an environment."""

import json

import gymnasium
import numpy as np
import own_tasks
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from own_tasks import Plain, play, variant
from tensordict import TensorDict
from torchrl.data import Bounded, MultiCategorical, Unbounded
from torchrl.envs import GymWrapper, PettingZooWrapper, check_env_specs

import imrl
from imrl import ImrlError, Sensor, Task, make_env
from imrl.envs import blank_env
from imrl.envs.info import rows_of
from imrl.tasks import diagnosis

WHOLE = {"observation": lambda x: x, "state": lambda x: x}
MODES = ["NextStep", "SameStep", "Disabled"]


def showing(space, show):
    """`Plain`, with `show(env)` as its state."""
    both = Dict(observation=Box(0, 9, (1,)), state=space)
    return variant(
        observation_space=both, show=lambda self: Plain.show(self) | {"state": show(self)}
    )


def test_each_sensor_has_its_keys_its_price_and_its_raw_reading():
    env = make_env(diagnosis, 64, 0)
    check_env_specs(env)
    step = env.reset()
    assert env.prices == {"swab": 5, "scan": 40, "pulse": 2} and not make_env(Plain, 1).prices
    names = [(each.explorer, each.state, each.price, each.message) for each in env.sets]
    assert names[1] == ("scan", "state", "scan_price", "scan_message")
    assert step["scan_message"].shape == (64, 1)
    assert step["scan_message"].unique().tolist() == [120, 150]
    assert torch.equal(step["state", "swab"], step["swab_message"])
    assert set(step["state"].keys()) == {"observation", *env.prices}
    assert set(env.drop_state().reset().keys()) == {"observation", *env.done_keys}


def test_a_discrete_reading_is_one_hot_and_a_state_of_the_tasks_own_is_kept():
    source = showing(Discrete(3, start=5), lambda self: 6)
    step = make_env(Task(source, sensors={"gear": Sensor("state", 1)}), 1).reset()
    assert step["gear_message"].tolist() == [[0.0, 1.0, 0.0]] and step["state"].tolist() == [1]


@pytest.mark.parametrize("price", [-1, np.nan, np.inf, "5", None, True])
def test_a_price_must_be_a_finite_number_from_zero_up(price):
    with pytest.raises(ImrlError, match="price"):
        Sensor("state", price=price)


def test_taxis_mask_is_read_from_its_info():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    env, rules = make_env(Task(taxi, **WHOLE), 4, 0), gymnasium.make(taxi).unwrapped
    steps = env.rollout(30, break_when_any_done=False).reshape(-1)
    expected = np.array([rules.action_mask(state) for state in steps["state"].tolist()])
    assert np.array_equal(steps["action_mask"], expected) and not expected.all()
    assert steps["action_mask"].gather(1, steps["action"][:, None]).all()
    assert env.drop_state().reset()["action_mask"].dtype is torch.bool
    assert "action_mask" not in make_env(Task(taxi, **WHOLE, mask=False), 1).reset()


@pytest.mark.parametrize("mode", [None, *MODES])
def test_an_empty_mask_is_filled_at_an_end_and_refused_before_it(mode):
    def masked(until):
        one = variant(info=lambda self: {"action_mask": np.int8([0, self.t < until])})
        return one if mode is None else lambda: SyncVectorEnv([one] * 4, autoreset_mode=mode)

    after = play(masked(4))["next"]
    assert torch.equal(after["action_mask"].all(-1), after["observation"][..., 0] == 4)
    with pytest.raises(ImrlError, match="no legal action"):
        play(masked(3))


def choosing(sizes, mask):
    """`Plain`, with several choices and a mask in its info."""
    return variant(action_space=MultiDiscrete(sizes), info=lambda self: {"action_mask": mask})


def test_several_choices_have_their_masks_in_one_row():
    def masked(second):
        return choosing([2, 3], (np.int8([1, 0]), np.int8(second)))

    steps = play(masked([0, 0, 1]))
    assert steps["action_mask"][0, 0].tolist() == [True, False, False, False, True]
    assert (steps["action"] == torch.tensor([0, 2])).all()
    with pytest.raises(ImrlError, match="no legal action"):
        play(masked([0, 0, 0]))
    with pytest.raises(ImrlError, match=r"shape \[4\], but must have \[5\]"):
        play(masked([1, 1]))


ONLY = np.eye(4, dtype=np.int8)  # a mask for each action


@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        ([4, 4], ONLY[[1, 2]]),
        ([4, 4], [ONLY[1], ONLY[2]]),
        ([[2, 3], [4, 4]], ((ONLY[1, :2], ONLY[2, :3]), (ONLY[1], ONLY[2]))),
    ],
)
def test_a_batch_and_one_environment_take_a_mask_in_the_same_forms(sizes, mask):
    env = make_env(choosing(sizes, mask), 1)
    steps = env.rollout(4)
    assert (steps["action"].view(-1, 2) == torch.tensor([1, 2])).all()
    assert torch.equal(env.from_gymnasium("action_mask", mask), steps["action_mask"][:, 0])


def test_a_mask_that_could_reach_the_wrong_choice_is_refused():
    named = choosing([4, 4], {"attack": ONLY[2], "move": ONLY[1]})
    with pytest.raises(ImrlError, match="in the order of the choices"):
        make_env(named, 1)
    listed = Task(named, mask=[("action_mask", "move"), ("action_mask", "attack")])
    assert (play(listed)["action"] == torch.tensor([1, 2])).all()
    with pytest.raises(ImrlError, match=r"parts of \[4, 2\] entries, for choices among \[2, 4\]"):
        make_env(choosing([2, 4], (ONLY[1], ONLY[1, :2])), 1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (variant(info=lambda self: {"action_mask": [0, 1]} if self.t else {}), "a reset's has not"),
        (lambda: GymWrapper(variant(info=lambda self: {"action_mask": [0, 1]})()), "drops"),
    ],
)
def test_a_mask_that_would_go_unread_is_refused_unless_it_is_ignored(source, cause, short_play):
    with pytest.raises(ImrlError, match=cause):
        imrl.make_policy(imrl.Config(), make_env(source, 2))
    assert make_env(Task(source, mask=False), 2).scales.value > 0


def test_a_torchrl_environments_mask_is_read():
    space = Dict(dict(Plain.observation_space.items()) | {"action_mask": MultiBinary(2)})
    mask = {"action_mask": np.int8([0, 1])}
    source = variant(observation_space=space, show=lambda self: Plain.show(self) | mask)
    steps = play(lambda: GymWrapper(source(), categorical_action_encoding=True))
    assert steps["action"].all() and not steps["action_mask"][..., 0].any()


def test_each_pettingzoo_learner_has_its_own_mask():
    def masked():
        game = own_tasks.relay()._env
        reset, step = game.reset, game.step

        def told(outcome):
            for name, info in outcome[-1].items():
                info["action_mask"] = np.eye(2, dtype=np.int8)[int(name[-1]) % 2]
                info["action_mask"] *= name in game.agents
            return outcome

        game.reset, game.step = (lambda **how: told(reset(**how))), lambda a: told(step(a))
        return PettingZooWrapper(game, return_state=True, use_mask=True, done_on_any=False)

    steps = play(Task(masked, group="agent"))["agent"]
    active, mask = steps["active"][..., 0], steps["action_mask"]
    assert mask.shape == (4, 8, 3, 2) and mask[~active].all() and not active.all()
    assert (mask == torch.eye(2)[[0, 1, 0]])[active].all()


@pytest.mark.parametrize(
    ("space", "sizes", "last"),
    [
        (MultiDiscrete([[2, 3]], np.int16, start=[[5, -1]]), [2, 3], [[6, 1]]),
        (MultiDiscrete([4]), [4], [3]),
        (MultiBinary([2, 2]), [2, 2, 2, 2], [[1, 1], [1, 1]]),
    ],
)
def test_several_choices_reach_the_environment_in_its_own_space(space, sizes, last):
    taken = []
    env = make_env(variant(action_space=space, pay=lambda _, action: taken.append(action) or 0), 3)
    check_env_specs(env)
    assert type(env.action_spec) is MultiCategorical and env.action_spec.shape == (3, len(sizes))
    action = (torch.tensor(sizes) - 1).expand(3, -1)
    env.step(env.reset().set("action", action))
    assert taken[-1].tolist() == env.to_gymnasium(action[0]).tolist() == last
    assert all(each in space and each.dtype == space.dtype for each in taken)
    with pytest.raises(ImrlError, match="'action' must hold integers"):
        env.step(env.reset().set("action", action + 1))


def test_each_real_action_keeps_its_own_bounds():
    def spec(low, high):
        env = make_env(variant(action_space=Box(np.float32(low), np.float32(high))), 2)
        assert env.rollout(3)["action"].abs().max() < 10
        return env.action_spec

    mixed = spec([0, -np.inf, 5, -3.4e38], [1, np.inf, np.inf, 1e20])
    assert isinstance(mixed, Bounded) and mixed.low[1].tolist() == [0, -np.inf, 5, -np.inf]
    assert mixed.high[1].tolist() == [1, np.inf, np.inf, np.inf]
    assert isinstance(spec([-3.4e38], [3.4e38]), Unbounded)


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(
    "view", ["clock", ("info", "deep", "clock"), lambda _, info: info["clock"]]
)
def test_a_view_reads_the_info_of_its_own_step(view, mode):
    one = variant(info=lambda self: {"clock": self.t / 2, "deep": {"clock": self.t / 2}})
    source = one if mode is None else lambda: SyncVectorEnv([one] * 4, autoreset_mode=mode)
    steps = play(Task(source, state=view))
    for each in (steps, steps["next"]):
        assert torch.equal(each["state"], each["observation"][..., 0] / 2)


def test_a_number_in_info_may_be_an_integer_at_first_but_not_missing():
    steps = play(Task(variant(info=lambda self: {"wear": self.t and 0.5}), state="wear"))
    assert steps["state"][0, :2].tolist() == [0, 0.5]
    with pytest.raises(ImrlError, match=r"info\['wear'\] is missing"):
        play(Task(variant(info=lambda self: {} if self.t else {"wear": 0}), state="wear"))


def test_info_that_no_view_reads_may_hold_anything():
    chatty = variant(info=lambda self: {"alarm": [None, 0.5][self.bit], "queue": np.ones(self.t)})
    assert play(chatty)["next", "reward"].any()


@pytest.mark.parametrize("wrap", [lambda x: np.array([x]), lambda x: [[x]], torch.tensor, np.int8])
def test_a_reward_may_be_any_one_number(wrap):
    assert (play(variant(pay=lambda self, action: wrap(3)))["next", "reward"] == 3).all()


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, torch.float64), (3, torch.float32)])
def test_float64_is_kept_only_where_float32_would_lose_digits(offset, dtype):
    clock = showing(Box(0, np.inf, (1,), np.float64), lambda self: np.array([offset + self.bit]))
    env = make_env(Task(clock, message="state"), 32, 0)
    check_env_specs(env)
    for key in ("state", "message"):
        assert env.observation_spec[key].dtype is env.random_play.views[key].dtype is dtype
        assert env.reset()[key].unique().tolist() == [offset, offset + 1]


def test_a_function_gets_a_categorys_value_and_a_key_its_index():
    gears = showing(MultiDiscrete([3, 3], start=[5, -1]), lambda self: np.array([6, -1]))
    step = make_env(Task(gears, observation=lambda x: x["state"].float()), 1).reset()
    assert step["observation"].tolist() == [[6, -1]] and step["state"].tolist() == [[1, 0]]
    with pytest.raises(ImrlError, match="'state' must hold integers from 5 to 7"):
        make_env(showing(Discrete(3, start=5), lambda self: 2), 1).reset()


@pytest.mark.parametrize(("steps", "early"), [(300, 0), (3000, 0), (1000, 0.01)])
def test_the_scale_of_a_late_reward_is_found(steps, early):
    late = variant(steps=steps, pay=lambda self, _: 5e4 if self.t == steps - 1 else early)
    assert 1e4 < make_env(late, 1).scales.value <= 5e4


def test_the_scales_follow_the_discount():
    random_play = make_env(variant(steps=2, pay=lambda self, action: 10), 1).random_play
    assert random_play.scales(0) == (10, 10)
    assert random_play.scales(1) == (13, 16)  # the returns are 20 and 10


def test_minigrids_scales_are_measured_too():
    def dear():
        return gymnasium.wrappers.TransformReward(gymnasium.make(name), lambda each: 100 * each)

    name = "MiniGrid-Dynamic-Obstacles-5x5-v0"
    assert make_env(name, 1).scales.value == pytest.approx(1, abs=0.1)
    assert make_env(dear, 1).scales.value == pytest.approx(100, abs=10)


@pytest.mark.parametrize(
    "task",
    [
        "MiniGrid-MemoryS7-v0",
        diagnosis,
        own_tasks.two_explorers,
        own_tasks.relay_team,
        "imrl.tasks:Tracking",
        variant(action_space=Box(np.float32([0, 1]), np.float32([np.inf, 2]))),
        showing(Tuple([Discrete(2), MultiDiscrete([2, 3])]), lambda self: (0, [1, 2])),
    ],
)
def test_a_blank_environment_has_the_same_shapes_and_cannot_be_played(task, short_play):
    env = make_env(task, 3)
    blank = blank_env(json.loads(json.dumps(env.describe(), allow_nan=False)))
    for name in "specs sets learners objects prices on_grid actions action_shape scales".split():
        assert getattr(blank, name) == getattr(env, name)
    real, stand_in = (imrl.make_policy(imrl.Config(), each).state_dict() for each in (env, blank))
    assert {key: real[key].shape for key in real} == {key: stand_in[key].shape for key in stand_in}
    for attempt in (blank.reset, lambda: blank.step(env.rand_action(env.reset()))):
        with pytest.raises(ImrlError, match="env="):
            attempt()


def test_one_environments_values_become_what_the_batch_would_write():
    space = Dict(gear=Discrete(3, start=5), at=Box(0, 9, (2,), np.uint8))
    value = {"gear": 6, "at": [3, 4]}
    source = showing(space, lambda self: value)
    source.action_space, source.info = Discrete(2, start=-3), lambda self: {"action_mask": [0, 1]}
    env = make_env(Task(source, message=("state", "gear")), 1)
    step, blank = env.reset(), blank_env(env.describe())
    given = {"state": value, "message": np.int64(6), "observation": 0, "action_mask": [0, 1]}
    made = {key: blank.from_gymnasium(key, each) for key, each in given.items()}
    torch.testing.assert_close(step.clone().update(made).to_dict(), step.to_dict())
    assert blank.to_gymnasium(torch.tensor([1])) == -2 == blank.to_gymnasium(1)
    for key, wrong, cause in [
        ("observation", [1, 2], r"'observation' has the shape \[2\], but must have \[1\]"),
        ("observation", [np.nan], "'observation' holds a number that is not finite"),
        ("observation", [-1e300], "'observation' holds a number too large for float32"),
        ("observation", None, "'observation' must hold numbers"),
        ("message", 8, "'message' must hold integers from 5 to 7"),
        ("message", 5.5, "'message' must hold integers"),
        ("state", {"gear": 6}, "'state' must be a dict with the keys"),
        ("state", value | {"at": [3, 400]}, r"'state'\['at'\] must hold integers that fit uint8"),
        ("action_mask", [0, 0], "no legal action"),
    ]:
        with pytest.raises(ImrlError, match=cause):
            blank.from_gymnasium(key, wrong)


def test_a_vector_info_is_dealt_out_by_its_flags_at_any_depth():
    inner = TensorDict(speed=torch.tensor([3, 4]), batch_size=[2])
    info = {"a": [1, 2], "_a": [False, True], "inner": inner, "lone": np.array(5)}
    assert rows_of(info, 2) == [{"inner": {"speed": 3}}, {"a": 2, "inner": {"speed": 4}}]
    assert rows_of(info, 2, "a") == [{}, {"a": 2}]


def test_a_function_that_changes_its_input_changes_no_other_view():
    def blanked(seen):
        seen["state"][:] = 0
        return seen["state"]

    steps = play(Task(Plain, observation=blanked, sensors={"eye": Sensor("state", 1)}))
    assert not steps["observation"].any()
    assert torch.equal(steps["eye_message"], play(Plain)["state"])


def test_a_function_gets_info_though_it_has_a_default_for_that():
    task = Task(variant(info=lambda self: {"t": self.t}), state=lambda x, info=None: info["t"])
    assert play(task, 4)["state"][0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("mask", [[0, -1e9], [0, 2], [0.5, 0.5]])
def test_a_mask_of_penalties_indices_or_chances_is_refused(mask):
    with pytest.raises(ImrlError, match="only 0 and 1"):
        play(variant(info=lambda self: {"action_mask": np.array(mask)}))


def test_an_entry_that_torchrl_cannot_name_matters_only_if_it_is_read():
    source = variant(observation_space=Dict({**Plain.observation_space, "device": Discrete(2)}))
    assert play(source)["state"].any()
    with pytest.raises(ImrlError, match="rename it"):
        play(Task(source, state="device"))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Task(Plain, observation=[]), "returns zeros"),
        (lambda: Task(Plain, observation=[0]), "For columns"),
        (lambda: Task(Plain, sensors={"shape": Sensor("state", 1)}), "another word"),
        (lambda: Task(Plain, sensors={"blood test": Sensor("state", 1)}), "letters, digits"),
        (lambda: variant(show=lambda self: {"state": [0.0]}), "must have the parts"),
        (lambda: variant(show=lambda self: None), "must have the parts"),
    ],
)
def test_a_natural_mistake_gets_its_remedy(make, cause):
    with pytest.raises(ImrlError, match=cause):
        play(make())
