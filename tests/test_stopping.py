"""However a run ends early, by signal, error or callback, its frames are kept."""

import io
import multiprocessing
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
from own_tasks import Coin
from test_resume import contents, outcome

import imrl
from imrl import ImrlError
from imrl.cli import main
from imrl.errors import Interrupted
from imrl.training import loop
from imrl.training.folder import RunFolder, read_json
from imrl.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture
def rarely_saved(tiny, tmp_path):
    """A row after every batch, and no checkpoint before the end."""
    never = {"checkpoint_every": 10**6, "eval_every": 10**6}
    return tiny | never | {"log_every": 128, "out": tmp_path / "run"}


def at(frames, act):
    return lambda row: act() if row["frames"] == frames else None


def raising(error):
    def act(*_):
        raise error

    return act


@pytest.mark.parametrize("names", ["TERM INT", "INT TERM", "HUP HUP", "INT INT"])
def test_several_signals_lose_nothing(rarely_saved, names):
    numbers = [signal.Signals[f"SIG{name}"] for name in names.split()]
    with pytest.raises(Interrupted, match="saved at frame 384") as stop:
        imrl.train(**rarely_saved, callback=at(384, lambda: [*map(signal.raise_signal, numbers)]))
    assert stop.value.signal == numbers[0] and imrl.load(rarely_saved["out"]).frames == 384


def test_the_command_that_a_stopped_run_offers_takes_it_on(rarely_saved):
    stop = at(128, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted) as stopped:
        imrl.train(**rarely_saved | {"env": "imrl.tasks:Doors"}, callback=stop)
    assert main(shlex.split(str(stopped.value).partition("Go on with: imrl ")[2])) == 0


def test_a_run_under_nohup_outlives_its_terminal(rarely_saved):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        hang_up = at(384, lambda: signal.raise_signal(signal.SIGHUP))
        assert imrl.train(**rarely_saved, callback=hang_up).frames == 1024
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("frames", [512, 1024])
def test_a_signal_cuts_an_evaluation_short_and_changes_nothing(tiny, tmp_path, monkeypatch, frames):
    staged = loop.staged

    def signalled(run, *rest, **options):
        if run.frames == frames:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("the evaluation went on")
        return staged(run, *rest, **options)

    tiny |= {"checkpoint_every": 10**6}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(loop, "staged", signalled)
        imrl.train(**tiny, out=tmp_path / "cut")
    assert imrl.load(tmp_path / "cut").frames == frames
    imrl.train(resume=tmp_path / "cut")
    assert outcome(tmp_path / "cut") == outcome(imrl.train(**tiny, out=tmp_path / "whole").folder)


@pytest.mark.parametrize("kind", ["broken pipe", "closed", "none"])
def test_a_run_needs_no_stderr(rarely_saved, monkeypatch, kind):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb", buffering=0) as pipe, monkeypatch.context() as patch:
        stream = io.TextIOWrapper(pipe, write_through=True)
        if kind == "closed":
            stream.close()
        patch.setattr(sys, "stderr", None if kind == "none" else stream)
        assert imrl.train(**rarely_saved | {"frames": 128}).summary["frames"] == 128


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(3)])
def test_an_error_in_a_callback_keeps_the_frames(rarely_saved, tmp_path, error):
    with pytest.raises(type(error), match="--resume"):
        imrl.train(**rarely_saved, callback=at(384, raising(error)))
    assert imrl.load(rarely_saved["out"]).frames == 384
    whole = imrl.train(**rarely_saved | {"out": tmp_path / "whole"})
    assert outcome(imrl.train(resume=rarely_saved["out"]).folder) == outcome(whole.folder)


def test_an_error_in_the_environment_keeps_the_frames(rarely_saved):
    faults = []

    def reward(value):
        if faults:
            raise faults[0]
        return value

    def plant():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), reward)

    task = imrl.Task(plant, observation=lambda x: x[:, ::2], state=lambda x: x)
    fail_next = at(384, lambda: faults.append(ConnectionError("the plant is down")))
    with pytest.raises(ImrlError, match="the plant is down"):
        imrl.train(**rarely_saved | {"env": task}, callback=fail_next)
    faults.clear()
    assert imrl.load(rarely_saved["out"], env=task).frames == 384
    assert imrl.train(resume=rarely_saved["out"], env=task).frames == 1024


