"""Playing whole episodes of a policy in execution mode, as it is or with one thing changed."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from imrl.compiling import Compiled
from imrl.config import whole
from imrl.envs import TaskEnv, make_env
from imrl.envs.sources import layers
from imrl.errors import ImrlError
from imrl.keys import Keys, read, upcoming
from imrl.modules import execution_mode
from imrl.modules.base import keys_of, leaves
from imrl.seeding import forked_rngs, held_out, seed_all
from imrl.training.environments import evaluation_env
from imrl.training.run import Run, load
from imrl.training.tracing import is_traceable
from imrl.transforms.metrics import step_totals

LONGEST = 100_000  # steps in an episode
MOST_EPISODES = 1_000_000
TRACE_AFTER = 128  # steps, which lose about as much time to Python as a trace takes

Subject: TypeAlias = Run | TensorDictModuleBase | str | os.PathLike[str]
Player = Callable[[TensorDictBase], TensorDictBase]
Changes = Mapping[NestedKey, Any]  # a number to fill an entry with, or a function of that entry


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
    played: int = 0  # steps
    graphs: dict[tuple[NestedKey, ...], Compiled] = field(default_factory=dict)  # by what changes

    def totals(self, changes: Changes | None = None, episodes: int | None = None) -> Tensor:
        """One row for each episode. Each environment plays one a round, so none are favoured."""
        player, wanted, rounds = self._fastest(changes or {}), episodes or self.episodes, []
        largest = 2**63 if isinstance(self.env, TaskEnv) else 2**31 - 1  # seed that it surely takes
        for begun in range(0, wanted, self.env.batch_size.numel()):
            if self.paired:
                self.env.set_seed(held_out(self.seed, begun) % largest, static_seed=True)
            seed_all(held_out(self.seed, begun))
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
        chain, action = list(leaves(self.policy)), self.sets[0].action
        edits: dict[int, list[NestedKey]] = {}
        for key in changes.keys() & {*self.policy.in_keys, *self.policy.out_keys}:
            writer = next((at for at, each in enumerate(chain) if key in each.out_keys), -1)
            if writer >= 0 and action in chain[writer].out_keys:
                raise ImrlError(
                    f"one module writes {key!r} and the action, so nothing can come between."
                )
            edits.setdefault(writer, []).append(key)
        # TorchRL's own modules know no execution mode, but its likeliest choice is the same.
        market = {key for keys in self.sets for key in (keys.price, keys.inquiry)}
        stilled = [
            isinstance(each, ProbabilisticTensorDictModule) and market & {*each.out_keys}
            for each in chain
        ]
        home = self.env.device or torch.device("cpu")
        device = next(self.policy.parameters(), torch.empty(0, device=home)).device

        def run(step: TensorDictBase) -> TensorDictBase:
            for at in range(-1, len(chain)):
                if at >= 0:
                    with (
                        set_exploration_type(ExplorationType.DETERMINISTIC)
                        if stilled[at]
                        else ExitStack()
                    ):
                        step = chain[at](step)
                for key in sorted(edits.get(at, ()), key=str):
                    entry, change = step.get(key), changes[key]
                    step.set(key, change(entry) if callable(change) else torch.fill(entry, change))
            return step

        here = run if edits or any(stilled) else self.policy
        return here if device == home else lambda step: here(step.to(device)).to(home)

    def _fastest(self, changes: Changes) -> Player:
        """`player`, until it pays to trace that. One graph serves all numbers in `changes`."""
        run, plain, keys = self.run, self.player(changes), tuple(changes)
        ours = run and run.config.compile is not False and not run.config.factory
        on_cpu = not self.env.device and all(each.is_cpu for each in self.policy.parameters())
        fits = isinstance(self.env, TaskEnv) and not any(map(callable, changes.values()))
        if not (ours and on_cpu and fits and is_traceable(self.policy)):
            return plain
        if keys not in self.graphs:
            seen = self.env.observation_spec.keys(True, True)
            self.graphs[keys] = Compiled(partial(self._needed, keys), list, "trace", seen)
        graph = self.graphs[keys]
        numbers = torch.tensor(list(changes.values()), dtype=torch.float64).unbind()

        def play(step: TensorDictBase) -> TensorDictBase:
            self.played += 1
            if self.played <= TRACE_AFTER:
                return plain(step)
            return step.update(graph.on(step, dict(step.items(True, True)))(*numbers))

        return play

    def _needed(
        self, keys: Sequence[NestedKey], step: TensorDictBase, *numbers: Tensor
    ) -> dict[NestedKey, Tensor]:
        """What the environment and the totals read of a step, with `numbers` at `keys`."""
        step, memory = self.player(dict(zip(keys, numbers, strict=True)))(step), self.env.memory
        market = [key for each in self.sets for key in (each.price, each.fee, each.inquiry)]
        needed = self.sets[0].action, *market, *memory, *map(upcoming, memory)
        return dict(step.select(*needed, strict=False).items(True, True))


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
        subject = load(subject, env=None if ready else env)
    run, policy = (subject, subject.policy) if isinstance(subject, Run) else (None, subject)
    with ExitStack() as stack:
        stack.enter_context(forked_rngs())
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
        if isinstance(env, TaskEnv):
            env.carry(policy)
        mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        for context in (torch.no_grad(), execution_mode(), set_exploration_type(mode)):
            stack.enter_context(context)
        seed_all(held_out(seed))
        yield Stage(run, policy, env, keys_of(policy, keys), episodes, seed, paired)
