"""imrl, through each of its interfaces. Each function returns frames per second."""

import contextlib
import io
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase

import imrl
from imrl.training.trainer import Trainer


def env_rate(env_id, count, steps, compiled=True):
    """Random actions through the call that collectors make, with resets and the state."""
    torch.set_num_threads(1)
    env = imrl.make_env(env_id, count, seed=0, compiled=compiled)
    now = env.reset()
    for step, action in enumerate(torch.randint(env.actions, (steps + 10, count))):
        if step == 10:
            begun = time.perf_counter()
        _, now = env.step_and_maybe_reset(now.set("action", action))
    return count * steps / (time.perf_counter() - begun)


def train_rate(env_id, frames, **settings):
    """`frames_per_second` as `imrl train` reports it: collection plus updates."""
    with tempfile.TemporaryDirectory() as out:
        settings |= {"eval_every": 10**9, "final_episodes": 1, "wandb": "disabled"}
        run = imrl.train(env=env_id, frames=frames, out=out, progress=False, **settings)
    return run.summary["frames_per_second"]


def vector_env(task):
    """The Gymnasium vector environment that imrl steps for `task`, to lend to a peer."""
    return imrl.make_env(task, 64, seed=0).engine.envs


def composed_rate(env_id, frames, on_env=False, **settings):
    """The public modules under a stock Collector, with the market on the env or as postproc."""
    torch.set_num_threads(1)
    config = imrl.Config(**settings)
    env = imrl.make_env(env_id, config.num_envs, seed=0)
    policy = imrl.make_policy(config, env)
    update = imrl.PPOUpdate(imrl.make_loss(config, env, policy))
    market = Compose(imrl.InformationMarket(), imrl.InformationMetrics())
    collector = Collector(
        env.append_transform(market) if on_env else env,
        policy,
        frames_per_batch=config.batch,
        total_frames=frames,
        postproc=None if on_env else market,
        auto_register_policy_transforms=False,
    )
    begun = time.perf_counter()
    for batch in collector:
        update(batch)
    return frames / (time.perf_counter() - begun)


def eval_rate(env_id, num_envs):
    """One round of `evaluate` for an untrained `immarl`, counting the frames that it steps."""
    torch.set_num_threads(1)
    env, steps = imrl.make_env(env_id, num_envs, seed=0), []
    policy = imrl.make_policy(imrl.Config(), env)
    policy.register_forward_hook(lambda *_: steps.append(num_envs))
    begun = time.perf_counter()
    imrl.evaluate(policy, env, episodes=num_envs)
    return sum(steps) / (time.perf_counter() - begun)


def team_cost(learners, shared_state, **settings):
    """Milliseconds and MiB allocated for one `immarl` batch, on a nearly free environment."""

    class Idle(EnvBase):
        def __init__(self, num_envs):
            super().__init__(batch_size=[num_envs])
            each = (num_envs, learners)
            for name, key, spec in [
                ("observation_spec", "observation", Unbounded((*each, 6))),
                ("action_spec", "action", Categorical(5, each)),
                ("reward_spec", "reward", Unbounded((*each, 1))),
            ]:
                setattr(
                    self,
                    name,
                    Composite(agents=Composite({key: spec}, shape=each), shape=[num_envs]),
                )

        def _reset(self, tensordict):
            return self.observation_spec.rand()

        def _step(self, tensordict):
            return (
                self._reset(None)
                .update(self.full_reward_spec.rand())
                .update(self.full_done_spec.zero())
            )

        _set_seed = staticmethod(lambda seed: None)

    torch.set_num_threads(1)
    views = dict.fromkeys(("observation", "state"), ("agents", "observation"))
    task = imrl.Task(Idle, group="agents", **views, shared_state=shared_state)
    config = imrl.Config(num_envs=256, steps=16, **settings)
    trainer = Trainer(config, imrl.make_env(task, 256))
    trainer.step()
    begun = time.perf_counter()
    for _ in range(5):
        trainer.step()
    seconds = (time.perf_counter() - begun) / 5
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step()
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    return 1000 * seconds, allocated / 2**20


def recipe_rate(frames):
    """recipes/custom_pipeline.py as it stands: plain PyTorch networks and a stock optimiser."""
    recipe = str(Path(__file__).parents[1] / "custom_pipeline.py")
    with (
        mock.patch.object(sys, "argv", [recipe, str(frames)]),
        mock.patch.object(imrl, "evaluate"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        begun = time.perf_counter()
        runpy.run_path(recipe)
    return frames / (time.perf_counter() - begun)
