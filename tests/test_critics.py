"""What the default critic reads."""

import gymnasium
import own_tasks
import pytest
import torch
from gymnasium.spaces import Dict, Discrete

import imrl
from imrl import Config, tasks
from imrl.modules.base import find
from imrl.training.trainer import Trainer


class Loan(own_tasks.Plain):
    """Action 1 at the start earns 1, and costs 5 at the end. Only the observation shows a debt."""

    observation_space, steps = Dict(observation=Discrete(28), state=Discrete(2)), 13

    def show(self):
        self.debt = self.t and self.debt
        return {"observation": 2 * self.t + self.debt, "state": self.bit}

    def pay(self, action):
        if self.t == 0:
            self.debt = int(action)
            return float(action)
        return -5.0 * (self.debt and self.t == self.steps - 1)


@pytest.mark.parametrize(("critic_input", "net"), [(None, 0), ("state", -4)])
def test_a_late_cost_is_avoided_only_if_the_critic_sees_it_coming(critic_input, net):
    settings = {"num_envs": 64, "steps": 13, "lr": 8e-3, "frames": 26_000}
    config = Config(setup="standard", critic_input=critic_input, **settings)
    trainer = Trainer(config, imrl.make_env(Loan, 64, 0))
    while trainer.frames < config.frames:
        trainer.step()
    assert imrl.evaluate(trainer.policy, Loan, greedy=True, episodes=4)["return"] == net


def made(source, **settings):
    config, env = Config(**settings), imrl.make_env(source, 2)
    policy = imrl.make_policy(config, env)
    return env.carry(policy), policy, imrl.make_critic(config, env, policy)


@pytest.mark.filterwarnings("ignore:PettingZoo")
@pytest.mark.parametrize("share_parameters", [True, False])
@pytest.mark.parametrize("name", ["Plain", "relay_team"])
def test_a_value_follows_both_the_state_and_the_observation(name, share_parameters, short_play):
    env, policy, critic = made(f"own_tasks:{name}", share_parameters=share_parameters)
    with torch.no_grad():
        step = policy(env.reset())
        value = critic(step.clone())["learner", "value"]
        for key in (env.sets[0].observation, "state"):
            other = critic(step.clone().set(key, step[key] + 1))["learner", "value"]
            assert (other != value).all()


@pytest.mark.parametrize("source", ["MiniGrid-Empty-5x5-v0", tasks.diagnosis])
def test_a_state_that_holds_the_observation_is_read_alone(source, short_play):
    assert "observation" not in made(source)[2].in_keys


def test_a_view_of_the_users_own_on_minigrid_is_read_too(short_play):
    task = imrl.Task("MiniGrid-Empty-5x5-v0", observation=lambda x: x["observation"][:, 3, :, 0])
    assert "observation" in made(task)[2].in_keys


@pytest.mark.parametrize(("keep_message", "read"), [(False, []), (True, ["price_level"])])
def test_with_a_kept_message_the_price_comes_as_waves(keep_message, read):
    critic = made("MiniGrid-Empty-5x5-v0", keep_message=keep_message, fixed_price=1)[2]
    assert [each.key for each in find(critic, imrl.Trunk)] == read


def ending(terminated, truncated=lambda self: False):
    def step(self, action):
        seen, reward, *_ = own_tasks.Plain.step(self, action)
        return seen, reward, terminated(self), truncated(self), {}

    return own_tasks.variant(step=step)


def late_resets():
    return gymnasium.vector.SyncVectorEnv([own_tasks.Plain] * 2)


@pytest.mark.parametrize(
    ("source", "timed"),
    [
        (ending(lambda self: self.t == 300), True),
        (ending(lambda self: self.t == 9 or self.np_random.random() < 0.05), True),
        (late_resets, True),
        (ending(lambda self: self.bit == 1), False),
        (ending(lambda self: False, lambda self: self.t == 9), False),
        (tasks.Doors, False),
    ],
)
def test_the_critic_gets_the_time_if_episodes_terminate_at_a_fixed_one(source, timed):
    assert ("episode_clock" in made(source)[2].in_keys) == timed


def test_a_run_keeps_its_clock_whatever_is_measured_later(tiny, tmp_path, monkeypatch, brisk):
    def own(config, env):
        return imrl.make_policy(config, env)

    task, folder = own_tasks.Plain, tmp_path
    imrl.train(**tiny | {"env": task, "frames": 128}, setup=own, out=folder)
    monkeypatch.setattr("imrl.envs.random_play._has_deadline", lambda *_: False)
    runs = [imrl.load(folder, setup=own, env=env) for env in (None, task)]
    runs.append(imrl.train(resume=folder, setup=own, env=task, frames=256))
    assert all(find(run.policy, imrl.Clock) for run in runs)
