"""A first layer that several heads share."""

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from imrl.keys import beside, read


class Trunk(TensorDictModuleBase):
    """Encodes the view at `key`, and writes that to `features` for heads to take as `view`.

    `features` is `key` with `suffix`, as in `"state_features"`.
    """

    renews = True

    def __init__(self, encoder: nn.Module, key: NestedKey, *, suffix: str = "features") -> None:
        super().__init__()
        self.encoder, self.key, self.features = encoder, key, beside(key, suffix)
        self.in_keys, self.out_keys = [key], [self.features]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.features, self.encoder(read(tensordict, self.key)))
