"""The C++ compiler and the cache that Inductor needs, and what can go wrong with them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from imrl.errors import ImrlError

LINKING = 3  # seconds, within which another process may still be writing a library


def has_compiler() -> bool:
    """Whether Inductor can build C++ here. It keeps the trial's result with its graphs."""
    from torch._inductor import codecache, exc

    try:
        _drop_unfinished_libraries()
        codecache.CppCodeCache.load("#include <omp.h>\n#include <Python.h>\n")
    except (exc.InvalidCxxCompiler, exc.CppCompileError, OSError):
        return False
    return True


def _drop_unfinished_libraries() -> None:
    """Inductor would trust for ever what a stopped linker left. A linker writes the header last."""
    for library in Path(cache_dir()).glob("??/*.so"):
        with suppress(OSError), library.open("rb") as file:
            if not any(file.read(4)) and time.time() - library.stat().st_mtime > LINKING:
                library.unlink()


@contextmanager
def building() -> Iterator[None]:
    """Report a failure of Inductor's in a line, where it would print all of a compiler's output."""
    from torch._inductor import exc

    try:
        yield
    except exc.InductorError as error:
        cause = " ".join(str(error.inner_exception).strip().splitlines()[-3:])
        raise ImrlError(
            f"compiling failed in {cache_dir()}. Give TORCHINDUCTOR_CACHE_DIR an empty folder "
            f"that has room, or turn compile off: {cause}"
        ) from error
