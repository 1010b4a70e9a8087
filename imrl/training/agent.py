"""A trained learner in a loop of your own, which reads a sensor only when it buys."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

from imrl.envs.blank import BlankEngine, blank_env
from imrl.errors import ImrlError
from imrl.keys import Keys, path_of, upcoming
from imrl.modules import execution_mode
from imrl.training.evaluation import Price
from imrl.training.pricing import prices_for
from imrl.training.run import Run
from imrl.training.stage import Stage
from imrl.training.tracing import Entries, Step, is_traceable, traced
from imrl.training.worth import Chain, halves, reads, worths

Read = Callable[[], Any]

_ALONE = threading.RLock()  # a trace and TorchRL's exploration type each hold for the whole process


class Agent:
    """The learner of `run` for one environment, on the CPU and in execution mode.

    It keeps a copy of the weights as they are now, and samples from PyTorch's global generator.
    For a team, each view and the action have one row for each learner.

    Args:
        price: of every message, in the task's reward; or of some sensors or explorers, by name. By
            default the run's fixed or listed price, its budget's, or else the mean that it paid.
        budget: use the lowest price that keeps EQ within this. A run that has its environment
            searches for it, and any other takes it from the frontier in its summary.
        greedy: take the likeliest action, in place of a sampled one.
    """

    _memory: Entries

    def __init__(
        self,
        run: Run,
        price: Price | None = None,
        budget: float | None = None,
        greedy: bool = False,
    ) -> None:
        playable = not isinstance(run.env.engine, BlankEngine)
        with _ALONE:
            prices = prices_for(run, price, budget, greedy=greedy, playable=playable)
            policy = deepcopy(run.policy).cpu().requires_grad_(False)
            self._build(policy, run.env.describe(), prices, greedy)

    def __getstate__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled, nor shared, so a copy makes its own."""
        return self._stage.policy, self._env.describe(), self._prices, self._greedy, self._memory

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with _ALONE:
            self._build(*state[:-1])
        self._memory = state[-1]

    def _build(
        self, policy: Any, description: dict[str, Any], prices: dict[str, float], greedy: bool
    ) -> None:
        self._env = env = blank_env(description, 1).carry(policy)
        self._keys, self._greedy, self._prices = env.sets[0], greedy, prices
        self._stage = Stage(None, policy, env, env.sets, episodes=1, seed=0, paired=False)
        before, after = halves(policy, env.sets)
        sold = {keys.inquiry for keys in env.sets} & {*policy.out_keys}
        self._sold = {keys.explorer: keys for keys in env.sets if keys.inquiry in sold}
        self._refuse_peeking(before, after)
        self._blank = dict(env.observation_spec.zero().items(True, True))
        for key in self._blank.keys() & {self._keys.mask, self._keys.active}:
            self._blank[key] = torch.ones_like(self._blank[key])
        self._masked = self._keys.mask in self._blank
        # As in an environment, what a module of the user's own writes is there at the next step.
        own = [each for each in before + after if not getattr(each, "renews", False)]
        self._lasting = {*env.memory, *(key for each in own for key in each.out_keys)}
        self._decide, self._finish = self._step(before), self._step(after)
        if is_traceable(policy):
            self._trace(after)
        self.reset()

    @property
    def price(self) -> float | dict[str, float]:
        """What it takes a message to cost, before any fee. With several, a dict by name."""
        return self._by_name(dict(self._prices))

    def reset(self) -> None:
        """Forget the episode so far. Call it whenever the environment is reset."""
        self._memory = {}

    def act(
        self,
        observation: Any,
        read: Read | Mapping[str, Read] | None = None,
        mask: Any = None,
        active: Any = None,
    ) -> Any:
        """The action for `env.step`. If it raises an error, the agent is as it was before.

        Args:
            observation: what the learner's view gives for one environment.
            read: returns the message's view if the task has one, and the state's otherwise. It is
                called once if the learner buys, and else not at all. With several sensors or
                explorers it is a dict by name, and the learner decides on all before it reads any.
            mask: true for each legal action, if the task has a mask. By default, the entry
                `"action_mask"` of a dict `observation`.
            active: for a team, true for each learner that still plays. The others buy nothing, so
                their rows may hold any valid observation and mask.
        """
        readers, entries = self._readers(read), self._seen(observation, mask)
        if active is not None and np.shape(active) != self._env.learners:
            raise ImrlError(f"active must be true or false for each learner, not {active!r}.")
        entries |= self._decide(entries)
        for name, keys in self._sold.items():
            if active is not None:
                playing = torch.as_tensor(np.asarray(active, bool)).unsqueeze(-1)
                entries[keys.inquiry] = entries[keys.inquiry] * playing
            if entries[keys.inquiry].numpy().any():
                entries |= self._converted(self._view(keys), readers[name]())
        entries |= self._finish(entries)
        action = self._env.to_gymnasium(entries[self._keys.action])
        self._memory = self._remembered(entries)
        return action

    def worth(self, observation: Any, mask: Any = None) -> Any:
        """The most that it would pay now for a message, in the task's reward. It changes nothing.

        `act` buys exactly where this is above `price`. With several sensors or explorers it is a
        dict by name, each with the others at their prices. For a team, each is an array. The
        arguments are as in `act`.
        """
        with self._playing():
            found = worths(self._stage, self._tensordict(self._seen(observation, mask)))
        if not found:
            raise ImrlError("this learner has no gate that reads a price, so it has no worth.")
        found = {name: each[0, ..., 0] for name, each in found.items()}
        return self._by_name({n: v.numpy() if v.ndim else v.item() for n, v in found.items()})

    def __repr__(self) -> str:
        return f"Agent(price={self.price}, greedy={self._greedy})"

    def _by_name(self, values: dict[str, Any]) -> Any:
        return values if len(self._env.sets) > 1 else values[self._keys.explorer]

    def _view(self, keys: Keys) -> NestedKey:
        return keys.message if keys.message in self._env.views.lenses else keys.state

    def _refuse_peeking(self, before: Chain, after: Chain) -> None:
        """The states and messages that `act` does not read stay blank, so none may matter."""
        sets = self._env.sets
        states = [self._env.task.state_key, *(keys.state for keys in sets)]
        messages = [keys.message for keys in sets]
        decided = {key for each in before for key in each.out_keys}
        for keys in self._sold.values():
            if keys.inquiry not in decided:
                raise ImrlError(
                    f"the module that writes {keys.inquiry!r} also sets the price, or lists the "
                    "state or a message in its in_keys. An agent must decide before it has either."
                )
        for module in after:
            if (peeks := reads(module, states)) and self._keys.action in module.out_keys:
                raise ImrlError(
                    f"{type(module).__name__} acts on {peeks[0]!r}, which an agent knows only "
                    "through the messages that it buys."
                )
            states += [key for key in module.out_keys if peeks and key not in messages]

    def _readers(self, read: Any) -> Mapping[str, Read]:
        sold = self._sold.keys()
        readers = read if isinstance(read, Mapping) else {self._keys.explorer: read}
        if sold and not (readers.keys() == sold and all(map(callable, readers.values()))):
            wanted = f"a dict of a function for each of {list(sold)}" if sold - {"explorer"} else ""
            raise ImrlError(
                f"read must be {wanted or 'a function'}, to call when it buys, not {read!r}."
            )
        return readers

    def _seen(self, observation: Any, mask: Any) -> Entries:
        entries = self._blank | self._memory | self._converted(self._keys.observation, observation)
        if mask is None and self._masked and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if (mask is not None) != self._masked:
            raise ImrlError(
                "this task has an action mask. Give it as mask=."
                if self._masked
                else "this run was trained without an action mask, so it takes none."
            )
        return entries | (self._converted(self._keys.mask, mask) if self._masked else {})

    def _converted(self, key: NestedKey, value: Any) -> Entries:
        made = self._env.from_gymnasium(key, value)
        if isinstance(made, torch.Tensor):
            return {key: made}
        return {(*path_of(key), *path_of(part)): each for part, each in made.items(True, True)}

    def _remembered(self, entries: Entries) -> Entries:
        memory = {key: entries[key] for key in self._lasting if key in entries}
        for key, value in entries.items():
            if key[0] == "next":
                memory[key[1:] if key[2:] else key[1]] = value
        return memory

    def _tensordict(self, entries: Entries) -> TensorDictBase:
        env = self._env
        step = TensorDict(batch_size=[1])
        for key, spec in env.observation_spec.items(True):
            if key not in self._blank:  # a dict view or a group, whose shape its readers go by
                step.set(key, TensorDict(batch_size=spec.shape))
        for keys in env.sets:
            step.set(keys.price, torch.full((1, *env.learners, 1), self._prices[keys.explorer]))
        return step.update(entries)

    @contextmanager
    def _playing(self) -> Iterator[None]:
        mode = ExplorationType.DETERMINISTIC if self._greedy else ExplorationType.RANDOM
        with _ALONE, torch.no_grad(), execution_mode(), set_exploration_type(mode):
            yield

    def _step(self, chain: Chain) -> Step:
        if not chain:
            return lambda entries: {}
        player = replace(self._stage, policy=TensorDictSequential(*chain)).player({})

        def step(entries: Entries) -> Entries:
            with self._playing():
                return dict(player(self._tensordict(entries)).items(True, True))

        return step

    def _trace(self, after: Chain) -> None:
        with torch.random.fork_rng([]):
            decided = self._decide(self._blank)
            needed = [keys.inquiry for keys in self._sold.values()]
            needed += [key for each in after for key in each.in_keys]
            passed = {key: decided[key] for key in needed if key in decided.keys() - self._blank}
            if passed:
                self._decide = traced(self._decide, self._blank, passed)
            example = self._blank | passed
            written = self._finish(example).keys() & set(map(upcoming, self._env.memory))
            self._finish = traced(self._finish, example, [self._keys.action, *written])
