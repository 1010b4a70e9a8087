import os
import signal
import subprocess
import sys
import time
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import psutil
import pytest

import imrl
from imrl import ImrlError
from imrl.cli import main, make_parser
from imrl.errors import Interrupted
from imrl.studies.plan import lay_out, plan, read_study
from imrl.training.folder import RunFolder


@pytest.fixture
def study(tiny, tmp_path):
    return {"envs": tiny.pop("env"), **tiny, "out": tmp_path / "study"}


def test_a_study_is_the_product_of_its_axes(tmp_path):
    configs = plan(
        {"envs": ["a", "b"], "seeds": 3, "price_ceiling": [0.1, "none"], "lr": 0.5, "out": tmp_path}
    )
    assert len({config.out for config in configs}) == 2 * 4 * 3 * 2
    assert {(each.price_ceiling, each.lr) for each in configs} == {(0.1, 0.5), (None, 0.5)}


def test_a_baseline_runs_once_for_all_the_prices_that_it_would_not_pay(tmp_path):
    axes = {"fixed_price": [1, 2], "channel_cost": [0, 3], "setups": ["random", "immarl"]}
    assert [Path(each.out).parent.name for each in plan(axes | {"out": tmp_path})] == [
        "random",
        *(
            f"immarl,channel_cost={fee},fixed_price={price}"
            for price in (1.0, 2.0)
            for fee in (0.0, 3.0)
        ),
    ]


def test_only_setups_that_may_ask_at_a_rate_run_at_each(tmp_path):
    axes = {"inquiry_rate": [0.1, 0.2], "setups": ["immarl", "random", "own=a:b"], "out": tmp_path}
    assert [each.setup_name for each in plan(axes)] == ["immarl", "random", "random", "own", "own"]
    budgeted = plan(axes | {"budget": 0.5})  # which is the rate of `random`
    assert [each.setup_name for each in budgeted] == ["immarl", "random", "own", "own"]


def test_repeated_tasks_and_setups_add_up():
    words = "sweep --setups a b --envs c --setups d --envs e --lr 1 --lr 2"
    given = make_parser().parse_args(words.split())
    assert (given.setups, given.envs, given.lr) == (["a", "b", "d"], ["c", "e"], [2])


def test_a_study_at_one_price_can_take_another(tmp_path):
    for seeds, prices in enumerate(([1], [1, 2]), start=1):
        axes = {"setups": "standard", "fixed_price": prices, "seeds": seeds}
        lay_out(plan(axes | {"out": tmp_path}))
    assert [each.name for each in tmp_path.glob("*/*")] == ["standard"]
    assert imrl.report(tmp_path).table["planned"].tolist() == [2]


def test_a_summary_with_no_number_of_frames_is_damaged(tmp_path):
    (tmp_path / "summary.json").write_text('{"frames": null}')
    with pytest.raises(imrl.ImrlError, match=r"summary\.json is damaged"):
        RunFolder(tmp_path).read_summary(1)


@pytest.mark.parametrize("count", [3, 3.0, np.int64(3)])
def test_one_number_of_any_type_is_a_count_of_seeds(count, tmp_path):
    configs = plan({"setups": "standard", "seeds": count, "out": tmp_path})
    assert [each.seed for each in configs] == [0, 1, 2]


def test_a_schedule_must_be_asked_for_as_it_was_at_any_length(study, brisk):
    given = {"setups": "immarl", "anneal_start": 10, "free_frames": 0}
    (folder,) = [RunFolder(each.out) for each in plan(study | given)]
    lay_out(plan(study | given))
    for left_out in ("anneal_start", "free_frames"):
        with pytest.raises(ImrlError, match=f"holds a run with {left_out}="):
            lay_out(plan(study | given | {left_out: "none"}))
    assert imrl.train(resume=folder.path, frames=2048).config.anneal == (20, 2048)
    lay_out(plan(study | given | {"frames": 2048}))
    assert "schedules" not in imrl.report(study["out"]).markdown


