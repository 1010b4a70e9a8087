"""Reports, on runs written by hand with just the documented fields."""

import csv
import io
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import imrl
from imrl.cli import main
from imrl.studies.plan import lay_out, plan
from imrl.studies.runs import _smoothed
from imrl.studies.statistics import difference, estimate
from imrl.training.folder import RunFolder

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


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


def test_links_are_followed_and_each_run_is_read_once(tmp_path):
    for name in ("here", "away"):
        (tmp_path / name).mkdir()
        write_run(tmp_path / name, name, 0, 1.0)
    for name, target in {"link": "away", "again": "away/0", "loop": "here"}.items():
        (tmp_path / "here" / name).symlink_to(tmp_path / target)
    report = imrl.report(tmp_path / "here")
    assert report.table.set_index("setup")["seeds"].to_dict() == {"here": 1, "away": 1}
    assert not report.missing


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
    # No area counts the first row, which one run lacks.
    assert (dqn["area"], dqn["area_gain"]) == pytest.approx((0.925, 0.55))
    assert dqn["return_gain"] == pytest.approx(0.45)
    line = report.figures["return_by_frames"].axes[0].lines[0].get_xydata()
    assert line[[0, -1]].tolist() == [[100, 0.5], [500, 0.7]]
    assert imrl.report(tmp_path, versus="dqn").table["return_gain"][0] == pytest.approx(-0.45)


def test_runs_with_no_curve_do_not_flatter_the_speed_of_the_rest(tmp_path):
    write_run(tmp_path, "a", 0, 1, [0, 1, 1, 1])
    write_run(tmp_path, "a", 1, 0, [None] * 4)
    (row,) = imrl.report(tmp_path, threshold=0.9).table.to_dict("records")
    assert np.isnan([row["area"], row["frames_to_threshold"]]).all() and row["reached"] == 1


def test_another_algorithms_settings_may_have_the_names_of_ours(tmp_path):
    write_run(tmp_path, "a", 0, 1, **dict.fromkeys(["spread", "keep_message", "preset"], 0.5))
    assert not imrl.report(tmp_path).figures["return_by_frames"].axes[0].patches


def test_runs_of_two_lengths_are_compared_where_both_ran(tmp_path):
    write_run(tmp_path, "short", 0, 0.5, [0, 0.5])
    write_run(tmp_path, "long", 0, 1, [0, 0.5, 1, 1])
    assert imrl.report(tmp_path).table["area"].tolist() == [0.25, 0.25]


def test_only_episodes_at_a_runs_own_price_fill_the_smoothing_window(tmp_path):
    rows = [
        {"frames": at, "episodes": 500 * at, "train/episodes": 50, "train/return": at % 2}
        for at in range(1, 5)
    ]
    path = write_run(tmp_path, "immarl", 0, 0.5) / "metrics.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)) + "\n")
    line = imrl.report(tmp_path).figures["return_by_frames"].axes[0].lines[0]
    assert set(line.get_ydata()) == {0.5}


def test_free_episodes_give_a_run_no_return_and_no_head_start(tmp_path):
    for setup, returns in ("standard", [-9, -9, -5, -1]), ("immarl", [None, None, -5, -1]):
        rows = [
            {"frames": at, "episodes": 100 * at, "train/episodes": 0 if each is None else 100}
            | {"train/return": each}
            for at, each in enumerate(returns, 1)
        ]
        path = write_run(tmp_path, setup, 0, -1) / "metrics.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)) + "\n")
    report = imrl.report(tmp_path)
    assert report.table["area"].tolist() == [-3, -3]
    line = report.figures["return_by_frames"].axes[0].lines[1].get_xydata()
    assert line[[0, -1]].tolist() == [[3, -5], [4, -1]]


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
    smoothed = _smoothed(np.array([2, 100, 1, 297]), np.array([1, 0, 1, 0.5]))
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


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def seeds(folder):
    return imrl.report(folder).table.set_index("setup")["seeds"].to_dict()


def test_the_threshold_is_on_each_tasks_own_scale(tmp_path):
    write_run(tmp_path, "ppo", 0, -100, [-500, -300, -141, -139, -120, -110], env="Acrobot-v1")
    write_run(tmp_path, "ppo", 0, 500, [0, 100, 460, 470, 480], env="CartPole-v1")
    write_run(tmp_path, "ppo", 0, 0.5, [0, 0.5, 0.5, 0.5], env="MiniGrid-FourRooms-v0")
    write_run(tmp_path, "ppo", 0, -200, [-200, -200, -200], env="MountainCar-v0")
    table = imrl.report(tmp_path).table
    np.testing.assert_allclose(table["threshold"], [-140, 450, 0.9, np.nan])
    np.testing.assert_equal(table["frames_to_threshold"].to_numpy(), [400, 300, np.inf, np.nan])
    assert imrl.report(tmp_path, threshold=0).table["frames_to_threshold"][1] == 100


