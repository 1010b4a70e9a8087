"""The docs' examples and the recipes run, and the reference is complete.

Run this file as a script to rewrite the reference's tables from the code.
"""

import argparse
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule

import imrl
from imrl import Task
from imrl.cli import make_parser
from imrl.studies.plan import plan, read_study
from imrl.training.folder import RunFolder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(monkeypatch, brisk):
    """Whatever an example asks for, it trains for a few hundred frames and plays a few episodes."""
    train = imrl.train

    def briefly(**settings):
        brief = {"frames": 256, "num_envs": 16, "steps": 8, "epochs": 1}
        brief |= {"eval_episodes": 2, "final_episodes": 4}
        return train(**settings | ({"frames": 512} if "resume" in settings else brief))

    monkeypatch.setattr(imrl, "train", briefly)
    for name in ("evaluate", "frontier"):
        play = getattr(imrl, name)
        monkeypatch.setattr(imrl, name, lambda *a, play=play, **k: play(*a, **k | {"episodes": 4}))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_docstring_examples_hold():
    modules = [
        importlib.import_module(each.name) for each in pkgutil.walk_packages(imrl.__path__, "imrl.")
    ]
    results = [doctest.testmod(module) for module in modules]
    assert sum(each.attempted for each in results) >= 5 and not any(each.failed for each in results)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, small):
    scope = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(re.sub(r"(?m)^FRAMES = .*", "FRAMES = 2048", block), page, "exec"), scope)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for file, anchor in re.findall(
            r"(?m)(?:^|[^!])\[[^]]*\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, file, anchor)


def test_commands_and_study_files_in_the_docs_are_valid():
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [re.sub(r"\$\w+", "0", line) for line in lines if line.startswith("imrl ")]
    assert (
        len([make_parser().parse_args(shlex.split(each, comments=True)[1:]) for each in commands])
        > 5
    )
    Path("study.toml").write_text(blocks(ROOT / "docs" / "studies.md", "toml")[0])
    assert len(plan(read_study("study.toml"))) == 64


def table(heading, rows):
    lines = [heading, "|".join("---" for _ in heading.split("|")), *map(" | ".join, rows)]
    return (
        "".join(f"| {line} |\n" for line in lines).replace("| ---", "|---").replace("--- |", "---|")
    )


def flag(action):
    """Its name with any plain default, and its help without the advice."""
    name, text = (action.option_strings or [action.metavar])[0], action.help % {}
    if plain := re.search(r" Default: (\S+)\.(?= |$)", text):
        name, text = f"{name} {plain[1]}", text.replace(plain[0], "")
    first, *rest = re.split(r"(?<=\.) ", text)
    kept = [each for each in rest if each.startswith("By default")]
    return f"`{name}`", " ".join([first, *kept]).removesuffix(".")


def described(name, value):
    purpose = inspect.getdoc(value).splitlines()[0].partition(". ")[0].removesuffix(".")
    if value is imrl.Config:
        name += "(**settings)"
    elif callable(value) and value is not imrl.ImrlError:
        bare = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(value).parameters.values()
        ]
        name += str(inspect.Signature(bare)).replace(repr(imrl.Keys()), "KEYS")
    return f"`{name}`", purpose


def regenerated():
    """The reference, with its tables of flags and names as the code has them now."""
    choice = next(a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    rows = []
    for name, command in choice.choices.items():
        own = [a for group in command._action_groups[:2] for a in group._group_actions]
        flags = ", ".join(flag(each)[0] for each in own if each.dest != "help")
        rows += [(f"`imrl {name}`", command.description.removesuffix("."), flags)]
    names = [described(name, getattr(imrl, name)) for name in imrl.__all__]
    parts = {
        "commands": table("Command | Purpose | Takes", rows),
        "settings": "\n".join(
            f"### {group.title}\n\n" + table("Flag | Purpose", map(flag, group._group_actions))
            for group in choice.choices["train"]._action_groups[2:]
        ),
        "names": table("Name | Purpose", names),
    }
    marked = r"(?s)<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(
        marked, lambda m: f"<!-- {m[1]} -->\n\n{parts[m[1]]}\n<!-- end -->", REFERENCE.read_text()
    )


