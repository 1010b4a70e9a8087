"""Where each quantity of the game lives in a TensorDict, and checked access to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from imrl.errors import ImrlError

_PER_LEARNER = "observation price inquiry message action reward fee active mask".split()
_DERIVED = {
    "price": ("level", "pull", "kind", "draw"),
    "message": ("reading", "kept", "since"),
    "inquiry": ("cost", "urge"),
}
FREE, RANGED, OWN = 1, 2, 3  # the kinds of a training episode; see `PriceSpread`
# A gate or a fee writes a key with the first ending, and a market on an environment the second.
OWED, CHARGED = "is_owed", "is_charged"
MARKET = "has_market"  # written beside the second


@dataclass(frozen=True)
class Keys:
    """The keys through which one explorer trades with the learners.

    With a `group`, the per-learner keys that are plain strings move under it. Tuples and `state`
    stay as given. `learner` and `explorer` name the entries that hold each side's reward, value
    and advantage. `active`, if the environment writes it, is false for a learner that is not
    playing this step. One that leaves early also needs its own `"done"` in the group. Several
    explorers take one `Keys` each.

    >>> Keys(group="agents").price
    ('agents', 'price')
    """

    group: str | None = None
    observation: NestedKey = "observation"
    state: NestedKey = "state"
    price: NestedKey = "price"
    inquiry: NestedKey = "inquiry"
    message: NestedKey = "message"
    action: NestedKey = "action"
    reward: NestedKey = "reward"
    learner: str = "learner"
    explorer: str = "explorer"
    fee: NestedKey = "fee"
    active: NestedKey = "active"
    mask: NestedKey = "action_mask"

    # the logarithm of the price, as networks read it
    level: NestedKey = field(init=False, repr=False)
    # what the price adds to a gate's logit
    pull: NestedKey = field(init=False, repr=False)
    # of the episode: `FREE`, `RANGED` or `OWN`
    kind: NestedKey = field(init=False, repr=False)
    # the episode's kind and prices, and their age
    draw: NestedKey = field(init=False, repr=False)
    # a message in raw units, standardised
    reading: NestedKey = field(init=False, repr=False)
    # the last message bought before this step, and its age
    kept: NestedKey = field(init=False, repr=False)
    # the actions since then
    since: NestedKey = field(init=False, repr=False)
    # of an inquiry, in units of the learner's advantage
    cost: NestedKey = field(init=False, repr=False)
    # what waiting has added to the log-odds of a gate in execution mode
    urge: NestedKey = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in _PER_LEARNER:
            key = getattr(self, name)
            if self.group is not None and isinstance(key, str):
                object.__setattr__(self, name, (self.group, key))
        for owner, names in _DERIVED.items():
            for name in names:
                object.__setattr__(self, name, beside(getattr(self, owner), name))

    def own(self, name: str) -> NestedKey:
        """The key of something that each learner has."""
        return name if self.group is None else (self.group, name)

    def learners(self, tensordict: TensorDictBase) -> tuple[int, ...]:
        """The shape with one entry per learner: `[*B]`, or `[*B, N]` with a group."""
        if self.group is None:
            return tensordict.batch_size
        return read(tensordict, self.observation).shape[: tensordict.ndim + 1]


def key_sets(keys: Keys | Sequence[Keys]) -> tuple[Keys, ...]:
    """One `Keys` per explorer, checked to describe one game."""
    sets = (keys,) if isinstance(keys, Keys) else tuple(keys)
    for name in ("group", "observation", "action", "reward", "learner", "fee", "active"):
        if len({getattr(each, name) for each in sets}) != 1:
            raise ImrlError(f"give one or more Keys, all with the same {name!r}.")
    for name in ("price", "inquiry", "message", "explorer"):
        if len({getattr(each, name) for each in sets}) != len(sets):
            raise ImrlError(f"each explorer needs its own {name!r} key.")
    return sets


def beside(key: NestedKey, suffix: str) -> NestedKey:
    """The key of something that belongs to `key`, such as `"price_log_prob"`."""
    return f"{key}_{suffix}" if isinstance(key, str) else (*key[:-1], f"{key[-1]}_{suffix}")


KEYS = Keys()
PADDING = ("collector", "mask")  # false where a collector has padded a trajectory


def path_of(key: NestedKey) -> tuple[str, ...]:
    """`key` as a tuple."""
    return (key,) if isinstance(key, str) else key


def upcoming(key: NestedKey) -> tuple[str, ...]:
    """`key` under `"next"`."""
    return ("next", *path_of(key))


def read(tensordict: TensorDictBase, key: NestedKey, hint: str = "") -> Any:
    """The entry at `key`, or an error that lists the keys that are there."""
    value = tensordict.get(key, None)
    if value is None:
        present = sorted(tensordict.keys(include_nested=True, leaves_only=True), key=str)
        hint = hint or "Check the order of the modules, or rename the key with Keys(...)."
        raise ImrlError(f"the key {key!r} is missing. {hint} The keys present are {present}.")
    return value


def shaped(value: Tensor, shape: tuple[int, ...], key: NestedKey, hint: str = "") -> Tensor:
    """`value`, if it has `shape`. Broadcasting would hide the mistake."""
    if value.shape != shape:
        raise ImrlError(
            f"{key!r} has the shape {list(value.shape)}, but must have {list(shape)}.{hint}"
        )
    return value


def require_charged(tensordict: TensorDictBase, sets: Sequence[Keys]) -> None:
    """Refuse a purchase or a fee that a module of imrl wrote under other keys than `sets`."""
    known = {beside(key, OWED) for keys in sets for key in (keys.inquiry, keys.fee)}
    for key in set(tensordict.keys(include_nested=True, leaves_only=True)) - known:
        if (key if isinstance(key, str) else key[-1]).endswith(f"_{OWED}"):
            raise ImrlError(
                f"the policy wrote {key!r}, which nothing here would charge for. Give the market, "
                "the metrics and the loss the same Keys as the policy."
            )


def require_known_to_market(tensordict: TensorDictBase, *keys: NestedKey) -> None:
    """The same, from a module's side: a market in a worker process sees only its own keys."""
    for key in keys if MARKET in tensordict.keys() else ():  # noqa: SIM118
        if tensordict.get(beside(key, CHARGED), None) is None:
            raise ImrlError(
                f"no market charges for {key!r}. Give the market the same Keys as the policy."
            )


