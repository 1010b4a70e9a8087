"""Taking each side's view from an engine's observation, so that no side gets another's."""

import inspect
from collections.abc import Callable
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.data import Categorical, Composite, MultiCategorical

from imrl.envs.engine import Engine
from imrl.envs.forms import (
    Entries,
    Form,
    Forms,
    as_array,
    batch_of_one,
    encoded,
    is_dict,
    leaves,
    mapped,
)
from imrl.envs.task import Task, View
from imrl.errors import ImrlError
from imrl.keys import path_of

Pick = Callable[[Any, Any], Any]  # from the observation and the info to a view's raw value

_EXAMPLE = "imrl.Task(env, observation=lambda x: x[:, :2], state=lambda x: x)"
_CODES = 16  # that a cell of MiniGrid can hold

# PyTorch has few operators for these.
_WIDER = {"float16": "float32", "uint16": "int32", "uint32": "int64", "uint64": "float64"}


class Lens(NamedTuple):
    """One view. `learners` is `(N,)` if each learner has its own, and `plain` spares it checks.

    A user's function `may_write` on what it is given, so it gets a copy.
    """

    pick: Pick
    forms: Forms
    learners: tuple[int, ...]
    plain: bool = False
    may_write: bool = False


class Views:
    """Every view of a task. `lenses` holds each by the key that it is written at.

    `joined` names the views of which the state is the dict, if the task has no other state.
    """

    def __init__(
        self, task: Task, engine: Engine, lenses: dict[NestedKey, Lens], joined: Entries
    ) -> None:
        self.engine, self.lenses, self.joined = engine, lenses, joined
        self.state, self.mask = task.state_key, task.keys[0].mask
        self.would_obey = task.mask is None and bool(engine.actions.sizes)
        self.sharing = () if task.shared_state else engine.learners
        self.copies = {
            (*path_of(self.state), name, *path): (*path_of(key), *path) if path else key
            for name, key in joined.items()
            for path, _ in leaves(lenses[key].forms)
        }

    def __call__(self, seen: Any, done: np.ndarray | None = None) -> Entries:
        """A copy of each array in each view of `seen`. `done` marks the episodes that it ends."""
        info, count, entries = self.engine.info, self.engine.count, Entries()
        for key, (pick, forms, learners, plain, may_write) in self.lenses.items():
            value = pick(_copy(seen) if may_write else seen, info)
            entries |= (
                {key: value.clone()} if plain else encoded(forms, value, (count, *learners), key)
            )
        if self.mask in entries:
            mask = entries[self.mask].numpy()
            excused = ~self.engine.flags().get("active", np.True_)
            if done is not None:
                excused = excused | done.reshape(count, *[1] * (mask.ndim - 1))
            self._require_choice(mask, excused)
        return entries | {whole: entries[key].clone() for whole, key in self.copies.items()}

    def raw(self) -> dict[tuple[str, ...], np.ndarray]:
        """A copy of what the views now read: the `"seen"` observation, and some of the `"info"`."""
        engine = self.engine
        self(engine.look())  # to learn which entries of `info` are read
        raw = dict(leaves(engine.look(), ("seen",)))
        for path in sorted(engine.info.used):
            raw["info", *path] = reduce(getitem, path, engine.info)
        return {
            key: np.array(each.numpy()) for key, each in raw.items() if isinstance(each, Tensor)
        }

    def one(self, key: NestedKey, value: Any) -> Any:
        """What is written at `key` if the view gives `value` for one environment."""
        if key not in self.lenses:
            raise ImrlError(f"there is no view {key!r}. The views are {list(self.lenses)}.")
        _, forms, learners, *_ = self.lenses[key]
        value = _one_row(value, learners) if key == self.mask else value
        made = encoded(forms, batch_of_one(forms, value, repr(key)), (1, *learners), ())
        if key == self.mask:
            self._require_choice(made[()].numpy(), np.False_)
        return made[()] if isinstance(forms, Form) else TensorDict(made, (1, *learners))

    def arrays(self) -> dict[tuple[str, ...], Form]:
        """The form of each array in each view, by its whole key."""
        return dict(leaves({key: lens.forms for key, lens in self.lenses.items()}))

    def narrow(self, wide: set[tuple[str, ...]]) -> None:
        """Write float32 in place of float64, except at the keys `wide`."""
        for key, form in self.arrays().items():
            if form.dtype == "float64" and key not in wide:
                form.dtype = "float32"

    def keep(self, *keys: NestedKey) -> None:
        """Write no other views than these."""
        self.lenses = {key: lens for key, lens in self.lenses.items() if key in keys}
        self.joined, self.copies = {}, {}

    def require_mask_read(self) -> None:
        """Refuse a mask that is in `info` now, but was not when the views were chosen."""
        unread = self.would_obey and self.mask not in self.lenses
        if unread and any(self.mask in row for row in self.engine.infos(self.mask)):
            raise ImrlError(
                f"a step's info has {self.mask!r}, but a reset's has not. Give it there too, or "
                "ignore it with Task(..., mask=False)."
            )

    def _require_choice(self, mask: np.ndarray, excused: Any) -> None:
        """Where no action will be taken, fill an empty mask, so that a policy can still run."""
        sizes = self.engine.actions.sizes or []
        offered = np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]]), -1)
        if not offered.all():
            stuck = ~offered.all(-1, keepdims=True)
            if (stuck & ~excused).any():
                raise ImrlError(
                    f"{self.mask!r} leaves no legal action, in an episode that has not ended. "
                    "End the episode there, or allow an action that does nothing."
                )
            mask |= stuck


