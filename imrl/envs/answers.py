"""Environments that answer in one shared array or dict, which each would overwrite in turn."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


class Answers:
    """Copies each environment's answer to one kind of call, until it has seen them share none."""

    def __init__(self) -> None:
        self.apart = False

    def kept(self, answers: Iterable[Any], *, all_new: bool = True) -> list[Any]:
        """`answers` must make each call only as it is read."""
        if self.apart:
            return list(answers)
        pairs = [(each, _copied(each)) for each in answers]
        if all_new and len(pairs) > 1:
            self.apart = set(_places(pairs[0][0])).isdisjoint(_places(pairs[1][0]))
        return [copy for _, copy in pairs]


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _places(value: Any) -> Iterator[int]:
    if isinstance(value, np.ndarray):
        yield value.ctypes.data
    if isinstance(value, dict | list):
        yield id(value)
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _places(part)
