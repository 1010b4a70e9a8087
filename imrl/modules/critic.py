"""One value for each reward stream."""

from collections.abc import Sequence

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from imrl.config import Config
from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, key_sets, read, shaped


class MosaicCritic(TensorDictModuleBase):
    """Writes `("learner", "value")`, and `("explorer", "value")` if given an explorer's net.

    Neither sees this step's price or inquiry, since it is the baseline for them.

    Args:
        learner: maps the observation to `[*B, 1]`, or `[*B, N, 1]` for a group.
        explorer: maps the state to `[*B, 1]`. Only a learned price needs it. With several
            explorers, give a list that matches `keys`, with `None` for those that need none.
        learner_key: what `learner` reads in place of the observation.
        scale: the size of a typical value. The networks learn values in this unit.
    """

    def __init__(
        self,
        learner: nn.Module,
        explorer: nn.Module | Sequence[nn.Module | None] | None = None,
        *,
        learner_key: NestedKey | None = None,
        scale: float = 1.0,
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        self.sets = sets = key_sets(keys)
        Config(reward_scale=scale)
        self.scale = scale
        explorers = explorer if isinstance(explorer, Sequence) else [explorer]
        if explorer is not None and len(explorers) != len(sets):
            raise ImrlError(f"got {len(explorers)} explorer critics for {len(sets)} sets of keys.")
        valued = [
            (each, net) for each, net in zip(sets, explorers, strict=False) if net is not None
        ]
        self.streams = [sets[0].learner, *(each.explorer for each, _ in valued)]
        self.nets = nn.ModuleList([learner, *(net for _, net in valued)])
        self.sources = [learner_key or sets[0].observation, *(each.state for each, _ in valued)]
        self.in_keys = list(dict.fromkeys(self.sources))
        self.out_keys = [(stream, "value") for stream in self.streams]

    def values(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        """Each stream's value, by the stream's name."""
        keys, values = self.sets[0], {}
        for stream, net, source in zip(self.streams, self.nets, self.sources, strict=True):
            batch = keys.learners(tensordict) if stream == keys.learner else tensordict.batch_size
            value = shaped(net(read(tensordict, source)), (*batch, 1), (stream, "value"))
            values[stream] = value if self.scale == 1 else value * self.scale
        return values

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for stream, value in self.values(tensordict).items():
            tensordict.set((stream, "value"), value)
        return tensordict
