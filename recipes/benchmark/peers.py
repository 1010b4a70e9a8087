"""Stable-Baselines3's PPO: on EnvPool, on single environments, and with a look as an action."""

import runpy
import sys
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation
from processes import CHECKOUT
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

ENVS, UNTUNED = 64, {"n_steps": 64, "batch_size": 512, "n_epochs": 3}  # on `Maintenance`
EVALUATE_EVERY = 100_000  # frames


@cache
def _tasks():
    """`imrl.tasks`, without the import of TorchRL, which the peer should not wait for."""
    with mock.patch.dict(sys.modules, {"imrl.envs": mock.Mock()}):
        return SimpleNamespace(**runpy.run_path(str(CHECKOUT / "imrl" / "tasks.py")))


def ppo(envs, hidden=64, **settings):
    """With the options that make it faster: ReLU, fused Adam and unchecked distributions."""
    torch.distributions.Distribution.set_default_validate_args(False)
    policy = {
        "net_arch": [hidden, hidden],
        "activation_fn": torch.nn.ReLU,
        "optimizer_kwargs": {"fused": True, "eps": 1e-5},
    }
    return PPO("MlpPolicy", envs, policy_kwargs=policy, device="cpu", **settings)


def _trainer(envs, steps, epochs, minibatch, hidden, threads=1):
    model = ppo(envs, hidden, n_steps=steps, n_epochs=epochs, batch_size=minibatch)
    frames = envs.num_envs * steps

    def advance():
        torch.set_num_threads(threads)
        model.learn(frames, reset_num_timesteps=False)
        return frames

    return advance


class Pool(VecEnv):
    """EnvPool's MiniGrid, whose observation is the learner's view as numbers."""

    def __init__(self, task, count):
        import envpool

        self.pool = envpool.make(f"MiniGrid-{task}-v0", "gymnasium", num_envs=count, num_threads=1)
        super().__init__(count, Box(0, 10, (7 * 7 * 3,), np.float32), self.pool.action_space)

    def flat(self, observation):
        return observation["image"].reshape(-1, 7 * 7 * 3).astype(np.float32)

    def reset(self):
        return self.flat(self.pool.reset()[0])

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.pool.step(self.actions)
        observation, done = self.flat(observation), terminated | truncated
        infos, ended = [{} for _ in done], np.flatnonzero(done)
        for i in ended:
            last = observation[i].copy()
            infos[i] = {"terminal_observation": last, "TimeLimit.truncated": not terminated[i]}
        if len(ended):
            observation[ended] = self.flat(self.pool.reset(ended.astype(np.int32))[0])
        return observation, reward, done, infos

    def get_attr(self, *args, **kwargs):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = lambda *args, **kwargs: None


def on_envpool(task, num_envs, **schedule):
    return _trainer(Pool(task, num_envs), **schedule)


def learners_view(task):
    """One environment that shows only what imrl's learner sees, with no monitor or checker."""
    if task == "Pendulum":
        env = gymnasium.make("Pendulum-v1", disable_env_checker=True)
        return TransformObservation(env, lambda seen: seen[:2], Box(-1, 1, (2,)))
    env = getattr(_tasks(), task)()
    space = env.observation_space["observation"]
    return TransformObservation(env, lambda seen: seen["observation"], space)


def on_single(task, num_envs, subprocesses=False, **schedule):
    vector = partial(SubprocVecEnv, start_method="fork") if subprocesses else DummyVecEnv
    return _trainer(vector([partial(learners_view, task)] * num_envs), **schedule)


class Looking(gymnasium.Wrapper):
    """`Maintenance`, where an action also says whether to pay for a look before the next one.

    The observation has what imrl's learner has: the machine's age, the last reading, the steps
    since, and whether the machine was replaced since. Rewards are in hundreds.
    """

    def __init__(self, price):
        super().__init__(_tasks().Maintenance())
        self.price, self.action_space = price, Discrete(4)
        self.observation_space = Box(0, np.inf, (9,))

    def reset(self, **options):
        self.kept = np.zeros(9, np.float32)
        return self.kept.copy(), self.env.reset(**options)[1]

    def step(self, action):
        look, replace = divmod(int(action), 2)
        seen, reward, terminated, truncated, info = self.env.step(replace)
        kept = self.kept
        if look:
            kept[:] = 0
            kept[seen["message"]] = 1
        else:
            kept[6] += 0.1
            kept[7] = replace or kept[7]
        kept[8] = seen["observation"][0] / 10
        paid = self.price if look and not truncated else 0
        return kept.copy(), (reward - paid) / 100, terminated, truncated, info


def maintenance(price, enough, cap, episodes, seed, settings):
    """Trains until a greedy evaluation nets `enough`, or for `cap` frames."""
    torch.set_num_threads(1)
    model = ppo(DummyVecEnv([partial(Looking, price)] * ENVS), seed=seed, **UNTUNED | settings)
    held_out, nets = VecMonitor(DummyVecEnv([partial(Looking, price)] * episodes)), []
    held_out.seed(2**20 + seed)
    for frames in range(EVALUATE_EVERY, cap + 1, EVALUATE_EVERY):
        model.learn(frames - model.num_timesteps, reset_num_timesteps=False)
        nets.append(100 * float(evaluate_policy(model, held_out, episodes)[0]))
        if nets[-1] >= enough:
            break
    return {"net": max(nets), "frames": frames, "capped": max(nets) < enough}