@pytest.mark.parametrize(
    ("returns", "frames"), [([0, 0, 1, 1], 300), ([0, 0, 0, 1], 400), ([1], 100)]
)
def test_a_run_that_gets_there_in_its_last_rows_has_reached_the_return(tmp_path, returns, frames):
    write_run(tmp_path, "dqn", 0, 1.0, returns)
    report = imrl.report(tmp_path, threshold=0.9)
    assert report.table["frames_to_threshold"].item() == frames and "never" not in report.markdown


def test_tiny_and_large_numbers_keep_their_digits(tmp_path):
    folder = write_run(tmp_path, "dqn", 0, 0.0000412)
    edit(folder / "summary.json", net_return=-1234567.8)
    report = imrl.report(tmp_path)
    assert "| 4.12e-05 | -1,234,567.8 |" in report.markdown
    assert "-1234567.8" in (report.save(tmp_path / "report") / "results.csv").read_text()


@pytest.mark.parametrize(
    "cut", [lambda text: text[:-20], lambda _: "", lambda text: text[: text.index("\n") + 1]]
)
def test_a_finished_run_with_cut_metrics_keeps_its_return_and_says_so(tmp_path, cut):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    (folder / "metrics.jsonl").write_text(cut((folder / "metrics.jsonl").read_text()))
    report = imrl.report(folder)
    assert "metrics.jsonl is cut short" in report.missing[0] and "never" not in report.markdown
    assert report.table["return"].item() > 0.95 and math.isnan(report.table["area"].item())


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("summary.json", '{"return": 0.', "summary.json is not valid JSON"),
        ("summary.json", "{}", "summary.json needs 'return'"),
        ("summary.json", '{"return": NaN}', "summary.json needs 'return'"),
        ("summary.json", '{"return": "good"}', "summary.json: 'return' must be a number"),
        ("summary.json", '{"return": 1, "frames": "1M"}', "summary.json: 'frames' must be a num"),
        ("summary.json", '{"return": 1, "frontier": 3}', "'frontier' must be a list"),
        ("metrics.jsonl", '{"frames": 1, "train/eq": "n/a"}', "row 1: 'train/eq' must be a number"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl, line 1: a row is an object"),
        ("task.json", "{", "task.json is not valid JSON"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, file, text, cause):
    write_run(tmp_path, "dqn", 0, 0.5)
    (write_run(tmp_path, "dqn", 1, 0.9) / file).write_text(text)
    report = imrl.report(tmp_path)
    assert cause in report.missing[0] and report.table["return"].item() == 0.5


def test_another_algorithms_labels_and_text_do_not_split_or_lose_its_seeds(tmp_path):
    for seed, size in [(0, 64), (1, 64), (0, 256), (1, 256)]:
        own = {"run_name": f"{size}-{seed}", "start_time": size + seed, "note": f"x{size}{seed}"}
        nested = {"net": {"size": size}, "env_args": {"seed": seed}, "anneal_end": "never"}
        folder = write_run(tmp_path, "dqn", seed, "0.5", ["NaN", "0.5"], **own, **nested)
        edit(folder / "summary.json", **{"git/commit": "abc", "price": None})
    write_run(tmp_path, "sac", 0, 0.5, optimiser="adam")
    write_run(tmp_path, "sac", 1, 0.5, optimiser="sgd")
    assert seeds(tmp_path) == {
        "dqn net.size=256": 2,
        "dqn net.size=64": 2,
        "sac optimiser=adam": 1,
        "sac optimiser=sgd": 1,
    }
    assert "read as a label" in imrl.report(tmp_path).markdown


def test_two_tasks_of_one_name_are_neither_pooled_nor_compared(tmp_path):
    for setup, seed, digest in [("standard", 0, "a1"), ("standard", 1, None), ("dqn", 0, "a1")]:
        folder = write_run(tmp_path, setup, seed, 0.5)
        if digest:
            (folder / "task.json").write_text(json.dumps({"digest": digest}))
    assert seeds(tmp_path) == {"standard": 2, "dqn": 1}
    (write_run(tmp_path, "dqn", 1, 0.9) / "task.json").write_text('{"digest": "b2"}')
    table = imrl.report(tmp_path).table
    assert table["env"].tolist() == ["task", "task (task a1)", "task (task a1)", "task (task b2)"]
    assert table["return_gain"].isna().tolist() == [True, True, False, True]


def test_an_extended_run_is_not_pooled_with_one_that_was_long_from_the_start(tiny, tmp_path):
    tiny |= {"setup": "standard"}
    imrl.train(**tiny | {"frames": 512}, out=tmp_path / "0")
    imrl.train(resume=tmp_path / "0", frames=1024)
    imrl.train(**tiny, seed=1, out=tmp_path / "1")
    expected = {"standard": 1, "standard earlier_frames=512": 1}
    assert seeds(tmp_path) == expected
    # Format 1 did not record it, but the rows hold a last evaluation too early.
    for path in tmp_path.glob("*/config.json"):
        settings = json.loads(path.read_text()) | {"format_version": 1}
        settings.pop("earlier_frames", None)
        del settings["free_frames"]
        path.write_text(json.dumps(settings))
    assert seeds(tmp_path) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [((500, 500), (500, 100)), ((1000, 100), (9000, 100))],
    ids=["one had annealed", "one had more free episodes"],
)
def test_runs_that_had_other_schedules_before_a_new_length_are_not_pooled(first, second, tmp_path):
    for seed, (frames, trained) in enumerate([first, second]):
        config, folder = imrl.Config(frames=frames, seed=seed), RunFolder(tmp_path / str(seed))
        folder.write_config(config)
        folder.go_on(
            config.extended(1000) if frames < 1000 else config.replace(frames=1000), trained
        )
    assert imrl.report(tmp_path).table["planned"].tolist() == [1, 1]


