"""From launch to a policy for each price on `Maintenance`: one run of imrl, or one of PPO for each.

Each process has one core. Its result is kept as a file, so delete that to measure it again.
"""

import json

from processes import called
from tables import header, row

PRICES, TUNED_AT, TUNING_SEED = [5, 10, 20, 30, 40, 60, 80, 160], 40, 100
WITHIN, EPISODES = 140, 500  # of the best net return; in an evaluation
MAINTENANCE = {"env": "imrl.tasks:Maintenance", "keep_message": True}
STAGES = ["tune", "peer", "ours"]
SETTINGS = [
    {"learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.01},
    {"learning_rate": 3e-3, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.01},
    {"learning_rate": 1e-3, "gamma": 0.95, "gae_lambda": 0.8, "ent_coef": 0.03},
    {"learning_rate": 3e-3, "gamma": 0.95, "gae_lambda": 0.9, "ent_coef": 0.003},
    {"learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.95, "ent_coef": 0.02, "n_steps": 32},
    {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.0, "n_epochs": 10},
]


def prices(args):
    def kept(name, wanted, function, **arguments):
        """The result under `name`, which is measured if it is missing and `wanted`."""
        path = args.results / f"{name}.json"
        if wanted and not path.exists():
            path.write_text(json.dumps(called(function, **arguments)))
        return json.loads(path.read_text()) if path.exists() else None

    def peer(stage, at, price, seed):
        name = f"peer-setting{at}-price{price}-cap{args.cap}-seed{seed}"
        terms = {"price": price, "enough": best[price] - WITHIN, "cap": args.cap, "seed": seed}
        terms |= {"settings": SETTINGS[at], "episodes": EPISODES}
        return kept(name, stage in args.stages, "peers.maintenance", **terms)

    args.results.mkdir(parents=True, exist_ok=True)
    best = dict(zip(PRICES, kept("best", True, "ours.best", prices=PRICES)["output"], strict=True))
    tried = [peer("tune", at, TUNED_AT, TUNING_SEED) for at in range(len(SETTINGS))]
    header(f"Stable-Baselines3 at a price of {TUNED_AT}", "Net return", "Frames", "CPU s", "Wall s")
    for settings, run in zip(SETTINGS, tried, strict=True):
        row(", ".join(f"{name}={value}" for name, value in settings.items()), *_cells(run))

    names = [f"ours-frames{args.frames}-seed{seed}" for seed in range(args.seeds)]
    if "ours" in args.stages and not all(kept(name, False, None) for name in names):  # compiles
        called("processes.rate", learner="ours.trainer", frames=args.frames, **MAINTENANCE)
    for seed, name in enumerate(names):
        theirs = [None] * len(PRICES)
        if all(tried):
            chosen = tried.index(min(tried, key=_rank))
            theirs = [peer("peer", chosen, price, seed) for price in PRICES]
        terms = {"prices": PRICES, "episodes": EPISODES, "frames": args.frames, "seed": seed}
        terms |= MAINTENANCE
        _compare(seed, best, kept(name, "ours" in args.stages, "ours.maintenance", **terms), theirs)


def _compare(seed, best, ours, theirs):
    header(f"Seed {seed}: price", "Best", "imrl", "Stable-Baselines3", "Frames", "CPU s", "Wall s")
    nets = dict(zip(PRICES, ours["output"], strict=True)) if ours else {}
    short = [price for price, net in nets.items() if net < best[price] - WITHIN]
    for price, run in zip(PRICES, theirs, strict=True):
        net = f"{nets[price]:,.0f}{' (short)' * (price in short)}" if ours else ""
        row(price, f"{best[price]:,.0f}", net, *_cells(run))

    header("Seconds", "CPU", "Wall", "Wall time, as a multiple of imrl's")
    for side, runs in {"imrl, one run": [ours], "Stable-Baselines3, 8 runs": theirs}.items():
        if all(runs):
            cpu, wall = (sum(run[clock] for run in runs) for clock in ("cpu", "wall"))
            ratio = "" if not ours else "does not count" if short else f"{wall / ours['wall']:.1f}"
            row(side, f"{cpu:.0f}", f"{wall:.0f}", ratio)


def _rank(run):
    """The soonest to get there, or else the nearest."""
    capped = run["output"]["capped"]
    return capped, -run["output"]["net"] if capped else run["cpu"]


def _cells(run):
    if run is None:
        return [""] * 4
    net, frames, capped = (run["output"][name] for name in ("net", "frames", "capped"))
    return (
        f"{net:,.0f}",
        f"{frames:,}{' (cap)' * capped}",
        f"{run['cpu']:.0f}",
        f"{run['wall']:.0f}",
    )
