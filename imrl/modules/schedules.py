"""The one call that moves a policy's charge, fee and gate on, after each batch."""

from typing import TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules.base import execution_mode
from imrl.modules.fee import ChannelFee
from imrl.modules.gate import InquiryGate
from imrl.modules.price import Price

Kind = TypeVar("Kind")


@torch.no_grad()
def advance_schedules(
    policy: TensorDictModuleBase, frames: int, batch: TensorDictBase | None = None
) -> None:
    """Bring the policy's charge, gate and budget to what is due after `frames` frames.

    A budget needs the latest `batch`, and is steered on what the thresholded gate would have asked
    in it. It holds the sampled gate too, where that asks more, or the learner would come to count
    on messages that execution will not buy.
    """
    prices = _find(policy, Price)
    for price in prices:
        price.advance(frames)
    for gate in _find(policy, InquiryGate):
        gate.advance(frames)
    charge = min((price.charge.item() for price in prices), default=1.0)
    for fee in steered(policy):
        if batch is None:
            raise ImrlError("to steer a budget, call advance_schedules(policy, frames, batch).")
        if charge > 0:
            with execution_mode():
                executed = policy(batch.exclude("next").copy())
            sets = [each.keys for each in prices] or [fee.keys]
            fee.steer(max(_rate(executed, sets), _rate(batch, sets)), charge)


def steered(policy: TensorDictModuleBase) -> list[ChannelFee]:
    """The fees with a budget that could bind: under one inquiry a step for each explorer."""
    most = max(1, len(_find(policy, Price)))
    return [each for each in _find(policy, ChannelFee) if (each.budget or most) < most]


def recharge(policy: TensorDictModuleBase, samples: TensorDictBase) -> TensorDictBase:
    """Write the present charge and fee over those of old `samples`, and leave their prices.

    Give the result to `InformationMarket`, and a replayed payment is what it would be now.
    """
    for price in _find(policy, Price):
        price.write_charge(samples)
    for fee in _find(policy, ChannelFee):
        fee(samples)
    return samples


def _rate(steps: TensorDictBase, sets: list[Keys]) -> float:
    asked = torch.stack([read(steps, keys.inquiry) for keys in sets]).sum(0)
    active = steps.get(sets[0].active, torch.ones_like(asked))
    return (asked * active).sum().item() / max(active.sum().item(), 1)


def _find(policy: TensorDictModuleBase, kind: type[Kind]) -> list[Kind]:
    return [each for each in policy.modules() if isinstance(each, kind)]