def write_own_run(folder, seed=0, **settings):
    own = imrl.Config(frames=200, free_frames=80, **settings).model_dump(exclude={"seed", "out"})
    return write_run(folder, own.pop("setup"), seed, 1.0, **own, format_version=2)


def test_a_setting_that_a_setup_has_no_use_for_does_not_split_its_seeds(tmp_path):
    for seed, price in enumerate([None, 0.1]):
        for setup in ("standard", "immarl"):
            write_own_run(tmp_path, seed, setup=setup, fixed_price=price)
    assert seeds(tmp_path) == {"standard": 2, "immarl": 1, "immarl fixed_price=0.1": 1}


def test_a_price_that_a_whole_sweep_shares_is_in_no_name(tmp_path):
    lay_out(plan({"setups": ["random", "immarl"], "fixed_price": 0.1, "out": tmp_path}))
    assert list(seeds(tmp_path)) == ["random", "immarl"]


@pytest.mark.parametrize("price", [0.3, {"swab": 1, "scan": 20}])
def test_curves_that_kept_no_budget_are_not_scored_as_if_they_had(price, tmp_path):
    write_own_run(tmp_path, setup="random", budget=0.1)
    folder = write_own_run(tmp_path, budget=0.1)
    (folder / "summary.json").write_text(json.dumps({"return": 0.2, "price": price}))
    with (folder / "metrics.jsonl").open("a") as rows:
        print(json.dumps({"frames": 200, "eval/return": 0.2, "eval/price": price}), file=rows)
    report = imrl.report(tmp_path, threshold=0.1)
    speeds = report.table[["area", "frames_to_threshold", "reached"]].to_numpy()
    assert speeds[0].tolist() == [0.75, 100, 1] and np.isnan(speeds[1]).all()
    assert "its own price" in report.markdown and not imrl.report(tmp_path, curves="eval").missing


def test_the_summary_says_where_a_short_run_cuts_the_area(tmp_path):
    write_run(tmp_path, "long", 0, 1, [None, None, 0.5, 1, 1])
    write_run(tmp_path, "short", 0, 1, [0, 0, 0, 1])
    assert "Area covers frames 200 to 400" in imrl.report(tmp_path).markdown
    write_run(tmp_path, "trial", 0, 1, [0])
    assert "no area: a run ends at frame 100" in imrl.report(tmp_path).markdown


def test_runs_inside_a_runs_folder_are_read_but_not_its_earlier_copies(tmp_path):
    outer = write_run(tmp_path, "outer", 0, 1)
    shutil.copytree(outer, outer / "finished-100")
    write_run(outer, "inner", 0, 1)
    assert seeds(tmp_path) == {"inner": 1, "outer": 1} and not imrl.report(tmp_path).missing


def test_a_setting_that_follows_from_a_budget_is_not_named(tmp_path):
    for budget in (0.1, 0.2):
        config = imrl.Config(preset="paper", budget=budget).model_dump(
            exclude={"env", "setup", "seed"}
        )
        write_run(tmp_path, "immarl", 0, 0.5, format_version=2, **config | imrl.Config().schedules)
    assert seeds(tmp_path) == {"immarl budget=0.1": 1, "immarl budget=0.2": 1}


