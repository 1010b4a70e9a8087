"""What the policy modules share: a way to be replayed, and execution mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

_EXECUTING = ContextVar("executing", default=False)
executing = _EXECUTING.get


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

    `bonus` rewards exploration. It is usually the entropy.
    """

    key: NestedKey
    log_prob: Tensor
    collected_log_prob: Tensor
    bonus: Tensor | None = None


class MosaicModule(TensorDictModuleBase):
    """A policy module that samples in `forward`, and goes over those samples in `replay`."""

    def replay(self, tensordict: TensorDictBase) -> Choice | None:
        """Recompute with gradients, keeping the samples and noise of collection.

        A module that learns by PPO returns its `Choice`. One that learns by backpropagation
        overwrites its output in `tensordict`. One that does not learn does nothing.
        """
        return None
