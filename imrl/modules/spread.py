"""Training across a spread of prices, so that one run holds the policy for each."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import TensorDictPrimer

from imrl.config import DEFAULTS, number
from imrl.keys import (
    FREE,
    KEYS,
    OWN,
    RANGED,
    Keys,
    beside,
    chance_of,
    cost_of,
    key_sets,
    played,
    read,
    upcoming,
)
from imrl.modules.base import UNCARRIED, MosaicModule, executing, find

# Logarithms of prices are counted from `MIDDLE` times a typical return.
MIDDLE = 0.017
WIDTH = math.log(1000)  # of the window that ranged episodes draw from
LOWEST_TOP, FIRST_TOP, HIGHEST_TOP = -1.7, 2.3, 30.0
NEAR_SHARE, NEAR = 0.4, 1.5  # of those draws, and how near they keep to the policy's own price
TOGETHER = 0.5  # of the draws of several prices, or they would seldom all be dear at once
PER_LEVEL = 2.6  # a network reads a logarithm divided by this
WALL = 3.0  # above the trained range, a gate's logit falls with this power of the price
LAST_FREE_SHARE = 0.1
OWN_SHARE = 0.2  # of the episodes that are not free
SHORTEST_LIFE = 256  # steps, before a long episode may draw again
RARE = 0.25  # rewards an episode
DEMAND = 0.05  # inquiries for each price drawn in the top eighth of the window that move it up


class PriceSpread(MosaicModule):
    """Gives each training episode one of three kinds of price, and tells the learner its level.

    | `"price_kind"` | `"price"` becomes |
    |---|---|
    | `FREE` | 0, and an `InquiryGate` is a coin. A message must mean something before it sells |
    | `RANGED` | One price, from a 1000-fold window whose top follows where the gate stops asking |
    | `OWN` | What it was. The log reports these episodes, and an explorer learns from them |

    Ranged prices are log-uniform: some over the window, and some near the price that sells.
    An episode that is long beside `free_frames` draws again now and then, unless it began as `OWN`.

    Put it after every price and fee, and before the gates. Give `"price_level"` to the actor and
    the critic as `context`, and call `advance_schedules` after each batch. The environment must
    carry its draw, as it does a memory. In execution mode every episode is `OWN`.

    Args:
        scale: the size of a typical return, from which the window starts.
        free_frames: frames over which the share of free episodes falls from 1 to a tenth. While
            rewards are rare the fall waits, for up to as many frames again.
        slope: a gate's logit falls by this for each unit of log price, before it has learned
            anything and outside the trained range.
        learners: `(N,)` for a group. Each learner and each explorer has a price of its own.
    """

    # Buffers, because a collector's workers receive nothing but the policy's tensors.
    free_share: Tensor
    frames: Tensor
    waited: Tensor
    usual: Tensor
    excess: Tensor  # of inquiries at the top of the window, over `DEMAND`
    top: Tensor
    trained: Tensor

    def __init__(
        self,
        scale: float = 1.0,
        *,
        free_frames: int = DEFAULTS.free_end,
        slope: float = 1.5,
        learners: tuple[int, ...] = (),
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        self.sets = sets = key_sets(keys)
        self.middle = math.log(MIDDLE * number("scale", scale, above=0))
        self.free_frames, self.slope = number("free_frames", free_frames), number("slope", slope)
        self.learners, self.draw_key = learners, sets[0].draw
        self.register_buffer("free_share", torch.tensor(1.0 if free_frames else LAST_FREE_SHARE))
        self.register_buffer("frames", torch.zeros(()))
        self.register_buffer("waited", torch.zeros(()))
        self.register_buffer("usual", torch.zeros(len(sets)))
        self.register_buffer("excess", torch.zeros(len(sets)))
        self.register_buffer("top", torch.full((len(sets),), FIRST_TOP))
        self.register_buffer("trained", torch.stack([self.top - WIDTH, self.top]))
        self.in_keys = [each.price for each in sets]
        self.out_keys = [
            self.draw_key,
            *(key for each in sets for key in (each.price, each.level, each.pull, each.kind)),
        ]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.draw_key: 2 + len(self.sets)}, self.learners, self.sets[0])

    @property
    def ranges(self) -> list[tuple[float, float]]:
        """The lowest and highest cost of each explorer's message that the learner is trained on."""
        return [(low, high) for low, high in (self.trained + self.middle).exp().T.tolist()]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        like, training = read(tensordict, self.sets[0].price), not executing()
        if training:
            draw = self._draw(tensordict, like)
        else:
            draw = like.new_full((*like.shape[:-1], 2 + len(self.sets)), OWN)
        kind = draw[..., :1].clamp(max=OWN)
        if training:
            own = kind == OWN
            for at, keys in enumerate(self.sets, start=1):
                price = read(tensordict, keys.price).where(own, draw[..., at, None])
                tensordict.set(keys.price, price)
            if (fee := tensordict.get(keys.fee, None)) is not None:
                tensordict.set(keys.fee, fee * own)
        for keys, (low, high), top in zip(self.sets, self.trained.T, self.top, strict=True):
            logarithm = cost_of(tensordict, keys).clamp(min=1e-30).log() - self.middle
            known = logarithm.clamp(low, high)
            if len(self.sets) > 1:  # beyond its window, one would tell the others' own prices
                known = known.clamp(top - WIDTH, top)
            if training:
                known = known.where(kind != FREE, low - 1)
                # A gate would learn to cancel the huge pull of a price of 0, and shut near it.
                logarithm = logarithm.clamp(min=top - 2 * WIDTH)
            # A gate may still be sure at the top of its range. An explorer must not profit by it.
            wall = (WALL * (logarithm - high).clamp(0, 10)).expm1()
            tensordict.set(keys.level, known / PER_LEVEL).set(keys.kind, kind)
            tensordict.set(keys.pull, -wall.add(logarithm, alpha=self.slope))
        return tensordict.set(self.draw_key, draw)

    def _draw(self, tensordict: TensorDictBase, like: Tensor) -> Tensor:
        """Each learner's kind of episode, its ranged prices and their age. A reset leaves 0.

        An episode that begins as `OWN` stays so, for the log. A later turn at it is `OWN + 1`.
        """
        shape = (*tensordict.batch_size, *[1] * (like.ndim - tensordict.ndim))
        luck = torch.rand(shape, dtype=like.dtype, device=like.device).expand_as(like)
        paid = luck >= self.free_share
        own = luck >= self.free_share * OWN_SHARE + (1 - OWN_SHARE)
        place = torch.rand(*like.shape[:-1], len(self.sets), dtype=like.dtype, device=like.device)
        coin = torch.rand_like(place)
        if len(self.sets) > 1:
            apart = torch.rand_like(like) >= TOGETHER
            place, coin = (each.where(apart, each[..., :1]) for each in (place, coin))
        near = (self.usual + NEAR * (2 * place - 1)).clamp(self.top - WIDTH, self.top)
        logarithm = near.where(coin < NEAR_SHARE, self.top - WIDTH * place)
        prices = (logarithm + self.middle).exp() * paid
        old = tensordict.get(self.draw_key, like.new_zeros(*like.shape[:-1], 2 + len(self.sets)))
        was, age = old[..., :1], old[..., -1:] + 1
        kind = FREE + paid.to(like.dtype) + own + (own & (was != 0))
        new = torch.cat([kind, prices, torch.zeros_like(like)], -1)
        # Episodes that outlast the fade would stay free for ever.
        longest = max(SHORTEST_LIFE, self.free_frames // (3 * tensordict.numel()))
        due = (was == 0) | ((age >= longest) & (was != OWN))
        return new.where(due, torch.cat([old[..., :-1], age], -1))

    @torch.no_grad()
    def advance(self, frames: int, batch: TensorDictBase | None = None) -> None:
        """Set the free share for `frames` frames, and move the window by the demand in `batch`."""
        passed = frames - self.frames
        self.frames.fill_(frames)
        if batch is not None:
            # While rewards are rare, payments would drown them, so the fade waits for a while.
            rewards, ends = (read(batch, upcoming(key)) for key in (self.sets[0].reward, "done"))
            rare = (rewards != 0).sum() <= RARE * (ends & played(batch, self.sets[0])).sum()
            self.waited.add_(passed * rare).clamp_(max=self.free_frames)
        done = (frames - self.waited) / self.free_frames if self.free_frames else 1
        self.free_share.fill_(1).sub_(done).clamp_(LAST_FREE_SHARE, 1)
        if batch is None:
            return
        # A short run has few batches in which to find its range.
        stride = (3 * passed / max(self.free_frames, 1)).clamp(0.03, 0.3)
        read(batch, upcoming(self.draw_key), UNCARRIED)
        drawn = read(batch, self.draw_key)[..., -1:] == 0  # `MultiStep` moves the next one
        for at, keys in enumerate(self.sets):
            kind, logarithm = read(batch, keys.kind), cost_of(batch, keys).log() - self.middle
            active = batch.get(keys.active, True)
            dear = (kind == RANGED) & (logarithm > self.top[at] - WIDTH / 8) & active
            opens = chance_of(batch, keys).logit() + batch.get(keys.urge, 0) > 0
            asked, draws = (dear & opens).sum(), (dear & drawn).sum()
            # Most batches of a long episode may hold no purchase. So one stands for a few draws.
            standing = self.excess[at].clamp(max=1) * 0.5**draws
            self.excess[at] = standing + (asked - DEMAND * draws)
            move = torch.where(self.excess[at] > 0, stride, -stride) * dear.any()
            self.top[at] = top = (self.top[at] + move).clamp(LOWEST_TOP, HIGHEST_TOP)
            low = top - WIDTH
            sold = ((kind == OWN) & active) * chance_of(batch, keys)
            usual = (logarithm.clamp(low, top) * sold).sum() / sold.sum()
            self.usual[at] += 0.1 * (usual - self.usual[at]).nan_to_num()
            if beside(keys.price, "log_prob") not in batch.keys(True):  # it trains on a fixed one
                own = logarithm.clamp(min=low - WIDTH).where(kind == OWN, torch.nan).nanmean()
                low, top = low.fmin(own), top.fmax(own)
            self.trained[:, at] = torch.stack([low, top])


def advance_schedules(policy: nn.Module, frames: int, batch: TensorDictBase | None = None) -> None:
    """Bring the policy's `PriceSpread` to `frames` frames. Given a `batch`, move its range."""
    for spread in find(policy, PriceSpread):
        spread.advance(frames, batch)
