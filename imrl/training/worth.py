"""What a learner decides before it has bought anything, and the most that it would pay."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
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
    before, after = _split(chain[: last + 1], hidden)
    return Halves(before, after + chain[last + 1 :])


def _split(chain: Chain, keys: Sequence[NestedKey]) -> tuple[Chain, Chain]:
    """The modules that nothing at `keys` reaches, and so can run first, and the others."""
    reached, apart, others = [*keys], Chain(), Chain()
    for module in chain:
        used = {key for each in others for key in (*each.in_keys, *each.out_keys)}
        if reads(module, reached) or used & {*module.out_keys}:
            reached += module.out_keys
            others.append(module)
        else:
            apart.append(module)
    return apart, others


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
    once, again = (
        replace(stage, policy=TensorDictSequential(*part)).player({})
        for part in _split(before, [keys.price for keys in priced])
    )
    # A gate of the user's own may draw. Otherwise a fork would only rewind other threads' draws.
    with nullcontext() if is_traceable(stage.policy) else forked_rngs():
        found = _shutting_prices(again, once(step.copy()), priced)
    return {keys.explorer: each for keys, each in zip(priced, found, strict=True)}


def _weighs_price(before: Chain, keys: Keys) -> bool:
    return any(
        keys.inquiry in each.out_keys
        and not isinstance(each, RandomGate)  # which takes only the price's shape
        and reads(each, [keys.price, keys.level, keys.pull])
        for each in before
    )


def _shutting_prices(decide: Player, step: TensorDictBase, sets: Sequence[Keys]) -> Tensor:
    """One search for each of `sets`, on its own copy of `step`, all in one batch.

    Each starts at the price in `step`, and so ends above it just where the gate opens.
    """
    copies = TensorDict.cat([step] * len(sets))
    price = torch.stack([read(step, keys.price) for keys in sets])

    def own(batch: TensorDictBase, name: str) -> list[Tensor]:
        entries = (read(batch, getattr(keys, name)) for keys in sets)
        return [entry.chunk(len(sets))[at] for at, entry in enumerate(entries)]

    low, high = torch.full_like(price, -FARTHEST), torch.full_like(price, FARTHEST)
    for _ in range(1 + HALVINGS):
        for entry, each in zip(own(copies, "price"), price, strict=True):
            entry.copy_(each)
        buys = torch.stack(own(decide(copies.copy()), "inquiry")) > 0
        tried = price.log().clamp(-FARTHEST, FARTHEST)
        low, high = tried.where(buys, low), high.where(buys, tried)
        price = ((low + high) / 2).exp()
    return price.masked_fill(low == -FARTHEST, 0).masked_fill(high == FARTHEST, torch.inf)
