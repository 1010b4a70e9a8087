"""Environments that are stepped in several processes play as they do in one."""

import multiprocessing
import os

import numpy as np
import own_tasks
import pytest
import torch
from own_tasks import variant

import imrl
from imrl import tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def played(source, processes, **options):
    env = imrl.make_env(source, 5, 3, processes=processes, **options)
    torch.manual_seed(0)
    batch = env.rollout(12, break_when_any_done=False)
    env.close()
    return dict(batch.items(True, True))


@pytest.mark.parametrize(
    ("source", "options", "processes"),
    [
        (own_tasks.coin, {}, 8),
        (tasks.diagnosis, {}, 3),
        (tasks.Tracking, {}, 2),
        (imrl.Task(variant(info=lambda env: {"bit": env.bit}), state=("info", "bit")), {}, 3),
        ("MiniGrid-Dynamic-Obstacles-Random-5x5-v0", {"compiled": False}, 3),
    ],
)
def test_the_episodes_are_those_of_one_process(source, options, processes):
    alone, shared = (played(source, count, **options) for count in (1, processes))
    torch.testing.assert_close(shared, alone, atol=0, rtol=0)


def test_each_process_steps_its_share():
    source = variant(pay=lambda *_: float(os.getpid() % 2**20))
    _, counts = played(source, 3)["next", "reward"][:, 0].unique(return_counts=True)
    assert sorted(counts.tolist()) == [1, 2, 2]


def test_global_generators_are_seeded_and_differ_between_processes():
    def bits():
        np.random.seed(0)
        return played(variant(draw=lambda _: np.random.randint(2)), 5)["state"].flatten(1)

    assert len(bits().unique(dim=0)) == 5 and torch.equal(bits(), bits())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError at .*test_forked.py"),
        (lambda: os._exit(1), "a process that stepped the environments has ended"),
    ],
)
def test_a_failure_in_another_process_is_told(fault, message):
    here = os.getpid()
    source = variant(pay=lambda *_: 0.0 if os.getpid() == here else fault())
    env = imrl.make_env(source, 4, 0, processes=2)
    with pytest.raises(imrl.ImrlError, match=message):
        env.rollout(2)
    env.close()


def test_a_run_may_resume_on_more_processes(tiny, tmp_path, brisk):
    settings, weights = tiny | {"env": "imrl.tasks:Tracking", "setup": "standard"}, []
    for count in (1, 2):
        out = tmp_path / str(count)
        imrl.train(**settings, out=out, env_processes=count)
        run = imrl.train(resume=out, frames=1280, env_processes=count + 1, allow_import=True)
        weights.append(run.policy.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
