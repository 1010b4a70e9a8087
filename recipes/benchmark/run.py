"""Time imrl and its peers side by side, interleaved and repeated. Needs the `peers` extra.

    python recipes/benchmark/run.py [PART ...] [--repeats 3] [--seeds 8] [--held-out-seeds 4]

Run it on an idle machine. It prints Markdown tables: medians, with the range in brackets.
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from runpy import run_path
from statistics import median

import gymnasium
import launches
import ours
import peers
import stock

RECIPES = Path(__file__).parents[1]

TUNED = ["DoorKey-8x8", "Dynamic-Obstacles-16x16", "SimpleCrossingS9N3"]
HELD_OUT = ["LavaCrossingS9N1", "DoorKey-6x6"]
TASKS = {name: f"MiniGrid-{name}-v0" for name in TUNED + HELD_OUT}
# Each side's quickest to a return of 0.9, of those in docs/performance.md. The held-out tasks take
# the ones that were best over all three.
FAST = {"lr": 4e-3, "steps": 32, "entropy_coeff": 0.03, "advantage_floor": 0.15}
PEER = {"learning_rate": 2e-3, "ent_coef": 0.03}
BEST = {
    "DoorKey-8x8": ({}, PEER | {"learning_rate": 4e-3}),
    "Dynamic-Obstacles-16x16": (FAST | {"entropy_coeff": 0.04, "advantage_floor": 0.3}, PEER),
    "SimpleCrossingS9N3": (FAST, {"learning_rate": 4e-3, "ent_coef": 0.02, "n_steps": 32}),
} | dict.fromkeys(HELD_OUT, (FAST, PEER | {"learning_rate": 4e-3}))


def interleave(repeats, *measures):
    """Each measure's results, taken in turn."""
    return list(zip(*([measure() for measure in measures] for _ in range(repeats)), strict=True))


def spread(values, digits=",.0f"):
    text = f"{median(values):{digits}} [{min(values):{digits}}; {max(values):{digits}}]"
    return text.replace("inf", "never")


def ratios(ours, theirs):
    return spread([mine / peer for mine, peer in zip(ours, theirs, strict=True)], ".1f")


def rate(values):
    return f"{median(values) / 1000:,.1f}k"


def header(*cells):
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def env(args):
    header("Steps/s, 1024 envs", "imrl, 1 thread", "EnvPool, 1 thread", "EnvPool, 2", "Ratio at 1")
    for name, task in TASKS.items():
        mine, one, two = interleave(
            args.repeats,
            partial(ours.env_rate, task, 1024, 1500),
            *(partial(peers.envpool_rate, task, threads, 1024, 80) for threads in (1, 2)),
        )
        row(name, rate(mine), rate(one), rate(two), ratios(mine, one))


def training(args):
    header("Frames/s", "standard", "immarl", "SB3", "TorchRL", "standard / SB3", "immarl / SB3")
    first, choices = TASKS[TUNED[0]], [(1, 1), (2, 1), (1, 2), (2, 2)]
    tried = interleave(3, *(partial(peers.sb3_rate, first, each, 12_288) for each in choices))
    threads = max(zip(map(median, tried), choices, strict=True))[1]
    stock_threads = max((1, 2), key=partial(stock.minigrid_rate, first))
    for setup in ("standard", "immarl"):
        ours.train_rate(first, 4096, setup=setup)  # loads the compiled kernels
    for name, task in TASKS.items():
        standard, immarl, sb3, torchrl = interleave(
            args.repeats,
            partial(ours.train_rate, task, 400_000, setup="standard"),
            partial(ours.train_rate, task, 200_000, setup="immarl"),
            partial(peers.sb3_rate, task, threads, 61_440),
            partial(stock.minigrid_rate, task, stock_threads),
        )
        row(
            name,
            *map(rate, (standard, immarl, sb3, torchrl)),
            ratios(standard, sb3),
            ratios(immarl, sb3),
        )
    print(f"\nBest threads: SB3 and EnvPool {threads}, TorchRL {stock_threads}. imrl uses 1.")


