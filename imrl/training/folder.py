"""The files of a run. Reading and writing them needs no torch."""

import json
import os
import secrets
import shlex
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from imrl.config import Config, is_lost
from imrl.errors import ImrlError
from imrl.training import format_1

FORMAT_VERSION = 2
# What config.json may hold besides settings: the other lengths that the run has trained towards,
# the schedules that its sweep named, the Python objects that it was given, and its settings if it
# began in format 1.
NOTES = ("earlier_frames", "schedules", "objects", "format_1")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ImrlError(f"cannot write {path}: {error.strerror}. Nothing was replaced.") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ImrlError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ImrlError(f"{path} must hold a JSON object.")
    return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to use what `path` holds as damage to it."""
    try:
        yield
    except ImrlError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise ImrlError(f"{path} is damaged ({type(error).__name__}: {error}).") from error


class RunFolder:
    """A run's folder. It holds no absolute path, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ImrlError(f"a run is found by its folder's path, not by {type(path).__name__}.")
        self.path = path = Path(path).expanduser()
        self.config, self.summary = path / "config.json", path / "summary.json"
        self.metrics, self.checkpoint = path / "metrics.jsonl", path / "checkpoint.pt"
        self.task, self.error = path / "task.json", path / "error.txt"

    @classmethod
    def for_new_run(cls, config: Config) -> "RunFolder":
        """The folder `config.out`, or an unused one under runs/."""
        if config.out is not None:
            return cls(config.out)
        name = f"{safe_name(config.env)}-{safe_name(config.setup_name)}-seed{config.seed}"
        Path("runs").mkdir(exist_ok=True)
        for number in count(1):
            path = Path("runs", name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path)

    def absolute(self) -> "RunFolder":
        """The same folder, whatever the working one becomes."""
        return RunFolder(self.path.absolute())

    def resume_command(self, *, trusted: bool = False) -> str:
        """Only a `trusted` run is offered the flag that lets it import."""
        command = f"imrl train --resume {shlex.quote(str(self.path))}"
        with suppress(ImrlError):
            config = self.read_config()[0]
            objects = ["env"] * is_lost(config.env) + self.notes().get("objects", [])
            names = {"env": ":" in config.env, "setup": config.factory}
            imports = trusted and any(names[each] for each in names.keys() - objects)
            if objects:  # which no command can make again
                given = [f"{each}=..." for each in ("env", "setup", "critic") if each in objects]
                given += ["allow_import=True"] * imports
                return f"imrl.train(resume={str(self.path)!r}, {', '.join(given)})"
            if imports:
                return f"{command} --allow-import"
        return command

    def require_unused(self) -> None:
        for file in (self.config, self.metrics, self.checkpoint, self.summary):
            if file.exists():
                raise ImrlError(
                    f"{self.path} already holds a run ({file.name}). Choose another folder, "
                    f"or go on with: {self.resume_command()}"
                )

    @contextmanager
    def locked(self, patience: float = 0) -> Iterator[None]:
        """Be the only writer. The system frees the lock when its process dies."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=patience)
        except Timeout:
            raise ImrlError(f"another process is writing the run in {self.path}.") from None
        with lock:
            yield

    def write_config(self, config: Config, run_id: str | None = None, **notes: Any) -> None:
        settings = config.model_dump(exclude={"out"}) | config.schedules
        header = {"format_version": FORMAT_VERSION, "run_id": run_id or secrets.token_hex(6)}
        settings |= {name: note for name, note in notes.items() if note}
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.config, header | settings)

    def read_config(self) -> tuple[Config, str]:
        """The run's settings, and its id in W&B. `migration` completes those of format 1."""
        if not self.config.is_file():
            raise ImrlError(f"{self.path} holds no run: it has no config.json.")
        settings = read_json(self.config)
        version, run_id = settings.pop("format_version", None), settings.pop("run_id", None)
        if not isinstance(version, int) or not isinstance(run_id, str):
            raise ImrlError(
                f"{self.config} has no format_version or run_id: imrl did not write it."
            )
        require_known_format(self, version)
        settings = {name: value for name, value in settings.items() if name not in NOTES}
        settings = format_1.lasting(settings) if version == 1 else settings
        try:
            return Config(**settings | {"out": self.path}), run_id
        except ImrlError as error:
            raise ImrlError(f"{self.config}: {error}") from None

    def go_on(self, config: Config, trained: int) -> None:
        """Make `config` the settings of the run, whose checkpoint is at frame `trained`.

        If it had finished there and now goes further, a copy of the finished run is kept.
        """
        stored, run_id = self.read_config()
        notes = self.notes()
        if config.frames > trained >= stored.frames and self.summary.exists():
            kept = RunFolder(self.path / f"finished-{stored.frames}")
            kept.path.mkdir(exist_ok=True)
            # The config comes last, since it makes the folder a run.
            for file in (self.checkpoint, self.summary, self.task, self.metrics, self.config):
                if file.exists():
                    write_atomically(kept.path / file.name, file.read_bytes())
            kept.drop_rows_after(trained)
        # A report must know if the frames so far had other schedules than `config` states.
        alike = min(stored.anneal[0], config.anneal[0]) if config.free_end == stored.free_end else 0
        if config.frames != stored.frames and trained > alike:
            notes["earlier_frames"] = [*notes.get("earlier_frames", ()), stored.frames]
        self.write_config(config, run_id, **notes)

    def end_at(self, frames: int) -> Config:
        """Make `frames` the run's length. Its schedules stay, in case it goes on later."""
        stored, run_id = self.read_config()
        self.write_config(config := stored.replace(frames=frames), run_id, **self.notes())
        return config

    def notes(self) -> dict[str, Any]:
        """Those of `NOTES` that the run has."""
        stored = read_json(self.config)
        notes = {name: stored.pop(name) for name in NOTES if name in stored}
        return notes | ({"format_1": stored} if stored["format_version"] == 1 else {})

    def kept(self) -> dict[int, "RunFolder"]:
        """The copies of the run from each time that it finished and went on, by their length."""
        found = (each.parent for each in self.path.glob("finished-*/config.json"))
        lengths = {path: path.name.removeprefix("finished-") for path in found}
        return {int(text): RunFolder(path) for path, text in lengths.items() if text.isdecimal()}

    def read_summary(self, frames: int) -> dict[str, Any] | None:
        """The summary, if the run has finished `frames` frames."""
        summary = read_json(self.summary) if self.summary.exists() else None
        with reading(self.summary):
            return summary if summary and summary.get("frames", frames) >= frames else None

    def read_rows(self) -> list[dict[str, Any]]:
        """The rows of metrics, less a last one that is still being written."""
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                if number < len(lines) or line.endswith(b"\n"):
                    raise ImrlError(f"{self.metrics}, line {number}: {error}") from error
            if rows and not (isinstance(rows[-1], dict) and "frames" in rows[-1]):
                raise ImrlError(f"{self.metrics}, line {number}: a row is an object with 'frames'.")
        return rows

    def frames_logged(self) -> int:
        rows = self.read_rows()
        return rows[-1]["frames"] if rows else 0

    def append_row(self, row: dict[str, Any]) -> None:
        try:
            with self.metrics.open("a") as file:
                file.write(json.dumps(row, allow_nan=False) + "\n")
        except OSError as error:
            raise ImrlError(f"cannot write {self.metrics}: {error.strerror}.") from error

    def drop_rows_after(self, frames: int) -> None:
        """Forget rows newer than the checkpoint: the resumed run writes them again."""
        kept = [json.dumps(row) + "\n" for row in self.read_rows() if row["frames"] <= frames]
        write_atomically(self.metrics, "".join(kept).encode())


def require_known_format(folder: RunFolder, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ImrlError(
            f"{folder.path} has format version {version}, and this imrl reads up to "
            f"{FORMAT_VERSION}. Upgrade imrl."
        )


def whole_batches(frames: int, batch: int) -> int:
    """The frames that a run of the length `frames` trains for."""
    return -(-frames // batch) * batch


def safe_name(text: str) -> str:
    """`text` as one folder name, different for different texts."""
    name = quote(text, safe="=,")
    return "%2E" + name[1:] if name.startswith(".") else name
