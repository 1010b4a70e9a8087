"""What a `TaskEnv` asks of whatever steps its environments."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torchrl.data import TensorSpec

from imrl.envs.actions import Actions
from imrl.envs.copying import own_generators, reseed
from imrl.envs.info import Info
from imrl.errors import ImrlError

Array = np.ndarray
Outcome = tuple[Array, Array, Array]  # reward [B, 1] or [B, N, 1]; terminated and truncated [B, 1]


class Engine:
    """A batch of environments, stepped in place.

    `spec` describes the observation that the task's views are taken from, and leads with the
    batch. `starts` has the first value of each category in it, by its path, and `unreadable` says
    why each entry that it lacks was left out. `learners` is `(N,)` for a group.
    """

    spec: TensorSpec
    actions: Actions
    learners: tuple[int, ...] = ()
    objects: tuple[tuple[int, int, int], ...] = ()  # on MiniGrid, those that the task can show
    grid: tuple[int, ...] = ()  # on MiniGrid, the shape of imrl's own state
    centred = False  # that state can be read centred on the learner
    compiled = False
    renames = False  # the key "observation" may be all that there is, under another's name
    whole: str | None = None  # the key of the environment's own observation, if more was added
    added: frozenset[str] = frozenset()  # the keys that were added, if its own is a dict
    resets_late = False  # an ended episode stays in view until the step after its restart
    first: Any = None  # the first environment that was made for it
    generators: list[Any] | None = None

    def __init__(self, count: int) -> None:
        self.count, self.rng, self.info = count, np.random.default_rng(), Info(self.infos)
        self.starts: dict[tuple[str, ...], Any] = {}
        self.unreadable: dict[str, str] = {}
        # Nobody reads these environments until the next full restart, so an engine may skip them.
        self.idle = np.zeros(count, np.bool_)

    def seed(self, seed: int | None) -> None:
        """Make all that follows the next full restart depend on `seed` alone."""
        self.rng = np.random.default_rng(seed)

    def members(self) -> list[Any]:
        """The single environments of the batch, if they are in this process."""
        return []

    def reseed_generators(self) -> None:
        """A seed for `reset` does not reach those that the members hold themselves."""
        if self.generators is None:
            self.generators = own_generators(self.members())
        for generator in self.generators:
            reseed(generator, int(self.rng.integers(2**63)))

    def restart(self, which: Array, *, fresh: bool) -> None:
        """Begin new episodes at the indices `which`. `fresh` marks a full restart."""
        raise NotImplementedError

    def step(self, actions: Array) -> Outcome:
        """Take one action for each learner."""
        raise NotImplementedError

    def look(self) -> Any:
        """The present observation: a tensor, or a mapping of them. The next step may change it."""
        raise NotImplementedError

    def infos(self, only: Any = None) -> Sequence[Any]:
        """The `info` of each environment's present observation, or at least its entry `only`."""
        return [{}]

    def flags(self) -> dict[str, Array]:
        """Each learner's `active`, and perhaps `done` and `terminated`, if learners can sit out."""
        return {}

    def save(self) -> dict[str, Any]:
        """What `restore` needs, as tensors and plain values."""
        return {"rng": self.rng.bit_generator.state}

    def restore(self, saved: dict[str, Any]) -> bool:
        """Go on from `save`. Returns whether that is within the same episodes."""
        self.rng.bit_generator.state = saved["rng"]
        self.restart(np.arange(self.count), fresh=True)
        return False

    def close(self) -> None:
        """Free what the environments hold."""


def require_finite(reward: Array) -> None:
    """Refuse a reward that would spoil every weight."""
    if not math.isfinite(reward.sum()):
        raise ImrlError("the environment gave a reward that is not finite.")


def guarded(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the user's code, so that its failure says whose it was, and where."""
    try:
        return call(*args, **kwargs)
    except ImrlError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ImrlError(
            f"the environment raised {type(error).__name__} at {place.filename}:{place.lineno}: "
            f"{error}"
        ) from error
