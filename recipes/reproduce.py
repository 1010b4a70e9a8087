"""Reproduce the paper, and the rest of docs/results.md.

    python recipes/reproduce.py runs/results               # every study
    python recipes/reproduce.py runs/results paper         # the paper's Figures 3 and 4 alone

Run it again to go on after an interruption. Each study's report is in its own report/ folder.
All settings were tuned on seeds 100 to 119, which no study here uses.
"""

import argparse
from pathlib import Path

import teacher
import team

import imrl

PAPER_TASKS = {
    # Chosen for `standard`. In 1M frames, about one run in 16 meets too few rewards to learn.
    "MiniGrid-DoorKey-8x8-v0": {"gamma": 0.97, "frames": 2_000_000},
    # Chosen for `standard`, which with the defaults often learns to stand still.
    "MiniGrid-Dynamic-Obstacles-16x16-v0": {"entropy_coeff": 0.04, "advantage_floor": 0.3},
    # Chosen for `standard`, which with the defaults has not quite settled by the end.
    "MiniGrid-SimpleCrossingS9N2-v0": {"lr": 3e-3, "entropy_coeff": 0.03, "steps": 32},
    "MiniGrid-SimpleCrossingS9N3-v0": {},
}
MEMORY = {"envs": "MiniGrid-MemoryS11-v0"}
# A message is worth about 0.01 a step here, and takes longer to mean anything.
FOUR_ROOMS = {
    "envs": "MiniGrid-FourRooms-v0",
    "frames": 3_000_000,
    "num_envs": 256,
    "steps": 32,
    "minibatch": 1024,
    "lr": 2e-3,
    "gamma": 0.97,
    "lmbda": 0.8,
    "critic_input": "state",
    "warmup": 750_000,
    "ramp": 750_000,
    "price_scale": 0.005,
    "price_ceiling": 0.01,
    "log_every": 60_000,
    "eval_every": 600_000,
}
ABLATIONS = {
    "none": {},
    "relaxed-dru": {"dru": "relaxed"},
    "no-warm-up": {"warmup": 0, "ramp": 0},
    "no-ceiling": {"price_ceiling": None},
    "unscaled-price": {"price_ceiling": None, "price_scale": 1.0},
    "explorer-advantage": {"message_advantage": "explorer"},
    "no-trust-region": {"trust_region": 0.0},
}


def paper(sweep):
    for task, settings in PAPER_TASKS.items():
        sweep("", envs=task, seeds=16, **settings)


def information(sweep):
    """The tasks where information matters, with `random` at `immarl`'s measured rate too."""
    for task, seeds in ((MEMORY, 16), (FOUR_ROOMS, 4)):
        runs = sweep("", **task, seeds=seeds).finished
        rate = imrl.report(*runs).table.set_index("setup").loc["immarl", "eq"]
        sweep("same-rate", **task, setups="random", seeds=seeds, inquiry_rate=round(rate, 2))
    sweep("own-best", **FOUR_ROOMS, setups="standard", seeds=4, entropy_coeff=0.01)


def long(sweep):
    sweep("", **MEMORY, setups="immarl", seeds=8, frames=5_000_000, log_every=100_000)


def preset(sweep):
    sweep("", envs=[*PAPER_TASKS, MEMORY["envs"]], setups="immarl", seeds=12, preset="paper")


def ablations(sweep):
    for task, seeds in ((MEMORY, [200, 201, 202, 203]), (FOUR_ROOMS, [200, 201])):
        for name, change in ABLATIONS.items():
            sweep(name, **task | change, setups="immarl", seeds=seeds)
    sweep("cnn", **MEMORY, setups="immarl", seeds=[200, 201], encoder="cnn", small_heads=False)
    for name in ("none", "no-trust-region"):  # drift takes a long run to show
        longer = ABLATIONS[name] | {"frames": 5_000_000}
        sweep(f"{name}-5M", **MEMORY, **longer, setups="immarl", seeds=[200, 201, 202, 203])


def control(sweep):
    setups = ["standard", "complete", "immarl"]
    sweep("", envs="control:cartpole", setups=setups, seeds=8, frames=2_000_000)
    sweep("", envs="control:pendulum", setups=setups, seeds=4)


def advice(sweep):
    task = {"envs": "teacher:taught", "seeds": 4} | teacher.SETTINGS
    runs = sweep("", **task, setups="immarl").finished
    rate = round(imrl.report(*runs).table["eq"].item(), 2)
    sweep("", **task | {"fixed_price": None}, setups="random", inquiry_rate=rate)


def memory(sweep):
    longer = FOUR_ROOMS | {"frames": 6_000_000, "warmup": 1_500_000, "ramp": 1_500_000}
    longer |= {"lmbda": 0.9, "small_heads": False, "setups": "immarl", "seeds": 4}
    sweep("kept", **longer, keep_message=True, budget=0.15)
    sweep("memoryless", **longer)
    recurrent = {"setups": "standard", "recurrent": True, "seeds": 4}
    sweep("recurrent", **FOUR_ROOMS | recurrent | {"frames": 6_000_000, "entropy_coeff": 0.01})
    sweep(
        "recurrent", **MEMORY | recurrent, frames=2_000_000, num_envs=256, steps=32, minibatch=1024
    )


def budgets(sweep):
    cartpole = {"envs": "control:cartpole", "keep_message": True}
    for task, prices in ((FOUR_ROOMS, [0.01, 0.02, 0.04]), (cartpole, [0.15, 0.5, 1.5])):
        setups = ["immarl", "random", "uncertain=uncertain:setup"]
        sweep("", **task, setups=setups, seeds=4, budget=[0.05, 0.1, 0.25])
        sweep("", **task, setups="immarl", seeds=4, fixed_price=prices)


def teams(sweep):
    setups = ["standard", "complete", "immarl"]
    sweep("", envs="team:navigation", setups=setups, seeds=4, frames=800_000, **team.SETTINGS)


def explorers(sweep):
    sweep("", envs=["explorers:unequal", "explorers:partial"], setups="immarl", seeds=4)
    sweep(
        "", envs=["explorers:rivals", MEMORY["envs"]], setups="immarl", seeds=4, price_ceiling=None
    )


STUDIES = {
    study.__name__: study
    for study in (
        paper,
        information,
        long,
        preset,
        ablations,
        control,
        advice,
        memory,
        budgets,
        teams,
        explorers,
    )
}
THRESHOLDS = {"paper": 0.9, "preset": 0.9, "long": 0.9}  # for the frames to a return; else 0.8


def run(study, out, **overrides):
    """Returns the runs that failed."""
    failed = {}

    def sweep(part, **settings):
        result = imrl.sweep(out=out / part, **settings | overrides)
        failed.update(result.failed)
        return result

    STUDIES[study](sweep)
    imrl.report(out, threshold=THRESHOLDS.get(study, 0.8)).save(out / "report")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"unknown study {unknown.pop()!r}; choose from {', '.join(STUDIES)}")
    if failed := [folder for study in args.studies for folder in run(study, args.out / study)]:
        parser.exit(1, f"{len(failed)} runs failed. The reports say why.\n")
