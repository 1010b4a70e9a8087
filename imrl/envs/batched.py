"""A batch of one task behind TorchRL's `EnvBase`, whichever engine steps it."""

import math
import traceback
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from imrl.envs.engine import Engine
from imrl.envs.grid.engines import CompiledEngine, GridEngine
from imrl.envs.survey import Scales, Survey
from imrl.envs.task import Task
from imrl.envs.views import lenses
from imrl.errors import ImrlError
from imrl.keys import Keys, beside, read, shaped, upcoming

Entries = dict[NestedKey, Any]

_ENDS = ("done", "terminated", "truncated")


class TaskEnv(EnvBase):
    """What `make_env` returns. It writes each view of its `task`, and nothing else of the source.

    `sets` holds the `Keys` of its explorers. On MiniGrid, `objects` lists the task's objects.
    """

    def __init__(self, task: Task, engine: Engine, surveyor: Callable[[], Survey]) -> None:
        super().__init__(batch_size=[engine.count])
        self.task, self.engine, self.surveyor, self.sets = task, engine, surveyor, task.keys
        self.on_grid = isinstance(engine, GridEngine)
        self.compiled = isinstance(engine, CompiledEngine)
        self.objects = engine.objects if isinstance(engine, GridEngine) else ()
        self.learners, self.lenses = engine.learners, lenses(task, engine)
        self.actions = engine.action_spec.space.n if type(engine.action_spec) is Categorical else 0
        self.action_shape = engine.action_spec.shape
        self._declare_specs()
        self.memory: Entries = {}
        self.rewritten = {*self.observation_spec.keys(), *_ENDS, "action", "next"}
        self.renewed = {"collector", *(key for each in self.sets for key in _renewed(each))}
        self.started = False

    def _declare_specs(self) -> None:
        engine, keys = self.engine, self.sets[0]
        if not all(lens.plain for lens in self.lenses.values()):
            guarded(engine.restart, np.arange(engine.count), fresh=True)  # for an example
        specs = {key: guarded(lens.spec, engine.look()) for key, lens in self.lenses.items()}
        each = (engine.count, *engine.learners, 1)
        flags = {keys.own(name): Categorical(2, each, dtype=torch.bool) for name in engine.flags()}
        ends = {name: Categorical(2, (engine.count, 1), dtype=torch.bool) for name in _ENDS}
        self.observation_spec, self.done_spec = self._laid_out(specs | flags), self._laid_out(ends)
        self.action_spec = self._laid_out({keys.action: engine.action_spec})
        self.reward_spec = self._laid_out({keys.reward: Unbounded(each)})

    def _laid_out(self, specs: Entries) -> Composite:
        whole, group = Composite(shape=self.batch_size), self.task.group
        if group is not None and any(not isinstance(key, str) for key in specs):
            whole[group] = Composite(shape=(*self.batch_size, *self.learners))
        return whole.update(specs)

    @cached_property
    def survey(self) -> Survey:
        """The findings of a little random play, on a copy of this environment with a fixed seed."""
        return self.surveyor()

    @cached_property
    def scales(self) -> Scales:
        """The typical sizes of a reward and of a return. On MiniGrid, both are 1."""
        return Scales() if self.on_grid else self.survey.scales

    def drop_state(self) -> "TaskEnv":
        """Write the learner's view alone, which is faster for a policy with no explorer."""
        dropped = self.lenses.keys() - {self.sets[0].observation}
        self.lenses = {key: lens for key, lens in self.lenses.items() if key not in dropped}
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
                    spec[key] = one.expand(*self.batch_size, *one.shape).to(self.device)
                    self.memory[key] = spec[key].zero()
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
        return self._tensordict(self._look() | self._unended() | self.memory)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._tensordict(self._advance(tensordict))

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """What collectors call. TorchRL's general version costs several times the step itself."""
        preset = tensordict.get("next", None)
        if preset is not None and not self.memory.keys() >= set(preset.keys(True, True)):
            return super().step_and_maybe_reset(tensordict)  # a memory that was not announced
        entries = self._advance(tensordict)
        after, rewritten = self._tensordict(entries), self.rewritten
        del entries[self.sets[0].reward]
        carried = {key: value for key, value in tensordict.items() if key not in rewritten}
        if len(ended := entries["done"].numpy().nonzero()[0]):
            guarded(self.engine.restart, ended, fresh=False)
            entries |= self._flags() if self.engine.resets_late else self._look()
            entries |= self._unended()
            for key, value in self.memory.items():
                entries[key] = self.memory[key] = _cleared(value, ended)
            carried |= {
                key: _cleared(value, ended)
                for key, value in carried.items()
                if key not in self.renewed
            }
        return tensordict.set("next", after), self._tensordict(entries | carried)

    def _advance(self, tensordict: TensorDictBase) -> Entries:
        keys, count = self.sets[0], self.actions
        action = shaped(read(tensordict, keys.action), self.action_shape, keys.action)
        actions = action.numpy(force=True)
        if count and (actions.dtype.kind not in "iu" or actions.astype(np.uint64).max() >= count):
            raise ImrlError(f"{keys.action!r} must hold integers from 0 to {count - 1}: {actions}")
        if not self.started:
            raise ImrlError("reset the environment before its first step.")
        reward, terminated, truncated = guarded(self.engine.step, actions)
        if not self.compiled and not math.isfinite(reward.sum()):
            raise ImrlError("the environment gave a reward that is not finite.")
        entries, outcome = self._look(), (reward, terminated | truncated, terminated, truncated)
        entries.update(zip((keys.reward, *_ENDS), map(torch.from_numpy, outcome), strict=True))
        for key in self.memory:
            value = tensordict.get(upcoming(key), None)
            entries[key] = self.memory[key] = read(tensordict, key) if value is None else value
        return entries

    def _look(self) -> Entries:
        seen = guarded(self.engine.look)
        return {key: guarded(lens, seen) for key, lens in self.lenses.items()} | self._flags()

    def _flags(self) -> Entries:
        own, flags = self.sets[0].own, self.engine.flags()
        return {own(name): torch.from_numpy(flag.copy()) for name, flag in flags.items()}

    def _unended(self) -> Entries:
        flags = np.zeros((len(_ENDS), self.engine.count, 1), np.bool_)
        return dict(zip(_ENDS, map(torch.from_numpy, flags), strict=True))

    def _tensordict(self, entries: Entries) -> TensorDictBase:
        if self.learners:
            group = TensorDict(batch_size=(*self.batch_size, *self.learners), device=self.device)
            entries = {self.task.group: group} | entries
        return TensorDict(entries, self.batch_size, device=self.device)


def _renewed(keys: Keys) -> list[NestedKey]:
    """What the game's own modules write anew at every step, so that no reset need clear it."""
    decisions = keys.price, keys.inquiry, keys.action
    records = ("log_prob", "sample", "sampled", "noise")
    besides = [beside(key, name) for key in decisions for name in records]
    return [*decisions, *besides, keys.message, keys.charge, keys.fee, keys.pressure]


def _cleared(value: Tensor, ended: np.ndarray) -> Tensor:
    value = value.clone()
    value[torch.from_numpy(ended)] = 0
    return value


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
