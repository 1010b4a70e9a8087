"""Evaluation in execution mode."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from imrl.keys import KEYS, Keys, key_sets, read
from imrl.metrics import summarise
from imrl.modules import execution_mode
from imrl.transforms.metrics import step_totals


def play(
    policy: TensorDictModuleBase, env: EnvBase, episodes: int, keys: Keys | Sequence[Keys] = KEYS
) -> dict[str, Any]:
    sets, finished = key_sets(keys), []
    with torch.no_grad(), execution_mode(), set_exploration_type(ExplorationType.RANDOM):
        for begun in range(0, episodes, env.batch_size.numel()):
            step, totals = env.reset(), torch.zeros(())
            counted = (
                torch.arange(begun, begun + env.batch_size.numel()).view(env.batch_size) < episodes
            )
            playing = counted.clone()
            while playing.any():
                taken, step = env.step_and_maybe_reset(policy(step))
                added = step_totals(taken, read(taken, ("next", sets[0].reward)), sets)
                totals = totals + added * playing.view(
                    *playing.shape, *[1] * (added.ndim - playing.ndim)
                )
                playing &= ~read(taken, ("next", "done")).squeeze(-1)
            finished.append(totals[counted].flatten(0, -2))
    return summarise(torch.cat(finished))
