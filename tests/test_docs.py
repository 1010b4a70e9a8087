"""The docs' examples and the recipes run, and the reference is complete."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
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


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
def test_python_examples_run(page):
    scope = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), scope)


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


def test_the_reference_has_every_flag_with_its_default_and_every_metric(tiny):
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name, field in imrl.Config.model_fields.items():
        default = "" if field.default in (None, ()) else f" `{field.default!s}`"
        assert f"| `--{name.replace('_', '-')}` |{default} |".lower() in reference.lower()
    for preset in ("default", "paper"):
        row = RunFolder(imrl.train(**tiny, preset=preset).folder).read_rows()[-1]
        assert not [name for name in row if f"`{name.rpartition('/')[2]}`" not in reference]


def recipe(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")


def test_the_train_recipe_runs(monkeypatch):
    assert recipe("train.py", monkeypatch, "4096")["run"].summary["frames"] == 4096


def test_the_compare_recipe_runs():
    subprocess.run([sys.executable, ROOT / "recipes" / "compare.py", "4096", "1"], check=True)
    assert imrl.report("runs/compare").table["seeds"].tolist() == [1] * 4


def test_the_custom_pipeline_learns_memory(monkeypatch):
    means = recipe("custom_pipeline.py", monkeypatch)["means"]
    assert means["return"] > 0.95 and 0 < means["inquiries"] < 1.5


@pytest.mark.parametrize("name", ["control.py", "teacher.py", "explorers.py", "team.py"])
def test_the_short_recipes_run(name, monkeypatch, capsys):
    monkeypatch.setattr(imrl, "train", partial(imrl.train, final_episodes=4))
    recipe(name, monkeypatch, "4096")
    assert "'frames': 4096" in capsys.readouterr().out


def test_the_teachers_advice_is_a_shortest_path():
    taught = runpy.run_path(str(ROOT / "recipes" / "teacher.py"))["taught"]
    follow = TensorDictModule(lambda advice: advice.argmax(-1), ["message"], ["action"])
    # From a corner of an empty room to the far one: 5 steps, a turn, and 5 more.
    empty = imrl.make_env(replace(taught, source="MiniGrid-Empty-8x8-v0"), 1)
    assert imrl.evaluate(follow, empty, episodes=1)["return"] == pytest.approx(1 - 0.9 * 11 / 256)
    assert imrl.evaluate(follow, imrl.make_env(taught, 500, 0), episodes=500)[
        "return"
    ] == pytest.approx(0.856, abs=0.01)


def test_the_dqn_recipe_learns_when_to_buy(monkeypatch):
    means = recipe("dqn.py", monkeypatch)["means"]
    assert means["return"] > 0.95 and 0 < means["eq"] < 0.5


def test_ask_when_uncertain_asks_where_the_entropy_is_highest():
    setup = runpy.run_path(str(ROOT / "recipes" / "uncertain.py"))["setup"]
    env = imrl.make_env(Task("Pendulum-v1", observation=lambda x: x, state=lambda x: x), 1000, 0)
    policy, step = setup(imrl.Config(budget=0.2), env), env.reset()
    with torch.no_grad():
        policy[-1].net.dense.normal_(std=0.1)
        for _ in range(500):
            asked = policy(step)["inquiry"][:, 0] > 0
        log_deviation = policy[-1].net(step["observation"], torch.zeros(1000, 9))[:, 1]
    assert asked.float().mean() == pytest.approx(0.2, abs=0.01)
    assert log_deviation[asked].min() >= log_deviation[~asked].max() - 1e-6


def test_the_reproduction_recipe_runs_and_plans_valid_studies(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    script, planned = runpy.run_path(str(ROOT / "recipes" / "reproduce.py")), []
    for name in script["STUDIES"].keys() - {"information", "advice"}:
        script["STUDIES"][name](
            lambda part, **settings: planned.extend(plan(settings | {"out": "x"}))
        )
    assert len(planned) > 256
    small = {"frames": 64, "num_envs": 4, "steps": 16, "seeds": 1, "final_episodes": 2}
    script["run"]("information", tmp_path, **small)
    assert len(list(tmp_path.rglob("summary.json"))) == 11 and (tmp_path / "report").is_dir()
