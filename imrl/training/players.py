"""A policy as a function of a step, with some of its entries changed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from imrl.compiling import Compiled
from imrl.envs import TaskEnv
from imrl.errors import ImrlError
from imrl.keys import Keys, read, upcoming
from imrl.modules import PriceSpread
from imrl.modules.base import leaves

TRACE_AFTER = 128  # steps, which lose about as much time to Python as a trace takes

Player = Callable[[TensorDictBase], TensorDictBase]
Changes = Mapping[NestedKey, Any]  # a number to fill an entry with, or a function of that entry


def make_player(
    policy: TensorDictModuleBase, env: EnvBase, sets: Sequence[Keys], changes: Changes
) -> Player:
    """`policy`, with the entry at each key of `changes` changed as soon as it is written."""
    chain, action = list(leaves(policy)), sets[0].action
    edits: dict[int, list[NestedKey]] = {}
    # An environment may write the price, and a gate need not read it to be charged it.
    charged = [keys.price for keys in sets if keys.inquiry in policy.out_keys]
    writers = [(at, each) for at, each in enumerate(chain) if not isinstance(each, PriceSpread)]
    for key in changes.keys() & {*policy.in_keys, *policy.out_keys, *charged}:
        writer = next((at for at, each in writers if key in each.out_keys), -1)
        if writer >= 0 and action in chain[writer].out_keys:
            raise ImrlError(
                f"one module writes {key!r} and the action, so nothing can come between."
            )
        edits.setdefault(writer, []).append(key)
    # TorchRL's own modules know no execution mode, but its likeliest choice is the same.
    market = {key for keys in sets for key in (keys.price, keys.inquiry)}
    stilled = [
        isinstance(each, ProbabilisticTensorDictModule) and market & {*each.out_keys}
        for each in chain
    ]
    home = env.device or torch.device("cpu")
    device = next(policy.parameters(), torch.empty(0, device=home)).device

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
                entry, change = read(step, key), changes[key]
                step.set(key, change(entry) if callable(change) else torch.fill(entry, change))
        return step

    here = run if edits or any(stilled) else policy
    return here if device == home else lambda step: here(step.to(device)).to(home)


class Tracer:
    """Makes players that turn into graphs, once they have played long enough to repay that.

    A graph gives the same numbers, but only those that `env` and an episode's totals read.
    """

    def __init__(self, policy: TensorDictModuleBase, env: TaskEnv, sets: Sequence[Keys]) -> None:
        self.plain, self.steps = partial(make_player, policy, env, sets), 0
        self.seen = list(env.observation_spec.keys(True, True))
        market = [key for each in sets for key in (each.price, each.fee, each.inquiry)]
        self.needed = sets[0].action, *market, *env.memory, *map(upcoming, env.memory)
        self.graphs: dict[tuple[NestedKey, ...], Compiled] = {}

    def player(self, changes: Mapping[NestedKey, float]) -> Player:
        """Changes at the same keys share a graph, which takes their numbers as inputs."""
        plain, keys = self.plain(changes), tuple(changes)
        numbers = torch.tensor(list(changes.values()), dtype=torch.float64).unbind()
        if keys not in self.graphs:
            self.graphs[keys] = Compiled(partial(self._outputs, keys), list, "trace", self.seen)

        def play(step: TensorDictBase) -> TensorDictBase:
            self.steps += 1
            if self.steps <= TRACE_AFTER:
                return plain(step)
            return step.update(self.graphs[keys].on(step, dict(step.items(True, True)))(*numbers))

        return play

    def _outputs(
        self, keys: Sequence[NestedKey], step: TensorDictBase, *numbers: Tensor
    ) -> dict[NestedKey, Tensor]:
        step = self.plain(dict(zip(keys, numbers, strict=True)))(step)
        return dict(step.select(*self.needed, strict=False).items(True, True))
