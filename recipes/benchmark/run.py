"""Time imrl and its peers side by side, on an idle Linux machine. Needs the `peers` extra.

    python recipes/benchmark/run.py [PART ...] [--rejax PYTHON] [--release CHECKOUT]

It prints Markdown tables of medians, with the range in brackets. By default it runs every part but
`prices`. The first time takes longer, since each new task and setup is compiled.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from prices import MAINTENANCE, STAGES, prices
from processes import launched, worker
from tables import header, interleaved, ratios, row, spread, thousands

RATE = "processes.rate"
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
NO_COMPILER = {"CXX": "no-such-compiler"}
FOUR_ROOMS = {"env": "MiniGrid-FourRooms-v0"}


def schedule(args):
    """Every side's."""
    batch = {"num_envs": args.num_envs, "steps": args.steps}
    return batch | {"epochs": 3, "minibatch": 512, "hidden": args.hidden}


def training(args):
    """One core, and one process for each row."""
    for task in args.tasks:
        ours = {"learner": "ours.trainer", "env": f"MiniGrid-{task}-v0", **schedule(args)}
        theirs, traced = {"task": task, **schedule(args)}, {"variables": NO_COMPILER}
        standard = ours | {"setup": "standard"}
        one_view = standard | {"critic_input": "observation"}
        rows = {
            "`standard`, compiled": ({}, standard | {"compile": True}),
            "`standard`, compiled, critic on the observation": ({}, one_view | {"compile": True}),
            "`immarl`, compiled": ({}, ours | {"compile": True}),
            "`standard`, no compiler, critic on the observation": (traced, one_view),
            "`immarl`, no compiler": (traced, ours),
            "Stable-Baselines3": ({}, theirs | {"learner": "peers.on_envpool"}),
        }
        if args.rejax:
            rows["Rejax"] = {"python": args.rejax}, theirs | {"learner": "xla.trainer"}
        if args.release:
            rows["The release's `standard`"] = {"checkout": args.release}, one_view
            rows["The release's `immarl`"] = {"checkout": args.release}, ours
        with ExitStack() as stack:
            measures = {
                name: partial(stack.enter_context(worker(**place)), RATE, **arguments)
                for name, (place, arguments) in rows.items()
            }
            results = interleaved(args.repeats, measures)
        peers = [name for name in ("Rejax", "Stable-Baselines3") if name in results]
        header(task, "1,000 frames/s", *(f"Ratio to {name}" for name in peers), "Compiling, s")
        for name, each in results.items():
            against = (ratios(each, results[peer]) for peer in peers)
            row(name, thousands(each), *against, f"{each[0]['compiling']:.1f}")


def launch(args):
    """`imrl train` with its defaults, on one core."""
    run = partial(launched, "-m", "imrl", "train", "--frames", args.frames)
    places = {"imrl": {}, "imrl, with no compiler": {"variables": NO_COMPILER}}
    places |= {"The release": {"checkout": args.release}} if args.release else {}
    results = {}
    for name in sorted(places.keys() & {"imrl", "The release"}, reverse=True):
        if args.cold:
            results[f"{name}, cold"] = [run(**places[name])]
        else:
            with worker(**places[name]) as ask:  # fills the caches
                ask(RATE, learner="ours.trainer", frames=args.frames)
    results |= interleaved(args.launches, {name: partial(run, **at) for name, at in places.items()})
    header(f"Launch to exit, {args.frames:,} frames", "Wall s", "CPU s", "Peak MiB")
    for name, runs in results.items():
        row(name, *(spread([each[key] for each in runs]) for key in ("wall", "cpu", "mebibytes")))


def single(args):
    """An environment with no vector form, on two cores. Ours are by setup and `env_processes`."""
    vectors = {"Dummy": {}, "Dummy, 2 threads": {"threads": 2}, "Subproc": {"subprocesses": True}}
    setups = ("standard", "immarl")
    ways = {
        f"{setup}, {count}": {"setup": setup, "env_processes": count}
        for setup in setups
        for count in (1, 2)
    }
    header("1,000 frames/s", *ways, *vectors, *(f"The best {setup} / peer" for setup in setups))
    with worker(cores=2) as mine:
        for task in ("Pendulum", "Maintenance", "Doors"):
            env = "ours:pendulum" if task == "Pendulum" else f"imrl.tasks:{task}"
            with worker(cores=2) as theirs:
                ours = partial(mine, RATE, learner="ours.trainer", env=env, **schedule(args))
                peer = partial(theirs, RATE, learner="peers.on_single", task=task, **schedule(args))
                measures = {name: partial(ours, **options) for name, options in ways.items()}
                measures |= {name: partial(peer, **options) for name, options in vectors.items()}
                results = interleaved(args.repeats, measures)
            sides = [(f"{setup}, 1", f"{setup}, 2") for setup in setups]
            *fastest, best = (_fastest(results, names) for names in (*sides, vectors))
            against = (ratios(each, best) for each in fastest)
            row(task, *map(thousands, results.values()), *against)