def views_of(task: Task, engine: Engine) -> Views:
    """The views of `task`, with their forms read from what `engine` shows now."""
    keys, present = task.keys[0], _keys(engine)
    own, whole = engine.learners, () if task.shared_state else engine.learners
    lens, lenses = partial(_lens, engine), {}

    def chosen(key: NestedKey, view: View | None, who: str) -> View:
        if view is None and key not in present and key not in engine.unreadable:
            raise ImrlError(
                f"the environment's observation has no {key!r}, so say what the {who} sees. Give "
                f"it a dict of 'observation' and 'state', or keys or functions, as in {_EXAMPLE}."
            )
        return key if view is None else view

    state = task.state_key
    if task.state is not None or state in present or not (task.explorers or task.sensors):
        lenses[state] = lens(state, chosen(state, task.state, "explorer"), whole)
    if task.observation is None and engine.renames and not {"state", state} & set(present):
        raise ImrlError(
            f"TorchRL calls a whole observation {keys.observation!r}, so say what the learner "
            f"sees, as in {_EXAMPLE}."
        )
    view = chosen(keys.observation, task.observation, "learner")
    lenses[keys.observation] = lens(keys.observation, view, own)
    for each in task.keys:
        if task.explorers:
            lenses[each.state] = lens(each.state, task.explorers[each.explorer], whole)
        elif task.sensors:
            view = task.sensors[each.explorer].view
            lenses[each.message] = _reading(lens(each.message, view, own), each.message)
        elif task.message is not None or each.message in present:
            view = each.message if task.message is None else task.message
            lenses[each.message] = _reading(lens(each.message, view, own), each.message)
    if mask := _offered_mask(engine, keys.mask) if task.mask is None else task.mask:
        lenses[keys.mask] = _mask(engine, keys.mask, mask)
    joined = {}
    if task.sensors and state not in lenses:
        joined = {"observation": keys.observation} | {k.explorer: k.message for k in task.keys}
    return Views(task, engine, lenses, joined)