def test_a_later_sweep_has_the_variables_of_its_own_time_and_a_fixed_batch_its_size(
    study, monkeypatch
):
    del study["num_envs"]
    for word in ("first", "second"):
        monkeypatch.setenv("WORD", word)
        study |= {"envs": "own_tasks:three_at_once", "out": study["out"] / word}
        (error,) = imrl.sweep(**study, setups="a=own_setups:telling").failed.values()
        assert error.splitlines()[-1] == f"RuntimeError: {word} 3"


def test_a_studys_group_is_its_folders_name_however_that_is_reached(tmp_path):
    assert {each.wandb_group for each in plan({"out": tmp_path / "a" / "b" / ".."})} == {"a"}


def test_no_name_leads_out_of_the_studys_folder(tmp_path):
    for config in plan(
        {"envs": ["..", "../x"], "setups": ["../..=a:b", "..=a:b"], "out": tmp_path}
    ):
        assert RunFolder(config.out).path.resolve().parents[2] == tmp_path.resolve()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_toml_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (file := tmp_path / "study.toml").write_text(
        'seeds = [3]\nout = "études"\n', encoding, newline=newline
    )
    assert read_study(file) == {"seeds": [3], "out": "études"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("framez = 10", "unknown key 'framez'. Did you mean 'frames'"),
        ("seed = 1", "Did you mean 'seeds'"),
        ('lr = "0.1"', "lr cannot be '0.1'"),
        ("epochs = true", "epochs cannot be True"),
        ("small_heads = 1", "small_heads cannot be 1"),
        ('seeds = "many"', "seed cannot be 'many'"),
        ("envs = []", "envs needs at least one"),
        ("gamma = [0.9, 7]", "gamma cannot be 7"),
        ('envs = "MiniGrid-Nope-v0"', "unknown environment"),
        ("workers = 2", "unknown key 'workers'"),
        ("lr = 0,1", "not valid TOML"),
    ],
)
def test_a_bad_toml_file_is_refused_before_any_run_starts(tmp_path, line, cause):
    (file := tmp_path / "study.toml").write_text(line)
    with pytest.raises(ImrlError, match=cause):
        imrl.sweep(file, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_shards_split_a_study_and_running_it_again_skips_or_extends(study, one_process):
    study |= {"setups": ["standard", "mine=own_setups:rarely"], "seeds": 2}
    first = imrl.sweep(**study, shard=(0, 3)).finished
    assert len(first) == 2 and len(imrl.report(study["out"]).missing) == 2
    written = [(folder / "checkpoint.pt").stat().st_mtime_ns for folder in first]
    assert len(imrl.sweep(**study).finished) == 4
    assert [(folder / "checkpoint.pt").stat().st_mtime_ns for folder in first] == written
    with pytest.raises(ImrlError, match="holds a run with lr="):
        imrl.sweep(**study, lr=0.1)
    imrl.sweep(**study | {"frames": 2048}, shard=(0, 4))
    assert sorted(imrl.load(folder, allow_import=True).frames for folder in first) == [1024, 2048]
    report = imrl.report(study["out"])
    assert not report.missing and report.table["seeds"].tolist() == [1, 1, 2]
    with pytest.raises(ImrlError, match="already past 512"):
        imrl.sweep(**study | {"frames": 512})


def test_a_mistyped_length_is_taken_back_by_running_the_sweep_again(study, one_process):
    study |= {"setups": "standard", "seeds": 2}
    first, _ = sorted(imrl.sweep(**study).finished)
    before = imrl.report(study["out"]).table["return"].item()
    lay_out(plan(study | {"frames": 10**9, "seeds": 3}))
    with pytest.raises(KeyboardInterrupt):
        imrl.train(
            resume=first, frames=10**9, callback=lambda _: signal.raise_signal(signal.SIGINT)
        )
    assert imrl.load(first).frames > 1024
    assert imrl.report(study["out"]).table.query("seeds > 0")["return"].item() == before
    assert len(imrl.sweep(**study | {"seeds": 3}).finished) == 3
    assert imrl.report(study["out"]).table["seeds"].tolist() == [3]


def flags(study):
    return [f"--{name.replace('_', '-')}={value}" for name, value in study.items()]


def test_failed_runs_stop_no_others_and_show_in_the_status_and_the_report(study, capsys):
    setups = ["a=own_setups:broken", "b=own_setups:killed", "standard"]
    assert main(["sweep", *flags(study), "--setups", *setups]) == 1
    assert "1 runs finished, 2 failed" in capsys.readouterr().out
    report = imrl.report(study["out"])
    assert report.table.set_index("setup")["seeds"].to_dict() == {"standard": 1, "a": 0, "b": 0}
    assert "this gate is broken" in report.markdown and "status -9" in report.markdown


def test_a_task_that_crashes_its_process_leaves_the_sweep_to_say_so(study):
    with pytest.raises(ImrlError, match="ended with status -9"):
        imrl.sweep(**study | {"envs": "own_setups:killed"})
    assert not study["out"].exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])  # which acts as SIGTERM does
