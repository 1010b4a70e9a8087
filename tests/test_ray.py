"""A real cluster of two nodes, on this machine."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch

import imrl
from imrl.errors import Interrupted
from imrl.studies import workers
from imrl.training.folder import RunFolder

RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
RAY += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", "--disable-usage-stats"]
WITH_TOKEN = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_USAGE_STATS_ENABLED": "0"}


def kill(node):
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(node.pid).children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    node.wait()


@pytest.fixture(scope="module")
def cluster():
    """Yields the address and the node that is not the head."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = WITH_TOKEN | {
        "WANDB_MODE": "disabled",
        "PYTHONUNBUFFERED": "1",
        "RAY_worker_niceness": "0",
    }
    env |= {"RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "1000"}
    nodes = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # short, for sockets
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        try:
            for flags in (head, [f"--address=127.0.0.1:{port}"]):
                home = tempfile.mkdtemp(dir=scratch)
                nodes.append(
                    subprocess.Popen([*RAY, *flags], env=env, cwd=home, stdout=subprocess.PIPE)
                )
                assert any(b"Ray runtime started" in line for line in nodes[-1].stdout)
            yield f"127.0.0.1:{port}", nodes[1]
        finally:
            for node in nodes:
                kill(node)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """Ray's workers import from the folder that their driver is in."""
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setenv("RAY_AUTH_TOKEN", WITH_TOKEN["RAY_AUTH_TOKEN"])


def once(monkeypatch, ready, act):
    """Act in the sweep's own loop, the first time that it finds `ready()`."""

    def watched(configs):
        with closing(workers.on_ray(configs)) as endings:
            while not ready():
                yield next(endings)
            act()
            yield from endings

    monkeypatch.setattr(import_module("imrl.studies.sweep"), "on_ray", watched)


@pytest.mark.skipif(
    not Path("/proc/self/cwd").exists(), reason="needs a path that differs by process"
)
def test_storage_that_is_not_shared_is_refused_before_any_run(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(imrl.ImrlError, match="storage that all nodes share"):
        imrl.sweep(out="/proc/self/cwd/study", ray_address=cluster[0])
    assert not list(tmp_path.rglob("checkpoint.pt"))


@pytest.mark.parametrize("form", ["http://{}", "nonsense://{}", "127.0.0.1"])
def test_an_address_in_no_form_of_rays_is_refused_by_name(cluster, tmp_path, form):
    with pytest.raises(imrl.ImrlError, match="should be HOST:PORT"):
        imrl.sweep(out=tmp_path, setups="standard", ray_address=form.format(cluster[0]))


def test_a_task_uses_the_gpu_that_ray_gave_it(monkeypatch):
    monkeypatch.setattr(workers, "run_one", lambda config, patience: config.device)
    config = imrl.Config(device="cuda:3")
    assert workers._needs(config)["num_gpus"] == 1 and workers._ray_task(config, {}) == "cuda"


def test_a_stopped_study_has_saved_its_runs_and_they_kept_its_wandb_mode(
    cluster, tiny, tmp_path, monkeypatch
):
    env = tiny.pop("env")
    tiny |= {"frames": 10**8, "checkpoint_every": 10**8, "eval_every": 10**8, "log_every": 1}
    folder = RunFolder(tmp_path / env / "a" / "seed-0")
    monkeypatch.setenv("WANDB_MODE", "offline")
    once(monkeypatch, folder.read_rows, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        imrl.sweep(
            out=tmp_path, ray_address=cluster[0], envs=env, setups="a=own_setups:slow", **tiny
        )
    assert imrl.load(folder.path, allow_import=True).frames == folder.frames_logged()
    assert list(folder.path.glob("wandb/offline-run-*"))


def test_a_study_survives_the_loss_of_a_node(cluster, tiny, short_frontier, tmp_path, monkeypatch):
    (address, node), env = cluster, tiny.pop("env")
    tiny |= {"eval_every": 10**6, "frames": 512}
    (tmp_path / "hold").touch()
    folders = [RunFolder(tmp_path / env / "a" / f"seed-{seed}") for seed in range(2)]

    def lose():
        assert not any(folder.summary.exists() for folder in folders)
        kill(node)
        (tmp_path / "hold").unlink()

    once(monkeypatch, lambda: all(folder.read_rows() for folder in folders), lose)
    study = {"envs": env, "setups": "a=own_setups:held", "seeds": 2, "ray_address": address}
    assert len(imrl.sweep(out=tmp_path, **study, **tiny).finished) == 2
    for seed, folder in enumerate(folders):
        unbroken = imrl.train(env=env, **tiny, seed=seed, out=tmp_path / str(seed), progress=False)
        resumed = imrl.load(folder.path, allow_import=True).policy
        assert all(map(torch.equal, resumed.parameters(), unbroken.policy.parameters()))