def _lens(engine: Engine, key: NestedKey, view: View, learners: tuple[int, ...]) -> Lens:
    pick, origin = _pick(engine, key, view)
    seen, each = _copy(engine.look()), (engine.count, *learners)
    engine.info.used.clear()
    value = pick(seen, engine.info)
    # What a function makes is numbers. One that hands the observation on keeps its categories.
    origin = () if value is seen or isinstance(value, _Own) else origin
    # `info` has no space, and a number there may be an integer at first and a real one later.
    untyped = bool(engine.info.used)

    def forms(value: Any, origin: Any, name: str) -> Forms:
        if is_dict(value):
            return {
                part: forms(value[part], _below(origin, part), f"{name}[{part!r}]")
                for part in value.keys()  # noqa: SIM118 (a TensorDict is not a dict)
            }
        array = as_array(value, name)
        if array.shape[: len(each)] != each:
            raise ImrlError(
                f"{name} has the shape {list(array.shape)}, but must begin with {list(each)}: one "
                "row for each environment, then any learners."
            )
        shape, dtype = list(array.shape[len(each) :]), array.dtype.name
        spec = None if origin is None else engine.spec[origin] if origin else engine.spec
        if isinstance(spec, Categorical) and dtype != "bool":
            start = engine.starts.get(origin, 0)
            if isinstance(spec, MultiCategorical):
                sizes = spec.nvec.expand(spec.shape)[(0,) * len(each)].tolist()
                return Form(name, shape, "int64", sizes, start)
            return Form(name, shape, "int64", int(spec.space.n), start)
        dtype = "float64" if untyped and dtype in ("int64", "bool") else dtype
        if untyped and engine.objects and dtype == "uint8" and array.max(initial=0) >= _CODES:
            dtype = "int16"  # on MiniGrid, bytes are read as codes
        return Form(name, shape, _WIDER.get(dtype, dtype))

    plain = engine.compiled and not callable(view) and isinstance(value, Tensor)
    return Lens(pick, forms(value, origin, repr(key)), learners, plain, callable(view))


def _copy(seen: Any) -> Any:
    return mapped(torch.clone, seen)


def _below(origin: Any, name: str) -> Any:
    if isinstance(origin, dict):
        return origin[name]
    return None if origin is None else (*origin, name)


def _reading(lens: Lens, key: NestedKey) -> Lens:
    if not isinstance(form := lens.forms, Form):
        raise ImrlError(f"{key!r} must be one array, not a dict. Join its parts in a function.")
    sizes = form.sizes if isinstance(form.sizes, int) else None
    dtype = "float64" if not sizes and form.dtype in ("float64", "int64", "int32") else "float32"
    reading = Form(form.name, form.shape, dtype, sizes, form.start if sizes else 0, "reading")
    return lens._replace(forms=reading, plain=False)


def _offered_mask(engine: Engine, key: NestedKey) -> NestedKey | None:
    """`key`, if a mask is there. One elsewhere might be a part of the state, or of no learner."""
    present = _keys(engine)
    if not engine.actions.sizes:
        return None
    if key in present or key in engine.info:
        return key
    for other in (each for each in present if path_of(each)[-1] == path_of(key)[-1]):
        raise ImrlError(
            f"a mask is read at {key!r}, but this environment's is at {other!r}. Use it with "
            f"Task(..., mask={other!r}), or ignore it with mask=False."
        )
    return None


def _mask(engine: Engine, key: NestedKey, view: View) -> Lens:
    if not (sizes := engine.actions.sizes):
        raise ImrlError("a mask needs discrete actions, and this environment's are real numbers.")
    pick, _ = _pick(engine, key, view)
    form, each = Form(repr(key), [sum(sizes)], "bool"), engine.learners
    example = _parts(pick(_copy(engine.look()), engine.info), each)
    form.encoded(torch.cat([*example.values()], -1), (engine.count, *each))
    lengths = {at: part.shape[-1] for at, part in example.items()}
    named = not all(name.isdigit() for at in lengths for name in at)
    if len(lengths) > 1 and named and isinstance(view, str | tuple):
        raise ImrlError(
            f"{key!r} is a dict, which does not say whose mask each part is. List their keys in "
            f"the order of the choices, as in mask={[(*path_of(view), *at) for at in lengths]}."
        )
    if len(lengths) == len(sizes) and [*lengths.values()] != [*sizes]:
        raise ImrlError(
            f"{key!r} has parts of {[*lengths.values()]} entries, for choices among {[*sizes]}."
        )
    return Lens(partial(_in_a_row, pick, each), form, each, may_write=callable(view))