def _fastest(results, names):
    return max(map(results.get, names), key=lambda rates: median(x["rate"] for x in rates))


def features(args):
    """Each with the defaults of a run of a million frames, on one core."""
    header("One core", "Small", "", "Large", "")
    with worker() as ask:

        def compare(name, measure, cell, repeats, **cases):
            measures = {label: partial(measure, **case) for label, case in cases.items()}
            results = interleaved(repeats, measures)
            row(name, *(x for label, each in results.items() for x in (label, cell(each))))

        def rates(name, settings, **cases):
            measure = partial(ask, RATE, learner="ours.trainer", **settings)
            compare(f"{name}, 1,000 frames/s", measure, thousands, args.repeats, **cases)

        grids = {"DoorKey": {"env": "MiniGrid-DoorKey-5x5-v0"}, "FourRooms": FOUR_ROOMS}
        rates("A GRU", {"recurrent": True}, **grids)
        rates("The paper's preset", {"preset": "paper"}, **grids)
        three, nine = {"env": "imrl.tasks:diagnosis"}, {"env": "ours:nine_sensors"}
        rates("Several sensors", {}, Three=three, Nine=nine)
        pipeline = [ask("ours.custom_pipeline")]
        row("The custom pipeline, 1,000 frames/s", "MemoryS11", thousands(pipeline), "", "")
        for name, function, options in (
            ("The frontier, s", "frontier", {"episodes": 128}),
            ("A budget's search, s", "evaluate", {"episodes": 128, "budget": 0.1}),
        ):
            measure = partial(ask, "ours.seconds", function=function, options=options)
            compare(name, measure, spread, 1, Maintenance=MAINTENANCE, FourRooms=FOUR_ROOMS)


def agent(args):
    """One decision, beside Stable-Baselines3's with as many units."""
    header("Microseconds", "`agent.act`", "Stable-Baselines3's `predict`")
    with worker() as ask:
        for name, case in {
            "Doors: a learned message": {"task": "Doors"},
            "Maintenance: a kept reading": {"task": "Maintenance", "keep_message": True},
            "Doors, with 512 units": {"task": "Doors", "hidden": 512},
        }.items():
            measure = partial(ask, "ours.microseconds", **case)
            sides = {side: partial(measure, side=side) for side in ("imrl", "peer")}
            row(name, *(spread(each, ".0f") for each in interleaved(args.repeats, sides).values()))


PARTS = {part.__name__: part for part in (training, launch, single, features, agent, prices)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("parts", nargs="*", default=list(PARTS)[:-1], help=", ".join(PARTS))
    option("--rejax", help="the Python of an environment that has rejax, navix and gymnax")
    option("--release", type=lambda path: Path(path).resolve(), help="a checkout to compare with")
    option("--repeats", type=int, default=3)
    option("--num-envs", type=int, default=128, help="of every side, for training and single")
    option("--steps", type=int, default=32, help="of each environment in a batch")
    option("--hidden", type=int, default=64, help="units in a layer, on every side")
    option("--cold", action="store_true", help="start with empty caches of compiled code")
    option("--tasks", nargs="+", default=["DoorKey-8x8", "LavaGapS7"], help="for training")
    option("--frames", type=int, default=10**6, help="of imrl's run, for launch and prices")
    option("--launches", type=int, default=1, help="the repeats of launch")
    option("--stages", nargs="*", default=STAGES, choices=STAGES, help="those of prices to run")
    option("--cap", type=int, default=3 * 10**6, help="the most frames of a peer's run, for prices")
    option("--seeds", type=int, default=3, help="for prices")
    option("--results", type=Path, default="runs/benchmark", help="where results are kept")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if args.release and not (args.release / "imrl").is_dir():
        parser.error(f"{args.release} is no checkout of imrl")
    # JAX keeps no compiled code unless it is given a place.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(args.results.resolve() / "jax"))
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {name: f"{empty}/{name}" for name in CACHES if args.cold}
        for part in args.parts:
            PARTS[part](args)
