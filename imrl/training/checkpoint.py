"""A run's checkpoint: tensors and plain values, in one file that is replaced atomically."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from imrl.errors import ImrlError
from imrl.training.folder import RunFolder, write_atomically


def write_checkpoint(folder: RunFolder, state: dict[str, Any]) -> None:
    content = io.BytesIO()
    torch.save(state, content)
    write_atomically(folder.checkpoint, content.getvalue())


@contextmanager
def read_checkpoint(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The checkpoint's content. A failure to apply it is reported as its not fitting the run."""
    path = folder.checkpoint
    if not path.exists():
        raise ImrlError(f"{path} is missing.")
    content = io.BytesIO(path.read_bytes())
    try:
        # PyTorch does not check the archive's checksums, and would load altered weights.
        if zipfile.ZipFile(content).testzip() is not None:
            raise ValueError("a checksum is wrong")
        content.seek(0)
        state = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # damage surfaces as any of a dozen kinds
        raise ImrlError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). Nothing was changed."
        ) from error
    try:
        yield state
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ImrlError(f"{path} does not fit {folder.config}: {error}") from error
