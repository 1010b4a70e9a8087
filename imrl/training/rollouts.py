"""A run's collector: consecutive batches of one policy on one environment."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from imrl.compiling import Compile, Compiled
from imrl.envs import TaskEnv
from imrl.modules import Trunk, execution_mode
from imrl.modules.base import find


class Rollouts:
    """Gives the batches that TorchRL's `Collector` would, with less work around each step."""

    def __init__(self, env: TaskEnv, policy: TensorDictModuleBase, *, compile: Compile) -> None:
        self.env, self.policy, self.now = env, policy, env.reset()
        self.features = [each.features for each in find(policy, Trunk)]  # the loss makes them anew
        self.compiled = None
        if compile:
            keys = env.observation_spec.keys(True, True)
            self.compiled = Compiled(
                self._outputs, lambda: [*policy.parameters(), *policy.buffers()], compile, keys
            )

    def _outputs(self, step: TensorDictBase) -> dict[NestedKey, Tensor]:
        given, written = dict(step.items(True, True)), self._act(step).items(True, True)
        return {key: value for key, value in written if value is not given.get(key)}

    def _act(self, step: TensorDictBase) -> TensorDictBase:
        return self.policy(step).exclude(*self.features, inplace=True)

    @torch.no_grad()
    def take(self, steps: int) -> TensorDictBase:
        """The next `steps` steps of each environment, as `[B, T]`."""
        with set_exploration_type(ExplorationType.RANDOM), execution_mode(False):
            batch = self._on_dicts(self.compiled, steps) if self.compiled else self._plainly(steps)
        return batch.refine_names(None, "time")

    def _plainly(self, steps: int) -> TensorDictBase:
        taken = []
        for _ in range(steps):
            step, self.now = self.env.step_and_maybe_reset(self._act(self.now))
            taken.append(step)
        return TensorDict.stack(taken, 1)

    def _on_dicts(self, policy: Compiled, steps: int) -> TensorDictBase:
        """Beside a graph, making a TensorDict would be much of a step's work."""
        env, now, taken, outcomes = self.env, dict(self.now.items(True, True)), [], []
        for _ in range(steps):
            step = now | policy.on(self.now, now)()
            after, now = env.transition(step)
            if env.device:
                now = {key: value.to(env.device) for key, value in now.items()}
            taken.append(step)
            outcomes.append(after)
        self.now = env.nested(now)
        return self._stacked(taken).set("next", self._stacked(outcomes))

    def _stacked(self, steps: list[dict[NestedKey, Tensor]]) -> TensorDictBase:
        keys = [key for key in steps[0] if key[0] != "next"]
        entries = {key: torch.stack([step[key] for step in steps], 1) for key in keys}
        return self.env.nested(entries, len(steps))
