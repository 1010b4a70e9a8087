"""A batch of MiniGrid tasks behind TorchRL's `EnvBase`."""

import logging
from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from imrl.config import DEFAULTS, Config
from imrl.envs.engines import CompiledEngine, Engine, MiniGridEngine
from imrl.envs.kernels import AGENT
from imrl.envs.tasks import is_compiled, survey
from imrl.errors import ImrlError
from imrl.keys import read, shaped

MAX_LEVELS = 100_000

_REWRITTEN = {"observation", "state", "action", "done", "terminated", "truncated"}
_PLAIN = {"collector", "action_log_prob", "message", "inquiry", "inquiry_log_prob", "inquiry_noise"}
_PLAIN |= {"price", "price_charge", "price_sample", "price_log_prob"}

_announced: set[str] = set()


def make_env(
    env_id: str,
    num_envs: int = DEFAULTS.num_envs,
    seed: int | None = None,
    levels: Iterable[int] | None = None,
    *,
    compiled: bool = True,
) -> "MiniGridBatch":
    """A batched MiniGrid task, with no market attached.

    Args:
        env_id: a registered MiniGrid id.
        num_envs: the batch size.
        seed: seeds the choice of levels and the moving obstacles.
        levels: play only the layouts of MiniGrid's `reset(seed=level)`.
        compiled: `False` runs MiniGrid itself, even where the compiled engine has the rules.

    >>> make_env("MiniGrid-DoorKey-8x8-v0", num_envs=4).reset()["observation"].shape
    torch.Size([4, 7, 7, 3])
    """
    num_envs = Config(num_envs=num_envs).num_envs
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ImrlError(f"seed must be an integer from 0 up, not {seed!r}.")
    if levels is not None:
        levels = list(islice(levels, MAX_LEVELS + 1))
        valid = all(isinstance(level, Integral) and level >= 0 for level in levels)
        if not valid or not 0 < len(levels) <= MAX_LEVELS:
            raise ImrlError(f"levels must hold 1 to {MAX_LEVELS:,} integers, none below 0.")
    objects = survey(env_id)
    if compiled and not is_compiled(env_id):
        compiled = False
        if env_id not in _announced:
            _announced.add(env_id)
            logging.getLogger("imrl").warning("%s runs on MiniGrid itself: the slow path.", env_id)
    engine = (CompiledEngine if compiled else MiniGridEngine)(env_id, num_envs, levels)
    env = MiniGridBatch(engine, objects)
    env.set_seed(seed, static_seed=True)
    return env


class MiniGridBatch(EnvBase):
    """What `make_env` returns.

    `"observation"` is MiniGrid's image, `"state"` is described by `tasks.encode_state`, and
    `"action"` is an integer. `objects` lists the task's objects, for a `GridEncoder`.
    """

    def __init__(self, engine: Engine, objects: tuple[tuple[int, int, int], ...]) -> None:
        count = len(engine.grids)
        super().__init__(batch_size=[count])
        self.engine, self.objects = engine, objects
        self.compiled = isinstance(engine, CompiledEngine)
        self.actions = int(engine.task.action_space.n)
        self.observation_spec = Composite(
            observation=Bounded(0, AGENT, engine.views.shape, dtype=torch.uint8),
            state=Bounded(0, AGENT, engine.grids.shape, dtype=torch.uint8),
            shape=[count],
        )
        self.action_spec = Categorical(self.actions, shape=[count])
        self.reward_spec = Unbounded([count, 1])
        flag = Categorical(2, shape=[count, 1], dtype=torch.bool)
        self.done_spec = Composite(
            done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=[count]
        )

    def _set_seed(self, seed: int | None) -> None:
        self.engine.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if "restore" in kwargs:  # what `engine.save` gave; `Collector.reset` passes it on
            self.engine.restore(kwargs["restore"])
        elif mask is None:
            self.engine.restart(np.arange(len(self.engine.grids)), fresh=True)
        else:
            self.engine.restart(np.flatnonzero(mask.numpy(force=True)), fresh=False)
        return self.present()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = shaped(read(tensordict, "action"), self.batch_size, "action")
        actions = action.numpy(force=True)
        if actions.dtype.kind not in "iu" or actions.min() < 0 or actions.max() >= self.actions:
            raise ImrlError(f"'action' must hold integers from 0 to {self.actions - 1}: {actions}")
        if not self.engine.grids[0, -1, 0, 0]:
            raise ImrlError("reset the environment before its first step.")
        reward, terminated, truncated = self.engine.step(actions)
        return self._snapshot(
            reward=reward, done=terminated | truncated, terminated=terminated, truncated=truncated
        )

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """What collectors call. TorchRL's general version costs several times the step itself."""
        carried = {key: value for key, value in tensordict.items() if key not in _REWRITTEN}
        if not carried.keys() <= _PLAIN:  # perhaps a policy's memory, which TorchRL must reset
            return super().step_and_maybe_reset(tensordict)
        after = self._step(tensordict)
        ended = np.flatnonzero(after.get("done").numpy(force=True))
        if len(ended):
            self.engine.restart(ended, fresh=False)
        following = self.present()
        for key, value in carried.items():
            following.set(key, value)
        return tensordict.set("next", after), following

    def present(self) -> TensorDictBase:
        """The environments as they stand, ready for a policy."""
        done, terminated, truncated = np.zeros((3, len(self.engine.grids), 1), np.bool_)
        return self._snapshot(done=done, terminated=terminated, truncated=truncated)

    def _snapshot(self, **arrays: np.ndarray) -> TensorDictBase:
        # Copies, since the engine changes its arrays in place.
        arrays |= {"observation": self.engine.views.copy(), "state": self.engine.grids.copy()}
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return TensorDict(tensors, self.batch_size, device=self.device)
