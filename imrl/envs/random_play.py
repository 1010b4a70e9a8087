"""What a little random play tells of a task: the sizes of its rewards and of its numbers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from imrl.envs.engine import Array, require_finite
from imrl.envs.views import Views
from imrl.nn.standardise import moments

ENVS, STEPS = 16, 256
KEPT = 0.2  # of the steps, so that a sample of large pictures stays small
GOLDEN = (5**0.5 - 1) / 2  # whose multiples fall in step with no length of episode
# So many environments play on until each has ended an episode, since a reward may come only then.
PATIENT, MOST_STEPS = 2, 20_000
TIMED = 0.25  # of the episodes, that terminate at the greatest length if that is a deadline


class Scales(NamedTuple):
    """The units of prices and of values, to two digits.

    `value` is the typical discounted return. `reward` lies midway, in ratio, between that and one
    typical reward: a message shapes more than its own step, and less than the whole return.
    Both are 1 where a rare success pays 1, and where random play earns nothing.
    """

    reward: float = 1.0
    value: float = 1.0


class RandomPlay(NamedTuple):
    """`views` holds a sample of each view, along its first dimension. `scales` takes a discount.

    `wide` has the keys of the arrays whose variation float32 would blur. `deadline` is whether
    episodes terminate at a fixed time, so that a value depends on the time that is left.
    """

    views: TensorDictBase
    scales: Callable[[float], Scales]
    wide: set[tuple[str, ...]]
    deadline: bool = False


def random_actions(views: Views, rng: np.random.Generator) -> Array:
    """A legal action for each learner, at the engine's present observation."""
    engine = views.engine
    mask = views(engine.look())[views.mask] if views.mask in views.lenses else None
    return engine.actions.sample(rng, (engine.count, *engine.learners), mask)


def random_steps(views: Views) -> Iterator[tuple[Array, Array, Array]]:
    """Play legal actions from a fixed seed. Yields rewards, ends and terminations, after resets."""
    engine, rng = views.engine, np.random.default_rng(0)
    engine.seed(0)
    engine.restart(np.arange(engine.count), fresh=True)
    reward = np.zeros((engine.count, *engine.learners, 1))
    done = terminated = np.zeros((engine.count, 1), bool)
    while True:
        yield reward, done, terminated
        reward, terminated, truncated = engine.step(random_actions(views, rng))
        require_finite(reward)
        if (done := terminated | truncated).any():
            engine.restart(np.flatnonzero(done), fresh=False)


@torch.no_grad()
def play(views: Views) -> RandomPlay:
    """Play the engine of `views` at random."""
    engine, samples, steps = views.engine, [], []
    unfinished = np.arange(engine.count) < PATIENT
    for step, (reward, done, terminated) in enumerate(random_steps(views)):
        steps.append((reward.reshape(engine.count, -1), done, terminated.copy(), ~engine.idle))
        unfinished &= ~done[:, 0]
        if step >= STEPS:
            engine.idle[:] = ~unfinished
            if step == MOST_STEPS or not unfinished.any():
                break
        elif step * GOLDEN % 1 < KEPT:
            views.require_mask_read()
            samples.append(TensorDict(views(engine.look()), [engine.count]))
    sample = TensorDict.cat(samples)
    doubles = (key for key, form in views.arrays().items() if form.dtype == "float64")
    wide = {key for key in doubles if _is_blurred(sample[key])}
    views.narrow(wide)
    like = TensorDict(views(engine.look()), [engine.count])
    sample = sample.named_apply(lambda key, each: each.to(like[key].dtype), nested_keys=True)
    rewards, ends, terminated, played = map(np.array, zip(*steps[1:], strict=True))
    deadline = _has_deadline(ends[..., 0] & played, terminated[..., 0])
    return RandomPlay(sample, partial(_scales, rewards, ends, played), wide, deadline)


def _has_deadline(ends: Array, terminated: Array) -> bool:
    """Both are `[T, B]`. Episodes of one step, such as a late reset's, tell nothing."""
    lengths = np.concatenate([np.diff(np.flatnonzero(each), prepend=-1) for each in ends.T])
    timed = terminated.T[ends.T] & (lengths == lengths.max(initial=2))
    return bool(timed.sum() >= max(PATIENT, TIMED * (lengths > 1).sum()))


def _is_blurred(sample: Tensor) -> bool:
    """Whether float32 has under 1,000 values to a number's deviation, or to 1 if it has none."""
    mean, deviation = moments(sample)
    step = mean.abs() * torch.finfo(torch.float32).eps
    return bool((step > deviation.where(deviation > 0, 1) / 1000).any())


def _scales(rewards: Array, ends: Array, played: Array, gamma: float) -> Scales:
    rewards = rewards.astype(np.float64) * played[..., None]
    if not rewards.any():
        return Scales()
    returns, kept = rewards.copy(), gamma * ~ends
    for step in reversed(range(len(returns) - 1)):
        returns[step] += kept[step] * returns[step + 1]
    single = _typical(rewards[rewards != 0])
    # A late reward is in few of the steps played, but in every episode.
    late = _typical(rewards[ends[..., 0] & played].ravel())
    value = max(single, late, _typical(returns[played]))
    return Scales(*(float(f"{size:.2g}") for size in (math.sqrt(single * value), value)))


def _typical(numbers: Array) -> float:
    return math.sqrt(np.square(numbers).sum() / max(1, numbers.size))
