"""The default network for any view of an environment, chosen from its spec."""

import math
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec

from imrl.config import Config
from imrl.envs import TaskEnv
from imrl.keys import read
from imrl.nn import (
    CategoryEncoder,
    ConvEncoder,
    DictEncoder,
    GridEncoder,
    ImageEncoder,
    Network,
    OverLearners,
    PerLearner,
    VectorEncoder,
)
from imrl.nn.image import is_image


def make_network(
    config: Config,
    env: TaskEnv,
    key: NestedKey,
    outputs: int,
    *,
    small: bool = False,
    team: bool = False,
    **options: Any,
) -> nn.Module:
    """A default network that reads `key`, and gives `outputs` numbers for each learner.

    Args:
        small: make it a small head, if `config` has those.
        team: in a group, give one output for all of the learners together.
        options: for `Network`, such as `extra` and `gain`.
    """
    hidden, depth = config.hidden, 2
    if small and config.small_heads:
        hidden, depth = max(1, hidden // 4), 1
    spec = read(env.observation_spec, key, "Name it in the Task.")
    path = (key,) if isinstance(key, str) else key
    own = path[0] == env.task.group  # each learner has its own

    def network(outputs: int) -> Network:
        encoder = _encoder(config, env, path, 1 + own, hidden)
        return Network(encoder, outputs, hidden=hidden, depth=depth, **options)

    if not env.learners or (team and not own):
        return network(outputs)
    if not own:
        heads = (*env.learners, outputs)
        return nn.Sequential(network(math.prod(heads)), nn.Unflatten(-1, heads))
    net: nn.Module
    if config.share_parameters:
        net = network(outputs)
    else:
        net = PerLearner([network(outputs) for _ in range(env.learners[0])], len(spec.shape) - 2)
    return nn.Sequential(net, OverLearners()) if team else net


def _encoder(
    config: Config, env: TaskEnv, path: tuple[str, ...], lead: int, hidden: int
) -> nn.Module:
    spec: TensorSpec = env.observation_spec[path]
    shape = spec.shape[lead:]
    if isinstance(spec, Composite):
        part = partial(_encoder, config, env, lead=lead, hidden=hidden)
        return DictEncoder({name: part(path=(*path, name)) for name in sorted(spec.keys())})
    if env.on_grid and spec.dtype is torch.uint8 and len(shape) == 3 and shape[-1] == 3:
        centred = shape == env.engine.spec["state"].shape[1:]
        if centred and config.encoder == "cnn":
            return ConvEncoder(shape, env.objects, hidden)
        return GridEncoder(shape, env.objects, hidden, centred=centred)
    if isinstance(spec, MultiCategorical):
        return CategoryEncoder(spec.nvec.expand(spec.shape)[(0,) * lead], hidden)
    if isinstance(spec, Categorical) and spec.dtype is not torch.bool:
        return CategoryEncoder(torch.full(shape, spec.space.n), hidden)
    sample = env.survey.views[path].flatten(0, lead - 1)
    rows_are_learners = len(shape) == 2 and shape[:1] == env.learners
    if is_image(shape) and not rows_are_learners:
        return ImageEncoder(shape, *_moments(sample[:: len(sample) // 64 + 1].flatten()), hidden)
    return VectorEncoder(*_moments(sample), hidden)


def _moments(sample: Tensor) -> tuple[Tensor, Tensor]:
    """A number that random play never moved gets a deviation of 1."""
    deviation, mean = torch.std_mean(sample.double(), 0)
    return mean, torch.where(deviation > 1e-6 * mean.abs(), deviation, 1)
