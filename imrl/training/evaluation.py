"""Evaluation in execution mode."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, key_sets, read
from imrl.metrics import summarise
from imrl.modules import MessageMask, MosaicActor, execution_mode
from imrl.training.assembly import forked_streams, open_env
from imrl.training.run import Run, load
from imrl.transforms.metrics import step_totals

MOST_ENVS = 1024


def evaluate(
    subject: Run | TensorDictModuleBase | str | os.PathLike[str],
    env: EnvBase | None = None,
    *,
    episodes: int = DEFAULTS.final_episodes,
    seed: int = 0,
    keys: Keys | Sequence[Keys] | None = None,
) -> dict[str, Any]:
    """Means over `episodes` episodes in execution mode, under the keys of `summary.json`.

    Each environment plays one episode to its end per round, so short ones are not favoured.

    Args:
        subject: a run, a run's folder, or a live policy.
        env: needed with a live policy. It is reset, so do not pass one that a collector is using.
            By default, the run's task, on levels that training did not draw.
        seed: seeds the sampled actions, and the default `env`. PyTorch's own stream is untouched.
        keys: by default, those of the policy's `MosaicActor` or `MessageMask`.
    """
    try:
        checked = Config(final_episodes=episodes, seed=seed)
    except ImrlError as error:
        raise ImrlError(str(error).replace("final_", "")) from None
    episodes, seed = checked.final_episodes, checked.seed
    if isinstance(subject, str | os.PathLike):
        subject = load(subject)
    if isinstance(subject, Run):
        if env is None:
            env = evaluation_env(subject.config, episodes, (0, seed))
        subject = subject.policy
    if env is None:
        raise ImrlError("to evaluate a live policy, pass an environment too.")

    if keys is None:
        masks = (each for each in subject.modules() if isinstance(each, MosaicActor | MessageMask))
        keys = next((each.sets or each.keys for each in masks), KEYS)
    sets, size, finished = key_sets(keys), env.batch_size.numel(), []
    with (
        torch.no_grad(),
        forked_streams(),
        execution_mode(),
        set_exploration_type(ExplorationType.RANDOM),  # for TorchRL's stock actors
    ):
        torch.manual_seed(seed)
        for begun in range(0, episodes, size):
            step, totals = env.reset(), torch.zeros((), dtype=torch.float64)
            counted = torch.arange(begun, begun + size).view(env.batch_size) < episodes
            playing = counted.clone()
            while playing.any():
                taken, step = env.step_and_maybe_reset(subject(step))
                added = step_totals(taken, read(taken, ("next", sets[0].reward)), sets).cpu()
                mask = playing.view(*playing.shape, *[1] * (added.ndim - playing.ndim))
                totals = totals + added.double() * mask
                playing &= ~read(taken, ("next", "done")).squeeze(-1).cpu()
            finished.append(totals[counted].flatten(0, -2))
    return summarise(torch.cat(finished))


def evaluation_env(config: Config, episodes: int, stream: tuple[int, int]) -> EnvBase:
    """The task of `config`, seeded by a count of frames and a seed, apart from any training."""
    frames, seed = stream
    rounds = math.ceil(episodes / MOST_ENVS)
    return open_env(config, math.ceil(episodes / rounds), (frames + 1) << 32 | seed)
