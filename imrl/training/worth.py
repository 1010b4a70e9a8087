"""What a learner decides before it has bought anything, and the most that it would pay."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor

from imrl.keys import Keys, path_of, read
from imrl.modules import RandomGate
from imrl.modules.base import leaves
from imrl.seeding import forked_rngs
from imrl.training.players import Player
from imrl.training.stage import Stage
from imrl.training.tracing import is_traceable

FARTHEST = 40.0  # log price, either way from 0
HALVINGS = 16  # which find a worth to 0.1%

Chain = list[TensorDictModuleBase]


class Halves(NamedTuple):
    """A policy without the modules that set its prices, cut where the learner buys."""

    before: Chain
    after: Chain


def halves(policy: TensorDictModuleBase, sets: Sequence[Keys]) -> Halves:
    """`before` ends with the last gate, and reads nothing that is for sale or comes of it."""
    prices, inquiries = {keys.price for keys in sets}, {keys.inquiry for keys in sets}
    chain = [each for each in leaves(policy) if not prices & {*each.out_keys} - {*each.in_keys}]
    last = max((at for at, each in enumerate(chain) if inquiries & {*each.out_keys}), default=-1)
    hidden = ["state", *(key for keys in sets for key in (keys.state, keys.message))]
    found = Halves([], [])
    for at, module in enumerate(chain):
        if at > last or reads(module, hidden):
            hidden += module.out_keys
            found.after.append(module)
        else:
            found.before.append(module)
    return found


def reads(module: TensorDictModuleBase, keys: Sequence[NestedKey]) -> list[NestedKey]:
    """Those of `keys` that `module` reads, whole or in part."""
    paths = [path_of(key) for key in module.in_keys]
    return [
        key
        for key in keys
        if any(all(a == b for a, b in zip(path_of(key), path, strict=False)) for path in paths)
    ]


def worths(stage: Stage, step: TensorDictBase) -> dict[str, Tensor]:
    """The most that each learner would pay in `step`, for each message whose gate reads its price.

    It is the price at which that gate shuts, with any fee on top and the other prices as they are.
    It is 0 for a gate that stays shut, and infinite for one that stays open.
    """
    before = halves(stage.policy, stage.sets).before
    if not (priced := [keys for keys in stage.sets if _weighs_price(before, keys)]):
        return {}
    decide = replace(stage, policy=TensorDictSequential(*before)).player({})
    # A gate of the user's own may draw. Otherwise a fork would only rewind other threads' draws.
    with nullcontext() if is_traceable(stage.policy) else forked_rngs():
        return {keys.explorer: _shutting_price(decide, step, keys) for keys in priced}


def _weighs_price(before: Chain, keys: Keys) -> bool:
    return any(
        keys.inquiry in each.out_keys
        and not isinstance(each, RandomGate)  # which takes only the price's shape
        and reads(each, [keys.price, keys.level, keys.pull])
        for each in before
    )


def _shutting_price(decide: Player, step: TensorDictBase, keys: Keys) -> Tensor:
    """The search starts at the price in `step`, and so ends above it just where the gate opens."""
    price = read(step, keys.price)
    low, high = torch.full_like(price, -FARTHEST), torch.full_like(price, FARTHEST)
    for _ in range(1 + HALVINGS):
        buys = read(decide(step.copy().set(keys.price, price)), keys.inquiry) > 0
        tried = price.log().clamp(-FARTHEST, FARTHEST)
        low, high = tried.where(buys, low), high.where(buys, tried)
        price = ((low + high) / 2).exp()
    return price.masked_fill(low == -FARTHEST, 0).masked_fill(high == FARTHEST, torch.inf)
