"""The C++ compiler and the cache that Inductor needs, and what can go wrong with them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from imrl.errors import ImrlError

# The trial has these too, so that all kernels share one precompiled header. It also shows whether
# the compiler knows this CPU's vectors, for which Inductor would build trials for ten seconds.
FLAGS = {"cpp.enable_floating_point_contract_flag": "fast", "cpp.vec_isa_ok": True}
LINKING = 3  # seconds, within which another process may still be writing a library


def why_no_compiler() -> str | None:
    """What stops Inductor from building a kernel here. It keeps the trial with its graphs."""
    from torch._inductor import codecache, config, exc

    kernel = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel(float*) {}'
    try:
        _drop_unfinished_libraries()
        with config.patch(FLAGS):
            codecache.CppPythonBindingsCodeCache.load_pybinding(["float*"], kernel)
    except (exc.InvalidCxxCompiler, exc.CppCompileError, OSError, ImportError) as error:
        return _last_lines(error)
    return None


def _last_lines(error: BaseException) -> str:
    return " ".join(str(error).strip().splitlines()[-3:])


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
        raise ImrlError(
            f"compiling failed in {cache_dir()}. Give TORCHINDUCTOR_CACHE_DIR an empty folder "
            f"that has room, or turn compile off: {_last_lines(error.inner_exception)}"
        ) from error
