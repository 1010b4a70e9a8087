"""The epochs of minibatch steps that PPO takes on one batch."""

from collections import defaultdict

import torch
from tensordict import TensorDictBase
from torch import Tensor

from imrl.config import DEFAULTS, Config
from imrl.errors import ImrlError
from imrl.objectives.ppo import MosaicPPOLoss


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
        self.max_grad_norm = max_grad_norm
        self.parameters = list(loss.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, lr, eps=1e-5, fused=True)

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Returns the means of the loss's outputs, and of `grad_norm`."""
        frames = self.loss.advantage(batch).select(*self.loss.in_keys, strict=False).reshape(-1)
        self.optimizer.param_groups[0]["lr"] = self.lr
        outputs: dict[str, list[Tensor]] = defaultdict(list)
        for _ in range(self.epochs):
            for indices in torch.randperm(len(frames)).tensor_split(
                -(-len(frames) // self.minibatch)
            ):
                out = self.loss(frames[indices])
                total = sum(value for name, value in out.items() if name.startswith("loss_"))
                self.optimizer.zero_grad()
                total.backward()
                norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
                if not (total + norm).isfinite():
                    raise NonFiniteLoss("the loss or its gradient is not finite.")
                self.optimizer.step()
                for name, value in (*out.items(), ("grad_norm", norm)):
                    outputs[name].append(value.detach())
        return {name: torch.stack(values).mean().item() for name, values in outputs.items()}
