"""A run opens without its environment, and knows its task from others."""

import pickle
import sys
from collections import Counter
from dataclasses import replace

import gymnasium
import pytest
import torch
from own_tasks import variant
from torchrl.envs import GymWrapper

import imrl
from imrl import ImrlError
from imrl.tasks import Diagnosis
from imrl.training.environments import evaluation_env
from imrl.training.folder import RunFolder, read_json

pytestmark = pytest.mark.usefixtures("brisk")


def cartpole(seen=slice(0, None, 2)):
    return imrl.Task("CartPole-v1", observation=lambda x: x[:, seen], state=lambda x: x)


def gate_and_action(run, env):
    step = env.carry(run.policy).reset()
    torch.manual_seed(0)
    return run.policy(step).to_dict()


@pytest.mark.parametrize("setup", ["standard", "immarl"])
def test_a_run_on_an_object_opens_without_it_and_asks_for_it_only_to_play(tiny, tmp_path, setup):
    trained = imrl.train(**tiny | {"env": cartpole()}, setup=setup, out=tmp_path)
    run = imrl.load(tmp_path)
    torch.testing.assert_close(
        *(gate_and_action(each, imrl.make_env(cartpole(), 4, seed=0)) for each in (run, trained))
    )
    for play in (imrl.evaluate, imrl.audit, lambda run: imrl.train(resume=run.folder)):
        with pytest.raises(ImrlError, match="env="):
            play(run)
    assert imrl.evaluate(run, cartpole(), episodes=8) == imrl.evaluate(trained, episodes=8)


def test_a_run_on_an_importable_environment_opens_without_importing_it(tiny, tmp_path, monkeypatch):
    (tmp_path / "my_grid.py").write_text(f"def make():\n    return {tiny['env']!r}\n")
    monkeypatch.syspath_prepend(tmp_path)
    folder = imrl.train(**tiny | {"env": "my_grid:make"}, out=tmp_path / "run").folder
    del sys.modules["my_grid"]
    run = imrl.load(folder)
    for play in (imrl.evaluate, imrl.watch, lambda run: imrl.train(resume=run.folder)):
        with pytest.raises(ImrlError, match="--allow-import"):
            play(run)
    assert "my_grid" not in sys.modules
    assert imrl.evaluate(imrl.load(folder, allow_import=True), episodes=4)["episodes"] == 4


def test_a_run_is_evaluated_on_another_task_but_resumes_only_on_its_own(tiny, tmp_path):
    imrl.train(**tiny | {"env": cartpole()}, out=tmp_path)
    other = cartpole(slice(1, None, 2))
    with pytest.raises(ImrlError, match="'observation' gives other values"):
        imrl.train(resume=tmp_path, env=other, frames=2048)
    assert imrl.evaluate(imrl.load(tmp_path, env=other), episodes=4)["episodes"] == 4
    assert imrl.train(resume=tmp_path, env=cartpole(), frames=1152).frames == 1152


@pytest.mark.parametrize(
    "named",
    [
        {"sensors": {name: imrl.Sensor(name, 1) for name in ("swab", "scan")}},
        {"explorers": {name: name for name in ("swab", "scan")}},
    ],
)
def test_sellers_in_another_order_do_not_get_each_others_weights(named, tiny, tmp_path):
    ((role, sellers),) = named.items()
    imrl.train(**tiny | {"env": imrl.Task(Diagnosis, **named), "frames": 128}, out=tmp_path)
    swapped = imrl.Task(Diagnosis, **{role: dict(reversed(sellers.items()))})
    for opened in (imrl.load, lambda folder, env: imrl.train(resume=folder, env=env, frames=256)):
        with pytest.raises(ImrlError, match=r"\['swab', 'scan'\], in that order"):
            opened(tmp_path, env=swapped)


def test_only_a_built_in_task_is_imported_without_leave(tiny, tmp_path):
    imrl.train(**tiny | {"env": imrl.tasks.Doors, "frames": 128}, out=tmp_path)
    assert imrl.evaluate(tmp_path, episodes=4)["episodes"] == 4
    config = RunFolder(tmp_path).config
    config.write_text(config.read_text().replace("tasks:Doors", "tasks:np.seterr"))
    with pytest.raises(ImrlError, match="--allow-import"):
        imrl.evaluate(tmp_path)