def test_a_signal_that_also_ends_the_environments_processes_is_an_interruption(rarely_saved):
    armed = []

    def reward(value):
        if armed and (children := multiprocessing.active_children()):
            for process in (os.getpid(), *(each.pid for each in children)):
                os.kill(process, signal.SIGTERM)
        return value

    settings = {"env": lambda: gym.wrappers.TransformReward(Coin(), reward), "env_processes": 2}
    with pytest.raises(Interrupted, match="saved at frame 384") as stop:
        imrl.train(**rarely_saved | settings, callback=at(384, lambda: armed.append(True)))
    assert stop.value.signal == signal.SIGTERM


def test_an_error_does_not_put_broken_weights_over_good_ones(rarely_saved, monkeypatch):
    step = Trainer.step

    def breaking(trainer):
        step(trainer)
        with torch.no_grad():
            next(trainer.policy.parameters()).fill_(torch.nan)
        raise RuntimeError

    monkeypatch.setattr(Trainer, "step", breaking)
    with pytest.raises(RuntimeError):
        imrl.train(**rarely_saved)
    assert all(each.isfinite().all() for each in imrl.load(rarely_saved["out"]).policy.parameters())


def test_a_callback_gets_every_row_and_only_true_ends_the_run(rarely_saved):
    rows = []
    run = imrl.train(**rarely_saved, callback=lambda row: rows.append(row) or len(rows))
    assert run.frames == 1024 and rows == RunFolder(run.folder).read_rows()
    with pytest.raises(ImrlError, match="callback must be a function"):
        imrl.train(callback=[print])


def test_a_run_that_a_callback_ended_is_finished_and_can_go_further(rarely_saved, tmp_path):
    run = imrl.train(**rarely_saved, callback=lambda row: np.int64(row["frames"]) >= 384)
    assert (run.frames, run.summary["frames"], run.summary["episodes"]) == (384, 384, 8)
    assert imrl.load(run.folder).summary == run.summary and not imrl.report(run.folder).missing
    further = imrl.train(resume=run.folder, frames=1024)
    whole = imrl.train(**rarely_saved | {"out": tmp_path / "whole"})
    assert outcome(further.folder) == outcome(whole.folder)


def test_the_pruning_recipe_ends_a_trial_early(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["prune.py", "640", "2"])
    small = {"num_envs": 8, "steps": 16, "eval_episodes": 2, "final_episodes": 2}
    monkeypatch.setattr(imrl, "train", partial(imrl.train, **small))
    monkeypatch.setattr(optuna.Trial, "should_prune", lambda trial: trial.number == 1)
    study = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "prune.py"))["study"]
    assert [each.state.name for each in study.trials] == ["COMPLETE", "PRUNED"]
    assert sorted(read_json(each)["frames"] for each in tmp_path.rglob("summary.json")) == [
        128,
        640,
    ]


def test_a_finished_run_stays_so_until_it_has_gone_further(rarely_saved, monkeypatch):
    folder = imrl.train(**rarely_saved).folder
    before = contents(folder)
    monkeypatch.setattr(Trainer, "step", raising(KeyboardInterrupt()))
    with pytest.raises(Interrupted):
        imrl.train(resume=folder, frames=10**9)
    assert contents(folder) == before


def test_a_mistyped_length_keeps_the_old_result_and_can_be_corrected(rarely_saved):
    folder = imrl.train(**rarely_saved).folder
    before = outcome(folder)
    with pytest.raises(Interrupted):
        imrl.train(resume=folder, frames=10**9, callback=at(1280, raising(KeyboardInterrupt())))
    assert imrl.load(folder).summary is None and outcome(folder / "finished-1024") == before
    with pytest.raises(ImrlError, match="finished-1024"):
        imrl.train(resume=folder, frames=1024)
    run = imrl.train(resume=folder, frames=2048)
    assert run.summary["frames"] == 2048 and run.config.anneal == (1024, 2048)


@pytest.mark.parametrize("first", ["imrl", "numba"])
def test_compiled_code_loads_from_a_read_only_install_and_home(tmp_path, first):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(imrl.__file__).parent, tmp_path / "imrl", ignore=ignored)
    # Files where folders are wanted stop even root.
    for folder in {each.parent for each in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (package / "kernel.py").write_text("import numba\n@numba.njit(cache=True)\ndef f(): return 7")
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    env = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    code = f"import {first}; from imrl.kernel import f; assert f() == 7"
    subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, check=True)
    assert not list((tmp_path / "tmp").iterdir())