def test_formats_join_one_report_and_each_has_its_own_defaults(tmp_path):
    old = {"format_version": 1, "frames": 10**6, "warmup": 250_000, "price_ceiling": 0.05}
    write_run(tmp_path, "immarl", 0, 0.5, **old)
    write_run(tmp_path, "immarl", 1, 0.5, **old | {"warmup": 7})
    write_run(tmp_path, "immarl", 2, 0.5, format_version=2, frames=10**6, lr=imrl.Config().lr)
    assert seeds(tmp_path) == {"immarl": 1, "immarl format=1": 1, "immarl format=1 warmup=7": 1}


def test_the_frontier_is_a_mean_over_seeds_that_have_their_own_prices(tmp_path):
    frontiers = [[(1, 1, 10), (4, 0.5, 9), (16, 0, 2)], [(2, 0.8, 12), (8, 0, 4)]]
    for seed, points in enumerate(frontiers):
        frontier = [
            {"price": price, "eq": eq, "return": earned, "net_return": earned - price * eq}
            for price, eq, earned in points
        ]
        folder = write_run(tmp_path, "immarl", seed, 9)
        edit(folder / "summary.json", frontier=frontier, price=None, eq=0.5, net_return=7 + seed)
    for setup, eq, earned in [("standard", 0, 3), ("random", 0.2, 4), ("random", 0.5, 6)]:
        folder = write_run(tmp_path, setup, 0, earned, budget=eq or None)
        edit(folder / "summary.json", eq=eq, inquiries=eq)
    report = imrl.report(tmp_path)
    by_eq, by_price = report.figures["frontier"].axes
    ours, *marks = (line.get_xydata() for line in by_eq.lines)
    np.testing.assert_allclose(ours, [[0, 3], [0.5, 9], [0.8, (9.6 + 12) / 2], [1, 11]])
    assert [each.tolist() for each in marks] == [[[0, 3]], [[0.2, 4], [0.5, 6]]]
    ours, *_, random = (line.get_xydata() for line in by_price.lines)
    np.testing.assert_allclose(ours[[0, -1]], [[2, (9 - 2 / 3 + 10.4) / 2], [16, 3]])
    np.testing.assert_allclose(random[:, 1], 6 - 0.5 * random[:, 0])
    assert "return_by_eq" not in report.figures and "| 7.500 [7.000; 8.000] |" in report.markdown


def test_a_seed_may_be_written_as_any_whole_number(tmp_path):
    for seed in (0, 1.0, "2", 2):
        write_run(tmp_path, "dqn", seed, 0.5)
    assert seeds(tmp_path) == {"dqn": 3}


def test_a_report_prints_where_the_encoding_lacks_a_letter(tmp_path, monkeypatch):
    write_run(tmp_path, "λ-dqn", 0, 0.5)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["report", str(tmp_path)]) == 0
    stream.seek(0)
    assert r"\u03bb-dqn" in stream.read()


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


@pytest.mark.parametrize(
    ("returns", "final", "frames"),
    [
        ([0, 0, 1, 1], 0, math.inf),
        ([0, 0, 1, 1], 1, 300),
        ([0, 0, 0, 0], 1, 400),
        ([0, 1, 1, 1], 0, 200),
    ],
)
def test_a_late_rise_counts_only_if_the_final_evaluation_agrees(tmp_path, returns, final, frames):
    write_run(tmp_path, "a", 0, final, returns)
    assert imrl.report(tmp_path, threshold=0.9).table["frames_to_threshold"].tolist() == [frames]


@pytest.mark.parametrize(
    ("name", "values"),
    [("activation", ["relu", "tanh", "gelu"]), ("hold_time", [3, 5]), ("frames", ["4k", [84, 84]])],
)
def test_another_algorithms_variants_stay_apart_though_each_has_its_own_seed(
    tmp_path, name, values
):
    for seed, value in enumerate(values):
        write_run(tmp_path, "a", seed, 0.5, **{name: value})
    assert list(seeds(tmp_path).values()) == [1] * len(values)


def test_a_report_removes_the_figures_of_an_earlier_one_and_nothing_else(tmp_path):
    write_run(tmp_path, "a", 0, 0.5)
    report, mine = imrl.report(tmp_path), [tmp_path / "price.png", tmp_path / "photo.png"]
    report.figures.clear()  # which take long to save
    for each in mine:
        each.touch()
    report.save(tmp_path)
    assert [each.exists() for each in mine] == [True, True]
    report.save(tmp_path)
    assert [each.exists() for each in mine] == [False, True]
