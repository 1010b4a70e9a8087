"""A problem, and what each side of the game sees of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from tensordict import NestedKey

from imrl.config import number
from imrl.errors import ImrlError
from imrl.keys import Keys

View: TypeAlias = NestedKey | list[NestedKey] | Callable[..., Any]

RESERVED = {"device", "dtype", "shape", "space"}  # which a TorchRL spec cannot hold
_TAKEN = RESERVED | set(
    "action action_mask active collector done episode fee history inquiry learner message next "
    "observation price reward state team terminated truncated".split()
)


@dataclass(frozen=True)
class Sensor:
    """A view that the learner can buy at any step, for `price` in the task's own reward."""

    view: View
    price: float

    def __post_init__(self) -> None:
        number("a sensor's price", self.price)


@dataclass(frozen=True)
class Task:
    """An environment, and what each side sees of it.

    A view is a key of a dict observation or of `info`, a list of such keys, or a function. A
    function gets the observations of all B environments, as a tensor or as a mapping of tensors,
    and their `info` too if it takes two arguments. It returns a tensor `[B, ...]` or a dict of
    them.

    Args:
        source: a MiniGrid or Gymnasium id, a Gymnasium or TorchRL environment, or a factory of
            one. A factory that takes `num_envs` must return a batch of that size.
        observation: the learner's view. By default, the key `"observation"`.
        state: the explorer's view, and the critic's if it reads the state. By default, `"state"`.
            With `sensors` and no such key, it is the observation and all of the readings.
        message: a view to sell in place of a learned message, such as a sensor's reading.
        sensors: several such views, by name, each with its own price.
        explorers: a view for each explorer, by name, in place of the one that sees `state`.
        mask: a view that is true for each legal action. By default, the key `"action_mask"` if
            there is one. `False` ignores that key.
        group: the name of a TorchRL environment's group of N learners. `observation`, `mask` and
            what is sold are then `[B, N, ...]`.
        shared_state: `False` says that `state` and `explorers` are `[B, N, ...]` too.
        levels, compiled: as in `make_env`.

    >>> cartpole = Task("CartPole-v1", observation=lambda x: x[:, ::2], state=lambda x: x)
    """

    source: Any
    _: KW_ONLY
    observation: View | None = None
    state: View | None = None
    message: View | None = None
    sensors: Mapping[str, Sensor] | None = None
    explorers: Mapping[str, View] | None = None
    mask: View | Literal[False] | None = None
    group: str | None = None
    shared_state: bool = True
    levels: Sequence[int] | None = None
    compiled: bool = True
    # What was measured on an environment's own `task`, for all that are made from that one.
    measured: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.message, self.sensors, self.explorers)) > 1:
            raise ImrlError("each says what is for sale: give message or explorers or sensors.")
        for role, named in (("explorers", self.explorers), ("sensors", self.sensors)):
            if named is not None and not (isinstance(named, Mapping) and named):
                raise ImrlError(f"{role} needs at least one name and view, in a dict.")
            for name in named or ():
                if not str(name).isidentifier():
                    raise ImrlError(f"{role} cannot be named {name!r}. Use letters, digits and _.")
                if name in _TAKEN or name == self.group:
                    raise ImrlError(f"{role} cannot be named {name!r}. Choose another word.")
        for name, sensor in (self.sensors or {}).items():
            if not isinstance(sensor, Sensor):
                raise ImrlError(f"the sensor {name!r} must be an imrl.Sensor(view, price=...).")

    @property
    def state_key(self) -> NestedKey:
        """Where the environment writes the state."""
        return self._placed("state")

    @property
    def keys(self) -> tuple[Keys, ...]:
        """One `Keys` for each explorer or sensor. A named one has `"NAME_price"` and so on."""
        if not (names := self.explorers or self.sensors):
            return (Keys(self.group, state=self.state_key),)
        return tuple(
            Keys(
                self.group,
                state=self.state_key if self.sensors else self._placed(f"{name}_view"),
                price=f"{name}_price",
                inquiry=f"{name}_inquiry",
                message=f"{name}_message",
                explorer=name,
            )
            for name in names
        )

    def _placed(self, name: str) -> NestedKey:
        return name if self.shared_state else Keys(self.group).own(name)
