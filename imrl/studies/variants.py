"""Which runs are seeds of one experiment. Any others get names that tell them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

from imrl.config import BOOKKEEPING, PAYMENTS, Config, unused_by
from imrl.studies.runs import Record
from imrl.training import format_1

DIALS = ("budget", "inquiry_rate", *PAYMENTS)  # settings that move EQ
_NOT_A_VARIANT = BOOKKEEPING | {"env", "setup", "seed", "format_version", "run_id"}
_LENGTH = ("frames", "anneal_start", "anneal_end", "earlier_frames")
_LABEL = re.compile(
    r"(^|[\W_])(name|id|(log|out)?dir|path|folder|timestamp|date|seed|pid|host|url)s?$"
    r"|(^|\.|(start|end|wall|launch|creation)_?)time$|ed_at$",
    re.I,
)

Variant = dict[str, str]


def tell_apart(records: list[Record]) -> tuple[list[Record], list[str], list[str]]:
    """Rename tasks and setups, so that only the seeds of one experiment share both names.

    Returns the runs, a line for each that repeats another and is left out, and a line for each
    setup whose runs were pooled although a field differs.
    """
    for runs in _by(records, lambda run: run.env):
        if len({run.task for run in runs} - {None}) > 1:
            for run in runs:
                run.env += f" (task {run.task})" if run.task else ""
    notes = []
    # Another algorithm's settings are its own, so they are held only against each other.
    for runs in _by(records, lambda run: (run.env, None if run.ours else run.setup)):
        variants = [_chosen(run.settings) for run in runs]
        if runs[0].ours:
            variants = _without_unused(runs, variants)
            _add_origins(runs, variants)
        elif labels := _labels(runs, variants):
            variants = [_without(variant, labels) for variant in variants]
            notes.append(
                f"The runs of {runs[0].setup} on {runs[0].env} each have their own "
                f"{', '.join(labels)}, which is read as a label and not as a setting."
            )
        _name(runs, variants)
    unique, repeats = [], []
    for runs in _by(records, lambda run: (run.env, run.setup, run.seed)):
        first, *others = sorted(runs, key=lambda run: run.final is None)
        unique.append(first)
        repeats += [
            f"{run.path}: left out: the same settings and seed as {first.path}" for run in others
        ]
    return unique, repeats, notes


def _by(records: list[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def _chosen(settings: dict[str, Any]) -> Variant:
    """The settings that do not follow from the defaults of their format, or from one another."""
    if isinstance(began := settings.get("format_1"), dict):  # the rest is the migration's doing
        settings = began | {name: settings[name] for name in _LENGTH if name in settings}
    end = settings.get("anneal_end")
    implied = _defaults(settings) | {"preset": "default", "frames": 1_000_000}
    implied |= {"anneal_end": settings.get("frames")}
    implied |= {"anneal_start": end // 2 if isinstance(end, int) else None}
    return {
        name: _text(value)
        for name, value in _flat(settings)
        if name not in _NOT_A_VARIANT and (name not in implied or value != implied[name])
    }


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    if "format_version" not in settings:
        return format_1.defaults()
    preset = "paper" if settings.get("preset") == "paper" else "default"
    # Free episodes keep the schedule of the run's first length, unless it was shortened.
    frames = min([settings["frames"], *settings.get("earlier_frames", ())])
    if settings["format_version"] == 1:
        return format_1.defaults(preset, frames)
    config = Config(preset=preset, frames=frames)
    spread = config.spread or settings.get("budget") is not None
    return config.model_dump() | {"free_frames": config.free_end, "spread": spread}


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _without_unused(runs: list[Record], variants: list[Variant]) -> list[Variant]:
    """Less what each setup never reads, which would split its seeds unless all runs share it."""
    shared = dict(set.intersection(*({*variant.items()} for variant in variants)))
    return [
        _without(variant, unused_by(run.settings) - shared.keys())
        for run, variant in zip(runs, variants, strict=True)
    ]


def _add_origins(runs: list[Record], variants: list[Variant]) -> None:
    """Add the format where it is not the newest, and the factory where a name has several."""
    newest = max(run.settings["format_version"] for run in runs)
    setups = {run.setup for run in runs}
    factories = Counter(setup.partition("=")[0] for setup in setups)
    for run, variant in zip(runs, variants, strict=True):
        run.setup, _, factory = run.setup.partition("=")
        if factories[run.setup] > 1:
            variant["factory"] = factory
        if run.settings["format_version"] < newest:
            variant["format"] = str(run.settings["format_version"])
        elif "format_1" in run.settings:
            variant["format"] = f"1,{newest}"


def _labels(runs: list[Record], variants: list[Variant]) -> list[str]:
    """The fields that only name one of another algorithm's runs, such as its folder or its time.

    Such a field has another value in every run, and is not needed to tell two runs of a seed apart.
    """
    values = [dict(_flat(run.settings)) for run in runs]

    def is_label(name: str) -> bool:
        seen = [each.get(name) for each in values]
        if len(runs) < 2 or len(set(map(str, seen))) < len(runs):
            return False
        worded = all(isinstance(each, str) for each in seen)
        seeded = all(str(run.seed) in str(each) for run, each in zip(runs, seen, strict=True))
        return bool(_LABEL.search(name)) or (worded and seeded)

    labels: list[str] = []
    for name in sorted(filter(is_label, variants[0]), key=lambda name: not _LABEL.search(name)):
        rest = (frozenset(_without(each, [*labels, name]).items()) for each in variants)
        if len(set(zip((run.seed for run in runs), rest, strict=True))) == len(runs):
            labels.append(name)
    # A config may also repeat the seed under another name.
    return labels + [
        name
        for name in variants[0]
        if name not in labels and name.endswith("seed") and len({run.seed for run in runs}) > 1
        if all(each.get(name) == run.seed for run, each in zip(runs, values, strict=True))
    ]


def _without(variant: Variant, names: Container[str]) -> Variant:
    return {name: value for name, value in variant.items() if name not in names}


def _name(runs: list[Record], variants: list[Variant]) -> None:
    """Add to each setup's name the settings that tell it from the others."""
    distinct = {frozenset(variant.items()) for variant in variants}
    counts = Counter(item for variant in distinct for item in variant)
    given = Counter(name for variant in distinct for name, _ in variant)
    # A value needs no mention if every variant chose that setting, and most chose that value.
    usual = {item for item, count in counts.items() if given[item[0]] == len(distinct) < 2 * count}
    for run, variant in zip(runs, variants, strict=True):
        shown = {name: f"{name}={value}" for name, value in sorted(variant.items() - usual)}
        # Selling at a fixed price, or for a fee, is another method than keeping a budget.
        methods = [name for name in PAYMENTS if name in shown]
        rest = [text for name, text in shown.items() if name not in DIALS]
        run.family = " ".join([run.setup, *methods, *rest])
        run.setup = " ".join([run.setup, *shown.values()])