def test_a_run_keeps_its_folder_when_the_working_one_changes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    run = imrl.train(**tiny, out="run", callback=lambda row: monkeypatch.chdir(tmp_path / "other"))
    assert imrl.load(tmp_path / "run").summary == run.summary
    unsold = replace(run, summary=run.summary | {"inquiries": 0})
    assert unsold.agent().price == RunFolder(tmp_path / "run").read_rows()[-1]["train/price"]
    (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(ImrlError, match="Give price="):
        unsold.agent()


def test_a_run_that_a_sweep_laid_out_records_its_task(tiny, tmp_path):
    direct, laid_out = RunFolder(tmp_path / "direct"), RunFolder(tmp_path / "laid-out")
    laid_out.write_config(imrl.train(**tiny, out=direct.path).config)
    imrl.train(resume=laid_out.path)
    assert read_json(laid_out.task)["digest"] == read_json(direct.task)["digest"]


def batch_of_cartpoles(mode):
    return lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs, mode)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ("MiniGrid-Empty-5x5-v0", 300),
        ("CartPole-v1", 300),
        (batch_of_cartpoles("vector_entry_point"), 300),
        (batch_of_cartpoles("sync"), 8),
        (lambda: gymnasium.make_vec("CartPole-v1", 8), 8),
        ("Acrobot-v1", 8),
    ],
)
def test_an_evaluation_takes_a_large_batch_only_where_one_is_cheap(source, size):
    config = imrl.Config(setup="standard", num_envs=8)
    whole = None if "MiniGrid" in str(source) else lambda x: x
    task = imrl.Task(source, observation=whole, state=whole)
    assert evaluation_env(config, task, 300, 0).batch_size == (size,)


def counted(calls):
    """Episodes of 1 or 9 steps, from a class that counts what is asked of it."""

    def info(self):
        self.steps = self.steps if self.t else int(self.np_random.choice([1, 9]))
        calls["step"] += self.t > 0
        return {}

    return variant(__init__=lambda self: calls.update(["made"]), info=info)


def test_a_run_makes_one_batch_to_evaluate_and_opens_without_playing(tiny, tmp_path):
    make = counted(calls := Counter())
    imrl.train(**tiny | {"env": make, "num_envs": 100}, out=tmp_path)
    assert calls["made"] < 3 * 100
    calls.clear()
    imrl.load(tmp_path, env=make)
    assert (calls["made"], calls["step"]) == (2, 0)


def test_an_evaluation_spares_torchrl_environments_that_have_finished():
    make = counted(calls := Counter())
    env = imrl.make_env(lambda: GymWrapper(make(), categorical_action_encoding=True), 12, 0)
    assert calls["made"] < 1.5 * 12
    policy = imrl.make_policy(imrl.Config(), env)
    calls.clear()
    steps = imrl.evaluate(policy, env, episodes=12)["steps"]
    assert 1 < steps < 9 and calls["step"] == round(12 * steps)


MASKED = imrl.Task("Taxi-v4", observation=torch.clone, state=["prob"])


@pytest.mark.parametrize(
    "settings",
    [{}, {"env": imrl.tasks.diagnosis, "env_processes": 2}, {"env": MASKED}],
    ids=["grid", "sensors", "masked"],
)
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_run_can_be_pickled_as_a_worker_process_would_return_it(settings, tiny, tmp_path):
    run = imrl.train(**tiny | settings | {"frames": 128}, out=tmp_path)
    twin, loaded = pickle.loads(pickle.dumps([run, imrl.load(tmp_path)]))
    assert imrl.evaluate(twin, episodes=4) == imrl.evaluate(run, episodes=4)
    torch.testing.assert_close(loaded.policy.state_dict(), run.policy.state_dict())


@pytest.mark.parametrize("source", ["MiniGrid-Dynamic-Obstacles-Random-5x5-v0", imrl.tasks.Doors])
def test_a_pickled_environment_goes_on_as_the_original_does(source):
    env = imrl.make_env(source, 4, 0)
    step, played = env.reset(), []
    for each in (pickle.loads(pickle.dumps(env)), env):
        now = step.clone().set("action", torch.ones(4).long())
        played.append(torch.stack([each.step_and_maybe_reset(now.clone())[0] for _ in range(101)]))
    assert (played[0] == played[1]).all() and played[0]["next", "done"].any()


@pytest.mark.parametrize(
    "call", [imrl.load, imrl.watch, imrl.report, lambda x: imrl.train(resume=x)]
)
def test_a_policy_in_place_of_a_folder_is_refused_by_its_type(call):
    with pytest.raises(ImrlError, match="path, not by Identity"):
        call(torch.nn.Identity())
