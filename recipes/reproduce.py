"""Train and measure everything in docs/results.md, on the defaults.

    python recipes/reproduce.py runs/results                 # every study
    python recipes/reproduce.py runs/results solved memory   # some of them

Each study prints its table. Run it again to go on after an interruption. Seeds count from 0; the
defaults were chosen on seeds from 100. Each run is evaluated with a seed of its own.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import imrl
from imrl import tasks
from imrl.config import BASELINES, SETUPS

MEMORY, ROOMS, EMPTY = (f"MiniGrid-{name}-v0" for name in ("MemoryS11", "FourRooms", "Empty-5x5"))
PAPER = "DoorKey-8x8 Dynamic-Obstacles-16x16 SimpleCrossingS9N2 SimpleCrossingS9N3".split()
# Frames, whether the learner keeps its last message, episodes in an evaluation, and prices.
SOLVED = {
    "Doors": (1_000_000, False, 20_000, [0.03, 0.15, 0.6]),
    "Measuring": (1_000_000, False, 20_000, [0.05, 0.1, 0.3]),
    "Lake": (3_000_000, True, 20_000, [0.01, 0.05, 0.15]),
    "Maintenance": (3_000_000, True, 3000, [10, 40, 160]),
    "Tracking": (3_000_000, True, 3000, [0.18, 0.72, 2.88]),
}


def train(out, env, setup="immarl", seeds=4, **settings):
    """The finished runs of one task and setup, by seed."""
    result = imrl.sweep(out=out, envs=env, setups=setup, seeds=seeds, wandb="disabled", **settings)
    if result.failed:
        raise SystemExit(f"runs failed: {result.failed}")
    runs = [imrl.load(folder, allow_import=True) for folder in result.finished]
    return sorted(runs, key=lambda run: run.config.seed)


def at(runs, **terms):
    return [imrl.evaluate(run, seed=1000 + run.config.seed, **terms) for run in runs]


def spread(values, digits=".3f"):
    """The mean over seeds, and their range."""
    return f"{np.mean(values):{digits}} [{min(values):{digits}}; {max(values):{digits}}]"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def outcome(label, means, digits=".3f"):
    columns = {"return": digits, "inquiries": ".2f", "eq": ".3f", "paid": ".3f"}
    row(label, *(spread([each[name] for each in means], form) for name, form in columns.items()))


outcomes = partial(header, "Case", "Return", "Inquiries", "EQ", "Paid")


def summaries(runs):
    return [run.summary for run in runs]


def solved(out):
    header("Task", "Price", "Net return", "Best", "Gap")
    for name, (frames, keep, episodes, prices) in SOLVED.items():
        runs = train(out, f"imrl.tasks:{name}", frames=frames, keep_message=keep)
        digits = ".0f" if name == "Maintenance" else ".3f"
        for price in prices:
            means = at(runs, price=price, greedy=True, episodes=episodes)
            net, best = [each["net_return"] for each in means], getattr(tasks, name).best(price)
            row(
                name,
                price,
                spread(net, digits),
                f"{best:{digits}}",
                f"{best - np.mean(net):{digits}}",
            )


def doors(out):
    header("Stake", "A look's worth", "`agent.worth`", "Learned price")
    runs, found = train(out.parent / "solved", "imrl.tasks:Doors"), []
    for run in runs:
        with torch.no_grad(), imrl.execution_mode():
            found.append(run.policy(imrl.make_env(run.env, 2000, 0).carry(run.policy).reset()))
    agents = [run.agent() for run in runs]
    for seen, stake in enumerate(tasks.Doors.stakes):
        prices = [step["price"][step["observation"] == seen].mean().item() for step in found]
        row(stake, stake / 2, spread([agent.worth(seen) for agent in agents]), spread(prices))


def sensors(out):
    runs, listed = train(out, "imrl.tasks:diagnosis"), imrl.make_env(tasks.diagnosis, 1).prices
    blind, dearest = tasks.Diagnosis.best(tasks.NEVER), max(listed, key=listed.get)
    header("Prices", "Share of the best gain", *listed)
    for prices in (listed, listed | {dearest: min(listed.values())}):
        means, gain = (
            at(runs, price=prices, greedy=True, episodes=50_000),
            tasks.Diagnosis.best(prices) - blind,
        )
        bought = (spread([each[f"{name}/inquiries"] for each in means]) for name in listed)
        row(prices, spread([(each["net_return"] - blind) / gain for each in means]), *bought)


def memory(out):
    outcomes()
    runs = train(out, MEMORY, seeds=8)
    outcome("Learned price", summaries(runs))
    for price in (0.35, 0.7):
        outcome(f"Price {price}", at(runs, price=price))
    outcome("Two equal explorers", summaries(train(out, "explorers:rivals")))
    audits = [imrl.audit(run, seed=1000 + run.config.seed)["audit"] for run in runs[:4]]
    header("Change", "In return")
    for name in audits[0]:
        row(name, spread([each[name]["difference"] for each in audits], "+.3f"))


def rooms(out):
    outcomes()
    runs = train(out, ROOMS, frames=5_000_000)
    outcome("Learned price", summaries(runs))
    for budget in (0.1, 0.25):
        outcome(f"Budget {budget}", at(runs, budget=budget))
    for setup in BASELINES:
        rate = {"inquiry_rate": 0.1} if setup == "random" else {}
        outcome(f"`{setup}`", summaries(train(out, ROOMS, setup, frames=5_000_000, **rate)))
    imrl.report(out).save(out / "report")


def control(out):
    outcomes()
    runs = train(out, "control:cartpole", frames=2_000_000, keep_message=True)
    outcome("CartPole, learned price", summaries(runs), ".0f")
    outcome("CartPole, budget 0.1", at(runs, budget=0.1), ".0f")
    runs = train(out, "control:acrobot", "standard", seeds=8, frames=500_000)
    outcome("Acrobot, `standard`", summaries(runs), ".0f")


def stability(out):
    header("Task", "Setup", "Seeds that pass 0.9", "Lowest evaluation after that")
    cases = (EMPTY, "immarl", 1), (EMPTY, "standard", 1), (MEMORY, "immarl", 3)
    for env, setup, millions in cases:
        lowest = []
        for run in train(out, env, setup, 8, frames=millions * 10**6, eval_every=50_000):
            rows = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
            returns = np.array([each["eval/return"] for each in rows if "eval/return" in each])
            lowest += [returns[np.argmax(returns > 0.9) :].min()] if returns.max() > 0.9 else []
        row(env, setup, f"{len(lowest)} of 8", f"{min(lowest, default=np.nan):.3f}")


def paper(out):
    """Figures 3 and 4, and the gains that the paper's claims turn on."""
    outcomes()
    for name, setup in product(PAPER, SETUPS):
        runs = train(out, f"MiniGrid-{name}-v0", setup, 16, frames=2_000_000)
        outcome(f"{name}, `{setup}`", summaries(runs))
    imrl.report(out).save(out / "report")
    for versus in BASELINES:
        header("Task", "Setup", "Seeds that learn", f"Gain on `{versus}`", "Gain in area")
        for each in imrl.report(out, versus=versus, curves="eval").table.to_dict("records"):
            if each["setup"] != versus:
                gains = (gain(each, "return"), gain(each, "area"))
                row(each["env"], each["setup"], each["reached"], *gains)


def gain(means, name):
    ends = (means[f"{name}_gain{end}"] for end in ("", "_low", "_high"))
    return "{:+.3f} [{:+.3f}; {:+.3f}]".format(*ends)


STUDIES = {
    study.__name__: study
    for study in (solved, doors, sensors, memory, rooms, control, stability, paper)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"unknown study {unknown.pop()!r}; choose from {', '.join(STUDIES)}")
    torch.set_num_threads(1)
    for study in args.studies:
        STUDIES[study](args.out / study)
