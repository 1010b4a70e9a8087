"""How much memory a run will take, worked out before anything large is built."""

import math
from collections.abc import Iterator

import torch
from tensordict import NestedKey
from torchrl.data import Categorical, Composite, MultiCategorical, TensorSpec

from imrl.config import DEFAULTS, Config
from imrl.envs import TaskEnv
from imrl.errors import require_memory
from imrl.nn.bag import table_rows
from imrl.nn.encoders import is_image
from imrl.training.losses import critic_views
from imrl.training.setups import mask_of

BASE = 0.6e9  # bytes, of Python with PyTorch loaded
FRAME_COPIES = 4  # a frame and its successor, each as collected and as stacked
WEIGHT_COPIES = 14  # with its gradient, Adam's moments, a backup and a checkpoint on its way out
STEP = 40_000  # bytes of Python objects for each step of a batch
SIZES = ("num_envs", "steps", "minibatch", "hidden", "message_size")


def require_room(config: Config, env: TaskEnv) -> None:
    """Refuse settings that would take too much memory on the task of `env`."""

    def when_lowered(name: str) -> float:
        lower = max(1, min(getattr(config, name) // 2, getattr(DEFAULTS, name)))
        return footprint(config.model_copy(update={name: lower}), env)

    name = min(SIZES, key=when_lowered)
    advice = f"Lower {name}, which is {getattr(config, name):,}."
    require_memory(footprint(config, env), "these settings", advice)


def footprint(config: Config, env: TaskEnv) -> float:
    """The bytes that training takes at its peak, less what the environments hold themselves."""
    hidden, learners, sold = config.hidden, math.prod(env.learners), len(env.sets)
    actions = sum(env.engine.actions.sizes or ()) or 2 * env.action_shape[-1]
    specs = env.observation_spec
    views = sum(each.shape[1:].numel() * each.dtype.itemsize for each in specs.values(True, True))
    keeps = config.keep_message or bool(env.prices)
    side = sold * (config.message_size + 12) * (1 + keeps) + hidden * config.recurrent
    side += actions * (5 * sold * keeps + len(mask_of(env)))
    frame = views * (1 + keeps) + 4 * learners * (side + hidden)

    weights, passes = learners * hidden * (actions + side) + 6 * hidden**2 * config.recurrent, []
    for key in _read(config, env):
        own = isinstance(key, tuple)  # each learner of a group has its own
        rows, held = map(sum, zip(*_encoders(config, env, specs[key], 1 + own), strict=True))
        weights += (
            (rows + hidden + side)
            * hidden
            * (learners if own and not config.share_parameters else 1)
        )
        passes.append(4 * (held + 4 * hidden + side + actions) * (learners if own else 1))
    # Values are computed for a whole batch, one network at a time. A gradient needs them all.
    minibatch = min(config.batch, max(config.minibatch, config.steps * config.recurrent))
    working = max(config.batch * max(passes), 1.5 * minibatch * sum(passes))
    stored = FRAME_COPIES * config.batch * frame + STEP * config.steps
    return BASE + stored + working + 4 * WEIGHT_COPIES * weights


def _read(config: Config, env: TaskEnv) -> list[NestedKey]:
    """The view of each network: the actor and its critic, then what each explorer adds."""
    observation = env.sets[0].observation
    read = [observation, *critic_views(config, env)]
    for keys in () if config.setup == "standard" else env.sets:
        read += [keys.state] if config.share_trunk else [observation, *[keys.state] * 3]
    return read + [observation] * config.recurrent


def _encoders(
    config: Config, env: TaskEnv, spec: TensorSpec, lead: int
) -> Iterator[tuple[int, int]]:
    """For each array of a view: its encoder's rows of weights, and the numbers held for a frame."""
    for each in spec.values(True, True) if isinstance(spec, Composite) else [spec]:
        shape, numbers = tuple(each.shape[lead:]), each.shape[lead:].numel()
        if env.on_grid and each.dtype is torch.uint8 and len(shape) == 3:
            kinds, whole = len(env.objects) + 1, shape == env.engine.grid
            if whole and config.encoder == "cnn":
                yield numbers, numbers * (kinds + 12) // 3
            else:
                yield table_rows(shape, kinds, whole and env.engine.centred), numbers // 3
        elif isinstance(each, MultiCategorical):
            yield int(each.nvec.expand(each.shape)[(0,) * lead].sum()), numbers * config.hidden
        elif isinstance(each, Categorical) and each.dtype is not torch.bool:
            yield numbers * each.space.n, numbers * config.hidden
        else:
            yield min(numbers, 2048) if is_image(shape) else numbers, 6 * numbers
