"""The default network for any view of an environment, chosen from its spec."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey
from torch import nn
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec

from imrl.config import Config
from imrl.envs import TaskEnv
from imrl.keys import path_of, read
from imrl.modules import Trunk
from imrl.nn import (
    CategoryEncoder,
    ConvEncoder,
    DictEncoder,
    ForLearners,
    GridEncoder,
    ImageEncoder,
    Network,
    OverLearners,
    PerLearner,
    VectorEncoder,
)
from imrl.nn.encoders import is_image, pixel_moments
from imrl.nn.standardise import moments


def make_network(
    config: Config,
    env: TaskEnv,
    key: NestedKey,
    outputs: int,
    *,
    small: bool = False,
    team: bool = False,
    trunk: bool = False,
    readout: bool = False,
    extra: int = 0,
    **options: Any,
) -> nn.Module:
    """A default network that reads `key`, and gives `outputs` numbers for each learner.

    Args:
        small: make it a small head, if `config` has those.
        team: in a group, give one output for all of the learners together.
        trunk: read the features that `make_trunk` gives for `key`.
        readout: on a trunk, do without a hidden layer of its own.
        extra: the size of each learner's second input.
        options: for `Network`, such as `gain` and `depth`.
    """
    small = small and config.small_heads
    hidden = max(1, config.hidden // 4) if small and not trunk else config.hidden
    options = {"hidden": hidden, "depth": 1 if small or (readout and trunk) else 2} | options
    own, dims = _layout(env, key)

    def network(count: int = 1) -> Network:
        encoder = nn.Identity() if trunk else _encoder(config, env, path_of(key), 1 + own, hidden)
        return Network(encoder, count * outputs, extra=count * extra, **options)

    if env.learners and not own and not team:
        return ForLearners(network(*env.learners), *env.learners)
    net = _for_each(config, env, network, 1 if trunk else dims) if own else network()
    return nn.Sequential(net, OverLearners()) if own and team else net


def make_trunk(config: Config, env: TaskEnv, key: NestedKey, hidden: int, **options: Any) -> Trunk:
    """The default first layer for `key`, of `hidden` units. `options` are those of `Trunk`."""
    own, dims = _layout(env, key)
    encoder = partial(_encoder, config, env, path_of(key), 1 + own, hidden)
    return Trunk(_for_each(config, env, encoder, dims) if own else encoder(), key, **options)


def _layout(env: TaskEnv, key: NestedKey) -> tuple[bool, int]:
    """Whether each learner of a group has its own view at `key`, and that view's dimensions."""
    spec = read(env.observation_spec, key, "Name it in the Task.")
    return path_of(key)[0] == env.task.group, len(spec.shape) - 2


def _for_each(config: Config, env: TaskEnv, make: Callable[[], nn.Module], dims: int) -> nn.Module:
    return (
        make()
        if config.share_parameters
        else PerLearner([make() for _ in range(*env.learners)], dims)
    )


def _encoder(
    config: Config, env: TaskEnv, path: tuple[str, ...], lead: int, hidden: int
) -> nn.Module:
    spec: TensorSpec = env.observation_spec[path]
    shape = spec.shape[lead:]
    if isinstance(spec, Composite):
        part = partial(_encoder, config, env, lead=lead, hidden=hidden)
        return DictEncoder({name: part(path=(*path, name)) for name in sorted(spec.keys())})
    if env.on_grid and spec.dtype is torch.uint8 and len(shape) == 3 and shape[-1] == 3:
        whole = shape == env.engine.grid
        if whole and config.encoder == "cnn":
            return ConvEncoder(shape, env.objects, hidden)
        return GridEncoder(shape, env.objects, hidden, centred=whole and env.engine.centred)
    if isinstance(spec, MultiCategorical):
        return CategoryEncoder(spec.nvec.expand(spec.shape)[(0,) * lead], hidden)
    if isinstance(spec, Categorical) and spec.dtype is not torch.bool:
        return CategoryEncoder(torch.full(shape, spec.space.n), hidden)
    sample = env.random_play.views[path].flatten(0, lead - 1)
    rows_are_learners = len(shape) == 2 and shape[:1] == env.learners
    if is_image(shape) and not rows_are_learners:
        return ImageEncoder(shape, *pixel_moments(sample[:: len(sample) // 64 + 1]), hidden)
    return VectorEncoder(*moments(sample), hidden)
