"""Where a study's runs execute: one process each, on this machine or on a Ray cluster.

Both kinds of worker are generators. They yield whenever they have waited for a moment, with the
runs that ended in it, and stop what they started when they are closed.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from imrl.config import MOVABLE, Config
from imrl.errors import ImrlError, Interrupted
from imrl.training.folder import RunFolder

Ended = list[tuple[Config, str | None]]  # each with its error, if it failed

TICK = 0.5
RETRIES = 3  # after the loss of a Ray worker


def run_one(config: Config, patience: float = 0) -> str | None:
    """Start or resume one run of a study. Returns its error, if any."""
    from imrl.training.train import train

    folder = RunFolder(str(config.out))
    try:
        with folder.locked(patience):
            pass  # the process of a lost worker may outlive it for a moment
        settings = config.model_dump(include={"frames", *MOVABLE})
        train(resume=folder.path, allow_import=True, progress=False, **settings)
    except ImrlError as error:
        return str(error)
    except Exception:
        return traceback.format_exc()
    return None


def _child(config: Config, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep passes Ctrl-C on, as SIGTERM
    try:
        with suppress(Interrupted):
            pipe.send((run_one(config) or "")[-4000:])  # short enough for the pipe to hold
    finally:
        # A forked process skips exit hooks, and would leave W&B's service to time out.
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def local(configs: list[Config], workers: int) -> Generator[Ended, None, None]:
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["imrl.training.train", "wandb"])
    waiting = configs[::-1]
    running: dict[Any, tuple[Any, Config, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                config, (inbox, outbox) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(config, outbox))
                process.start()
                outbox.close()
                running[process.sentinel] = process, config, inbox
            ended: Ended = []
            for sentinel in wait(running, TICK):
                process, config, inbox = running.pop(sentinel)
                process.join()
                with inbox:
                    try:
                        ended.append((config, inbox.recv() or None))
                    except EOFError:
                        ended.append((config, f"its process ended with status {process.exitcode}."))
            yield ended
    finally:
        for process, _, _ in running.values():
            process.terminate()
        for process, _, inbox in running.values():
            wait([inbox])  # `join` returns at once if the signal also reached the fork server
            process.join()


def on_ray(configs: list[Config], address: str, root: Path) -> Generator[Ended, None, None]:
    try:
        import ray
    except ImportError:
        raise ImrlError("a Ray address needs Ray: install imrl with its 'ray' extra.") from None
    connected = ray.is_initialized()
    try:
        ray.init(address, ignore_reinit_error=True, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise ImrlError(f"cannot reach Ray at {address}: {error}") from error
    running = {}
    try:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        require_shared(root, nodes)
        task = ray.remote(max_calls=1, max_retries=RETRIES)(run_one)
        for config in configs:
            needs = {"num_cpus": config.threads, "num_gpus": int(config.device != "cpu")}
            if not any(
                node["Resources"].get("CPU", 0) >= needs["num_cpus"]
                and node["Resources"].get("GPU", 0) >= needs["num_gpus"]
                for node in nodes
            ):
                raise ImrlError(f"no node of the Ray cluster has what one run needs: {needs}.")
            running[task.options(**needs).remote(config, 60)] = config
        while running:
            ended: Ended = []
            for done in ray.wait(list(running), timeout=TICK)[0]:
                try:
                    outcome = ray.get(done)
                except ray.exceptions.RayError as lost:
                    outcome = str(lost)
                ended.append((running.pop(done), outcome))
            yield ended
    finally:
        for unfinished in running:
            ray.cancel(unfinished)
        if not connected:
            ray.shutdown()


def require_shared(root: Path, nodes: list[dict[str, Any]]) -> None:
    """Check that every node of the cluster reads and writes the same `root` as this machine."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def answer(note: Path, name: str) -> None:
        with suppress(OSError):
            (note / name).touch()

    with tempfile.TemporaryDirectory(prefix=".probe-", dir=root) as note:
        probe = ray.remote(num_cpus=0)(answer)
        ray.get([
            probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))
            .remote(Path(note), node["NodeID"])
            for node in nodes
        ])  # fmt: skip
        for node in nodes:
            if not Path(note, node["NodeID"]).exists():
                raise ImrlError(
                    f"the Ray node {node['NodeManagerHostname']} cannot write to {root}. "
                    "Put the study on storage that all nodes share, under the same path."
                )
