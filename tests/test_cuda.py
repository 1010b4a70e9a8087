"""Runs on a GPU. Without one, these are skipped."""

import own_tasks
import pytest
import torch

import imrl
from imrl import tasks
from imrl.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MEMORY = "MiniGrid-MemoryS7-v0"
CASES = [
    {"env": MEMORY, "keep_message": True, "channel_cost": 0.01},
    {"env": MEMORY, "preset": "paper"},
    {"env": MEMORY, "setup": "standard"},
    {"env": MEMORY, "setup": "random", "recurrent": True},
    {"env": tasks.Tracking, "keep_message": True, "budget": 0.5},
    {"env": tasks.diagnosis},
    {"env": own_tasks.two_explorers},
]


@pytest.mark.parametrize("settings", CASES)
def test_a_run_trains_resumes_and_plays_there_and_opens_on_the_cpu(
    settings, tiny, short_frontier, tmp_path
):
    imrl.train(**tiny | settings, device="cuda", out=tmp_path)
    run = imrl.train(resume=tmp_path, env=settings["env"], frames=2048)
    assert run.frames == 2048 and all(each.is_cuda for each in run.policy.parameters())
    assert imrl.evaluate(run, episodes=8)["episodes"] == 8
    assert imrl.watch(run, episodes=1) and run.agent().price is not None
    if "setup" not in settings:
        assert imrl.audit(run, episodes=8)["audit"]
    loaded = imrl.load(tmp_path, env=settings["env"])
    torch.testing.assert_close(
        loaded.policy.state_dict(), run.policy.state_dict(), check_device=False, atol=0, rtol=0
    )


@pytest.mark.parametrize("settings", CASES)
def test_an_update_there_is_the_cpus(settings):
    def trainer(**where):
        small = {"num_envs": 8, "steps": 8, "minibatch": 32, "free_frames": 0}
        config = imrl.Config(**settings | where | small | {"env": MEMORY})
        env = imrl.make_env(settings["env"], 8, 0)
        return Trainer(config, env if config.device == "cpu" else env.to("cuda"))

    here, there = trainer(compile=False), trainer(device="cuda")
    batch, logs = here.collect(), []
    for each in (here, there):
        torch.manual_seed(0)
        logs.append(each.update(batch.to(each.config.device).clone()))
    assert logs[1] == pytest.approx(logs[0], rel=0.01, abs=1e-3)
    assert there.collect()["action"].is_cuda


def test_the_defaults_learn_there(tmp_path):
    run = imrl.train(env=MEMORY, frames=300_000, device="cuda", out=tmp_path)
    assert run.summary["return"] > 0.95
    on_cpu = imrl.make_env(MEMORY, 100, 1)
    assert imrl.evaluate(run.policy, on_cpu, episodes=100)["return"] > 0.95