def test_the_reference_has_every_flag_and_public_name_as_the_code_does():
    reference = REFERENCE.read_text()
    assert reference == regenerated(), "run: python tests/test_docs.py"
    for name, field in imrl.Config.model_fields.items():
        default = "" if field.default in (None, ()) else f" {field.default}"
        assert f"| `--{name.replace('_', '-')}{default}` |" in reference.partition("## Settings")[2]
    assert not [name for name in imrl.__all__ if not re.search(rf"\| `{name}[(`]", reference)]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_reference_has_every_metric(preset, tiny, brisk):
    run, reference = imrl.train(**tiny, preset=preset), REFERENCE.read_text()
    names = [*RunFolder(run.folder).read_rows()[-1], *run.summary]
    assert not [name for name in names if f"{name.rpartition('/')[2]}`" not in reference]


def recipe(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")


def test_the_train_recipe_runs(monkeypatch, small):
    assert recipe("train.py", monkeypatch)["run"].summary["frames"] == 256


def test_the_compare_recipe_runs(monkeypatch, tiny, one_process):
    sweep = imrl.sweep
    brief = {name: tiny[name] for name in ("num_envs", "steps", "final_episodes")}
    brief["envs"] = tiny["env"]  # whose episodes are short
    monkeypatch.setattr(imrl, "sweep", lambda **settings: sweep(**settings | brief))
    assert (
        recipe("compare.py", monkeypatch, "128", "1")["report"].table["seeds"].tolist() == [1] * 4
    )


@pytest.fixture
def short_corridor(monkeypatch):
    """MemoryS7 poses the question of MemoryS11, and is learned in half the frames."""
    make_env = imrl.make_env
    monkeypatch.setattr(imrl, "make_env", lambda _, **k: make_env("MiniGrid-MemoryS7-v0", **k))


def test_the_custom_pipeline_learns_memory(monkeypatch, short_corridor):
    means = recipe("custom_pipeline.py", monkeypatch, "125000")["means"]
    assert means["return"] > 0.95 and 0 < means["inquiries"] < 1.5


@pytest.mark.parametrize("name", ["control.py", "teacher.py", "explorers.py", "team.py"])
def test_the_short_recipes_run(name, monkeypatch, capsys, small):
    recipe(name, monkeypatch)
    assert "'frames': 256" in capsys.readouterr().out


def test_the_teachers_advice_is_a_shortest_path():
    taught = runpy.run_path(str(ROOT / "recipes" / "teacher.py"))["taught"]
    follow = TensorDictModule(lambda advice: advice.argmax(-1), ["message"], ["action"])
    # From a corner of an empty room to the far one: 5 steps, a turn, and 5 more.
    empty = imrl.make_env(replace(taught, source="MiniGrid-Empty-8x8-v0"), 1)
    assert imrl.evaluate(follow, empty, episodes=1)["return"] == pytest.approx(1 - 0.9 * 11 / 256)
    assert imrl.evaluate(follow, imrl.make_env(taught, 500, 0), episodes=500)[
        "return"
    ] == pytest.approx(0.856, abs=0.01)


def test_the_dqn_recipe_learns_when_to_buy(monkeypatch, short_corridor):
    means = recipe("dqn.py", monkeypatch, "120000")["means"]
    assert means["return"] > 0.95 and 0 < means["eq"] < 0.8


def test_ask_when_uncertain_asks_where_the_entropy_is_highest():
    setup = runpy.run_path(str(ROOT / "recipes" / "uncertain.py"))["setup"]
    env = imrl.make_env(Task("Pendulum-v1", observation=lambda x: x, state=lambda x: x), 1000, 0)
    policy, step = setup(imrl.Config(budget=0.2), env), env.reset()
    with torch.no_grad():
        for weight in policy[-1].net.parameters():
            weight.normal_(std=0.1)
        for _ in range(500):
            asked = policy(step)["inquiry"][:, 0] > 0
        log_deviation = policy[-1].net(step["observation"], torch.zeros(1000, 9))[:, 1]
    assert asked.float().mean() == pytest.approx(0.2, abs=0.01)
    assert log_deviation[asked].min() >= log_deviation[~asked].max() - 1e-6


def test_ask_when_uncertain_has_an_agent_that_reads_only_when_it_buys(small):
    setup = runpy.run_path(str(ROOT / "recipes" / "uncertain.py"))["setup"]
    run, reads = imrl.train(env=imrl.tasks.Doors, setup=setup), []
    for threshold, count in ((1.0, 0), (0.0, 1)):  # two actions have an entropy under ln 2
        run.policy[1].threshold.fill_(threshold)
        run.agent().act(4, lambda: reads.append(9) or 9)
        assert len(reads) == count


if __name__ == "__main__":
    REFERENCE.write_text(regenerated())
