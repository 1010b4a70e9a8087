"""Readings as real sensors give them: with codes, in odd types, and in shared buffers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeReward
from own_tasks import Plain, play, variant

import imrl
from imrl.modules.base import find

pytestmark = pytest.mark.usefixtures("short_frontier")


def showing(space, read):
    """`Plain`, with `read(env)` for its state."""
    return variant(
        observation_space=spaces.Dict(observation=spaces.Box(0, 9), state=space),
        show=lambda self: {"observation": np.float32([self.t]), "state": read(self)},
    )


def failing(env, reading, code):
    return np.full_like(reading, code) if env.np_random.random() < 0.05 else reading


def test_a_code_does_not_cost_a_float64_reading_its_digits():
    def read(env):
        return failing(env, np.float64([1e7 + env.bit / 5]), -1)

    seen = play(showing(spaces.Box(-1, 1e8, (1,), np.float64), read), 50)["state"]
    assert seen.unique().tolist() == [-1, 1e7, 1e7 + 0.2]


@pytest.mark.parametrize("steps", [2, 5, 8, 10])
def test_random_play_samples_every_step_of_an_episode(steps):
    times = imrl.make_env(variant(steps=steps), 2).random_play.views["observation"]
    assert times.unique().tolist() == list(range(steps))


def test_a_picture_is_read_though_some_frames_are_a_code(tmp_path):
    def read(env):
        return failing(env, np.float32(20 + env.bit + env.np_random.normal(size=(8, 8)) / 9), 9999)

    settings = {"num_envs": 32, "steps": 16, "lr": 5e-3, "frames": 10_240, "final_episodes": 200}
    task = showing(spaces.Box(0, 9999, (8, 8)), read)
    run = imrl.train(env=task, setup="complete", out=tmp_path, progress=False, **settings)
    assert find(run.policy, imrl.nn.ImageEncoder) and run.summary["return"] > 3.6  # a guess gets 2


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_counts_can_be_kept(dtype, short_play):
    task = showing(spaces.Box(0, 65535, (1,), dtype), lambda env: dtype([65535 * env.bit]))
    env = imrl.make_env(task, 4, 0)
    policy = imrl.make_policy(imrl.Config(keep_message=True), env)
    step = env.carry(policy).reset()
    for _ in range(6):
        _, step = env.step_and_maybe_reset(policy(step))
        assert set(step["state"].flatten().tolist()) <= {0, 65535}


def test_an_entry_of_info_that_starts_as_false_can_become_a_number():
    source = variant(info=lambda self: {"flow": self.t > 0 and self.t / 2})
    seen = play(imrl.Task(source, observation=("info", "flow")), 4)["observation"]
    assert seen[0].tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("shared_from", [0, 1])
def test_environments_may_answer_in_one_buffer(shared_from):
    buffer, told = np.zeros(1, np.float32), {}

    def read(env):
        buffer[0] = env.bit
        return buffer if env.t >= shared_from else buffer.copy()

    def info(env):
        told["bit"] = env.bit
        return told if env.t >= shared_from else dict(told)

    sharing = type("Sharing", (showing(spaces.Box(0, 1), read),), {"info": info})
    steps, expected = play(imrl.Task(sharing, observation=("info", "bit"))), play(Plain)["state"]
    assert torch.equal(steps["state"], expected)
    assert torch.equal(steps["observation"], expected[..., 0])


class Normalised(NormalizeReward):
    pass


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_running_averages_are_refused_in_a_subclass_and_in_other_processes():
    def batch(num_envs):
        makers = [lambda: NormalizeReward(Plain())] * num_envs
        return gymnasium.vector.AsyncVectorEnv(makers, context="fork")

    for source in (lambda: Normalised(Plain()), batch):
        with pytest.raises(imrl.ImrlError, match="NormalizeReward would start anew"):
            imrl.make_env(source, 2)
