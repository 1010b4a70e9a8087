"""The errors that `imrl` raises when it can name the cause."""

import os
import pkgutil
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class ImrlError(ValueError):
    """Bad input, or a run that cannot go on. The command prints it without a traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, after its checkpoints were written."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def imported(name: str, role: str) -> Any:
    """The object at `package.module:name`, or an error that says what it was wanted as."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImrlError(f"cannot import the {role} {name!r}: {error}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing if none is near."""
    by_lower_case = {each.lower(): each for each in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuse `what`, which needs `size` bytes, if that is over 6 GB or over `IMRL_MAX_GB`."""
    try:
        limit = float(text := os.environ.get("IMRL_MAX_GB", "6"))
    except ValueError:
        raise ImrlError(f"IMRL_MAX_GB must be a number, not {text!r}.") from None
    if size / 1e9 > limit:
        raise ImrlError(
            f"{what} need about {size / 1e9:,.1f} GB of memory, and the limit is {limit:g} GB. "
            f"{advice} If the machine has room, raise the limit with the environment variable "
            "IMRL_MAX_GB."
        )