def learning(args):
    header("Seconds from launch to return 0.9", "standard", "SB3", "Ratio of medians")
    for name, task in TASKS.items():
        pairs = [
            [
                launches.seconds_to_return(side, task, seed, settings)
                for side, settings in zip(("imrl", "sb3"), BEST[name], strict=True)
            ]
            for seed in range(args.seeds if name in TUNED else args.held_out_seeds)
        ]
        mine, theirs = zip(*pairs, strict=True)
        ratio = min(median(theirs), launches.LIMIT) / median(mine)
        over = "over " if median(theirs) > launches.LIMIT else ""
        row(name, spread(mine, ".1f"), spread(theirs, ".1f"), f"{over}{ratio:.1f}")


def interfaces(args):
    header("Frames/s, batches of 4096", "1 env", "64 envs", "4096 envs")
    task, slow = TASKS[TUNED[0]], "MiniGrid-KeyCorridorS3R1-v0"
    sizes = [{"num_envs": count, "steps": 4096 // count} for count in (1, 64, 4096)]
    for name, measure in {
        "`train`": partial(ours.train_rate, task),
        "stock Collector, market as postproc": partial(ours.composed_rate, task),
        "stock Collector, market on the env": partial(ours.composed_rate, task, on_env=True),
        "`train --preset paper`": partial(ours.train_rate, task, preset="paper"),
        "`train` on MiniGrid itself": partial(ours.train_rate, slow),
    }.items():
        row(
            name, *(rate([measure(min(4096 * size["num_envs"], 16_384), **size)]) for size in sizes)
        )
    row("`evaluate`", *(rate([ours.eval_rate(task, size["num_envs"])]) for size in sizes))
    row("recipes/custom_pipeline.py", "", rate([ours.recipe_rate(61_440)]), "")


def control(args):
    header("Frames/s", "standard", "immarl", "SB3", "standard / SB3")
    tasks = run_path(str(RECIPES / "control.py"))
    cartpole, pendulum = tasks["cartpole"], tasks["pendulum"]
    single = replace(pendulum, source=gymnasium.make("Pendulum-v1", disable_env_checker=True))
    for label, task, env_id, columns, vector in (
        ("CartPole", cartpole, "CartPole-v1", [0, 2], None),
        ("Pendulum", pendulum, "Pendulum-v1", [0, 1], None),
        ("CartPole, both batched", cartpole, "CartPole-v1", [0, 2], ours.vector_env(cartpole)),
        ("Pendulum, both batched", pendulum, "Pendulum-v1", [0, 1], ours.vector_env(pendulum)),
        ("Pendulum, neither batched", single, "Pendulum-v1", [0, 1], None),
    ):
        peer = partial(peers.sb3_control_rate, env_id, columns, vector)
        threads = max((1, 2), key=partial(peer, frames=20_480))
        ours.train_rate(task, 4096)  # loads the compiled kernels
        standard, immarl, sb3 = interleave(
            args.repeats,
            partial(ours.train_rate, task, 150_000, setup="standard"),
            partial(ours.train_rate, task, 60_000),
            partial(peer, threads, 61_440),
        )
        row(label, *map(rate, (standard, immarl, sb3)), ratios(standard, sb3))
    bare = interleave(args.repeats, partial(peers.bare_rate, "Pendulum-v1"))[0]
    print(f"\nPendulum's own step, with no learner: {rate(bare)}.")


def teams(args):
    header("Frames/s on VMAS", "standard", "TorchRL, 1 thread", "TorchRL, 2", "Ratio to the better")
    task = run_path(str(RECIPES / "team.py"))["navigation"]
    mine, *theirs = interleave(
        args.repeats,
        partial(ours.train_rate, task, 53_248, setup="standard", num_envs=256, steps=16),
        *(lambda threads=threads: stock.team_rate(task.source(256), threads) for threads in (1, 2)),
    )
    row("3 learners", rate(mine), *map(rate, theirs), ratios(mine, max(theirs, key=median)))
    counts = (2, 4, 8, 16)
    header("ms and MiB allocated, per batch", *(f"{count} learners" for count in counts))
    for name, options in {
        "own states": {"shared_state": False},
        "one shared state": {"shared_state": True},
        "own states and weights": {"shared_state": False, "share_parameters": False},
    }.items():
        row(name, *("{:.0f}, {:.0f}".format(*ours.team_cost(count, **options)) for count in counts))


def questions(args):
    header("Seconds from launch to exit", "`imrl eval --audit`", "`imrl watch`")
    for name, frames in (
        ("FourRooms", 300_000),
        ("Dynamic-Obstacles-16x16", 4096),
        ("Unlock", 300_000),
    ):
        with tempfile.TemporaryDirectory() as out:
            flags = ["--env", f"MiniGrid-{name}-v0", "--frames", frames, "--final-episodes", 1]
            launches.seconds(*launches.IMRL, "train", *flags, "--wandb", "disabled", "--out", out)
            commands = (["eval", out, "--audit"], ["watch", out])
            row(
                f"{name}, {frames:,} frames",
                *(f"{launches.seconds(*launches.IMRL, *each):.1f}" for each in commands),
            )


def report(args):
    counts = (64, 256, 1024)
    header("Seconds for `imrl report`", *(f"{count} runs" for count in counts))
    with tempfile.TemporaryDirectory() as out:
        flags = ["--frames", 200_000, "--log-every", 4096, "--wandb", "disabled"]
        launches.seconds(*launches.IMRL, "train", *flags, "--out", f"{out}/one")
        settings, seconds = json.loads(Path(out, "one", "config.json").read_text()), []
        for count in counts:
            for at in range(count):  # copies of one run, as 4 tasks x 4 setups x many seeds
                copy = Path(out, str(count), str(at))
                shutil.copytree(f"{out}/one", copy, ignore=shutil.ignore_patterns("*.pt"))
                place = {"env": f"task {at % 4}", "setup": f"setup {at // 4 % 4}", "seed": at // 16}
                (copy / "config.json").write_text(json.dumps(settings | place))
            seconds.append(launches.seconds(*launches.IMRL, "report", f"{out}/{count}"))
    row("", *(f"{each:.1f}" for each in seconds))


def launch(args):
    header("Seconds", "`import torchrl`", "First progress line", "`imrl --help`")
    results = interleave(
        args.repeats,
        partial(launches.seconds, sys.executable, "-c", "import torchrl"),
        launches.seconds_to_progress,
        partial(launches.seconds, *launches.IMRL, "--help"),
    )
    row("", *(spread(each, ".2f") for each in results))


def memory(args):
    header("Peak MiB", "1M frames", "10M frames")
    row("default run", *(f"{launches.peak_mebibytes('--frames', n):.0f}" for n in (10**6, 10**7)))


def sweep(args):
    header("Frames/s from launch to exit", "One run", "Sweep of 4", "Ratio")
    with tempfile.TemporaryDirectory() as out:
        one = 1e6 / launches.seconds(*launches.IMRL, "train", "--out", f"{out}/one")
        flags = ["--setups", "immarl", "--seeds", 4, "--out", f"{out}/study"]
        four = 4e6 / launches.seconds(*launches.IMRL, "sweep", *flags)
    row("default run", rate([one]), rate([four]), f"{four / one:.2f}")


PARTS = {
    part.__name__: part
    for part in (
        env,
        training,
        learning,
        interfaces,
        control,
        teams,
        questions,
        report,
        launch,
        memory,
        sweep,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--held-out-seeds", type=int, default=4)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    for part in args.parts:
        PARTS[part](args)
