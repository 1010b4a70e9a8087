"""The measurements of imrl. `trainer` also runs on a checkout of an earlier release."""

import runpy
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest import mock

import gymnasium
import torch

import imrl
from imrl.training.train import open_env
from imrl.training.trainer import Trainer


def pendulum():
    """As an object, which has no vector form."""
    env = gymnasium.make("Pendulum-v1", disable_env_checker=True)
    return imrl.Task(env, observation=lambda x: x[:, :2], state=lambda x: x)


def nine_sensors():
    from imrl import tasks

    three = tasks.diagnosis.sensors
    return imrl.Task(tasks.Diagnosis, sensors={f"{a}{b}": three[a] for a in three for b in "123"})


def trainer(**settings):
    """Collection and updates, which is what a run's `frames_per_second` counts."""
    config = imrl.Config(**settings)
    forked = {"processes": config.env_processes} if "env_processes" in settings else {}
    learner = Trainer(config, open_env(config, config.env, config.num_envs, 0, **forked))

    def advance():
        torch.set_num_threads(config.threads)
        learner.step()
        return config.batch

    return advance


def custom_pipeline():
    """The whole recipe, less its evaluation."""
    recipe, begun = str(Path(__file__).parents[1] / "custom_pipeline.py"), time.perf_counter()
    with mock.patch.object(sys, "argv", [recipe]), mock.patch.object(imrl, "evaluate"):
        frames = runpy.run_path(recipe)["FRAMES"]
    return {"rate": frames / (time.perf_counter() - begun)}


@cache
def _trained(**settings):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        return imrl.train(out=out, progress=False, wandb="disabled", final_episodes=8, **settings)


def seconds(function, options, **settings):
    """For `imrl.frontier` or `imrl.evaluate`, on a run so short that its episodes are long."""
    run, begun = _trained(frames=40_960, **settings), time.perf_counter()
    getattr(imrl, function)(run, **options)
    return time.perf_counter() - begun


def microseconds(side, task, calls=500, **settings):
    """For one `agent.act` at a price of 0, where it buys, or for Stable-Baselines3's `predict`."""
    import peers

    from imrl import tasks

    make = getattr(tasks, task)
    run, (seen, _) = _trained(env=make, frames=4096, **settings), make().reset(seed=0)
    if side == "imrl":
        act, arguments = run.agent(price=0).act, [lambda: seen.get("message", seen["state"])]
    else:
        envs = peers.DummyVecEnv([lambda: peers.learners_view(task)])
        act, arguments = peers.ppo(envs, hidden=run.config.hidden).predict, []
    begun = time.perf_counter()
    for _ in range(calls):
        act(seen["observation"], *arguments)
    return (time.perf_counter() - begun) / calls * 1e6


def best(prices):
    from imrl import tasks

    return [tasks.Maintenance.best(price) for price in prices]


def maintenance(prices, episodes, **settings):
    """One run's net return at each price."""
    run = imrl.train(progress=False, **settings)
    rows = imrl.frontier(run, prices=prices, greedy=True, episodes=episodes)
    return [each["net_return"] for each in rows]
