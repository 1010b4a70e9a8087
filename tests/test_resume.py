"""Runs survive: interruption, kills, moves, damage and full disks."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import imrl
from imrl import ImrlError
from imrl.errors import Interrupted
from imrl.modules.base import find
from imrl.training.folder import RunFolder
from imrl.training.signals import Stop
from imrl.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("brisk")


def outcome(folder):
    """A run's weights, rows and summary, timings aside."""
    run = imrl.load(folder)
    rows = [*RunFolder(folder).read_rows(), run.summary]
    rows = [
        {name: value for name, value in row.items() if "per_second" not in name} for row in rows
    ]
    return {name: each.tolist() for name, each in run.policy.state_dict().items()}, rows


def largest_weight(run):
    return max(run.policy.parameters(), key=torch.numel).detach()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture
def stopped(tiny, tmp_path, monkeypatch):
    """Start a run, and stop it with a signal in its third batch."""

    def stop(number=signal.SIGTERM, **settings):
        step = Trainer.step

        def signalled(trainer):
            if trainer.frames == 256:
                signal.raise_signal(number)
            step(trainer)

        with monkeypatch.context() as patch, pytest.raises(Interrupted, match="--resume"):
            patch.setattr(Trainer, "step", signalled)
            imrl.train(**tiny | settings, out=tmp_path / "stopped")
        return tmp_path / "stopped"

    return stop


def test_another_seed_gives_another_run(tiny, tmp_path):
    tiny["frames"] = 128
    first, other = (imrl.train(**tiny, seed=seed, out=tmp_path / str(seed)) for seed in (1, 2))
    assert outcome(first.folder) != outcome(other.folder)


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        (signal.SIGINT, {}),
        (signal.SIGHUP, {"setup": "standard"}),
        (signal.SIGUSR1, {"setup": "complete"}),
        (signal.SIGTERM, {"setup": "random", "log_every": 512}),
        (signal.SIGTERM, {"preset": "paper"}),
        (
            signal.SIGTERM,
            {"keep_message": True, "recurrent": True, "budget": 1, "final_episodes": 2},
        ),
    ],
)
def test_a_stopped_moved_and_resumed_run_equals_an_unbroken_one(
    tiny, tmp_path, stopped, number, settings
):
    moved = stopped(number, **settings).rename(tmp_path / "moved")
    assert imrl.load(moved).frames == 384 and imrl.load(moved).summary is None
    imrl.train(resume=moved)
    assert outcome(moved) == outcome(imrl.train(**tiny | settings, out=tmp_path / "whole").folder)


def test_a_run_on_minigrid_itself_resumes(stopped):
    assert imrl.train(resume=stopped(env="MiniGrid-KeyCorridorS3R1-v0")).summary["frames"] == 1024


