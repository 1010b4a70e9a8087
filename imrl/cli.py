"""The `imrl` command: arguments and messages. It imports torch only once it has work for it."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import imrl
from imrl.config import Config
from imrl.errors import ImrlError, Interrupted


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns its exit status: 1 for an error, 128 + n after signal n."""
    args = vars(make_parser().parse_args(argv))
    # As with `python -m`, a user's module may be in the working folder; but it shadows nothing.
    sys.path.append(str(Path.cwd()))
    try:
        return args.pop("run")(**args)
    except (ImrlError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"\n{str(stop) or 'stopped.'}", file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Interrupted) else 2)


def _train(resume: str | None = None, allow_import: bool = False, **settings: Any) -> int:
    if resume is None:
        Config(**settings)  # a bad flag need not wait for torch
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
    **options: Any,
) -> int:
    run = imrl.load(folder, allow_import=allow_import)
    means = (imrl.audit if audit else imrl.evaluate)(run, **options)
    if as_json:
        print(json.dumps(means))
        return 0
    changes, demand = means.pop("audit", {}), means.pop("demand", [])
    _print_means(means)
    if audit:
        print("\nReturn on the same levels, and its paired difference with a 95% interval:")
        for name, each in changes.items():
            interval = "" if each["low"] is None else f" [{each['low']:+.4f}; {each['high']:+.4f}]"
            print(f"  {name:<18} {each['return']:.4f}  {each['difference']:+.4f}{interval}")
        print("\nDemand, with every price multiplied:")
        for each in demand:
            print(f"  x{each['factor']:<17g} EQ {each['eq']:.4f}  return {each['return']:.4f}")
    return 0


def _watch(
    folder: str,
    allow_import: bool = False,
    out: str | None = None,
    wandb: str | None = None,
    **options: Any,
) -> int:
    pictures = imrl.watch(imrl.load(folder, allow_import=allow_import), **options)
    print(f"episodes.gif and map.png are in {pictures.save(out, wandb)}")
    return 0


def _sweep(**settings: Any) -> int:
    if len(settings.get("seeds", ())) == 1:
        settings["seeds"] = settings["seeds"][0]
    result = imrl.sweep(**settings)
    for folder, error in result.failed.items():
        print(f"failed: {folder}: {error.strip().splitlines()[-1]}", file=sys.stderr)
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
        digits = ",.0f" if name in ("episodes", "frames", "frames_per_second") else ".4f"
        print(f"  {name:<18} {'undefined' if value is None else format(value, digits)}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imrl", description=imrl.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, about: str) -> argparse.ArgumentParser:
        # Flags that are not given stay absent, so that the Python defaults are the only ones.
        added = commands.add_parser(
            run.__name__[1:],
            help=about,
            description=about,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        added.set_defaults(run=run)
        return added

    train = command(_train, "Train one run.")
    train.add_argument("--resume", metavar="DIR", help="Go on with a run; --frames may extend it.")
    evaluate = command(_eval, "Evaluate a run in execution mode, on fresh levels.")
    watch = command(_watch, "Draw a MiniGrid run's episodes as a GIF, and a map of its inquiries.")
    for each in (train, evaluate, watch):
        each.add_argument(
            "--allow-import",
            action="store_true",
            help="Import the setup and the environment that the run's folder names.",
        )
    for name in Config.model_fields:
        _add_setting(train, name)

    for each, episodes in ((evaluate, 1000), (watch, 4)):
        each.add_argument("folder", metavar="DIR", help="The run's folder.")
        each.add_argument("--episodes", type=_literal, metavar="N", help=f"Default: {episodes}.")
        each.add_argument(
            "--seed", type=_literal, metavar="N", help="Seeds levels and actions. Default: 0."
        )
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="Print JSON.")
    evaluate.add_argument(
        "--audit",
        action="store_true",
        help="Also replay with the gate shut and open, with messages and prices shuffled, and with "
        "prices scaled.",
    )
    watch.add_argument("--out", metavar="DIR", help="Default: the run's folder.")
    watch.add_argument("--wandb", choices=("offline", "online"), help="Also log both to W&B.")

    sweep = command(_sweep, "Train a study. Each setting given several values is one more axis.")
    sweep.add_argument("file", nargs="?", help="A TOML file of settings, which flags override.")
    sweep.add_argument("--out", metavar="DIR", help="The study's folder.")
    sweep.add_argument("--envs", nargs="+", metavar="ID", help="The tasks.")
    sweep.add_argument("--setups", nargs="+", metavar="SETUP", help="Default: the paper's four.")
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
    for name in Config.model_fields:
        if name not in ("env", "setup", "seed", "out"):
            _add_setting(sweep, name, nargs="+")

    report = command(_report, "Draw figures and tables from the runs under some folders.")
    report.add_argument("folders", nargs="+", metavar="DIR")
    report.add_argument("--out", metavar="DIR", help="Default: report/ in the first folder.")
    report.add_argument("--versus", metavar="SETUP", help="The setup to compare the others with.")
    report.add_argument(
        "--threshold", type=float, help="The return to count frames to. Default: 0.9."
    )
    report.add_argument(
        "--curves", choices=("train", "eval"), help="The rows that curves follow. Default: train."
    )

    dashboard = command(_dashboard, "Save a workspace for imrl's metrics in a W&B project.")
    dashboard.add_argument("--entity", required=True, help="The W&B team or user.")
    dashboard.add_argument("--project", help="Default: imrl.")
    return parser


def _add_setting(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    field = Config.model_fields[name]
    kinds = get_args(field.annotation) if get_origin(field.annotation) is not Literal else ()
    choices = [
        choice
        for kind in (field.annotation, *kinds)
        if get_origin(kind) is Literal
        for choice in get_args(kind)
    ]
    text = (
        isinstance(field.default, str)
        or name in ("out", "critic_input")
        or name.startswith("wandb")
    )
    if get_origin(field.annotation) is tuple:
        options["nargs"] = "+"
    default = "" if field.default in (None, ()) else f" Default: {field.default}."
    parser.add_argument(
        f"--{name.replace('_', '-')}",
        type=str if text else _literal,
        metavar="|".join(choices)
        or ("TEXT" if text else "BOOL" if bool in (field.annotation, *kinds) else "N"),
        help=f"{field.description}{default}",
        **options,
    )


def _literal(text: str) -> Any:
    """A number, true, false or none. Anything else is left for `Config` to refuse by name."""
    words = {"true": True, "false": False, "none": None}
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return words.get(text.lower(), text)


def shard(text: str) -> tuple[int, int]:
    index, count = text.split("/")
    return int(index), int(count)
