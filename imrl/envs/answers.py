"""What single environments return, which may be in one array or dict that each overwrites."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from imrl.errors import ImrlError

_PARTS = {"reset": "observation, info", "step": "observation, reward, terminated, truncated, info"}


class Answers:
    """Checks and copies each environment's answer to `method`, until it sees them share none."""

    def __init__(self, method: str) -> None:
        self.method, self.apart = method, False

    def kept(self, answers: Iterable[Any], *, all_new: bool = True) -> list[Any]:
        """`answers` must make each call only as it is read."""
        if self.apart:
            return list(answers)
        pairs = [(each, _copied(each)) for each in answers]
        parts = _PARTS[self.method]
        for each, _ in pairs:
            if not isinstance(each, tuple | list) or len(each) != len(parts.split()):
                raise ImrlError(f"{self.method} must return ({parts}), as Gymnasium's does.")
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
