"""What the policy modules share: a way to be replayed, and execution mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor

from imrl.keys import read
from imrl.nn.distributions import Score

_EXECUTING = ContextVar("executing", default=False)
_UNCARRIED = "For a memory, call env.carry(policy), or let the collector add its primer."


def executing() -> bool:
    """Whether this thread is in `execution_mode`. A gate of your own can go by it."""
    return _EXECUTING.get()


@contextmanager
def execution_mode(enabled: bool = True) -> Iterator[None]:
    """Within this context the gate is 1{i > 0} and the price has no noise.

    Actions are still sampled, since a greedy learner can loop for ever. The mode holds for the
    calling thread alone. TorchRL's exploration type and `Module.eval()` change nothing.
    """
    token = _EXECUTING.set(enabled)
    try:
        yield
    finally:
        _EXECUTING.reset(token)


class Choice(NamedTuple):
    """How likely the present weights find what was sampled at `key`, for each learner.

    `sampled`, if given, is 0 on the steps where the choice was not drawn. Those teach nothing.
    """

    key: NestedKey
    score: Score
    collected_log_prob: Tensor
    sampled: Tensor | None = None


class MosaicModule(TensorDictModuleBase):
    """A policy module that samples in `forward`, and goes over those samples in `replay`."""

    def replay(self, tensordict: TensorDictBase) -> Choice | None:
        """Recompute with gradients, keeping the samples and noise of collection.

        A module that learns by PPO returns its `Choice`. One that learns by backpropagation
        overwrites its output in `tensordict`. One that does not learn does nothing.
        """
        return None


def second_input(
    tensordict: TensorDictBase, parts: list[Tensor], context: Sequence[NestedKey]
) -> list[Tensor]:
    """`parts` and the entries at `context` as a network's one further argument, if there is any."""
    for key in context:
        parts.append(read(tensordict, key, _UNCARRIED))
    return [torch.cat(parts, -1)] if len(parts) > 1 else parts


def progress(frames: int, start: int, end: int) -> float:
    """0 until `start`, 1 from `end`, and a straight line between."""
    return 1.0 if frames >= end else max(frames - start, 0) / max(end - start, 1)


def leaves(module: TensorDictModuleBase) -> Iterator[TensorDictModuleBase]:
    """The modules of a chain, however it is nested, in the order in which they run."""
    if isinstance(module, TensorDictSequential):
        for child in module.module.children():
            yield from leaves(child)
    else:
        yield module