def test_a_signal_to_the_whole_sweep_checkpoints_its_runs(study, number):
    study |= {"frames": 10**8, "checkpoint_every": 10**8, "eval_every": 10**8, "log_every": 1}
    command = [sys.executable, "-m", "imrl", "sweep", *flags(study), "--setups=a=own_setups:slow"]
    folder = RunFolder(study["out"] / study["envs"] / "a" / "seed-0")
    with subprocess.Popen(
        command, cwd=Path(__file__).parent, start_new_session=True, stderr=subprocess.PIPE
    ) as process:
        while not folder.read_rows() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, number)
        assert process.wait(30) == 128 + number
        # A scheduler now kills whatever is left, so the checkpoint must be there already.
        saved = imrl.load(folder.path, allow_import=True)
        assert saved.frames == folder.read_rows()[-1]["frames"]
        assert b"Traceback" not in process.communicate(timeout=30)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's libraries")
def test_ctrl_c_while_the_workers_import_prints_no_traceback(study):
    command = [sys.executable, "-m", "imrl", "sweep", *flags(study)]
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with psutil.Popen(
        command, start_new_session=True, stderr=subprocess.PIPE, preexec_fn=heeding
    ) as process:
        while process.poll() is None and not any(
            "libtorch" in each.path for child in process.children() for each in child.memory_maps()
        ):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=30)[1].strip() == b"stopped."


def test_a_signal_while_a_worker_starts_leaves_none_running(study, monkeypatch):
    start, started = BaseProcess.start, []

    def signalled(process):
        start(process)
        if study["out"].exists():  # the first process only tries the tasks
            started.append(psutil.Process(process.pid))
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(BaseProcess, "start", signalled)
    with pytest.raises(Interrupted):
        imrl.sweep(**study | {"frames": 10**8}, setups="standard")
    left = psutil.wait_procs(started, timeout=5)[1]
    for worker in left:
        worker.kill()
    assert started and not left and not list(study["out"].rglob("error.txt"))


def test_the_runs_of_a_killed_sweep_save_and_stop(study):
    study |= {"frames": 10**6, "checkpoint_every": 10**8, "eval_every": 10**8, "log_every": 1}
    folder = RunFolder(study["out"] / study["envs"] / "standard" / "seed-0")
    command = [sys.executable, "-m", "imrl", "sweep", *flags(study), "--setups=standard"]
    with subprocess.Popen(command) as process:
        while not folder.read_rows() and process.poll() is None:
            time.sleep(0.05)
        loaded = [each.path for each in psutil.Process(process.pid).memory_maps()]
        process.kill()
    assert not [each for each in loaded if "libtorch" in each]  # only its workers need that
    with folder.locked(20):
        assert 0 < imrl.load(folder.path).frames == folder.frames_logged() < 10**6
