"""Everything that changes while a run trains, and one batch of that training."""

import logging
import time
from typing import Any

import torch
from tensordict import TensorDictBase

from imrl.compiling import Compile, why_no_compiler
from imrl.config import Config
from imrl.envs import TaskEnv
from imrl.modules import advance_schedules, execution_mode
from imrl.objectives import PPOUpdate
from imrl.seeding import forked_rngs, seed_all
from imrl.training.losses import make_loss
from imrl.training.own import own_critic
from imrl.training.rollouts import Rollouts
from imrl.training.setups import Factory, make_policy
from imrl.transforms import InformationMarket, InformationMetrics, MetricLog

TRACE_FROM, COMPILE_FROM = 40_000, 1_000_000  # frames


def _soonest(config: Config) -> Compile:
    """The way to run that finishes first. Inductor takes minutes over a GRU's unrolled steps."""
    if config.frames < TRACE_FROM or config.device != "cpu":
        return False
    longer = max(1, config.steps / 16) ** 2 if config.recurrent else 1
    if config.frames < longer * COMPILE_FROM:
        return "trace"
    if cause := why_no_compiler():
        logging.getLogger("imrl").warning("Training is not compiled, so it is slower: %s", cause)
    return "trace" if cause else True


class Trainer:
    """The public components, put together as `config` asks."""

    def __init__(
        self, config: Config, env: TaskEnv, factory: Factory | None = None, critic: Any = None
    ) -> None:
        seed_all(config.seed)
        self.config, self.env = config, env
        env.known_scales = env.scales_at(config.gamma)
        policy = make_policy(config, env) if factory is None else factory(config, env)
        critic = None if critic is None else own_critic(critic, config, env, policy)
        self.policy = policy.to(config.device)
        self.loss = make_loss(config, env, policy, critic).to(config.device)
        # A graph would freeze any Python state in a user's own modules.
        ours = factory is None and not config.factory
        compile: Compile | None = config.compile
        if compile is None:
            compile = ours and critic is None and _soonest(config)
        self.update = PPOUpdate(
            self.loss,
            epochs=config.epochs,
            minibatch=config.minibatch,
            max_grad_norm=config.max_grad_norm,
            compile=compile,
        )
        self.market = InformationMarket(env.sets)
        self.metrics = InformationMetrics(env.sets, consecutive=True)
        self.log = MetricLog(env.sets, ceiling=config.price_ceiling)
        self.rollouts = Rollouts(env.carry(policy), policy, compile=ours and compile)
        self.frames, self.seconds = 0, 0.0
        self.losses: dict[str, float] = {}
        if not ours or critic is not None:
            self._rehearse()

    @torch.no_grad()
    def _rehearse(self) -> None:
        """Before anything is saved, a user's modules show their faults and size any lazy layers."""
        with forked_rngs(), execution_mode():
            now = self.rollouts.now
            self.loss.critic_network(self.loss.advantage.following(self.policy(now.clone()), now))

    def collect(self) -> TensorDictBase:
        return self.metrics(self.market(self.rollouts.take(self.config.steps)))

    def step(self) -> None:
        """Collect a batch and learn from it."""
        begun = time.perf_counter()
        batch = self.collect()
        self.update.lr = self.config.learning_rate(self.frames)
        self.loss.entropy_coeff.fill_(self.config.entropy_coeff * self.update.lr / self.config.lr)
        self.losses = self.update(batch)
        self.log.add(batch)
        self.frames += self.config.batch
        advance_schedules(self.policy, self.frames, batch)
        self.seconds += time.perf_counter() - begun

    def row(self) -> dict[str, Any]:
        """The training metrics since the last row."""
        return (
            {"frames": self.frames, "episodes": self.log.ended}
            | {f"train/{name}": value for name, value in self.log.row().items()}
            | {f"loss/{name}": value for name, value in self.losses.items()}
            | {"speed/frames_per_second": self.frames / self.seconds}
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "episodes": self.log.ended,
            "seconds": self.seconds,
            "policy": self.policy.state_dict(),
            "critic": self.loss.critic_network.state_dict(),
            "advantage": self.loss.advantage.get_extra_state(),
            "optimizer": self.update.optimizer.state_dict(),
            "env": self.env.save(),
            "scales": tuple(self.env.scales),
            "carried": self.metrics.carried,
            "log": (self.log.episodes, self.log.trade),
            "rng": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames, self.seconds = state["frames"], state["seconds"]
        self.policy.load_state_dict(state["policy"])
        self.loss.critic_network.load_state_dict(state["critic"])
        self.loss.advantage.set_extra_state(state["advantage"])
        self.update.optimizer.load_state_dict(state["optimizer"])
        self.rollouts.now = self.env.reset(restore=state["env"])
        if self.env.compiled:  # other engines start new episodes
            self.metrics.carried = state["carried"]
        self.log.ended, (self.log.episodes, self.log.trade) = state["episodes"], state["log"]
        seed_all(self.config.seed + self.frames)  # for the generators that are not saved
        torch.set_rng_state(state["rng"])
