"""The paper's two metrics, as pure functions of per-episode totals."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor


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
    return torch.where((earned > 0) & (spent > 0), earned.log() - spent.log(), torch.nan)


def summarise(totals: Tensor) -> dict[str, Any]:
    """Means over episodes, from one row each of return, paid, inquiries and steps."""
    task_return, paid, inquiries, steps = totals.double().unbind(-1)
    voi = value_of_information(task_return, paid)
    columns = {
        "return": task_return,
        "net_return": task_return - paid,
        "paid": paid,
        "inquiries": inquiries,
        "eq": equilibrium_quotient(inquiries, steps),
        "voi": voi[~voi.isnan()],
        "voi_defined": (~voi.isnan()).double(),
    }
    means = {name: each.mean().item() if each.numel() else None for name, each in columns.items()}
    return means | {"episodes": len(totals)}
