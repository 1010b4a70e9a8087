"""The price of each message for an agent, which has no explorer to ask."""

import logging

from imrl.config import number
from imrl.errors import ImrlError
from imrl.modules import FixedPrice, InformationValue
from imrl.modules.base import find
from imrl.training.evaluation import SPENT, Price, evaluate, prices_by_name, warn_outside_range
from imrl.training.folder import RunFolder
from imrl.training.run import Run


def prices_for(
    run: Run, price: Price | None, budget: float | None, *, greedy: bool, playable: bool
) -> dict[str, float]:
    """What `Agent`'s arguments ask for, by name. Only a `playable` run can search for a price."""
    sets = run.env.sets
    if price is not None and budget is not None:
        raise ImrlError("give a price or a budget, not both: a budget finds its own price.")
    prices = {keys.explorer: 0.0 for keys in sets if keys.price not in run.policy.out_keys}
    prices |= {each.keys.explorer: float(each.price) for each in find(run.policy, FixedPrice)}
    stored = (run.summary or {}).get("price") if run.budget and budget is None else None
    if price is None and stored is not None and not (greedy and playable):  # it is for sampled play
        prices |= prices_by_name(stored, sets)
    elif price is None and (limit := run.budget if budget is None else budget) is not None:
        limit = number("budget", limit, above=0, most=len(sets))
        found = (
            evaluate(run, budget=budget, greedy=greedy).get("price", {})
            if playable
            else _from_frontier(run, limit)
        )
        prices |= prices_by_name(found, sets)
    if price is not None:
        warn_outside_range(run.policy, given := prices_by_name(price, sets))
        prices |= given
    names = [keys.explorer for keys in sets]
    return {name: prices[name] if name in prices else _mean_price(run, name) for name in names}


def _from_frontier(run: Run, budget: float) -> Price:
    """The lowest price that was seen to keep `budget`. One between two rows might not."""
    for at, row in enumerate((run.summary or {}).get("frontier", ())):
        if row["eq"] <= budget:
            if at and row["eq"] < SPENT * budget:
                logging.getLogger("imrl").warning(
                    "The summary's nearest price spends only %.2g of the budget of %g. Open the "
                    "run with its environment to search for a lower one.",
                    *(row["eq"], budget),
                )
            return {k.explorer: row.get(f"{k.explorer}/price", row["price"]) for k in run.env.sets}
    raise ImrlError(
        f"this run's summary has no price that keeps a budget of {budget:g}. Give price=, or open "
        "the run with its environment, by imrl.load's env= or allow_import=, to search for one."
    )


def _mean_price(run: Run, name: str) -> float:
    """What its last evaluation paid for a message or, with no purchase, what training was asked."""
    means, own = run.summary or {}, f"{name}/" if len(run.env.sets) > 1 else ""
    if bought := means.get(f"{own}inquiries"):
        if own:
            return means[f"{own}revenue"] / bought
        return max(0.0, means["paid"] / bought - run.config.channel_cost)
    if not (folder := RunFolder(run.folder)).config.exists():
        raise ImrlError(f"this run's prices are in {folder.path}, which is gone. Give price=.")
    for row in reversed(folder.read_rows()):
        if (asked := row.get(f"train/{own}price")) is not None:
            return asked
    for seller in find(run.policy, InformationValue):
        if seller.keys.explorer == name:
            return seller.scale  # where the price starts, and stays while every episode is free
    raise ImrlError(f"this run has recorded no price for {name!r}. Give one, as price=.")