def played(batch: TensorDictBase, keys: Keys) -> Tensor:
    """`[*B, 1]`, and false at a frame with no active learner, such as one spent on a reset."""
    done = read(batch, upcoming("done"))
    return batch.get(keys.active, done | True).reshape(*batch.shape, -1).any(-1, keepdim=True)


def inquiry_of(tensordict: TensorDictBase, keys: Keys, shape: tuple[int, ...]) -> Tensor:
    """What each learner buys. One that is not active pays nothing, and so gets nothing."""
    inquiry = shaped(read(tensordict, keys.inquiry), shape, keys.inquiry)
    active = tensordict.get(keys.active, None)
    return inquiry if active is None else inquiry * shaped(active, shape, keys.active)


def cost_of(tensordict: TensorDictBase, keys: Keys) -> Tensor:
    """What an inquiry costs a learner: its price, and any fee."""
    price = read(tensordict, keys.price, "For a free message, add FixedPrice(0) to the policy.")
    fee = tensordict.get(keys.fee, None)
    return price if fee is None else price + shaped(fee, price.shape, keys.fee)


def chance_of(tensordict: TensorDictBase, keys: Keys) -> Tensor:
    """How likely the gate was to inquire. For one that does not say, whether it did."""
    inquiry = read(tensordict, keys.inquiry)
    log_prob = tensordict.get(beside(keys.inquiry, "log_prob"), None)
    if log_prob is None:
        return inquiry
    drawn = log_prob.view_as(inquiry).exp()
    return drawn.where(inquiry > 0, 1 - drawn)
