"""The last steps of steering a budget, taken on whole episodes of execution mode."""

import logging
from collections.abc import Callable

from tensordict.nn import TensorDictModuleBase

from imrl.modules.fee import AIM, MOST_PRESSURE
from imrl.modules.schedules import steered

EPISODES = 256
TRIES = 12
NEAR = 0.04  # of the budget, on either side of the aim
_MISSED = (
    "no fee brings EQ near the budget of %g: it ends at %.3g. A gate can spend part of a budget "
    "only if it tells steps apart, as it can by a message's age with --keep-message true. One of "
    "your own must read 'fee_pressure'."
)


def settle(policy: TensorDictModuleBase, measure: Callable[[], float]) -> None:
    """Search for the pressure at which the EQ that `measure` gives is just under the budget.

    In training the fee is steered in the states that the sampled gate leads to. Execution leads to
    others, and can ask at another rate.
    """
    for fee in steered(policy):
        budget = fee.budget or 1.0
        low, high, stride = None, None, 0.25  # pressures known to ask too much, and little enough
        for _ in range(TRIES):
            pressure, share = fee.pressure.item(), measure() / budget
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
            if not budget / 2 <= (eq := measure()) <= budget:
                logging.getLogger("imrl").warning(_MISSED, budget, eq)
