"""Reports, on runs written by hand with just the documented fields."""

import csv
import json
import math

import numpy as np
import pytest

import imrl
from imrl.cli import main
from imrl.studies.runs import _smoothed
from imrl.studies.statistics import difference, estimate


def write_run(folder, setup, seed, final, returns=(0.5, 1.0), env="task", **settings):
    folder = folder / str(len(list(folder.iterdir())))
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"env": env, "setup": setup, "seed": seed, **settings})
    )
    rows = [
        {"frames": 100 * at, "episodes": 10 * at, "train/return": value}
        for at, value in enumerate(returns, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if final is not None:
        (folder / "summary.json").write_text(json.dumps({"return": final}))
    return folder


def test_the_table_and_curves_match_a_worked_example(tmp_path):
    write_run(tmp_path, "standard", 0, 0.4, [0.0, 0.2, 0.4, 0.0, 0.9])  # a lucky last row
    write_run(tmp_path, "standard", 1, 0.6, [1.0, 0.2, 0.4, 0.4, 0.5])  # a lucky first row
    write_run(tmp_path, "dqn", 0, 0.9, [0.1, 0.9, 1.0, 1.0, 1.0])
    write_run(tmp_path, "dqn", 1, 1.0, [None, 0.5, 1.0, 1.0, 1.0])
    report = imrl.report(tmp_path)
    standard, dqn = report.table.to_dict("records")
    assert [standard[f"return{end}"] for end in ("", "_low", "_high")] == [0.5, 0.4, 0.6]
    assert (standard["frames_to_threshold"], standard["reached"]) == (math.inf, 0)
    assert (dqn["frames_to_threshold"], dqn["reached"]) == (250, 2)
    assert (dqn["return_gain"], dqn["area"], dqn["area_gain"]) == pytest.approx((0.45, 0.8, 0.4))
    line = report.figures["return_by_frames"].axes[0].lines[0].get_xydata()
    assert line[[0, -1]].tolist() == [[100, 0.5], [500, 0.7]]
    assert imrl.report(tmp_path, versus="dqn").table["return_gain"][0] == pytest.approx(-0.45)


def test_intervals_agree_with_the_normal_formula():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 400))
    _, low, high = estimate(ours)
    assert high - low == pytest.approx(2 * 1.96 * ours.std() / 20, rel=0.08)
    _, low, high = difference(ours, theirs)
    assert high - low == pytest.approx(
        2 * 1.96 * math.hypot(ours.std(), theirs.std()) / 20, rel=0.08
    )
    assert np.isnan(estimate(ours[:1])[1:]).all()


def test_runs_with_other_settings_or_a_repeated_seed_are_not_pooled(tmp_path):
    write_run(tmp_path, "random", 0, 0.5, inquiry_rate=0.5, threads=1)
    write_run(tmp_path, "random", 1, 0.5, inquiry_rate=0.5, threads=2)
    write_run(tmp_path, "random", 1, 0.5, inquiry_rate=0.5)
    write_run(tmp_path, "random", 0, 0.3, inquiry_rate=0.1)
    report = imrl.report(tmp_path, tmp_path / "0")
    assert report.table.set_index("setup")["seeds"].to_dict() == {
        "random": 2,
        "random inquiry_rate=0.1": 1,
    }
    assert len(report.missing) == 1 and "same settings and seed" in report.missing[0]


def test_setups_that_ran_under_other_settings_say_so(tmp_path):
    ours = {"format_version": 1, "preset": "default", "frames": 1_000_000, "gamma": 0.9}
    write_run(tmp_path, "standard", 0, 0.5, **ours)
    write_run(tmp_path, "mine=a:b", 0, 0.5, **ours, lr=0.1)
    write_run(tmp_path, "dqn", 0, 0.5, buffer=100)
    assert imrl.report(tmp_path).table["setup"].tolist() == ["standard", "dqn", "mine lr=0.1"]


def test_rows_of_few_episodes_are_pooled_with_the_ones_before():
    smoothed = _smoothed(np.array([2, 102, 103, 400]), np.array([1, 0, 1, 0.5]))
    assert np.isnan(smoothed[0]) and smoothed[1:] == pytest.approx([0, 0.01, 0.5])


def test_an_unfinished_study_is_reported_with_what_is_missing(tmp_path, capsys):
    write_run(tmp_path, "immarl", 0, 0.9)
    with (write_run(tmp_path, "immarl", 1, None) / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 3')
    write_run(tmp_path, "standard", 0, None, [])
    (write_run(tmp_path, "immarl", 2, 0.1) / "metrics.jsonl").write_text("oops\n")
    write_run(tmp_path, "immarl", 3, 0.1, format_version=99)
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    for words in (
        "1 of 2 | 0.900",
        "unfinished, at frame 200",
        "not started",
        "line 1",
        "Upgrade imrl",
    ):
        assert words in printed
    assert (tmp_path / "report" / "return_by_episodes.pdf").read_bytes().startswith(b"%PDF")


def test_a_sweep_over_budgets_draws_return_against_eq(tmp_path):
    def write(setup, eq, **dial):
        folder = write_run(
            tmp_path,
            setup,
            0,
            None,
            format_version=1,
            preset="default",
            frames=200,
            warmup=50,
            ramp=20,
            **dial,
        )
        (folder / "summary.json").write_text(json.dumps({"return": eq + len(setup), "eq": eq}))

    write("immarl", 0.2, budget=0.25)
    write("random", 0.1, budget=0.1)
    assert "return_by_eq" not in imrl.report(tmp_path).figures
    write("immarl", 0.1, budget=0.1)
    write("immarl", 0.4, fixed_price=0.01)
    write("immarl", 0.3, fixed_price=0.02)
    figure = imrl.report(tmp_path).figures["return_by_eq"]
    lines = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert sorted(lines) == [[[0.1, 6.1]], [[0.1, 6.1], [0.2, 6.2]], [[0.3, 6.3], [0.4, 6.4]]]
    assert {text.get_text() for text in figure.legends[0].get_texts()} == {
        "immarl",
        "immarl fixed_price",
        "random",
    }


def test_names_stay_text(tmp_path):
    names = ["=1+1", r"$\bad{$", "_mine", "<b>|x"]
    for name in names:
        write_run(tmp_path, name, 0, -0.5, env="@task")
    report = imrl.report(tmp_path)
    with (report.save(tmp_path / "report") / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["setup"] for row in rows} == {"'=1+1", *names[1:]}
    assert {(row["env"], row["return"]) for row in rows} == {("'@task", "-0.5")}
    legend = report.figures["return_by_frames"].legends[0]
    assert {text.get_text().replace(r"\$", "$") for text in legend.get_texts()} == set(names)
    assert r"\<b\>\|x" in report.markdown
