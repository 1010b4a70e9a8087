"""Gymnasium's `info`, for the views that read it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
import torch

from imrl.envs.forms import as_array
from imrl.errors import ImrlError


class Info(Mapping[str, Any]):
    """The present `info` of all environments, as a mapping of tensors `[B, ...]`.

    An entry is stacked only when it is read, so the others may hold anything. `rows` is as
    `Engine.infos`, and `used` gathers the path of every entry that was read.
    """

    def __init__(self, rows: Callable[[Any], Sequence[Any]]) -> None:
        self.rows = rows
        self.path: tuple[str, ...] = ()
        self.used: set[tuple[str, ...]] = set()

    def __getitem__(self, name: str) -> Any:
        rows, path = self.rows(name), (*self.path, name)
        label = "info" + "".join(f"[{each!r}]" for each in path)
        if not all(name in row for row in rows):
            raise ImrlError(f"{label} is missing. Every reset and every step must give it.")
        values = [row[name] for row in rows]
        parts = values[0] if isinstance(values[0], tuple) else ()
        if any(isinstance(each, tuple) or np.ndim(each) for each in parts):
            values = [{str(at): part for at, part in enumerate(each)} for each in values]
        if isinstance(values[0], Mapping):
            inner = Info(lambda _: values)
            inner.path, inner.used = path, self.used
            return inner
        self.used.add(path)
        return torch.from_numpy(as_array(values, label))

    def __contains__(self, name: object) -> bool:
        return name in self.rows(name)[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows(None)[0])

    def __len__(self) -> int:
        return len(self.rows(None)[0])


def rows_of(info: Mapping[str, Any], count: int, only: Any = None) -> list[dict[str, Any]]:
    """Each environment's part of a vector environment's `info`, where `_NAME` says who has one."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in info.keys() if only is None else {only} & {*info.keys()}:
        column = rows_of(info[name], count) if isinstance(info[name], Mapping) else info[name]
        listed = hasattr(column, "__getitem__") and getattr(column, "shape", None) != ()
        if listed and not str(name).startswith("_"):
            has = info.get(f"_{name}", repeat(True))
            for row, value in compress(zip(rows, column, strict=False), has):
                row[name] = value
    return rows
