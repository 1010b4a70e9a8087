"""The `imrl` command: arguments and messages. It imports torch only once it has work for it."""

import argparse
import ast
import io
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import imrl
from imrl.config import Config
from imrl.errors import ImrlError, Interrupted
from imrl.training import PRELOAD
from imrl.training.console import STDERR, number

FRONTIER = ("price", "return", "net_return", "paid", "inquiries", "eq")
COMMON = ("env", "out", "frames", "fixed_price", "budget", "keep_message", "setup", "seed")
# The help's heading for each stretch of `Config`'s other settings, by the one that begins it.
HEADINGS = {
    "preset": "The game",
    "encoder": "Networks",
    "num_envs": "PPO",
    "log_every": "Logging and hardware",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns its exit status: 1 for an error, 128 + n after signal n."""
    # A W&B sweep's agent writes a flag as the setting is spelt, with underscores.
    words = [
        re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
        for word in (sys.argv[1:] if argv is None else argv)
    ]
    args = vars(make_parser().parse_args(words))
    # As with `python -m`, a user's module may be in the working folder; but it shadows nothing.
    sys.path.append(str(Path.cwd()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.pop("run")(**args)
    except (ImrlError, OSError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=STDERR)
        return 1
    except KeyboardInterrupt as stop:
        print(f"\n{str(stop) or 'stopped.'}", file=STDERR)
        return 128 + (stop.signal if isinstance(stop, Interrupted) else 2)


def _train(resume: str | None = None, allow_import: bool = False, **settings: Any) -> int:
    if resume is None:
        Config(**settings)  # a bad flag need not wait for torch
    import_module(PRELOAD)
    run = imrl.train(resume=resume, allow_import=allow_import, **settings)
    print(f"{run.config.env}, {run.config.setup_name}, in execution mode:")
    _print_means(run.summary or {})
    print(f"The run is in {run.folder}")
    return 0


def _eval(
    folder: str,
    allow_import: bool = False,
    as_json: bool = False,
    audit: bool = False,
    frontier: bool = False,
    **options: Any,
) -> int:
    if "price" in options:
        options["price"] = _price(options["price"])
    import_module(PRELOAD)
    run = imrl.load(folder, allow_import=allow_import)
    means = (imrl.audit if audit else imrl.evaluate)(run, **options)
    if frontier:
        shared = {name: options[name] for name in options.keys() & {"episodes", "seed", "greedy"}}
        means["frontier"] = means.get("demand") or imrl.frontier(run, **shared)
    if as_json:
        print(json.dumps(means))
    else:
        _print_means(means)
    return 0


def _price(words: list[str]) -> Any:
    """One price, or a dict from words that are each NAME=P."""
    pairs = [word.rpartition("=") for word in words]
    prices = {name: _literal(value) for name, _, value in pairs}
    if len(prices) < len(words) or ("" in prices and len(words) > 1) or None in prices.values():
        raise ImrlError(
            f"--price takes one number, or NAME=P once for each name, not {' '.join(words)!r}."
        )
    return prices.get("", prices)


def _watch(
    folder: str,
    allow_import: bool = False,
    out: str | None = None,
    wandb: str | None = None,
    **options: Any,
) -> int:
    if "price" in options:
        options["price"] = _price(options["price"])
    import_module(PRELOAD)
    pictures = imrl.watch(imrl.load(folder, allow_import=allow_import), **options)
    print(f"Wrote {' and '.join(pictures.files)} in {pictures.save(out, wandb)}")
    return 0


def _sweep(**settings: Any) -> int:
    for name, values in settings.items():
        if isinstance(values, list) and any(str(each).endswith(".toml") for each in values):
            flag = name.replace("_", "-")
            raise ImrlError(f"--{flag} took a file as its value. Put the file before the flags.")
    if len(settings.get("seeds", ())) == 1:
        settings["seeds"] = settings["seeds"][0]
    if "ray_address" in settings:  # otherwise only the workers need it
        import_module(PRELOAD)
    result = imrl.sweep(**settings)
    for folder, error in result.failed.items():
        print(f"failed: {folder}: {error.strip().splitlines()[-1]}", file=STDERR)
    print(f"{len(result.finished)} runs finished, {len(result.failed)} failed.")
    return int(bool(result.failed))


def _report(folders: list[str], out: str | None = None, **options: Any) -> int:
    report = imrl.report(*folders, **options)
    target = report.save(out or Path(folders[0], "report"))
    print(f"{report.markdown}\nThe figures, table and summary are in {target}")
    return 0


def _dashboard(entity: str, project: str = "imrl") -> int:
    import wandb

    try:
        print(imrl.dashboard(entity, project).save().url)
    except wandb.Error as error:
        raise ImrlError(f"W&B did not save the dashboard: {error}") from error
    return 0


def _print_means(means: dict[str, Any]) -> None:
    for name, value in means.items():
        if name in ("episodes", "frames", "frames_per_second"):
            print(f"  {name:<18} {value:,.0f}")
        elif name not in ("audit", "demand", "frontier"):
            print(f"  {name:<18} {_shown(value)}")
    if "audit" in means:
        print("\nReturn on the same levels, and its paired difference with a 95% interval:")
        for name, each in means["audit"].items():
            gap, low, high = (_shown(each[key], "+") for key in ("difference", "low", "high"))
            interval = "" if each["low"] is None else f" [{low}; {high}]"
            print(f"  {name:<18} {_shown(each['return'])}  {gap}{interval}")
    for name in ("demand", "frontier"):
        if means.get(name):
            print(f"\n{name.capitalize()}, by rising price:")
            _print_table(
                [FRONTIER, *([_shown(row.get(key)) for key in FRONTIER] for row in means[name])]
            )


def _print_table(rows: list[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("", *map(str.rjust, row, widths), sep="  ")


def _shown(value: Any, sign: str = "") -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={_shown(each)}" for name, each in value.items())
    return "undefined" if value is None else number(value, sign=sign)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imrl", description=imrl.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, arguments: str, about: str) -> argparse.ArgumentParser:
        # Flags that are not given stay absent, so that the Python defaults are the only ones.
        added = commands.add_parser(
            run.__name__[1:],
            usage=f"%(prog)s {arguments}[FLAGS]",
            help=about,
            description=about,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        added.set_defaults(run=run)
        return added

    train = command(_train, "", "Train one run.")
    train.add_argument("--resume", metavar="DIR", help="Go on with a run; --frames may extend it.")
    evaluate = command(_eval, "DIR ", "Evaluate a run on new episodes, with no training noise.")
    watch = command(_watch, "DIR ", "Draw when a run asks, and what a message is worth to it.")
    for each in (train, evaluate, watch):
        each.add_argument(
            "--allow-import",
            action="store_true",
            help="Import the setup and the task that the folder names. Only if you trust it.",
        )
    _add_settings(train)

    for each, episodes in (
        (evaluate, "Episodes to play. Default: 1000. More give a more exact mean."),
        (watch, "Episodes to draw, up to 32. Default: 4 on MiniGrid, else 200 steps of them."),
    ):
        each.add_argument("folder", metavar="DIR", help="The run's folder.")
        each.add_argument("--episodes", type=_literal, metavar="N", help=episodes)
        each.add_argument(
            "--seed", type=_literal, metavar="N", help="Seeds levels and actions. Default: 0."
        )
        each.add_argument(
            "--price",
            nargs="+",
            action="extend",
            metavar="P",
            help="The price of every message, in the task's reward. NAME=P prices one sensor.",
        )
        each.add_argument(
            "--budget",
            type=_literal,
            metavar="B",
            help="Use the lowest price that keeps EQ, the inquiries per step, within this.",
        )
        each.add_argument(
            "--greedy", action="store_true", help="Take the likeliest action, not a sampled one."
        )
    evaluate.add_argument(
        "--frontier", action="store_true", help="Also list prices, from asking most to never."
    )
    evaluate.add_argument(
        "--json", dest="as_json", action="store_true", help="Print JSON, for a script."
    )
    evaluate.add_argument(
        "--audit",
        action="store_true",
        help="Also test whether the messages are what helps, by changing one thing at a time.",
    )
    watch.add_argument("--out", metavar="DIR", help="Where to write. Default: the run's folder.")
    watch.add_argument("--wandb", choices=("offline", "online"), help="Also log them to W&B.")

    sweep = command(_sweep, "[FILE] ", "Train a study: each combination of the values given.")
    sweep.add_argument(
        "file", nargs="?", metavar="FILE", help="A TOML file of settings, which flags override."
    )
    sweep.add_argument("--out", metavar="DIR", help="The study's folder.")
    sweep.add_argument("--envs", nargs="+", action="extend", metavar="ID", help="The tasks.")
    sweep.add_argument(
        "--setups", nargs="+", action="extend", metavar="SETUP", help="Default: all four built in."
    )
    sweep.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        metavar="N",
        help="A count, or two or more seeds. Default: 1.",
    )
    sweep.add_argument(
        "--workers", type=int, metavar="N", help="Runs at once. Default: one per core."
    )
    sweep.add_argument("--shard", type=shard, metavar="I/N", help="Only part I of N, from 0.")
    sweep.add_argument("--ray-address", metavar="ADDRESS", help="Run on this Ray cluster.")
    _add_settings(sweep, without=("env", "setup", "seed", "out"), nargs="+")

    report = command(
        _report, "DIR... ", "Draw figures and tables from the runs under some folders."
    )
    report.add_argument("folders", nargs="+", metavar="DIR", help="Folders of runs.")
    report.add_argument("--out", metavar="DIR", help="Default: report/ in the first folder.")
    report.add_argument("--versus", metavar="SETUP", help="The setup to compare the others with.")
    report.add_argument(
        "--threshold",
        type=float,
        help="The return to count frames to. Default: 0.9 on a MiniGrid id, and "
        "elsewhere 90%% of the way from the first return to the best setup's.",
    )
    report.add_argument(
        "--curves", choices=("train", "eval"), help="The rows that curves follow. Default: train."
    )

    dashboard = command(_dashboard, "", "Save a workspace for imrl's metrics in a W&B project.")
    dashboard.add_argument("--entity", required=True, help="The W&B team or user.")
    dashboard.add_argument("--project", help="The W&B project. Default: imrl.")
    return parser


def _add_settings(
    parser: argparse.ArgumentParser, without: Sequence[str] = (), **options: Any
) -> None:
    group = parser.add_argument_group("Start with these")
    for name in (*COMMON, *(each for each in Config.model_fields if each not in COMMON)):
        if name in HEADINGS:
            group = parser.add_argument_group(HEADINGS[name])
        if name not in without:
            _add_setting(group, name, **options)


def _add_setting(group: Any, name: str, **options: Any) -> None:
    field = Config.model_fields[name]
    kinds = get_args(field.annotation) if get_origin(field.annotation) is not Literal else ()
    choices = [
        choice
        for kind in (field.annotation, *kinds)
        if get_origin(kind) is Literal
        for choice in get_args(kind)
    ]
    text = not choices and (
        isinstance(field.default, str) or name == "out" or name.startswith("wandb")
    )
    if get_origin(field.annotation) is tuple:
        options |= {"nargs": "+", "action": _Words}
    default = "" if field.default in (None, ()) else f" Default: {field.default}."
    purpose, *advice = re.split(r"(?<=\.) ", " ".join(str(field.description).split()), maxsplit=1)
    group.add_argument(
        f"--{name.replace('_', '-')}",
        type=str if text else partial(_literal, choices=choices),
        metavar="|".join(choices)
        or ("TEXT" if text else "BOOL" if bool in (field.annotation, *kinds) else "N"),
        help=" ".join([purpose + default, *advice]).replace("%", "%%"),
        **options,
    )


class _Words(argparse.Action):
    """Several words, or one that is a list as Python prints it, which is how W&B's agent does."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if len(values) == 1 and re.fullmatch(r"""\[(['"].*['"])?\]""", values[0]):
            with suppress(ValueError, SyntaxError):
                values = ast.literal_eval(values[0])
        setattr(namespace, self.dest, values)


def _literal(text: str, choices: Sequence[str] = ()) -> Any:
    """A number, true, false or none. Anything else is left for `Config` to refuse by name."""
    if text in choices:
        return text
    words = {"true": True, "false": False, "none": None}
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return words.get(text.lower(), text)


def shard(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)
