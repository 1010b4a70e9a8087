"""Runs that earlier versions wrote open whole: they act, evaluate, report and resume."""

import json
import shutil
from pathlib import Path

import old_tasks
import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import imrl
from imrl import ImrlError
from imrl.envs.grid.tasks import contents_of
from imrl.modules.base import find
from imrl.studies.plan import lay_out, plan
from imrl.studies.workers import run_one
from imrl.training.checkpoint import read_checkpoint
from imrl.training.folder import RunFolder, read_json
from imrl.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("short_frontier")
FIXTURES = Path(__file__).parent / "fixtures"
RIGHT = """minigrid paper standard vectors categories kept gru budget team explorers sensor reading
reals picture bare own"""
MISREAD = {
    "shifted": "shifted",
    "digits": "last digits",
    "bounds": "bounds",
    "masked": "action mask",
    "codes": "magnitudes",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*.*")}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / "c623502" / name, tmp_path / name)


def skip_evaluations(monkeypatch):
    for name in ("_conclude", "_evaluation"):
        monkeypatch.setattr(f"imrl.training.loop.Loop.{name}", lambda loop: {})


def assert_acts_as_it_did(policy, critic, env, then):
    """On the stored steps, with anything that is new to the learner's memory set at random."""
    steps = imrl.make_env(env, 20).carry(policy).reset()
    for memory in (*find(policy, imrl.ActionMemory), *find(policy, imrl.MessageSum)):
        steps[memory.in_keys[-1]] = torch.rand_like(steps[memory.in_keys[-1]])
    for clock in find(policy, imrl.Clock):
        steps[clock.key] = torch.rand_like(steps[clock.key])
    steps.update({key: then["steps"][key] for key in steps.keys(True, True) & then["steps"].keys()})
    actor, logits = find(policy, imrl.MosaicActor)[0], []
    hook = actor.net.register_forward_hook(lambda *call: logits.append(call[-1]))
    with torch.no_grad(), imrl.execution_mode():
        steps = critic(policy(steps))
        gates = [gate.logit(steps) for gate in find(policy, imrl.InquiryGate)]
    hook.remove()
    wanted = ("price", "fee", "message", "inquiry", "value")
    compared = [key for key in then["steps"] if str(key).strip("')").endswith(wanted)]
    torch.testing.assert_close(
        [logits[0], gates, {key: steps[key] for key in compared}],
        [then["actor"], then["gates"], {key: then["steps"][key] for key in compared}],
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", [*RIGHT.split(), "codes"])
def test_an_old_run_goes_on_from_networks_that_give_what_they_gave(name, copy, monkeypatch, brisk):
    folder, step = copy(name), Trainer.step
    old = imrl.load(folder, allow_import=True)

    def checked(trainer):
        then = torch.load(folder / "outputs.pt")
        assert_acts_as_it_did(trainer.policy, trainer.loss.critic_network, trainer.env, then)
        torch.testing.assert_close(trainer.policy.state_dict(), old.policy.state_dict())
        step(trainer)

    monkeypatch.setattr(Trainer, "step", checked)
    skip_evaluations(monkeypatch)
    resumed = imrl.train(resume=folder, frames=old.frames + 256, allow_import=True)
    again = imrl.load(folder, allow_import=True)
    assert again.frames == old.frames + 256 and again.config == resumed.config
    torch.testing.assert_close(again.policy.state_dict(), resumed.policy.state_dict())


@pytest.mark.parametrize("name", RIGHT.split())
def test_an_old_run_evaluates_to_its_summary_and_is_left_as_it_is(name, copy, caplog):
    before = contents(folder := copy(name))
    run = imrl.load(folder, allow_import=True)
    now = imrl.evaluate(run, imrl.make_env(run.env, 400, 0), episodes=400)
    for figure in ("return", "net_return", "paid", "eq"):
        slack = 0.15 if "return" in figure else 0  # for a mean near 0
        assert now[figure] == pytest.approx(run.summary[figure], rel=0.15, abs=slack)
    resumed = imrl.train(resume=folder, allow_import=True)
    assert (resumed.summary, resumed.budget) == (run.summary, run.budget)
    assert contents(folder) == before and not caplog.records


@pytest.mark.parametrize(("name", "cause"), MISREAD.items())
def test_a_run_whose_task_was_misread_opens_with_one_line_that_says_so(
    name, cause, copy, caplog, brisk
):
    run = imrl.load(copy(name), allow_import=True)
    (line,) = (each for each in caplog.messages if "misread" in each)
    assert [each for each in MISREAD.values() if each in line] == [cause] and "\n" not in line
    assert imrl.evaluate(run, episodes=4)["episodes"] == 4


def test_an_old_run_keeps_its_encoders_on_a_grid_that_now_gets_others(copy, monkeypatch, caplog):
    def richer(*task):
        found = contents_of(*task)
        return found._replace(centred=False, objects=(*found.objects, (11, 0, 0)))

    before = imrl.load(folder := copy("minigrid"))
    monkeypatch.setattr("imrl.envs.make._contents", {})
    monkeypatch.setattr("imrl.envs.make.contents_of", richer)
    torch.testing.assert_close(imrl.load(folder).policy.state_dict(), before.policy.state_dict())
    assert "on the grid's edge" in caplog.text


def test_a_setups_own_buffer_may_have_moved_past_other_modules(copy):
    state = torch.load((folder := copy("own")) / "checkpoint.pt")
    state["policy"] = state["policy"] | {"module.9.threshold": torch.tensor(0.25)}
    torch.save(state, folder / "checkpoint.pt")

    def moved(config, env):
        policy = old_tasks.own_gate(config, env)
        policy[0].register_buffer("threshold", torch.zeros(()))
        return policy

    assert imrl.load(folder, setup=moved, allow_import=True).policy[0].threshold == 0.25


def test_old_weights_are_refused_to_a_price_that_would_misread_them(copy):
    def unchanged(config, env):
        return old_tasks.own_gate(config.replace(price_form="log"), env)

    with pytest.raises(ImrlError, match="form='softplus'"):
        imrl.load(copy("own"), setup=unchanged, allow_import=True)


def test_an_old_run_whose_label_did_not_name_its_task_resumes_on_the_object(copy, brisk):
    config = (folder := copy("categories")) / "config.json"
    settings = read_json(config)
    again = {"resume": folder, "env": old_tasks.categories, "frames": settings["frames"] + 256}
    config.write_text(json.dumps(settings | {"env": "<Other>"}))
    with pytest.raises(ImrlError, match="Leave out: env"):
        imrl.train(**again)
    config.write_text(json.dumps(settings | {"env": "<function>"}))
    assert imrl.train(**again).frames >= again["frames"]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_an_old_run_that_bought_an_index_resumes_on_several_processes(copy, brisk):
    run = imrl.train(resume=copy("bare"), frames=6400, env_processes=2, allow_import=True)
    assert run.frames == 6400


def test_an_old_run_on_a_torchrl_class_resumes_on_it(copy, brisk):
    config = (folder := copy("team")) / "config.json"
    config.write_text(json.dumps(read_json(config) | {"env": "<_EnvPostInit>"}))  # its metaclass
    assert imrl.train(resume=folder, env=old_tasks.team, frames=2304).frames == 2304


def test_a_resumed_old_run_keeps_its_budget_and_old_result_and_is_named_by_its_old_settings(copy):
    before = contents(folder := copy("budget"))
    del before["outputs.pt"]
    run = imrl.train(resume=folder, frames=6144 + 512, allow_import=True)
    assert run.summary["frontier"] and run.summary["eq"] <= 0.4
    assert contents(folder / "finished-6144") == before
    assert read_json(folder / "config.json")["format_version"] == 2
    names = set(imrl.report(folder, FIXTURES / "c623502" / "budget").table["setup"])
    (name,) = (each for each in names if "format=1,2" in each)
    assert len(names) == 2 and "channel_cost" not in name and "warmup" not in name


def test_a_kill_between_the_new_settings_and_the_new_weights_loses_nothing(copy, monkeypatch):
    old = imrl.load(folder := copy("budget"), allow_import=True)

    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("imrl.training.loop.write_checkpoint", killed)
        imrl.train(resume=folder, frames=6400, allow_import=True)
    assert read_json(folder / "config.json")["format_version"] == 2
    after = imrl.load(folder, allow_import=True)
    torch.testing.assert_close(after.policy.state_dict(), old.policy.state_dict())
    assert after.config.channel_cost == old.config.channel_cost > 0
    skip_evaluations(monkeypatch)
    assert imrl.train(resume=folder, allow_import=True).frames == 6400


def test_an_old_sweep_goes_on_with_its_begun_and_its_unbegun_runs(tmp_path, brisk):
    old = read_json(FIXTURES / "c623502" / "minigrid" / "config.json")
    given = "num_envs steps minibatch lr hidden message_size final_episodes".split()
    study = {name: old[name] for name in given} | {"envs": old["env"], "setups": "immarl"}
    study |= {"seeds": 2, "out": tmp_path, "frames": 6400}
    begun, waiting = (RunFolder(config.out) for config in plan(study))
    shutil.copytree(FIXTURES / "c623502" / "minigrid", begun.path)
    waiting.path.mkdir()
    waiting.config.write_text(json.dumps(old | {"seed": 1}))
    for _ in range(2):
        lay_out(configs := plan(study))
        assert [run_one(config) for config in configs] == [None, None]
    assert [read_checkpoint(each)["frames"] for each in (begun, waiting)] == [6400, 6400]
    assert waiting.read_config()[0].price_form == "log"
    upgraded = {"free_frames": 2150, "price_form": "softplus", "price_ceiling": 0.05}
    shutil.rmtree(waiting.path)
    lay_out(plan(study | upgraded | {"share_trunk": False}))
    with pytest.raises(ImrlError, match=r"holds a run with gamma=0\.99, not 0\.5"):
        lay_out(plan(study | {"gamma": 0.5}))
    for name in ("price_ceiling", "price_scale", "free_frames"):
        with pytest.raises(ImrlError, match=f"holds a run with {name}="):
            lay_out(plan(study | {name: 5}))


def test_an_old_study_takes_its_prices_in_todays_unit(tmp_path):
    old = read_json(FIXTURES / "c623502" / "categories" / "config.json")  # 0.01 of a unit of 50
    given = "num_envs steps minibatch lr hidden message_size final_episodes frames".split()
    study = {name: old[name] for name in given} | {"envs": old["env"], "setups": "immarl"}
    (config,) = plan(study := study | {"out": tmp_path})
    shutil.copytree(FIXTURES / "c623502" / "categories", config.out)
    lay_out(plan(study | {"price_scale": 0.5}))
    with pytest.raises(ImrlError, match=r"price_scale=0\.5, not 0\.01"):
        lay_out(plan(study | {"price_scale": 0.01}))


def test_an_old_run_with_a_lone_bound_takes_the_actions_that_it_took(copy):
    run = imrl.load(folder := copy("bounds"), allow_import=True)
    then, steps = (
        torch.load(folder / "outputs.pt"),
        imrl.make_env(run.env, 20).carry(run.policy).reset(),
    )
    steps.update({key: then["steps"][key] for key in ("observation", "state")})
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actions = run.policy(steps)["action"]
    torch.testing.assert_close(actions, then["actor"].chunk(2, -1)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_solved_run_loads_evaluates_reports_and_stays_solved(name, tmp_path):
    run = imrl.load(folder := shutil.copytree(FIXTURES / name, tmp_path / "run"))
    assert run.summary["return"] > 0.9
    now = imrl.evaluate(run, episodes=200)
    assert now["return"] == pytest.approx(run.summary["return"], abs=0.03)
    assert imrl.report(folder).table["return"].item() == run.summary["return"]
    assert imrl.train(resume=folder, frames=run.frames + 4096).summary["return"] > 0.9
