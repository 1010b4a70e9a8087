"""A batch of one task behind TorchRL's `EnvBase`, whichever engine steps it."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from imrl.config import DEFAULTS
from imrl.envs.engine import guarded, require_finite
from imrl.envs.forms import Entries, Form, as_array, spec_of
from imrl.envs.random_play import RandomPlay, Scales
from imrl.envs.task import Task
from imrl.envs.views import Views
from imrl.errors import ImrlError
from imrl.keys import path_of, read, shaped, upcoming

_ENDS = ("done", "terminated", "truncated")
_BY_INDEX = (
    " Here a choice is an index. A one-hot policy needs your own TorchRL environment object."
)


class TaskEnv(EnvBase):
    """What `make_env` returns. It writes each view of its `task`, and nothing else of the source.

    `sets` holds the `Keys` of its explorers or sensors, and `prices` each sensor's listed price.
    `actions` counts the options if an action is one choice, and is otherwise 0. On MiniGrid,
    `objects` lists the task's objects.
    """

    def __init__(self, task: Task, views: Views, player: Callable[[], RandomPlay]) -> None:
        engine = views.engine
        super().__init__(batch_size=[engine.count])
        self.task, self.engine, self.views, self.player = task, engine, views, player
        self.sets, self.learners, self.compiled = task.keys, engine.learners, engine.compiled
        self.prices = {name: float(each.price) for name, each in (task.sensors or {}).items()}
        self.objects, self.on_grid = engine.objects, bool(engine.objects)
        self.actions = sum(engine.actions.sizes or ()) if engine.actions.single else 0
        self.action_shape = torch.Size((engine.count, *engine.learners, *engine.actions.row))
        self._declare_specs()
        self.memory: Entries = {}
        self.rewritten = {*self.observation_spec.keys(), *_ENDS, "action", "next"}
        self.known_scales: Scales | None = None
        self.started = False

    def _declare_specs(self) -> None:
        engine, keys, views = self.engine, self.sets[0], self.views
        specs = {
            key: spec_of(lens.forms, (engine.count, *lens.learners))
            for key, lens in views.lenses.items()
        }
        if views.joined:
            parts = {name: specs[key].clone() for name, key in views.joined.items()}
            specs[views.state] = Composite(parts, shape=(engine.count, *views.sharing))
        each = (engine.count, *engine.learners, 1)
        flags = {keys.own(name): Categorical(2, each, dtype=torch.bool) for name in engine.flags()}
        ends = {name: Categorical(2, (engine.count, 1), dtype=torch.bool) for name in _ENDS}
        self.observation_spec, self.done_spec = self._laid_out(specs | flags), self._laid_out(ends)
        self.action_spec = self._laid_out({keys.action: engine.actions.spec(each[:-1])})
        self.reward_spec = self._laid_out({keys.reward: Unbounded(each)})

    def _laid_out(self, specs: Entries) -> Composite:
        whole, group = Composite(shape=self.batch_size), self.task.group
        if group is not None and any(not isinstance(key, str) for key in specs):
            whole[group] = Composite(shape=(*self.batch_size, *self.learners))
        return whole.update(specs)

    @cached_property
    def random_play(self) -> RandomPlay:
        """The findings of a little random play, on a copy of this environment with a fixed seed."""
        return self.player()

    @cached_property
    def deadline(self) -> bool:
        """Whether episodes terminate at a fixed time. A run keeps the one that it began with."""
        return self.random_play.deadline

    @property
    def scales(self) -> Scales:
        """The typical sizes of a reward and of a return, at the default discount."""
        return self.scales_at(DEFAULTS.gamma)

    def scales_at(self, gamma: float) -> Scales:
        """The same at another discount. A run keeps its `known_scales`, on any task."""
        return self.known_scales or self.random_play.scales(gamma)

    def describe(self) -> dict[str, Any]:
        """All that `blank_env` needs to stand in for this environment, as plain JSON values."""
        task, engine, views = self.task, self.engine, self.views
        return {
            "num_envs": engine.count,
            "group": task.group,
            "learners": list(self.learners),
            "shared_state": task.shared_state,
            "explorers": list(task.explorers or ()),
            "prices": self.prices,
            "views": [
                {"key": _listed(key), "forms": _plain(forms), "learners": list(learners)}
                for key, (_, forms, learners, *_) in views.lenses.items()
            ],
            "joined": {name: _listed(key) for name, key in views.joined.items()},
            "actions": asdict(engine.actions),
            "flags": list(engine.flags()),
            "objects": [list(each) for each in self.objects],
            "grid": list(engine.grid) if self.on_grid else None,
            "centred": engine.centred,
            "scales": list(self.scales),
            "deadline": self.deadline,
        }

    def is_one_hot(self, key: NestedKey) -> bool:
        """Whether the reading at `key` stands for a category."""
        form = self.views.lenses[key].forms
        return isinstance(form, Form) and form.sizes is not None and not form.shape

    def from_gymnasium(self, key: NestedKey, value: Any) -> Any:
        """What this environment writes at `key`, with a batch of 1, if that view gives `value`.

        `value` is for one environment: a number, an array, or a dict of them.
        """
        made = self.views.one(key, value)
        return made if self.device is None else made.to(self.device)

    def to_gymnasium(self, action: Any) -> Any:
        """One environment's action, with or without a batch of 1, as its `step` takes it."""
        actions, key, shape = self.engine.actions, self.sets[0].action, self.action_shape[1:]
        written = as_array(action, repr(key))
        if written.shape not in (shape, (1, *shape)):
            raise ImrlError(
                f"{key!r} has the shape {list(written.shape)}, but must have {list(shape)}."
            )
        actions.require_valid(written, key)
        taken = actions.decoded(written.reshape(1, *shape))
        return taken.item() if actions.single and taken.ndim == 1 else taken[0, ...]

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """A random action that is legal and finite, which a spec alone cannot promise."""
        keys, actions = self.sets[0], self.engine.actions
        tensordict = super().rand_action(tensordict)
        mask = tensordict.get(keys.mask, None)
        if mask is not None or actions.endless:
            rng = np.random.default_rng(int(torch.randint(2**62, ())))
            legal = None if mask is None else mask.cpu()
            drawn = actions.sample(rng, (*self.batch_size, *self.learners), legal)
            tensordict.set(keys.action, torch.as_tensor(drawn, device=self.device))
        return tensordict

    def drop_state(self) -> "TaskEnv":
        """Write only the learner's view and its mask, which is faster if nothing is bought."""
        views = self.views
        written = {*views.lenses, *([views.state] if views.joined else [])}
        views.keep(self.sets[0].observation, views.mask)
        dropped = written - views.lenses.keys()
        spec = self.observation_spec.clone()
        for key in dropped:
            del spec[key]
        self.observation_spec = spec
        return self

    def carry(self, policy: nn.Module) -> "TaskEnv":
        """Carry the memory of `policy` from step to step, as TorchRL's primers would, faster."""
        spec = self.observation_spec.clone()
        for module in policy.modules():
            if make_primer := getattr(module, "make_tensordict_primer", None):
                for key, one in make_primer().primers.items(True, True):
                    if self.learners and path_of(key)[0] == self.task.group:  # of any size
                        one = one[0].expand(*self.learners, *one.shape[1:])
                    spec[key] = one.expand(*self.batch_size, *one.shape).to(self.device or "cpu")
                    self.memory[key] = spec[key].zero()
            if getattr(module, "renews", False):  # so nothing need be carried or cleared
                self.rewritten |= set(module.out_keys) - set(getattr(policy, "in_keys", ()))  # type: ignore[arg-type]
        self.observation_spec = spec
        self.rewritten |= set(spec.keys())
        return self

    def save(self) -> dict[str, Any]:
        """What `reset(restore=...)` needs to go on from here. `Collector.reset` passes it on."""
        return self.engine.save() | {"memory": list(self.memory.values())}

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.engine.close()
        self.engine.first = None
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        self.engine.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        engine, saved = self.engine, kwargs.get("restore")
        self.memory = {key: torch.zeros_like(value) for key, value in self.memory.items()}
        self.started = True
        if saved is not None:
            if guarded(engine.restore, saved):
                kept = zip(self.memory.items(), saved.get("memory", ()), strict=True)
                self.memory = {key: value.to(blank.device) for (key, blank), value in kept}
        elif mask is None:
            engine.idle[:] = False
            guarded(engine.restart, np.arange(engine.count), fresh=True)
        else:
            guarded(engine.restart, np.flatnonzero(mask.numpy(force=True)), fresh=False)
        return self.nested(self._look() | self._unended() | self.memory)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.nested(self._advance(tensordict))

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """What collectors call. TorchRL's general version costs several times the step itself."""
        preset = tensordict.get("next", None)
        if preset is not None and not self.memory.keys() >= set(preset.keys(True, True)):
            return super().step_and_maybe_reset(tensordict)  # a memory that was not announced
        after, following = self.transition(tensordict)
        for key, value in tensordict.items():
            if key not in self.rewritten:
                following[key] = value if key == "collector" else _cleared(value, after["done"])
        return tensordict.set("next", self.nested(after)), self.nested(following)

    def transition(self, step: Any) -> tuple[Entries, Entries]:
        """What follows `step`, before any resets and after them, as plain dicts of tensors.

        `step` may be such a dict too. Of what a policy wrote, only what `carry` announced lasts.
        """
        after = self._advance(step)
        following, done = after.copy(), after["done"]
        del following[self.sets[0].reward]
        if len(ended := done.numpy().nonzero()[0]):
            guarded(self.engine.restart, ended, fresh=False)
            rows, kept = torch.from_numpy(ended), self.memory.items()
            self.memory = {key: each.index_fill(0, rows.to(each.device), 0) for key, each in kept}
            following |= self._flags() if self.engine.resets_late else self._look()
            following |= self._unended() | self.memory
        return after, following

    def _advance(self, tensordict: TensorDictBase) -> Entries:
        keys = self.sets[0]
        hint = _BY_INDEX if self.engine.actions.sizes else ""
        action = shaped(read(tensordict, keys.action), self.action_shape, keys.action, hint)
        actions = action.numpy(force=True)
        self.engine.actions.require_valid(actions, keys.action)
        if not self.started:
            raise ImrlError("reset the environment before its first step.")
        reward, terminated, truncated = guarded(self.engine.step, actions)
        if not self.compiled:
            require_finite(reward)
        done = terminated | truncated
        entries, outcome = self._look(done), (reward, done, terminated, truncated)
        entries.update(zip((keys.reward, *_ENDS), map(torch.from_numpy, outcome), strict=True))
        for key in self.memory:
            value = tensordict.get(upcoming(key), None)
            entries[key] = self.memory[key] = read(tensordict, key) if value is None else value
        return entries

    def _look(self, done: np.ndarray | None = None) -> Entries:
        return guarded(self.views, guarded(self.engine.look), done) | self._flags()

    def _flags(self) -> Entries:
        own, flags = self.sets[0].own, self.engine.flags()
        return {own(name): torch.from_numpy(flag.copy()) for name, flag in flags.items()}

    def _unended(self) -> Entries:
        flags = np.zeros((len(_ENDS), self.engine.count, 1), np.bool_)
        return dict(zip(_ENDS, map(torch.from_numpy, flags), strict=True))

    def nested(self, entries: Entries, *steps: int) -> TensorDictBase:
        """`entries` as a TensorDict, which may have `steps` after the batch."""
        shape, device = (*self.batch_size, *steps), self.device
        if self.learners:
            group = TensorDict(batch_size=(*shape, *self.learners), device=device)
            entries = {self.task.group: group} | entries
        return TensorDict(entries, shape, device=device)


def _listed(key: NestedKey) -> Any:
    return key if isinstance(key, str) else list(key)


def _plain(forms: Any) -> dict[str, Any]:
    if isinstance(forms, Form):
        return asdict(forms)
    return {"parts": {name: _plain(part) for name, part in forms.items()}}


def _cleared(value: Any, done: Tensor) -> Any:
    """Zero in the environments that are `done`."""
    return value.masked_fill(done.view(-1, *[1] * (value.ndim - 1)).to(value.device), 0)
