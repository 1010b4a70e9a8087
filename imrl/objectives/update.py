"""The epochs of minibatch steps that PPO takes on one batch."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from imrl.compiling import Compile, Compiled
from imrl.config import DEFAULTS, number, whole
from imrl.errors import ImrlError
from imrl.keys import upcoming
from imrl.objectives.chain import require_frozen
from imrl.objectives.ppo import MosaicPPOLoss

# One tensor under the names of all its numbers, since a graph is slow to hand over many.
Outputs = dict[tuple[str, ...], Tensor]
LEAST_RATE = 1e-20  # Adam's differentiable form divides by the rate


class NonFiniteLoss(ImrlError):
    """The loss or its gradient is NaN or infinite. Weights and buffers are as before the batch."""


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """The moments of a rarely used weight fade into numbers on which a CPU is slow."""
    flushing = not sys.float_info.min / 2
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)


class PPOUpdate:
    """Estimates a batch's advantages, then trains `loss` on it with Adam.

    Adam keeps its largest second moments (AMSGrad). Otherwise they decay once a policy is sure of
    itself, and the entropy bonus then moves it at full speed, until a solved task is lost.

    A critic that is not adaptive has its gradient clipped apart, with that of any trunk in it. That
    grows with the rewards, and would otherwise shrink the policy's to nothing.

    The arguments are the `Config` settings of the same names. `lr` may be changed between calls.
    `compile` may also be `"trace"`, which needs no C++ compiler. With either, whatever the loss
    reads that is not a tensor is fixed at the first call.
    """

    def __init__(
        self,
        loss: MosaicPPOLoss,
        *,
        lr: float = DEFAULTS.lr,
        epochs: int = DEFAULTS.epochs,
        minibatch: int = DEFAULTS.minibatch,
        max_grad_norm: float = DEFAULTS.max_grad_norm,
        compile: Compile = False,
    ) -> None:
        self.loss, self.lr = loss, number("lr", lr, above=0)
        self.epochs, self.minibatch = whole("epochs", epochs), whole("minibatch", minibatch)
        self.max_grad_norm = number("max_grad_norm", max_grad_norm, above=0)
        self.weights = [each for each in loss.parameters() if each.requires_grad]
        own = set() if loss.advantage.adaptive else set(loss.critic_network.parameters())
        parts = ([each for each in self.weights if (each in own) is side] for side in (False, True))
        self.clipped = [part for part in parts if part]
        self.frozen = [each for each in loss.parameters() if not each.requires_grad]
        self.rate = torch.tensor(lr, device=self.weights[0].device)
        self.compiled = Compiled(self._step_on, self._state, compile) if compile else None
        self.native = self.compiled is not None and self.compiled.native
        self.optimizer = torch.optim.Adam(self.weights, lr, eps=1e-5, amsgrad=True, fused=True)
        # glibc returns big blocks to the system until it has seen a bigger one freed. Without
        # this, a fifth of an update goes on faulting the same pages in again.
        torch.empty(30 * 2**20, dtype=torch.uint8)

    @_without_subnormals()
    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Returns the means of the loss's outputs, and of `grad_norm`."""
        require_frozen(self.frozen, "the update")
        loss, learned = self.loss, [*self.weights, *self.loss.buffers()]
        before = [each.detach().clone() for each in learned]
        for critic in loss.advantage.adaptive:
            critic.begin(batch, loss.advantage.gamma)
        frames = loss.value_estimator(batch).select(*loss.in_keys, strict=False)
        for critic in loss.advantage.adaptive:
            sides = loss.advantage.learner, *loss.advantage.explorers.values()
            for at, side in enumerate(sides):  # the advantage is 0 where a side does not learn
                targets = batch.get(side.value_target).where(
                    batch.get(side.advantage) != 0, torch.nan
                )
                critic.follow(at, targets, batch.get(upcoming(loss.sets[0].reward)))
        # Adam's fused kernel is the faster alone. Its differentiable form is plain arithmetic.
        form = {"fused": not self.native, "foreach": False, "differentiable": self.native}
        self.rate.fill_(self.lr or LEAST_RATE * self.native)
        self.optimizer.param_groups[0].update(form, lr=self.rate)
        frames = _as_rows(frames, loss.recurrent)
        plain = partial(self._step_on, frames)
        step: Callable[[Tensor], Outputs] = plain
        if self.compiled is not None:
            self.compiled.refresh()  # the optimiser may have been given other moments
            step = self.compiled.on(frames, dict(frames.items(True, True)))
        rows = [
            step(at) if self.optimizer.state else plain(at)  # the first step makes the moments
            for _ in range(self.epochs)
            for at in _shuffled(frames, self.minibatch)
        ]
        [names] = rows[0]
        means = torch.stack([row[names] for row in rows]).mean(0)
        log = dict(zip(names, means.tolist(), strict=True))
        if not all(map(math.isfinite, log.values())):
            for tensor, good in zip(learned, before, strict=True):
                tensor.detach().copy_(good)
            self.optimizer.state.clear()
            raise NonFiniteLoss("the loss or its gradient is not finite.")
        return log

    def _state(self) -> list[Tensor]:
        moments = [
            each for state in self.optimizer.state.values() for _, each in sorted(state.items())
        ]
        return [*self.loss.parameters(), *self.loss.buffers(), *moments, self.rate]

    def _step_on(self, frames: TensorDictBase, rows: Tensor) -> Outputs:
        outputs = self.step(_gathered(frames, rows))
        names = tuple(sorted(outputs))
        return {names: torch.stack([outputs[name] for name in names])}

    @torch.enable_grad()
    def step(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        """One step down the sum of the `loss_*` outputs. Returns all outputs, and `grad_norm`."""
        outputs = {
            name: each.mean() if each.ndim else each for name, each in self.loss(minibatch).items()
        }
        first, *rest = (each for name, each in outputs.items() if name.startswith("loss_"))
        self.optimizer.zero_grad()
        sum(rest, first).backward()
        clip = partial(
            nn.utils.clip_grad_norm_, max_norm=self.max_grad_norm, foreach=not self.native
        )
        norm = reduce(torch.hypot, map(clip, self.clipped))
        self.optimizer.step()
        return {name: each.detach() for name, each in outputs.items()} | {"grad_norm": norm}


def minibatches(
    frames: TensorDictBase, size: int, *, sequences: bool = False
) -> Sequence[TensorDictBase]:
    """A batch's frames, shuffled and cut into near-equal parts of at most `size`.

    With `sequences`, each environment's steps stay together and in order, as a recurrent network
    needs them. A part is then `[B, T]`, with at least one sequence.
    """
    frames = _as_rows(frames, sequences)
    return [_gathered(frames, rows) for rows in _shuffled(frames, size)]


def _as_rows(frames: TensorDictBase, sequences: bool) -> TensorDictBase:
    return frames.reshape(-1, *frames.shape[-1:] if sequences else ())


def _shuffled(frames: TensorDictBase, size: int) -> Sequence[Tensor]:
    order = torch.randperm(len(frames)).to(frames.device)
    return order.chunk(math.ceil(len(frames) / max(1, size // frames.shape[1:].numel())))


def _gathered(frames: TensorDictBase, rows: Tensor) -> TensorDictBase:
    """As `frames[rows]`, which is several times slower on small pictures."""
    entries = frames.items(True, True)
    taken = {key: each.index_select(0, rows.to(each.device)) for key, each in entries}
    return frames.empty(recurse=True)[rows].update(taken)
