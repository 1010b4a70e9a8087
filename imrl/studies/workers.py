"""Where a study's runs execute: one process each, on this machine or on a Ray cluster.

Both kinds of worker are generators. They yield whenever they have waited for a moment, with the
runs that ended in it, and stop what they started when they are closed.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from imrl.config import MOVABLE, Config
from imrl.errors import ImrlError
from imrl.training import PRELOAD
from imrl.training.folder import RunFolder

Ended = list[tuple[Config, str | None]]  # each with its error, if it failed

TICK = 0.5
RETRIES = 3  # after the loss of a Ray worker
PATIENCE = 60  # seconds for a Ray worker to let go of its run


def run_one(config: Config, patience: float = 0) -> str | None:
    """Start or resume one run of a study. Returns its error, if any."""
    import_module(PRELOAD)
    from imrl.training.train import train

    folder = RunFolder(str(config.out))
    try:
        with folder.locked(patience):
            pass  # the process of a lost worker may outlive it for a moment
        settings = config.model_dump(include={"frames", *MOVABLE})
        train(resume=folder.path, allow_import=True, progress=False, **settings)
    except ImrlError as error:
        return str(error)
    except Exception as error:  # the last line stands for it, and would otherwise be a note's
        return traceback.format_exc() + " ".join(f"{type(error).__name__}: {error}".split())
    return None


def _last_words(config: Config) -> str:
    return (run_one(config) or "")[-4000:]  # short enough for the pipe to hold


def _start(function: Callable[[Any], Any], argument: Any) -> tuple[Any, Any]:
    """A process that makes this call, and the pipe that gets its result or its refusal."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["imrl.studies.forks"])
    inbox, outbox = context.Pipe(duplex=False)
    with outbox:
        arguments = function, argument, dict(os.environ), outbox
        (process := context.Process(target=_child, args=arguments)).start()
    return process, inbox


def _child(function: Any, argument: Any, environ: dict[str, str], pipe: Any) -> None:
    os.environ.clear()  # the fork server has that of the process's first sweep
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep passes Ctrl-C on, as SIGTERM
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        with suppress(KeyboardInterrupt, BrokenPipeError):
            try:
                pipe.send(function(argument))
            except ImrlError as refusal:
                pipe.send(refusal)
    finally:
        # A forked process skips exit hooks, and would leave W&B's service to time out.
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def _stop_with_parent() -> None:
    """A sweep that is killed cannot stop its workers, so they watch it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def in_a_worker(function: Callable[[Any], Any], argument: Any) -> Any:
    """Make a call where a local run would. Only the fork server then has to import PyTorch."""
    process, inbox = _start(function, argument)
    try:
        answer = inbox.recv()
    except EOFError:
        process.join()
        answer = ImrlError(
            f"the process that tried the study ended with status {process.exitcode}. A task may "
            "have crashed it. A script must be a file, and call sweep under "
            '`if __name__ == "__main__":`.'
        )
    finally:
        process.kill()
    if isinstance(answer, ImrlError):
        raise answer
    return answer


def local(configs: list[Config], workers: int) -> Generator[Ended, None, None]:
    waiting = configs[::-1]
    running: dict[Any, tuple[Any, Config, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                process, inbox = _start(_last_words, config := waiting.pop())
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


@contextmanager
def cluster(address: str, root: Path, configs: list[Config]) -> Iterator[None]:
    """Be connected to a Ray cluster that can train `configs` under `root`."""
    try:
        import ray
    except ImportError:
        raise ImrlError("a Ray address needs Ray: install imrl with its 'ray' extra.") from None
    connected = ray.is_initialized()
    try:
        if not connected:
            ray.init(address, logging_level="ERROR")
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        raise ImrlError(
            f"cannot reach Ray at {address!r}, which should be HOST:PORT, ray://HOST:PORT, "
            f"auto or local: {error}"
        ) from error
    try:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        for needs in map(_needs, configs):
            if not any(
                node["Resources"]["CPU"] >= needs["num_cpus"]
                and node["Resources"].get("GPU", 0) >= needs["num_gpus"]
                for node in nodes
            ):
                raise ImrlError(f"no node of the Ray cluster has what one run needs: {needs}.")
        require_shared(root, nodes)
        yield
    finally:
        if not connected:
            ray.shutdown()


def _needs(config: Config) -> dict[str, int]:
    return {"num_cpus": config.cores, "num_gpus": int(config.device != "cpu")}


def _ray_task(config: Config, environ: dict[str, str]) -> str | None:
    os.environ.update(environ)  # a worker has its node's environment, not the sweep's
    # Ray chooses the GPU, and shows the task no other.
    return run_one(config.replace(device=config.device.partition(":")[0]), PATIENCE)


def on_ray(configs: list[Config]) -> Generator[Ended, None, None]:
    import ray

    names = os.environ.keys() & {"WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY"}
    environ = {name: os.environ[name] for name in names}
    task = ray.remote(max_calls=1, max_retries=RETRIES)(_ray_task)
    running = {}
    try:
        for config in configs:
            running[task.options(**_needs(config)).remote(config, environ)] = config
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
        for unfinished in reversed(running):  # those that wait first, or they would start
            ray.cancel(unfinished)
        # Ray kills a job's workers when it disconnects, so they must have saved by then.
        for config in running.values():
            with suppress(ImrlError), RunFolder(str(config.out)).locked(PATIENCE):
                pass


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
