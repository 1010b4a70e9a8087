"""Time imrl and its peers side by side, interleaved and repeated. Needs the `peers` extra.

    python recipes/benchmark/run.py [PART ...] [--repeats 3] [--seeds 8] [--held-out-seeds 4]

Run it on an idle machine. It prints Markdown tables: medians, with the range in brackets.
"""

import argparse
import sys
import tempfile
from functools import partial
from statistics import median

import launches
import ours
import peers

TUNED = ["DoorKey-8x8", "Dynamic-Obstacles-16x16", "SimpleCrossingS9N3"]
HELD_OUT = ["LavaCrossingS9N1", "DoorKey-6x6"]
TASKS = {name: f"MiniGrid-{name}-v0" for name in TUNED + HELD_OUT}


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
    stock_threads = max((1, 2), key=partial(peers.torchrl_rate, first))
    for setup in ("standard", "immarl"):
        ours.train_rate(first, 4096, setup=setup)  # loads the compiled kernels
    for name, task in TASKS.items():
        standard, immarl, sb3, stock = interleave(
            args.repeats,
            partial(ours.train_rate, task, 150_000, setup="standard"),
            partial(ours.train_rate, task, 150_000, setup="immarl"),
            partial(peers.sb3_rate, task, threads, 61_440),
            partial(peers.torchrl_rate, task, stock_threads),
        )
        row(
            name,
            *map(rate, (standard, immarl, sb3, stock)),
            ratios(standard, sb3),
            ratios(immarl, sb3),
        )
    print(f"\nBest threads: SB3 and EnvPool {threads}, TorchRL {stock_threads}. imrl uses 1.")


def learning(args):
    header("Seconds from launch to return 0.9", "standard", "SB3", "Ratio of medians")
    for name, task in TASKS.items():
        pairs = [
            [launches.seconds_to_return(side, task, seed) for side in ("imrl", "sb3")]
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
    part.__name__: part for part in (env, training, learning, interfaces, launch, memory, sweep)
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
