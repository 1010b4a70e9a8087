import os
from importlib import import_module
from itertools import islice

import pytest
import torch

from imrl.studies.workers import run_one
from imrl.training import PRELOAD

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "disabled"  # the tests of W&B choose their own
torch.set_num_threads(1)
import_module(PRELOAD)  # as the command does


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tiny():
    """Settings of a run that takes a fraction of a second."""
    return {
        "env": "MiniGrid-Dynamic-Obstacles-Random-5x5-v0",
        "num_envs": 32,
        "steps": 4,
        "minibatch": 64,
        "epochs": 1,
        "frames": 1024,
        "log_every": 384,
        "eval_every": 512,
        "checkpoint_every": 256,
        "eval_episodes": 4,
        "final_episodes": 8,
        "compile": False,  # some tests give it a length that they never reach
    }


@pytest.fixture
def short_frontier(monkeypatch):
    """A run ends by playing its frontier, which takes a tiny one longer than its training."""
    monkeypatch.setattr("imrl.training.evaluation.POINTS", 1)


@pytest.fixture
def short_play(monkeypatch):
    """A task is measured by random play, which can take a tiny run longer than its training."""
    monkeypatch.setattr("imrl.envs.random_play.STEPS", 16)
    monkeypatch.setattr("imrl.envs.identity.STEPS", 8)


@pytest.fixture
def small_film(monkeypatch):
    """MiniGrid draws each kind of cell pixel by pixel."""
    monkeypatch.setattr("imrl.training.grid_pictures.WIDTH", 80)


@pytest.fixture
def brisk(short_frontier, short_play, monkeypatch):
    """For tests of a run's workings, and not of its returns: evaluations stop at ten steps."""
    steps = (stage := import_module("imrl.training.stage").Stage).steps
    monkeypatch.setattr(stage, "steps", lambda *arguments: islice(steps(*arguments), 10))


@pytest.fixture
def one_process(brisk, monkeypatch):
    """A sweep's runs take turns in the test's own process, which has PyTorch loaded already."""
    sweep = import_module("imrl.studies.sweep")
    monkeypatch.setattr(sweep, "in_a_worker", lambda function, argument: function(argument))
    monkeypatch.setattr(sweep, "local", lambda runs, _: ([(each, run_one(each))] for each in runs))
