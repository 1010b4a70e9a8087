"""Stepping single environments on several cores."""

import multiprocessing
import signal
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from imrl.envs.engine import Array, Engine, Outcome, guarded
from imrl.envs.forms import mapped
from imrl.envs.gym import InTurnEngine
from imrl.errors import ImrlError
from imrl.seeding import seed_all

PATIENCE = 5  # seconds for a process to close its environments


class ForkedEngine(Engine):
    """Forks `engine`, and gives each copy a share of its environments. One stays in this process.

    Every copy hears every call, so all draw the same seeds, and the episodes are those of `engine`.
    Gymnasium's `AsyncVectorEnv` has a process for each environment, which is slower than none.
    """

    def __init__(self, engine: InTurnEngine, processes: int) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise ImrlError(
                "this system cannot fork a process, so it can step environments in only one."
            )
        super().__init__(engine.count)
        for name in ("spec", "actions", "objects", "grid", "centred", "starts", "first"):
            setattr(self, name, getattr(engine, name))
        context, processes = multiprocessing.get_context("fork"), min(processes, self.count)
        edges = [self.count * at // processes for at in range(processes + 1)]
        self.share, *others = (_Share(engine, slice(*each)) for each in pairwise(edges))
        self.pipes, self.children, self.calls = [], [], 0
        self.seen: Any = None
        self.told: list[Any] = []
        for share in others:
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            arguments = share, theirs, self.pipes
            self.children.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.children[-1].start()
            theirs.close()
        engine.own = self.share.own

    def seed(self, seed: int | None) -> None:
        self._ask("seed", seed)

    def restart(self, which: Array, *, fresh: bool) -> None:
        self.seen = _joined(self._ask("restart", which, fresh))

    def step(self, actions: Array) -> Outcome:
        parts = zip(*self._ask("step", actions, self.idle), strict=True)
        self.seen, reward, terminated, truncated = map(_joined, parts)
        return reward, terminated, truncated

    def look(self) -> Any:
        return mapped(torch.from_numpy, self.seen)

    def infos(self, only: Any = None) -> Sequence[Any]:
        self.told = self.told or list(chain(*self._ask("infos")))
        return self.told

    def save(self) -> dict[str, Any]:
        return self.share.engine.save()

    def restore(self, saved: dict[str, Any]) -> bool:
        self._ask("restore", saved["rng"])
        self.restart(np.arange(self.count), fresh=True)
        return False

    def close(self) -> None:
        for pipe in self.pipes:
            with suppress(OSError), pipe:
                pipe.send(None)
        for process in self.children:
            process.join(PATIENCE)
            process.kill()
        self.pipes, self.children = [], []  # which cannot be pickled, as a finished run is
        self.share.engine.close()

    def _ask(self, name: str, *arguments: Any) -> list[Any]:
        """Each share's answer. An error or an interrupt may have left earlier ones unread."""
        self.calls, self.told = self.calls + 1, []
        try:
            for pipe in self.pipes:
                pipe.send((self.calls, name, arguments))
            answers = [guarded(getattr(self.share, name), *arguments)]
            for pipe in self.pipes:
                answers.append(next(x for call, x in iter(pipe.recv, None) if call == self.calls))
        except (EOFError, OSError) as error:
            raise ImrlError("a process that stepped the environments has ended.") from error
        for answer in answers:
            if isinstance(answer, ImrlError):
                raise answer
        return answers


class _Share:
    """The calls that a process answers for its `own` environments, in arrays."""

    def __init__(self, engine: InTurnEngine, own: slice) -> None:
        self.engine, self.own = engine, own

    def seed(self, seed: int | None) -> None:
        self.engine.seed(seed)

    def restore(self, state: dict[str, Any]) -> None:
        self.engine.rng.bit_generator.state = state

    def restart(self, which: Array, fresh: bool) -> Any:
        if fresh and self.own.start:  # or the global generators would repeat another process's
            bits: Any = self.engine.rng.bit_generator
            seed_all(bits.jumped(self.own.start).random_raw())
        self.engine.restart(which, fresh=fresh)
        return mapped(np.asarray, self.engine.look())

    def step(self, actions: Array, idle: Array) -> tuple[Any, ...]:
        self.engine.idle = idle
        outcome = self.engine.step(actions)
        return mapped(np.asarray, self.engine.look()), *outcome

    def infos(self) -> Sequence[Any]:
        return self.engine.infos()


def _serve(share: _Share, pipe: Connection, inherited: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent finishes its batch, and saves
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    for each in inherited:  # so that the parent's death is heard
        each.close()
    share.engine.own = share.own
    with suppress(EOFError, OSError):
        for call, name, arguments in iter(pipe.recv, None):
            try:
                guarded(pipe.send, (call, guarded(getattr(share, name), *arguments)))
            except ImrlError as error:
                pipe.send((call, error))
    share.engine.close()


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts)
