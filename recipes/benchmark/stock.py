"""Stock TorchRL PPO, at imrl's schedule and width. Each function returns frames per second."""

import time

import gymnasium
import minigrid
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torchrl import collectors, envs, logger, modules, objectives

logger.setLevel("WARNING")
LAYERS = {"num_cells": [64, 64], "activation_class": torch.nn.ReLU}


def minigrid_rate(env_id, threads):
    """On MiniGrid itself."""

    def task():
        images = minigrid.wrappers.ImgObsWrapper(gymnasium.make(env_id))
        flat = gymnasium.wrappers.FlattenObservation(images)
        return gymnasium.wrappers.DtypeObservation(flat, np.float32)

    tasks = gymnasium.vector.SyncVectorEnv([task] * 64, autoreset_mode="SameStep")
    env = envs.GymWrapper(tasks, categorical_action_encoding=True)
    actor = _actor(modules.MLP(147, env.action_spec.space.n, **LAYERS), ())
    critic = TensorDictModule(modules.MLP(147, 1, **LAYERS), ["observation"], ["state_value"])
    return _rate(env, objectives.ClipPPOLoss(actor, critic, functional=False), threads, 2)


def team_rate(env, threads):
    """TorchRL's multi-agent PPO on VMAS, with shared weights. The critic sees the state."""
    group, shared = (
        ("agents",),
        {"n_agents": env.n_agents, "share_params": True, "centralized": False},
    )
    net = modules.MultiAgentMLP(
        4, env.full_action_spec[*group, "action"].space.n, **shared, **LAYERS
    )
    net.register_forward_pre_hook(lambda _, seen: (seen[0][..., :4],))
    critic = modules.MultiAgentMLP(6, 1, **shared, **LAYERS)
    critic = TensorDictModule(critic, [(*group, "observation")], [(*group, "state_value")])
    loss = objectives.IPPOLoss(_actor(net, group), critic, functional=False)
    loss.set_keys(
        reward=(*group, "reward"), action=(*group, "action"), value=(*group, "state_value")
    )
    return _rate(env, loss, threads, 13)


def _actor(net, group):
    return modules.ProbabilisticActor(
        TensorDictModule(net, [(*group, "observation")], [(*group, "logits")]),
        {"logits": (*group, "logits")},
        [(*group, "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def _rate(env, loss, threads, batches):
    torch.set_num_threads(threads)
    loss.make_value_estimator(gamma=0.99, lmbda=0.95)
    optimiser, ends = torch.optim.Adam(loss.parameters(), 1e-3, fused=True), []
    for batch in collectors.Collector(
        env,
        loss.actor_network,
        frames_per_batch=4096,
        total_frames=4096 * batches,
        auto_register_policy_transforms=False,
    ):
        with torch.no_grad():
            frames = loss.value_estimator(batch).reshape(-1)
        for indices in (part for _ in range(3) for part in torch.randperm(4096).split(512)):
            out = loss(frames[indices])
            optimiser.zero_grad()
            (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimiser.step()
        ends.append(time.perf_counter())
    return 4096 * (batches - 1) / (ends[-1] - ends[0])
