"""The epochs of minibatch steps that PPO takes on one batch."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from tensordict import TensorDictBase
from torch import Tensor

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.objectives.ppo import MosaicPPOLoss
from imrl.objectives.terms import Terms


class NonFiniteLoss(ImrlError):
    """The loss or its gradient is NaN or infinite. No step was taken on it."""


class PPOUpdate:
    """Estimates a batch's advantages, then trains `loss` on it with Adam.

    The arguments are the `Config` settings of the same names. `lr` may be changed between calls.
    """

    def __init__(
        self,
        loss: MosaicPPOLoss,
        *,
        lr: float = DEFAULTS.lr,
        epochs: int = DEFAULTS.epochs,
        minibatch: int = DEFAULTS.minibatch,
        max_grad_norm: float = DEFAULTS.max_grad_norm,
    ) -> None:
        Config(lr=lr, epochs=epochs, minibatch=minibatch, max_grad_norm=max_grad_norm)
        self.loss, self.lr, self.epochs, self.minibatch = loss, lr, epochs, minibatch
        # glibc returns big blocks to the system until it has seen a bigger one freed. Without
        # this, a fifth of an update goes on faulting the same pages in again.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        self.optimizer = ClippedAdam(loss.parameters(), max_grad_norm)

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Returns the means of the loss's outputs, and of `grad_norm`."""
        loss, rows = self.loss, []
        frames = loss.advantage(batch).select(*loss.in_keys, strict=False)
        extended = type(loss).forward is not MosaicPPOLoss.forward  # a subclass's terms count too
        for _ in range(self.epochs):
            for part in minibatches(frames, self.minibatch, sequences=loss.recurrent):
                terms = Terms.of(loss(part)) if extended else loss.terms(part)
                if not math.isfinite(sum(terms.values.values())):
                    raise NonFiniteLoss("the loss is not finite.")
                norm = self.optimizer.step(terms.gradient(self.optimizer.parameters), self.lr)
                rows.append(terms.values | {"grad_norm": norm})
        return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


def minibatches(
    frames: TensorDictBase, size: int, *, sequences: bool = False
) -> Sequence[TensorDictBase]:
    """A batch's frames, shuffled and cut into near-equal parts of at most `size`.

    With `sequences`, each environment's steps stay together and in order, as a recurrent policy
    needs them. A part is then `[B, T]`, with at least one sequence.
    """
    steps = frames.shape[-1:] if sequences else ()
    frames = frames.reshape(-1, *steps)
    order = torch.randperm(len(frames))
    shuffled = frames.apply(lambda tensor: tensor.index_select(0, order.to(tensor.device)))
    return shuffled.chunk(math.ceil(len(frames) / max(1, size // math.prod(steps))))


class ClippedAdam:
    """Clipping of the gradient's norm, and an Adam step.

    On networks this small, the bookkeeping of `torch.optim.Adam` and `clip_grad_norm_` takes
    longer than their arithmetic, so this calls Adam's kernel directly.
    """

    def __init__(self, parameters: Iterable[Tensor], max_norm: float) -> None:
        self.parameters = [each for each in parameters if each.requires_grad]
        self.max_norm = max_norm
        self.means = [torch.zeros_like(each) for each in self.parameters]
        self.squares = [torch.zeros_like(each) for each in self.parameters]
        self.steps = self.parameters[0].new_zeros(())

    def state_dict(self) -> dict[str, list[Tensor]]:
        """Adam's moments and its count of steps."""
        return {"means": self.means, "squares": self.squares, "steps": [self.steps]}

    def load_state_dict(self, saved: dict[str, list[Tensor]]) -> None:
        for name, tensors in self.state_dict().items():
            for tensor, value in zip(tensors, saved[name], strict=True):
                tensor.copy_(value)

    def step(self, found: Sequence[Tensor | None], lr: float) -> float:
        """Descend the gradient `found` for each parameter. Returns its norm before clipping."""
        # The kernel takes every tensor to be laid out like its parameter.
        gradients = [each.contiguous() for each in found if each is not None]
        flat = [each.view(-1) for each in gradients]
        norm = math.sqrt(torch.stack([each.dot(each) for each in flat]).sum().item())
        if not math.isfinite(norm):
            raise NonFiniteLoss("the loss's gradient is not finite.")
        reached = [each is not None for each in found]
        parameters, means, squares = (
            list(compress(each, reached)) for each in (self.parameters, self.means, self.squares)
        )
        torch._fused_adam_(
            parameters, gradients, means, squares, [], [self.steps.add_(1)] * len(parameters),
            lr=lr, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-5, amsgrad=False,
            maximize=False, grad_scale=self.steps.new_full((), max(1.0, norm / self.max_norm)),
        )  # fmt: skip
        return norm
