"""One value for each side's reward."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from imrl.config import number
from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, key_sets, played, read, shaped, upcoming
from imrl.modules.base import run_net

FOLLOWING = 0.05  # of the way to a batch's unit and origin
HOPE = 0.4  # of a flat reward


class MosaicCritic(TensorDictModuleBase):
    """Writes `("learner", "value")`, and `("explorer", "value")` if given an explorer's net.

    Each is the baseline for its side's decisions, so it must not read those.

    Args:
        learner: maps the observation to `[*B, 1]`, or `[*B, N, 1]` for a group.
        explorer: maps the state to `[*B, 1]`. Only a learned price needs it. With several
            explorers, give a list that matches `keys`, with `None` for those that need none.
        learner_key: what `learner` reads in place of the observation.
        explorer_keys: what each explorer's net reads in place of its state.
        context: keys of more numbers, such as `"price_level"`, as `learner`'s second argument.
        scale: the size of a typical value. The networks learn values in this unit.
        adaptive: let `PPOUpdate` move each side's unit and origin after its targets, since a
            trained policy's values can be a thousandth of a random one's.
    """

    scales: Tensor
    origins: Tensor

    def __init__(
        self,
        learner: nn.Module,
        explorer: nn.Module | Sequence[nn.Module | None] | None = None,
        *,
        learner_key: NestedKey | None = None,
        explorer_keys: Sequence[NestedKey] | None = None,
        context: Sequence[NestedKey] = (),
        scale: float = 1.0,
        adaptive: bool = False,
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        self.sets = sets = key_sets(keys)
        self.context, self.adaptive = tuple(context), adaptive
        nets = explorer if isinstance(explorer, Sequence) else [explorer]
        if explorer is not None and len(nets) != len(sets):
            raise ImrlError(f"got {len(nets)} explorer critics for {len(sets)} sets of keys.")
        views = explorer_keys or [each.state for each in sets]
        valued = [at for at, net in enumerate(nets) if net is not None]
        self.nets = nn.ModuleList([learner, *(net for net in nets if net is not None)])
        self.views = [learner_key or sets[0].observation, *(views[at] for at in valued)]
        self.in_keys = list(dict.fromkeys([*self.views, *context]))
        sides = [sets[0].learner, *(sets[at].explorer for at in valued)]
        self.out_keys = [(side, "value") for side in sides]
        scales = torch.full((len(sides),), float(number("scale", scale, above=0)))
        self.register_buffer("scales", scales)
        self.register_buffer("origins", torch.zeros_like(scales))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        shape, context = self.sets[0].learners(tensordict), self.context
        for at, (key, net, view) in enumerate(
            zip(self.out_keys, self.nets, self.views, strict=True)
        ):
            value = run_net(net, tensordict, view, (), context, self.sets[0])
            value = shaped(value, (*shape, 1), key)
            tensordict.set(key, self.origins[at].addcmul(value, self.scales[at]))
            shape, context = tensordict.batch_size, ()  # for the explorers
        return tensordict

    def begin(self, batch: TensorDictBase, gamma: Tensor) -> None:
        """Start an origin that is still 0 from the rewards in `batch`, so as to favour novelty.

        A penalty that varies may be avoidable, and is left out: a state that was never met would
        be charged it. A flat reward is understated, since what a network has to add to its origin,
        it overdoes in unfamiliar states.
        """
        if self.origins.all():
            return
        rewards, done = (read(batch, upcoming(key)) for key in (self.sets[0].reward, "done"))
        real = played(batch, self.sets[0]).squeeze(-1)
        ending = batch.get(upcoming("terminated"), done)[real].float().mean()
        deviation, mean = torch.std_mean(rewards[real], correction=0)
        flat = (mean.abs() - deviation).relu()
        worth = (mean.maximum(-flat) - HOPE * flat) / (1 - gamma * (1 - ending)).clamp(min=1e-3)
        worths = worth.nan_to_num().repeat(len(self.origins))
        worths[1:] *= rewards.numel() / batch.numel()  # an explorer has every learner's reward
        self.origins.copy_(worths.where(self.origins == 0, self.origins))

    def follow(self, at: int, targets: Tensor, rewards: Tensor) -> None:
        """Move side `at`'s unit and origin a little, before its network is fitted to `targets`.

        A NaN among them is left out. The unit stays above one of the task's `rewards`, so that it
        does not vanish while those are rare.
        """
        mean, single = targets.nanmean(), (rewards.square().sum() / (rewards != 0).sum()).sqrt()
        unit = (targets - mean).square().nanmean().sqrt().maximum(single)
        known = unit.isfinite()
        self.scales[at] *= (unit / self.scales[at]).where(known, 1) ** FOLLOWING
        self.origins[at] += FOLLOWING * (mean - self.origins[at]).where(known, 0)
