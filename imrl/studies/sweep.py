"""`sweep`: train every run of a study that is not yet finished."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from joblib import cpu_count

from imrl.config import Config, whole
from imrl.errors import ImrlError, Interrupted
from imrl.studies.plan import lay_out, plan, read_study, root_of
from imrl.studies.workers import Ended, cluster, in_a_worker, local, on_ray
from imrl.training.console import frames_bar
from imrl.training.folder import RunFolder
from imrl.training.signals import Stop


@dataclass
class Sweep:
    """The folders of the runs that are finished, and the error of each that failed."""

    finished: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)


def sweep(
    file: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    shard: tuple[int, int] = (0, 1),
    ray_address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Train tasks x setups x seeds x any other settings given as lists, one process per run.

    Finished runs are skipped and unfinished ones resumed. A failed run does not stop the others.
    Like all of `multiprocessing`, a script must call this under `if __name__ == "__main__":`.

    Args:
        file: a TOML file of settings. Keyword `settings` override it.
        workers: runs at once on this machine. By default, as many as its usable cores can hold.
        shard: `(i, n)` takes every n-th run from run i, counting from 0.
        ray_address: run on this Ray cluster instead, in any form that `ray.init` takes. If Ray
            is already connected, that cluster is used.
        settings: `out`, `envs`, `setups`, `seeds` (a count or a list), and any `Config` setting.
    """
    index, shards = shard
    if not 0 <= index < shards:
        raise ImrlError(f"a shard I/N needs 0 <= I < N, but got {index}/{shards}.")
    workers = None if workers is None else whole("workers", workers)
    configs = plan((read_study(file) if file else {}) | settings)
    configs = in_a_worker(_runnable, configs) if ray_address is None else _runnable(configs)
    lay_out(configs)

    result, pending = Sweep(), {}
    for config in configs[index::shards]:
        folder = RunFolder(str(config.out))
        if _is_finished(folder, config):
            result.finished.append(folder.path)
        else:
            pending[config] = _Progress(folder)
    if not pending:
        return result

    with ExitStack() as stack:
        if ray_address is None:
            cores = max(config.cores for config in pending)
            endings = local(list(pending), workers or max(1, cpu_count() // cores))
        else:
            # Before our handlers, which Ray would replace, and which could not cut its wait short.
            stack.enter_context(cluster(ray_address, root_of(configs[0]), list(pending)))
            endings = on_ray(list(pending))
        with Stop() as stop, closing(endings):
            try:
                _follow(endings, pending, result, stop, progress)
            finally:  # the signal may also have broken a worker's start
                if stop.signal:
                    raise Interrupted("stopped. Run the same sweep again to go on.", stop.signal)
    return result


def _follow(
    endings: Iterator[Ended],
    pending: dict[Config, "_Progress"],
    result: Sweep,
    stop: Stop,
    progress: bool,
) -> None:
    """Move each run from `pending` to `result` as it ends."""

    def frames_under_way() -> int:
        return sum(min(seen(), config.frames) for config, seen in pending.items())

    total, settled = len(result.finished) + len(pending), 0
    frames = sum(config.frames for config in pending)
    with frames_bar(frames, frames_under_way(), progress, smoothing=0) as bar:
        for ended in endings:
            stop.check()  # first, since a run that the same signal ended has not failed
            for config, error in ended:
                folder, settled = pending.pop(config).folder, settled + config.frames
                if error is None:
                    result.finished.append(folder.path)
                    continue
                result.failed[folder.path] = error
                with suppress(OSError):  # the disk may be what failed
                    folder.error.write_text(error, encoding="utf-8")
            status = f"{len(result.finished)}/{total} runs, {len(result.failed)} failed"
            bar.set_postfix_str(status, refresh=False)
            bar.update(settled + frames_under_way() - bar.n)


def _runnable(configs: list[Config]) -> list[Config]:
    """Meet a wrong task or factory once, before any folder exists. A fixed batch sets its size."""
    from imrl.envs import make_env
    from imrl.training.setups import load_factory

    @cache
    def size(env: str, count: int, given: bool) -> int:
        if ":" not in env:  # an id takes any
            make_env(env, 1).close()
            return count
        with closing(make_env(env, count if given else None, usual=count)) as made:
            return made.engine.count

    sizes = [size(each.env, each.num_envs, "num_envs" in each.model_fields_set) for each in configs]
    for factory in {config.factory for config in configs} - {""}:
        load_factory(factory)
    return [
        config if count == config.num_envs else config.replace(num_envs=count)
        for config, count in zip(configs, sizes, strict=True)
    ]


def _is_finished(folder: RunFolder, config: Config) -> bool:
    try:
        return folder.read_summary(config.frames) is not None
    except ImrlError:
        return False  # resuming writes a damaged summary anew


class _Progress:
    """How far a run has come, read from the new rows of its folder, wherever it runs."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.size, self.frames = folder, 0, 0

    def __call__(self) -> int:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (size := self.folder.metrics.stat().st_size) != self.size:
                with self.folder.metrics.open("rb") as file:
                    file.seek(max(0, size - 8192))
                    self.frames, self.size = json.loads(file.readlines()[-1])["frames"], size
        return self.frames
