"""The one call that moves a policy's charge and fee on, after each batch."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules.base import execution_mode
from imrl.modules.fee import ChannelFee
from imrl.modules.price import Price


def advance_schedules(
    policy: TensorDictModuleBase, frames: int, batch: TensorDictBase | None = None
) -> None:
    """Set each price's charge to what is due after `frames` frames, and steer any budget.

    A budget needs the last `batch`. Once charging has begun, the policy is run on it again in
    execution mode, since the sampled gate can ask at a very different rate.
    """
    prices, fees = _parts(policy)
    for price in prices:
        price.advance(frames)
    for fee in (each for each in fees if each.budget is not None):
        if batch is None:
            raise ImrlError("to steer a budget, call advance_schedules(policy, frames, batch).")
        if all(price.charge > 0 for price in prices):
            frames_of_batch = batch.reshape(-1)
            with torch.no_grad(), execution_mode():
                step = policy(frames_of_batch.exclude("next").copy())
            sets = [each.keys for each in prices or fees]
            fee.steer(max(_rate(each, sets) for each in (step, frames_of_batch)))


def recharge(policy: TensorDictModuleBase, samples: TensorDictBase) -> TensorDictBase:
    """Write the present charge and fee over those of old `samples`, and leave their prices.

    Give the result to `InformationMarket`, and a replayed payment is what it would be now.
    """
    prices, fees = _parts(policy)
    for price in prices:
        price.write_charge(samples)
    for fee in fees:
        fee(samples)
    return samples


def _rate(steps: TensorDictBase, sets: list[Keys]) -> float:
    asked = torch.stack([read(steps, keys.inquiry) for keys in sets]).sum(0)
    active = steps.get(sets[0].active, None)
    return (asked if active is None else asked[active]).mean().item()


def _parts(policy: TensorDictModuleBase) -> tuple[list[Price], list[ChannelFee]]:
    modules = list(policy.modules())
    return (
        [each for each in modules if isinstance(each, Price)],
        [each for each in modules if isinstance(each, ChannelFee)],
    )
