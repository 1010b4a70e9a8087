"""The paper's two metrics, as pure functions of per-episode totals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

_TEAM = ("return", "net_return", "paid", "inquiries")


def equilibrium_quotient(inquiries: Tensor | ArrayLike, steps: Tensor | ArrayLike) -> Tensor:
    """EQ: each episode's inquiries, divided by its steps.

    >>> equilibrium_quotient([1, 0], [4, 10])
    tensor([0.2500, 0.0000])
    """
    return torch.as_tensor(inquiries) / torch.as_tensor(steps)


def value_of_information(task_return: Tensor | ArrayLike, paid: Tensor | ArrayLike) -> Tensor:
    """VoI: ln(return / paid) for each episode. It is NaN unless both are positive.

    >>> value_of_information([1.0, 1.0, 0.0], [0.1, 0.0, 0.1])
    tensor([2.3026,    nan,    nan])
    """
    earned, spent = torch.as_tensor(task_return), torch.as_tensor(paid)
    defined = (earned > 0) & (spent > 0)  # the logarithm of 0 takes ten times as long
    earned, spent = earned.where(defined, 1), spent.where(defined, 1)
    return (earned.log() - spent.log()).where(defined, torch.nan)


def per_episode(totals: Tensor) -> dict[str, Tensor]:
    """The metrics of each row of `totals`, which begins with return, paid, inquiries and steps."""
    task_return, paid, inquiries, steps = totals[..., :4].double().unbind(-1)
    voi = value_of_information(task_return, paid)
    return {
        "return": task_return,
        "net_return": task_return - paid,
        "paid": paid,
        "inquiries": inquiries,
        "steps": steps,
        "eq": equilibrium_quotient(inquiries, steps),
        "voi": voi,
        "voi_defined": (~voi.isnan()).double(),
    }


def summarise(totals: Tensor, sellers: Sequence[str] = ()) -> dict[str, Any]:
    """Means over episodes and learners, from `[episodes, columns]` or `[episodes, N, columns]`.

    The columns are `per_episode`'s, then the inquiries and the revenue of each of `sellers`. A
    group also gets the sums over its team, and each learner's own means.
    """
    played = totals[..., 3] > 0
    totals = totals[played if totals.ndim == 2 else played.any(1)]
    metrics = per_episode(totals)
    for at, name in enumerate(sellers, start=2):
        metrics[f"{name}/inquiries"] = totals[..., 2 * at].double()
        metrics[f"{name}/revenue"] = totals[..., 2 * at + 1].double()
    if totals.ndim == 3:
        absent = totals[..., 3] == 0
        metrics = {name: each.masked_fill(absent, torch.nan) for name, each in metrics.items()}
        metrics |= {f"team/{name}": metrics[name].nansum(1) for name in _TEAM} | {
            f"learner_{at}/{name}": metrics[name][:, at]
            for at in range(totals.shape[1])
            for name in ("return", "paid", "eq")
        }
    means = {name: each.nanmean().item() for name, each in metrics.items()}
    defined = {name: None if math.isnan(mean) else mean for name, mean in means.items()}
    return defined | {"episodes": len(totals)}
