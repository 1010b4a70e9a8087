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
            keys = sorted(env.observation_spec.keys(True, True), key=str)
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
        taken = []
        with set_exploration_type(ExplorationType.RANDOM), execution_mode(False):
            for _ in range(steps):
                if self.compiled is None:
                    self.now = self._act(self.now)
                else:
                    for key, value in self.compiled(self.now).items():
                        self.now.set(key, value)
                step, self.now = self.env.step_and_maybe_reset(self.now)
                taken.append(step)
        return TensorDict.stack(taken, 1).refine_names(None, "time")
