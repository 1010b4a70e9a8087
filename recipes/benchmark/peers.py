"""EnvPool and Stable-Baselines3. Each `*_rate` function returns frames per second, after a warm-up.

As a script, it trains Stable-Baselines3 and writes rows as `imrl train` does:

    python peers.py ENV SEED FRAMES OUT SETTINGS_AS_JSON
"""

import json
import sys
import time
from pathlib import Path

import envpool
import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

SCHEDULE = {"n_steps": 64, "batch_size": 512, "n_epochs": 3}


class Pool(VecEnv):
    """EnvPool for Stable-Baselines3. The observation is the raw image, or its one-hot types."""

    def __init__(self, env_id, count, threads, seed=0, one_hot=False):
        self.pool = envpool.make(
            env_id, "gymnasium", num_envs=count, num_threads=threads, seed=seed
        )
        # Each (type, state) pair that MiniGrid can show: 10 types, and 2 more states of a door.
        self.codes = np.eye(12, dtype=np.float32) if one_hot else None
        space = gymnasium.spaces.Box(0, 10, (49 * (12 if one_hot else 3),), np.float32)
        super().__init__(count, space, self.pool.action_space)
        self.returns, self.finished = np.zeros(count), []

    def flat(self, observation):
        image = observation["image"]
        if self.codes is not None:
            kinds = np.where(image[..., 2], 9 + image[..., 2], image[..., 0])
            return self.codes.take(kinds, axis=0).reshape(len(image), -1)
        return image.reshape(len(image), -1).astype(np.float32)

    def reset(self):
        return self.flat(self.pool.reset()[0])

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.pool.step(self.actions)
        observation, done = self.flat(observation), terminated | truncated
        infos, ended = [{} for _ in done], np.flatnonzero(done)
        self.returns += reward
        for i in ended:
            last = observation[i].copy()
            infos[i] = {"terminal_observation": last, "TimeLimit.truncated": not terminated[i]}
        if len(ended):
            observation[ended] = self.flat(self.pool.reset(ended.astype(np.int32))[0])
            self.finished += self.returns[ended].tolist()
            self.returns[ended] = 0
        return observation, reward, done, infos

    def get_attr(self, *args, **kwargs):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = lambda *args, **kwargs: None


def sb3(env_id, threads=(2, 1), seed=0, one_hot=False, **settings):
    """PPO on EnvPool. `threads` are PyTorch's and EnvPool's."""
    return _ppo(Pool(env_id, 64, threads[1], seed, one_hot), threads[0], seed=seed, **settings)


def _ppo(envs, threads, **settings):
    """With two hidden layers of 64."""
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    policy = {"activation_fn": torch.nn.ReLU, "optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    return PPO("MlpPolicy", envs, policy_kwargs=policy, device="cpu", **SCHEDULE | settings)


def _timed(model, frames):
    model.learn(4096)
    begun = time.perf_counter()
    model.learn(frames, reset_num_timesteps=False)
    return frames / (time.perf_counter() - begun)


def sb3_rate(env_id, threads, frames):
    return _timed(sb3(env_id, threads), frames)


class Vector(VecEnv):
    """A Gymnasium vector environment for Stable-Baselines3, with the view `columns`."""

    def __init__(self, envs, columns):
        self.envs, self.columns = envs, columns
        self.by_mask = envs.metadata["autoreset_mode"] is gymnasium.vector.AutoresetMode.DISABLED
        space = gymnasium.spaces.Box(-np.inf, np.inf, (len(columns),))
        super().__init__(64, space, self.envs.single_action_space)

    def reset(self):
        return self.envs.reset()[0][:, self.columns]

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.envs.step(self.actions)
        done = terminated | truncated
        if self.by_mask and done.any():
            observation, _ = self.envs.reset(options={"reset_mask": done})
        return observation[:, self.columns], reward, done, [{}] * 64

    step_async, get_attr = Pool.step_async, Pool.get_attr
    close = set_attr = env_method = env_is_wrapped = Pool.close


def sb3_control_rate(env_id, columns, vector, threads, frames):
    """On the `vector` environment, or else on SB3's `DummyVecEnv` with no monitor or checker."""

    def task():
        space = gymnasium.spaces.Box(-np.inf, np.inf, (len(columns),))
        env = gymnasium.make(env_id, disable_env_checker=True)
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[columns], space)

    envs = DummyVecEnv([task] * 64) if vector is None else Vector(vector, columns)
    return _timed(_ppo(envs, threads), frames)


def bare_rate(env_id, steps=20_000):
    """Steps per second of one Gymnasium environment, with no wrapper and no learner."""
    env = gymnasium.make(env_id).unwrapped
    env.reset(seed=0)
    action, begun = env.action_space.sample(), time.perf_counter()
    for _ in range(steps):
        env.step(action)
    return steps / (time.perf_counter() - begun)


def envpool_rate(env_id, threads, count, steps):
    pool = envpool.make(env_id, "gymnasium", num_envs=count, num_threads=threads)
    actions = np.random.default_rng(0).integers(pool.action_space.n, size=(steps + 10, count))
    pool.reset()
    for step, action in enumerate(actions):
        if step == 10:
            begun = time.perf_counter()
        pool.step(action)
    return count * steps / (time.perf_counter() - begun)


class Rows(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_step(self):
        if self.num_timesteps % 20_480 == 0 and (returns := self.training_env.finished):
            row = {
                "frames": self.num_timesteps,
                "train/return": np.mean(returns),
                "train/episodes": len(returns),
            }
            with self.path.open("a") as file:
                print(json.dumps(row), file=file)
            returns.clear()
        return True


if __name__ == "__main__":
    env_id, seed, frames, out, settings = sys.argv[1:]
    model = sb3(env_id, seed=int(seed), one_hot=True, **json.loads(settings))
    model.learn(int(frames), Rows(Path(out, "metrics.jsonl")))
