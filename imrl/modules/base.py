"""What the policy modules share: execution mode, and a way to be scored again."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import Composite, Unbounded
from torchrl.envs import ExplorationType, TensorDictPrimer, exploration_type

from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, key_sets, path_of, read

Kind = TypeVar("Kind")
UNCARRIED = (
    "For a memory, call env.carry(policy) on an environment from make_env, or append TorchRL's "
    "get_primers_from_module(policy) to any other. In a group of N, give its module "
    "learners=(N,), and name its key under the group."
)


class _Mode(threading.local):
    executing = False


_mode = _Mode()


def greedy() -> bool:
    """Whether TorchRL's exploration type asks for the likeliest action."""
    return exploration_type() not in (None, ExplorationType.RANDOM)


def executing() -> bool:
    """Whether modules are in execution mode. A gate of your own can go by it."""
    return _mode.executing or greedy()


@contextmanager
def execution_mode(enabled: bool = True) -> Iterator[None]:
    """A context in which this thread's gates are thresholded, and its prices have no noise.

    Actions are still sampled, since a greedy learner can loop for ever. For execution mode with
    the likeliest action, use TorchRL's `set_exploration_type(ExplorationType.DETERMINISTIC)`.
    """
    before, _mode.executing = _mode.executing, enabled
    try:
        yield
    finally:
        _mode.executing = before


class Decision:
    """The distribution that the present weights give, and what was drawn at collection.

    `log_prob` is the sample's under that distribution, and `change` the logarithm of PPO's ratio.
    """

    def __init__(
        self, distribution: Distribution, sample: Tensor, collected_log_prob: Tensor
    ) -> None:
        self.distribution, self.sample = distribution, sample
        self.log_prob, self.collected_log_prob = distribution.log_prob(sample), collected_log_prob
        self.change = self.log_prob - collected_log_prob


class MosaicModule(TensorDictModuleBase):
    """A policy module that samples in `forward`, and goes over those samples in `rescore`.

    `decides` is the key of what it samples, if it learns by PPO.
    """

    decides: NestedKey | None = None
    renews = True  # tells `env.carry` that only a primer's keys last from step to step

    def rescore(self, tensordict: TensorDictBase) -> Decision | None:
        """Recompute with gradients, keeping the samples and noise of collection.

        A module that learns by PPO returns its `Decision`. One that learns by backpropagation
        overwrites its output in `tensordict`. One that does not learn does nothing.
        """
        return None

    def primer(
        self, specs: dict[NestedKey, Any], learners: tuple[int, ...], keys: Keys
    ) -> TensorDictPrimer:
        """What carries a memory between steps. A size stands for that many numbers a learner."""
        if keys.group is not None and not learners:
            raise ImrlError(f"to carry {[*specs]} for a group of N, give its module learners=(N,).")
        own = next(chain(self.parameters(), self.buffers()), torch.empty(0))
        real = partial(Unbounded, dtype=torch.promote_types(own.dtype, torch.get_default_dtype()))
        primers = Composite({} if keys.group is None else {keys.group: Composite(shape=learners)})
        for key, spec in specs.items():
            primers[key] = real((*learners, spec)) if isinstance(spec, int) else spec
        return TensorDictPrimer(primers, expand_specs=True)


def run_net(
    net: nn.Module,
    tensordict: TensorDictBase,
    view: NestedKey,
    parts: Sequence[Tensor] = (),
    context: Sequence[NestedKey] = (),
    keys: Keys = KEYS,
) -> Tensor:
    """`net` on `view`, with `parts` and the entries at `context` as its second argument if any."""
    second = [*parts, *(_context(tensordict, key, keys) for key in context)]
    outputs = net(read(tensordict, view), *([torch.cat(second, -1)] if second[1:] else second))
    # Under autocast, a ratio of two probabilities needs more digits than a network has.
    return outputs if outputs.dtype.itemsize >= 4 else outputs.float()


def _context(tensordict: TensorDictBase, key: NestedKey, keys: Keys) -> Tensor:
    """A mask gets a length of 1, or hundreds of legal actions would drown the other inputs."""
    entry = read(tensordict, key, UNCARRIED)
    is_mask = path_of(key) == path_of(keys.mask)
    return nn.functional.normalize(entry.float(), dim=-1) if is_mask else entry


def leaves(module: TensorDictModuleBase) -> Iterator[TensorDictModuleBase]:
    """The modules of a chain, however it is nested, in the order in which they run."""
    if isinstance(module, TensorDictSequential):
        for child in module.module.children():
            yield from leaves(child)
    else:
        yield module


def find(module: nn.Module, kind: type[Kind]) -> list[Kind]:
    """The parts of `module` of that kind."""
    return [each for each in module.modules() if isinstance(each, kind)]


def keys_of(policy: nn.Module, keys: Keys | Sequence[Keys] | None = None) -> tuple[Keys, ...]:
    """`keys`, or else those of the last module of `policy` that has any: as a rule, the actor."""
    parts: list[Any] = list(policy.modules())[::-1]
    several = (each.sets for each in parts if getattr(each, "sets", None))
    one = (each.keys for each in parts if isinstance(getattr(each, "keys", None), Keys))
    return key_sets(keys or next(several, None) or next(one, KEYS))
