"""`audit`: what the messages are worth to a learner, by playing episodes again with one change."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imrl.config import DEFAULTS
from imrl.errors import ImrlError
from imrl.keys import Keys
from imrl.metrics import per_episode
from imrl.training.evaluation import Demand, Price
from imrl.training.stage import Subject, staged

Z_95 = 1.96


def audit(
    subject: Subject,
    env: Any = None,
    *,
    price: Price | None = None,
    budget: float | None = None,
    greedy: bool = False,
    episodes: int = DEFAULTS.final_episodes,
    seed: int = 0,
    keys: Keys | Sequence[Keys] | None = None,
) -> dict[str, Any]:
    """The means of `evaluate`, which takes the same arguments, with `"audit"` and `"demand"`.

    `"audit"` has the changes `gate_shut`, `gate_open`, `messages_shuffled` and `prices_shuffled`.
    Each is played on the same levels, with the same random draws, as the policy unchanged. It has
    its `return`, and the mean paired `difference` with a 95% interval from `low` to `high`.

    `"demand"` is the `frontier`.
    """
    with staged(subject, env, episodes, seed, keys, greedy=greedy) as stage:
        if stage.env.batch_size.numel() < 2:
            raise ImrlError("an audit shuffles between environments, so it needs two or more.")
        shuffle = partial(
            _shuffled, dims=stage.env.ndim, draws=torch.Generator().manual_seed(stage.seed)
        )
        demand = Demand(stage)
        prices = demand.prices(price, budget)
        plain = stage.totals(charged := demand.changes(prices))
        found = {
            name: _paired(
                stage.totals({getattr(each, key): change for each in stage.sets} | charged), plain
            )
            for name, key, change in (
                ("gate_shut", "inquiry", 0.0),
                ("gate_open", "inquiry", 1.0),
                ("messages_shuffled", "message", shuffle),
                ("prices_shuffled", "price", shuffle),
            )
        }
        return demand.summary(plain, prices) | {"audit": found, "demand": demand.frontier()}


def _shuffled(entry: Tensor, dims: int, draws: torch.Generator) -> Tensor:
    """Each environment gets the entry of another. PyTorch's own stream stays paired."""
    rows = entry.flatten(0, dims - 1)
    return rows.roll(int(torch.randint(1, len(rows), (), generator=draws)), 0).view_as(entry)


def _paired(changed: Tensor, plain: Tensor) -> dict[str, float | None]:
    ours, theirs = (
        per_episode(each)["return"].reshape(len(each), -1).mean(1) for each in (changed, plain)
    )
    gap = (ours - theirs).mean().item()
    margin = Z_95 * (ours - theirs).std().item() / len(ours) ** 0.5 if len(ours) > 1 else None
    low, high = (None, None) if margin is None else (gap - margin, gap + margin)
    return {"return": ours.mean().item(), "difference": gap, "low": low, "high": high}
