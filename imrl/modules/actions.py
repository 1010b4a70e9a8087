"""The distribution of each kind of action, from a network's outputs."""

from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, constraints
from torch.distributions.transforms import Transform
from torch.nn.functional import softplus
from torchrl import data

from imrl.errors import ImrlError
from imrl.keys import read

NARROWEST, WIDEST = -5.0, 2.0  # a real action's log-deviation
FARTHEST = 23.0  # the logarithm of its distance from a lone bound
ILLEGAL = -1e9  # a logit; minus infinity would make the entropy's gradient NaN
ENDLESS = 1e30  # a bound past this, such as the largest float32, is none


class Choices(nn.Module):
    """One choice among `counts[0]` actions or, if `several`, one for each of `counts`."""

    places: Tensor
    padding: Tensor
    firsts: Tensor

    def __init__(self, counts: Tensor, several: bool) -> None:
        super().__init__()
        self.inputs = self.code_size = int(counts.sum())
        self.several, firsts, places = several, counts.cumsum(0) - counts, torch.arange(max(counts))
        padding = places >= counts[:, None]
        self.register_buffer("firsts", firsts, persistent=False)
        self.register_buffer("padding", padding, persistent=False)
        self.register_buffer("places", (firsts[:, None] + places) * ~padding, persistent=False)

    def distribution(self, logits: Tensor, mask: Tensor | None) -> Distribution:
        logits = logits if mask is None else logits.where(mask, ILLEGAL)
        if not self.several:
            return Categorical(logits=logits, validate_args=False)
        logits = logits[..., self.places].masked_fill(self.padding, 2 * ILLEGAL)
        return Independent(Categorical(logits=logits, validate_args=False), 1, validate_args=False)

    def sample(self, distribution: Any) -> Tensor:
        """As `multinomial` draws. Its checks would wait for the device, and crash on a NaN."""
        chances = (distribution.base_dist if self.several else distribution).probs
        return (chances / torch.empty_like(chances).exponential_()).argmax(-1)

    def code(self, action: Tensor) -> Tensor:
        """`action` as a network's input."""
        places = action + self.firsts if self.several else action.unsqueeze(-1)
        return places.new_zeros(*places.shape[:-1], self.inputs).scatter(-1, places, 1)


class Reals(nn.Module):
    """A Gaussian from d means and d log-deviations, whose samples `Squash` puts in their bounds."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.inputs, self.code_size = 2 * len(low), len(low) + 1
        self.register_buffer("low", low.float().where(low > -ENDLESS, -torch.inf), persistent=False)
        self.register_buffer(
            "high", high.float().where(high < ENDLESS, torch.inf), persistent=False
        )

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        mean, width = outputs.chunk(2, -1)
        normal = Normal(mean, width.clamp(NARROWEST, WIDEST).exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def sample(self, distribution: Distribution) -> Tensor:
        return distribution.rsample().detach()

    def code(self, action: Tensor) -> Tensor:
        """`action` as a network's input, after a 1 that tells it from no action."""
        share = 2 * (action - self.low) / (self.high - self.low) - 1
        code = share.where(
            (self.high - self.low).isfinite() & (self.high > self.low), action.asinh()
        )
        return nn.functional.pad(code, (1, 0), value=1)


def squash(sample: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Each number into its own range: by a tanh between two bounds, and an exponential from one.

    One bound says nothing of an action's size, so that is learned by its logarithm.
    """
    below, above = low > -torch.inf, high < torch.inf
    low, high = low.where(below, 0), high.where(above, 0)
    between = torch.lerp(low, high, (2 * sample).sigmoid())
    gap = sample.where(below, -sample).clamp(max=FARTHEST).exp()
    from_one = torch.where(below, low + gap, high - gap)
    return torch.where(below & above, between, from_one.where(below | above, sample))


class Squash(Transform):
    """`squash`, for a `TransformedDistribution`."""

    domain = codomain = constraints.real
    bijective, sign = True, 1

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.low, self.high, self.below, self.above = low, high, low.isfinite(), high.isfinite()

    def _call(self, x: Tensor) -> Tensor:
        return squash(x, self.low, self.high)

    def _inverse(self, y: Tensor) -> Tensor:
        over, under = (gap.clamp(1e-30, ENDLESS).log() for gap in (y - self.low, self.high - y))
        from_one = torch.where(self.below, over, -under).where(self.below | self.above, y)
        return torch.where(self.below & self.above, (over - under) / 2, from_one)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        between = (2 * (self.high - self.low)).log() - softplus(2 * x) - softplus(-2 * x)
        from_one = x.where(self.below, -x) * (self.below | self.above)
        return torch.where(self.below & self.above, between, from_one)


def actions_of(spec: data.TensorSpec, key: NestedKey = "action") -> Choices | Reals:
    """What suits one learner's part of `spec`, or of its entry at `key`."""
    spec = read(spec, key) if isinstance(spec, data.Composite) else spec
    first = (0,) * (spec.ndim - 1)
    if type(spec) is data.Categorical:
        return Choices(torch.tensor([spec.space.n]), several=False)
    if type(spec) is data.MultiCategorical:
        return Choices(spec.nvec.expand(spec.shape)[first].cpu(), several=True)
    if isinstance(spec, data.Bounded | data.Unbounded) and spec.dtype.is_floating_point:
        return Reals(spec.space.low[first].cpu(), spec.space.high[first].cpu())
    raise ImrlError(
        "action_spec must be Categorical, MultiCategorical, or a real Bounded or Unbounded, not "
        f"{type(spec).__name__}. For a Gymnasium env, pass categorical_action_encoding=True."
    )
