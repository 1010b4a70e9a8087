"""A problem, and what each side of the game sees of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from tensordict import NestedKey

from imrl.errors import ImrlError
from imrl.keys import Keys

View: TypeAlias = NestedKey | list[NestedKey] | Callable[[Any], Any]

_TAKEN = set(
    "action active collector done episode fee history inquiry learner message next observation "
    "price reward state team terminated truncated".split()
)


@dataclass(frozen=True)
class Task:
    """An environment, and what each side sees of its observation.

    A view is a key of a dict observation, a list of such keys, or a function. A function gets
    the observations of all B environments, as a tensor or as a mapping of tensors, and returns a
    tensor `[B, ...]` or a dict of them.

    Args:
        source: a MiniGrid or Gymnasium id, a Gymnasium or TorchRL environment, or a factory of
            one. A factory that takes `num_envs` must return a batch of that size.
        observation: the learner's view. By default, the key `"observation"`.
        state: the explorer's view, and the critic's if it reads the state. By default, `"state"`.
        message: a view to sell in place of a learned message, such as a sensor's reading.
        explorers: a view for each explorer, by name, in place of the one that sees `state`.
        group: the name of a TorchRL environment's group of N learners. `observation` and
            `message` are then `[B, N, ...]`.
        shared_state: `False` says that `state` and `explorers` are `[B, N, ...]` too.
        levels, compiled: as in `make_env`.

    >>> cartpole = Task("CartPole-v1", observation=lambda x: x[:, ::2], state=lambda x: x)
    """

    source: Any
    _: KW_ONLY
    observation: View | None = None
    state: View | None = None
    message: View | None = None
    explorers: Mapping[str, View] | None = None
    group: str | None = None
    shared_state: bool = True
    levels: Sequence[int] | None = None
    compiled: bool = True

    def __post_init__(self) -> None:
        if self.explorers is not None and not self.explorers:
            raise ImrlError("explorers needs at least one name and view.")
        if self.explorers and self.message is not None:
            raise ImrlError("a message of your own has one seller: give message or explorers.")
        for name in self.explorers or ():
            if not str(name).isidentifier() or name in _TAKEN or name == self.group:
                raise ImrlError(f"an explorer cannot be named {name!r}. Choose another word.")

    @property
    def state_key(self) -> NestedKey:
        """Where the environment writes the state."""
        return self._placed("state")

    @property
    def keys(self) -> tuple[Keys, ...]:
        """One `Keys` for each explorer. A named one has `"NAME_view"`, `"NAME_price"` and so on."""
        if not self.explorers:
            return (Keys(self.group, state=self.state_key),)
        return tuple(
            Keys(
                self.group,
                state=self._placed(f"{name}_view"),
                price=f"{name}_price",
                inquiry=f"{name}_inquiry",
                message=f"{name}_message",
                explorer=name,
            )
            for name in self.explorers
        )

    def _placed(self, name: str) -> NestedKey:
        return name if self.shared_state else Keys(self.group).own(name)
