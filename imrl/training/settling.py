"""The last steps of steering a budget, taken on whole episodes of execution mode."""

from collections.abc import Callable

from tensordict.nn import TensorDictModuleBase

from imrl.modules import ChannelFee
from imrl.modules.fee import AIM, MOST_PRESSURE

EPISODES = 256
TRIES = 12
NEAR = 0.04  # of the budget, on either side of the aim


def settle(policy: TensorDictModuleBase, measure: Callable[[], float]) -> None:
    """Search for the pressure at which the EQ that `measure` gives is just under the budget.

    In training the fee is steered in the states that the sampled gate leads to. Execution leads to
    others, and can ask at another rate.
    """
    for fee in policy.modules():
        if not isinstance(fee, ChannelFee) or fee.budget is None or fee.budget == 1:
            continue
        low, high, stride = None, None, 0.25  # pressures known to ask too much, and little enough
        for _ in range(TRIES):
            pressure, share = fee.pressure.item(), measure() / fee.budget
            if share > AIM + NEAR:
                low = pressure
            elif share < AIM - NEAR and pressure > 0:
                high = pressure
            else:
                break
            if low is None or high is None:
                pressure, stride = pressure + (stride if high is None else -stride), 2 * stride
            else:
                pressure = (low + high) / 2
            fee.pressure.fill_(min(max(pressure, 0), MOST_PRESSURE))
        else:
            if high is not None:
                fee.pressure.fill_(high)