def _parts(mask: Any, learners: tuple[int, ...]) -> dict[tuple[str, ...], Tensor]:
    """Gymnasium gives each of several choices a mask of its own."""
    return {at: torch.as_tensor(part).flatten(1 + len(learners)) for at, part in leaves(mask)}


def _in_a_row(pick: Pick, learners: tuple[int, ...], seen: Any, info: Any) -> Tensor:
    return torch.cat([*_parts(pick(seen, info), learners).values()], -1)


def _one_row(mask: Any, learners: tuple[int, ...]) -> np.ndarray:
    """One environment's mask, in any form that the batch takes. A team's list is of learners."""
    if isinstance(mask, tuple if learners else tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([_one_row(part, learners) for part in mask], -1)
    array = as_array(mask, "a mask")
    return array.reshape(*array.shape[: len(learners)], -1)


def _pick(engine: Engine, key: NestedKey, view: View) -> tuple[Pick, Any]:
    """How to take `view`, and its path in the observation: one, a dict of them, or `None`."""
    if callable(view):
        return partial(_by_function, view, engine.whole, engine.added, _takes_info(view)), None
    if isinstance(view, list):
        if not view or not all(isinstance(each, str | tuple) for each in view):
            raise ImrlError(
                f"{key!r} must list keys, not {view!r}. For columns, give a function such as "
                "lambda x: x[:, [0]]. For nothing, give one that returns zeros."
            )
        names = {each if isinstance(each, str) else "_".join(each): each for each in view}
        parts = {name: _pick(engine, key, each) for name, each in names.items()}
        origins = {name: origin for name, (_, origin) in parts.items()}
        return partial(_by_names, {name: pick for name, (pick, _) in parts.items()}), origins
    if not isinstance(view, str | tuple) or not view:
        raise ImrlError(f"{key!r} must be a key, a list of keys or a function, not {view!r}.")
    path = (view,) if isinstance(view, str) else view
    if (path[0] if len(path) == 1 else path) in _keys(engine):
        return partial(_by_path, (0, *path)), path
    inner = path[1:] if path[0] == "info" and path[1:] else path
    if inner[0] in engine.info and path[-1] not in engine.unreadable:
        return partial(_by_path, (1, *inner)), None
    known = f"the observation's keys are {_keys(engine)}, and a reset's info has {[*engine.info]}."
    cause = engine.unreadable.get(path[-1], known)
    raise ImrlError(f"the key {view!r} cannot be read for {key!r}: {cause}")


class _Own(dict[str, Any]):
    """An environment's own entries. Those that were `added` are there only to one who names them.

    Otherwise a function that hands on all that it gets would show the learner the state.
    """

    def __init__(self, seen: dict[str, Any], added: frozenset[str]) -> None:
        super().__init__({name: each for name, each in seen.items() if name not in added})
        self.seen = seen

    def __missing__(self, name: str) -> Any:
        return self.seen[name]

    def __contains__(self, name: object) -> bool:
        return name in self.seen

    def get(self, name: str, default: Any = None) -> Any:
        return self.seen.get(name, default)


def _by_function(view: Any, whole: Any, added: Any, takes_info: bool, seen: Any, info: Any) -> Any:
    own = seen[whole] if whole else _Own(seen, added) if added else seen
    return view(own, *[info] * takes_info)


def _by_names(picks: dict[str, Pick], *both: Any) -> dict[str, Any]:
    return {name: pick(*both) for name, pick in picks.items()}


def _by_path(path: tuple[Any, ...], *both: Any) -> Any:
    """`path` begins with 0 for the observation, or 1 for the info."""
    return reduce(getitem, path, both)


def _takes_info(view: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(view).parameters.values()
    except ValueError:  # PyTorch's own functions have no signature
        return False
    given = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    optional = any(each.name == "info" and each.default is None for each in given[1:2])
    return optional or sum(each.default is each.empty for each in given) == 2


def _keys(engine: Engine) -> list[NestedKey]:
    return list(engine.spec.keys(True)) if isinstance(engine.spec, Composite) else []
