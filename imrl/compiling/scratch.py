"""Allocating a compiled graph's temporary tensors once, as a CUDA graph does.

Inductor's kernels are called by a generated function, which makes hundreds of empty tensors and
views at each call. For small networks, that takes a quarter as long as the kernels do.
"""

import ast
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from imrl.nn.operators import KERNELS

_LAYOUT = {"empty_strided_cpu", "reinterpret_tensor", "torch"}  # all that such a statement calls


def with_lasting_scratch(module: ModuleType) -> Callable[[list[Any]], Any]:
    """The `call` of Inductor's `module`, less the statements that need to run only once.

    Those make or view a tensor that is neither an input nor an output. Results stay the caller's.
    It also calls the kernels of imrl's operators directly, and draws its seeds by a faster name.
    """
    source = Path(module.__file__ or "").read_text()
    source = source.replace("aten.randint.low_out(", "torch.randint(")
    tree = ast.parse(re.sub(r"torch\.ops\.imrl\.(\w+)\.default", r'kernels["\1"]', source))
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    call = next(each for each in functions if each.name == "call")
    lines = [line for line in call.body if not isinstance(line, ast.Delete)]
    returned = _names(lines[-1])
    for line in reversed(lines):
        if isinstance(line, ast.Assign) and _names(line.targets[0]) & returned:
            returned |= _names(line)
    lasting, once, call.body = set(_LAYOUT), [], []
    for line in lines:
        made = _made(line)
        if made and not made & returned and _names(line) - made <= lasting:
            lasting |= made
            once.append(line)
        else:
            call.body.append(line)
    del call.args.args[:-1]  # it was a method
    names: dict[str, Any] = vars(module) | {"kernels": KERNELS}
    exec(compile(ast.Module([*once, call], []), module.__file__ or "", "exec"), names)
    return names["call"]


def _made(line: ast.stmt) -> set[str]:
    """The name that `line` gives to a new empty tensor, to a view, or to an old tensor."""
    match line:
        case ast.Assign(
            [ast.Name(name)],
            ast.Name() | ast.Call(ast.Name("empty_strided_cpu" | "reinterpret_tensor")),
        ):
            return {name}
    return set()


def _names(line: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(line) if isinstance(each, ast.Name)}