@pytest.mark.skipif(
    sys.platform != "linux" or torch.backends.cuda.is_built(),
    reason="forks a process that has run autograd, which a CUDA build refuses",
)
def test_ten_kills_lose_one_interval_each_at_most_and_change_nothing(tiny, tmp_path):
    settings = tiny | {"frames": 40 * 128, "log_every": 128, "eval_every": 1024}
    settings |= {"num_envs": 64, "steps": 2, "minibatch": 128}
    whole = imrl.train(**settings, out=tmp_path / "whole", progress=False)
    folder, rng = RunFolder(tmp_path / "killed"), random.Random(0)
    folder.write_config(whole.config)
    batch_time = 128 / whole.summary["frames_per_second"]
    for _ in range(10):
        logged = len(folder.read_rows())

        def wait(row, last=128 * (logged + 3)):  # so that no run ends before its kill
            if row["frames"] >= last:
                time.sleep(1)

        process = multiprocessing.get_context("fork").Process(
            target=imrl.train, kwargs={"resume": folder.path, "progress": False, "callback": wait}
        )
        process.start()
        while len(folder.read_rows()) <= logged and process.is_alive():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 2.5 * batch_time))
        os.kill(process.pid, rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        process.join()
        assert process.exitcode != 0
        assert folder.read_rows()[-1]["frames"] - imrl.load(folder.path).frames <= 256
    imrl.train(resume=folder.path, progress=False)
    assert outcome(folder.path) == outcome(whole.folder)


def test_an_extended_run_goes_on_learning_and_a_finished_one_stays_as_it_is(tiny, tmp_path):
    first = imrl.train(**tiny, out=tmp_path)
    before = contents(tmp_path)
    imrl.train(resume=tmp_path)
    assert contents(tmp_path) == before
    longer = imrl.train(resume=tmp_path, frames=2048)
    assert longer.summary["frames"] == imrl.load(tmp_path).config.frames == 2048
    assert not torch.equal(largest_weight(longer), largest_weight(first))
    assert (tmp_path / "metrics.jsonl").read_bytes().startswith(before["metrics.jsonl"])


def test_free_episodes_follow_a_shorter_length_and_keep_their_schedule_in_a_longer_run(stopped):
    folder = stopped(frames=100_000)
    assert imrl.train(resume=folder, frames=1000).config.free_end == 400
    assert imrl.train(resume=folder, frames=1100).config.free_end == 400


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(folder):
    content = bytearray((folder / "checkpoint.pt").read_bytes())
    weights = largest_weight(imrl.load(folder)).numpy().tobytes()
    content[content.index(weights)] ^= 1
    (folder / "checkpoint.pt").write_bytes(content)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (flip_a_bit, "damaged"),
        (lambda folder: os.truncate(folder / "checkpoint.pt", 5000), "damaged"),
        (
            lambda folder: torch.save(Trap(folder / "sprung"), folder / "checkpoint.pt"),
            "more than tensors",
        ),
        (lambda folder: (folder / "checkpoint.pt").unlink(), "checkpoint.pt is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: edit_config(folder, format_version=99), "Upgrade imrl"),
        (lambda folder: edit_config(folder, message_size=3), "does not fit"),
        (lambda folder: edit_config(folder, setup="x=own_setups:broken"), "--allow-import"),
    ],
)
def test_a_harmed_run_gets_a_clear_error_and_no_more_harm(stopped, harm, cause):
    harm(folder := stopped())
    before = contents(folder)
    for attempt in (imrl.load, lambda folder: imrl.train(resume=folder)):
        with pytest.raises(ImrlError, match=cause):
            attempt(folder)
    assert contents(folder) == before


def test_a_full_disk_keeps_the_last_checkpoint(tiny, tmp_path, stopped, monkeypatch):
    folder, fsync = stopped(), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(ImrlError, match="No space left"):
        patch.setattr(os, "fsync", full)
        imrl.train(resume=folder)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 6')
    assert imrl.load(folder).frames == 384 and not list(folder.glob("*.partial"))
    imrl.train(resume=folder)
    assert outcome(folder) == outcome(imrl.train(**tiny, out=tmp_path / "whole").folder)


def test_a_run_has_one_writer(stopped):
    with RunFolder(folder := stopped()).locked(), pytest.raises(ImrlError, match="another process"):
        imrl.train(resume=folder)


@pytest.mark.parametrize(
    ("change", "cause"), [({"lr": 1.0}, "Leave out: lr"), ({"frames": 5}, "only grow")]
)
def test_a_resumed_run_keeps_its_settings(stopped, change, cause):
    with pytest.raises(ImrlError, match=cause):
        imrl.train(resume=stopped(), **change)


def test_a_users_setup_loads_once_it_is_allowed(stopped):
    folder = stopped(setup="mine=own_setups:rarely")
    imrl.train(resume=folder, allow_import=True)
    (gate,) = find(imrl.load(folder, allow_import=True).policy, imrl.RandomGate)
    assert gate.rate == 0.1


@pytest.mark.parametrize("moment", range(8))
def test_a_second_sigterm_is_harmless_even_inside_the_first_ones_handler(moment):
    stop, events = Stop(), itertools.count()

    def trace(frame, *_):
        if next(events) == moment:
            stop(signal.SIGTERM, frame)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        stop(signal.SIGTERM, None)
    except KeyboardInterrupt:
        pytest.fail("the run would end with no checkpoint")
    finally:
        sys.settrace(before)
    assert stop.signal == signal.SIGTERM
