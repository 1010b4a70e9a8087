"""Playing whole episodes of a policy in execution mode, as it is or with one thing changed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from imrl.config import whole
from imrl.envs import TaskEnv, make_env, require_drawn_episodes
from imrl.envs.sources import layers
from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules import execution_mode
from imrl.modules.base import keys_of
from imrl.seeding import forked_rngs, held_out, seed_all, shortened
from imrl.training.environments import evaluation_env
from imrl.training.other_task import require_alike
from imrl.training.players import Changes, Player, Tracer, make_player
from imrl.training.run import Run, load
from imrl.training.threads import threads
from imrl.training.tracing import is_traceable
from imrl.transforms.metrics import step_totals

LONGEST = 100_000  # steps in an episode
MOST_EPISODES = 1_000_000

Subject: TypeAlias = Run | TensorDictModuleBase | str | os.PathLike[str]


@dataclass
class Stage:
    """A policy, an environment, and the episodes to play on it."""

    run: Run | None
    policy: TensorDictModuleBase
    env: EnvBase
    sets: tuple[Keys, ...]
    episodes: int
    seed: int
    paired: bool  # every play meets the same levels and draws

    def totals(self, changes: Changes | None = None, episodes: int | None = None) -> Tensor:
        """One row for each episode. Each environment plays one a round, so none are favoured."""
        changes, wanted, rounds = changes or {}, episodes or self.episodes, []
        tracer = None if any(map(callable, changes.values())) else self.tracer
        player = (tracer or self).player(changes)
        for begun in range(0, wanted, self.env.batch_size.numel()):
            seed = held_out(self.seed, begun)
            if self.paired and isinstance(self.env, TaskEnv):
                self.env.set_seed(seed, static_seed=True)
            elif self.paired:  # a static seed would give each worker the same episodes
                self.env.set_seed(shortened(seed) % 2**31)
            seed_all(seed)
            totals = torch.zeros((), dtype=torch.float64)
            for taken, playing in self.steps(player, wanted - begun):
                added = step_totals(taken, read(taken, ("next", self.sets[0].reward)), self.sets)
                totals = totals + added.cpu() * playing.view(
                    *playing.shape, *[1] * (added.ndim - playing.ndim)
                )
            rounds.append(totals.reshape(-1, *totals.shape[self.env.ndim :])[: wanted - begun])
        return torch.cat(rounds)

    def steps(self, player: Player, most: int) -> Iterator[tuple[TensorDictBase, Tensor]]:
        """One episode in each of the first `most` environments: every step, and who is still in."""
        env = self.env
        step, playing = (
            env.reset(),
            torch.arange(env.batch_size.numel()).view(env.batch_size) < most,
        )
        try:
            for length in count():
                if length == LONGEST:
                    raise ImrlError(
                        f"an episode passed {LONGEST:,} steps. Give the task a time limit."
                    )
                if isinstance(env, TaskEnv):
                    env.engine.idle[:] = ~playing.numpy()
                taken, step = env.step_and_maybe_reset(player(step))
                yield taken, playing
                playing = playing & ~read(taken, ("next", "done")).squeeze(-1).cpu()
                if not playing.any():
                    return
        finally:
            if isinstance(env, TaskEnv):
                env.engine.idle[:] = False

    def player(self, changes: Changes) -> Player:
        """The policy, with the entry at each key of `changes` changed as soon as it is written."""
        return make_player(self.policy, self.env, self.sets, changes)

    @cached_property
    def tracer(self) -> Tracer | None:
        """Only for a run's default networks, on a CPU."""
        run, policy, env = self.run, self.policy, self.env
        ours = run and run.config.compile is not False and not run.config.factory
        on_cpu = not env.device and all(each.is_cpu for each in policy.parameters())
        fits = ours and on_cpu and isinstance(env, TaskEnv) and is_traceable(policy)
        return Tracer(policy, env, self.sets) if fits else None


@contextmanager
def staged(
    subject: Subject,
    env: Any,
    episodes: int,
    seed: int,
    keys: Keys | Sequence[Keys] | None = None,
    *,
    greedy: bool = False,
    paired: bool = True,
) -> Iterator[Stage]:
    """The stage for `evaluate`'s arguments. Unless `paired`, a TorchRL `env` keeps its seed."""
    episodes, seed = (
        whole("episodes", episodes, most=MOST_EPISODES),
        whole("seed", seed, least=0, most=2**32 - 1),
    )
    ready = isinstance(env, EnvBase) and (
        isinstance(subject, nn.Module) or any(isinstance(each, TaskEnv) for each in layers(env))
    )  # a run knows any other only through `make_env`
    if isinstance(subject, str | os.PathLike):
        subject, env = (load(subject), env) if ready else (load(subject, env=env), None)
    run, policy = (subject, subject.policy) if isinstance(subject, Run) else (None, subject)
    with ExitStack() as stack:
        stack.enter_context(forked_rngs())
        if run is not None:  # which may come from a larger machine
            stack.enter_context(threads(min(run.config.threads, torch.get_num_threads())))
        if not ready:
            if run is not None:
                source = run.env if env is None else env
                env = evaluation_env(run.config, source, episodes, held_out(seed))
            elif env is None:
                raise ImrlError("a live policy needs an environment too.")
            else:
                env = make_env(env, seed=held_out(seed))
            paired = True
            stack.enter_context(closing(env))
            if run is None or run.trained_on:  # format 1 allowed such tasks
                require_drawn_episodes(env)
        if isinstance(env, TaskEnv):
            if run and env.task is not run.env.task:
                require_alike(env, run.trained_on or run.env, policy)
            env.carry(policy)
        mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        for context in (torch.no_grad(), execution_mode(), set_exploration_type(mode)):
            stack.enter_context(context)
        seed_all(held_out(seed))
        yield Stage(run, policy, env, keys_of(policy, keys), episodes, seed, paired)
