"""What a `TaskEnv` asks of whatever steps its environments."""

from typing import Any

import numpy as np
from torchrl.data import TensorSpec

Array = np.ndarray
Outcome = tuple[Array, Array, Array]  # reward [B, 1] or [B, N, 1]; terminated and truncated [B, 1]


class Engine:
    """A batch of environments, stepped in place.

    `spec` describes the observation that the task's views are taken from, and `action_spec` the
    action. Both lead with the batch, and the action then with `learners`, which is `(N,)` for a
    group. `unreadable` says why each entry that `spec` lacks was left out.
    """

    spec: TensorSpec
    action_spec: TensorSpec
    learners: tuple[int, ...] = ()
    resets_late = False  # an ended episode stays in view until the step after its restart
    first: Any = None  # the first object that the user's factory made for it

    def __init__(self, count: int) -> None:
        self.count, self.rng = count, np.random.default_rng()
        self.unreadable: dict[str, str] = {}
        # Nobody reads these environments until the next full restart, so an engine may skip them.
        self.idle = np.zeros(count, np.bool_)

    def seed(self, seed: int | None) -> None:
        """Make all that follows the next full restart depend on `seed` alone."""
        self.rng = np.random.default_rng(seed)

    def restart(self, which: Array, *, fresh: bool) -> None:
        """Begin new episodes at the indices `which`. `fresh` marks a full restart."""
        raise NotImplementedError

    def step(self, actions: Array) -> Outcome:
        """Take one action for each learner."""
        raise NotImplementedError

    def look(self) -> Any:
        """The present observation: a tensor, or a mapping of them. The next step may change it."""
        raise NotImplementedError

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
