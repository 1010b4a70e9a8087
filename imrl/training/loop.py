"""The loop that logs, evaluates and saves around a `Trainer`."""

import json
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np
from torch import Tensor

from imrl.envs import TaskEnv
from imrl.errors import ImrlError, Interrupted
from imrl.modules import PriceSpread
from imrl.modules.base import find
from imrl.objectives.update import NonFiniteLoss
from imrl.seeding import held_out
from imrl.training.checkpoint import write_checkpoint
from imrl.training.console import frames_bar, number
from imrl.training.environments import evaluation_size, open_env
from imrl.training.evaluation import Demand
from imrl.training.folder import RunFolder, whole_batches, write_json
from imrl.training.run import Run
from imrl.training.signals import Stop
from imrl.training.stage import staged
from imrl.training.symptoms import (
    FRONTIER_EPISODES,
    RANDOM_EPISODES,
    Returns,
    random_returns,
    symptom,
)
from imrl.training.tracking import Tracker
from imrl.training.trainer import Trainer

_log = logging.getLogger("imrl")

Row = dict[str, Any]
Callback = Callable[[Row], Any]


class Loop:
    """Takes a trainer, which is at the checkpoint in `folder`, to the end of its run.

    A checkpoint is written before each evaluation, so a signal can cut the evaluation short. It
    holds the `row` that waited for that evaluation, which the resumed run completes.
    """

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        progress: bool,
        callback: Callback | None,
        row: str = "null",
    ) -> None:
        self.trainer, self.folder, self.callback = trainer, folder, callback
        self.config = config = trainer.config
        self.row: Row | None = json.loads(row)
        self.begun = self.saved = trainer.frames
        self.trained_on = trainer.env if folder.task.exists() else None
        self.stop = Stop()
        self.symptom: str | None = None
        self.held_out: dict[int, TaskEnv] = {}  # by its size
        self.opened = ExitStack()
        self.tracker = Tracker(config, folder.read_config()[1], folder.path)
        self.bar = frames_bar(whole_batches(config.frames, config.batch), self.begun, progress)

    def run(self) -> Run:
        summary = None
        try:
            with self.bar, self.stop, self.opened:
                try:
                    self._train()
                    summary = self._conclude()
                except BaseException as error:
                    self._rescue(error)
                    raise
        finally:
            self.tracker.finish(failed=summary is None)
        if self.symptom:
            _log.warning(self.symptom)
        return self._as_run(summary)

    def _train(self) -> None:
        trainer, config = self.trainer, self.config
        if self.row and self.row["frames"] == trainer.frames != self.folder.frames_logged():
            self._record(self.row)
        while trainer.frames < self.config.frames:
            self.stop.check()
            trainer.step()
            self.bar.update(config.batch)
            if trainer.frames == self.begun + config.batch:  # however rarely the bar redraws
                self.bar.refresh()
            evaluating = self._due(config.eval_every)
            self.row = trainer.row() if evaluating or self._due(config.log_every) else None
            if evaluating or self._due(config.checkpoint_every):
                self._save()
            if self.row:
                self._record(self.row)

    def _due(self, interval: int) -> bool:
        frames = self.trainer.frames
        return frames % interval < self.config.batch or frames >= self.config.frames

    def _save(self) -> None:
        if self.saved == self.begun:  # until now, a finished run was still finished
            self.folder.go_on(self.config, self.begun)
        write_checkpoint(self.folder, self.trainer.state_dict() | {"row": json.dumps(self.row)})
        self.saved = self.trainer.frames

    def _record(self, row: Row) -> None:
        if self._due(self.config.eval_every):
            row = row | self._evaluation()
        self.folder.append_row(row)
        self.tracker.log(row)
        if status := _status(row):
            self.bar.set_postfix_str(status, refresh=False)
        # Only a truth value counts: a callback may end in a call that returns a count.
        answer = self.callback and self.callback(dict(row))
        if isinstance(answer, bool | np.bool_) and answer and row["frames"] < self.config.frames:
            self._save()
            self.config = self.folder.end_at(row["frames"])

    def _evaluation(self) -> Row:
        """Only the last one searches for the price that keeps a budget."""
        last = self.trainer.frames >= self.config.frames
        with self._demand(
            self.config.final_episodes if last else self.config.eval_episodes
        ) as demand:
            means = demand.means(demand.prices(None, None) if last else {})
        return {f"eval/{name}": value for name, value in means.items()}

    @contextmanager
    def _demand(self, episodes: int) -> Iterator[Demand]:
        """Evaluations of one size share an environment, since Python is slow to free old ones."""
        config, source = self.config, self.trainer.env
        seed = (config.seed + self.trainer.frames) % 2**32
        with self.stop.at_once():
            if (count := evaluation_size(config, source, episodes)) not in self.held_out:
                self.opened.close()
                env = open_env(config, source.task, count, held_out(seed), (), config.env_processes)
                self.held_out = {count: self.opened.enter_context(closing(env))}
            with staged(self._as_run(None), self.held_out[count], episodes, seed) as stage:
                yield Demand(stage)

    def _as_run(self, summary: Row | None) -> Run:
        trainer, path = self.trainer, self.folder.path
        return Run(
            self.config,
            trainer.policy,
            trainer.env,
            trainer.frames,
            path,
            summary,
            trained_on=self.trained_on,
        )

    def _conclude(self) -> Row:
        """Write the summary. The last evaluation is in the last row, unless the run was cut."""
        trainer, folder = self.trainer, self.folder
        if self.config.frames != folder.read_config()[0].frames:  # a length that it already had
            folder.go_on(self.config, self.begun)
        with suppress(ImrlError):  # a damaged summary is written anew
            if summary := folder.read_summary(self.config.frames):
                return summary
        last = next((row for row in folder.read_rows() if row["frames"] == trainer.frames), {})
        evaluated = {name: value for name, value in last.items() if name.startswith("eval/")}
        unsearched = self._as_run(None).budget and "eval/price" not in evaluated
        if unsearched or evaluated.get("eval/episodes") != self.config.final_episodes:
            evaluated = self._evaluation()
            self.tracker.log(evaluated | {"frames": trainer.frames}, new_frame=False)
        summary = {name.removeprefix("eval/"): value for name, value in evaluated.items()}
        summary |= {"frames": trainer.frames, "frames_per_second": trainer.frames / trainer.seconds}
        if find(trainer.policy, PriceSpread):
            with self._demand(min(self.config.final_episodes, FRONTIER_EPISODES)) as demand:
                summary["frontier"] = demand.frontier()
        write_json(folder.summary, summary)
        if frontier := summary.get("frontier"):
            self.tracker.log_frontier(frontier)
        self.symptom = symptom(
            self._as_run(summary), folder.read_rows(), self._by_chance, self._at_price
        )
        return summary

    def _by_chance(self) -> Returns | None:
        with self._demand(min(self.config.final_episodes, RANDOM_EPISODES)) as demand:
            return random_returns(demand.stage)

    def _at_price(self, price: float) -> Tensor:
        with self._demand(min(self.config.final_episodes, RANDOM_EPISODES)) as demand:
            return demand.stage.totals(demand.changes(demand.along(price)))

    def _rescue(self, error: BaseException) -> None:
        """Keep the frames trained so far, and say where they are."""
        trainer, folder = self.trainer, self.folder
        if isinstance(error, NonFiniteLoss):  # the trainer has gone back to good weights
            self._save()
            raise NonFiniteLoss(
                f"after frame {trainer.frames}, {error} The last good weights are in "
                f"{folder.checkpoint}. A new run with a lower --lr may do better."
            ) from None
        note = ""
        try:
            sound = all(each.isfinite().all() for each in trainer.policy.parameters())
            if sound and trainer.frames > self.saved:
                self._save()
        except Exception as second:
            note = f"no checkpoint could be written: {second}\n"
        command = folder.resume_command(trusted=True)
        note += f"stopped, and saved at frame {self.saved}. Go on with: {command}"
        # A signal to the whole job also ends any processes that step environments, with an error.
        if isinstance(error, KeyboardInterrupt) or self.stop.signal:
            raise Interrupted(note, self.stop.signal or signal.SIGINT) from None
        error.add_note(note)


def _status(row: Row) -> str:
    """What the progress bar shows of `row`."""
    if row["train/return"] is None:
        return ""
    text = f"return {number(row['train/return'], 3)}, EQ {row['train/eq']:.2f}"
    price = row.get("train/price_bought") or row.get("train/price")
    return text if price is None else f"{text}, price {number(price, 3)}"
