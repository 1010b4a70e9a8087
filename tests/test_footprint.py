"""Settings that would not fit in memory are refused before anything large is built."""

import subprocess
import sys

import pytest

import imrl
from imrl import ImrlError
from imrl.training.footprint import footprint


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"hidden": 4096, "env": "MiniGrid-MultiRoom-N6-v0", "share_trunk": False}, "hidden"),
        ({"num_envs": 65_536, "steps": 16}, "num_envs"),
        ({"num_envs": 1, "steps": 2**20}, "steps"),
        ({"message_size": 4096, "num_envs": 1024, "steps": 128}, "message_size"),
    ],
)
def test_too_large_a_run_is_refused_with_the_setting_to_lower(settings, name, tmp_path):
    with pytest.raises(ImrlError, match=f"GB of memory.* Lower {name},"):
        imrl.train(**settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_limit_is_the_users_to_set(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("IMRL_MAX_GB", "0.1")
    with pytest.raises(ImrlError, match=r"the limit is 0\.1 GB"):
        imrl.train(**tiny, out=tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak, in kilobytes")
def test_the_estimate_is_near_the_measured_peak(tmp_path):
    settings = {"num_envs": 512, "steps": 192, "minibatch": 8192, "epochs": 1, "frames": 1}
    settings |= {"env": "MiniGrid-Dynamic-Obstacles-16x16-v0", "setup": "complete"}
    script = (
        f"import imrl; imrl.train(**{settings}, final_episodes=1, out='run');"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    estimate = footprint(imrl.Config(**settings), imrl.make_env(settings["env"], 1))
    assert 0.85 * peak < estimate < 1.6 * peak
