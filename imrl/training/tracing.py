"""One step of some modules on one environment, without the cost of Python between them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from imrl.compiling.graphs import graph_of

Entries = dict[NestedKey, Tensor]
Step = Callable[[Entries], Entries]

_PURE = ("imrl.", "torch.nn.", "tensordict.nn.sequence")


def is_traceable(policy: nn.Module) -> bool:
    """Whether `policy` is free of the user's code, whose branches and counts a trace would fix."""
    parts = list(policy.modules())
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in parts)
    return not hooked and all(type(each).__module__.startswith(_PURE) for each in parts)


def traced(step: Step, example: Entries, outputs: Iterable[NestedKey]) -> Step:
    """`step`'s tensor operations that lead to `outputs`, recorded once from `example`.

    The weights and the modes of this moment become constants, and so does all that follows from
    them alone.
    """
    given, wanted = list(example), list(outputs)

    def on_tensors(*tensors: Tensor) -> Sequence[Tensor]:
        with _FewerKernels():
            made = step(dict(zip(given, tensors, strict=True)))
        return tuple(made[key] for key in wanted)

    tensors = tuple(each.clone() for each in example.values())
    # This fixes every shape, which `jit.trace` alone would work out again at each call.
    graph = graph_of(on_tensors, tensors, pre_dispatch=True)
    with warnings.catch_warnings(action="ignore"):  # TorchScript's successors need a C++ compiler
        frozen = torch.jit.freeze(torch.jit.trace(graph.eval(), tensors, check_trace=False))
    # TorchScript's static runtime reuses its buffers, which saves a quarter of a step.
    fast = torch._C._jit_to_static_module(frozen._c)

    def run(entries: Entries) -> Entries:
        return dict(zip(wanted, fast(*[entries[key] for key in given]), strict=True))

    return run


class _FewerKernels(TorchFunctionMode):
    """Swaps calls for equal ones that launch fewer kernels, which is all that one row costs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.logsumexp and kwargs == {"dim": -1, "keepdim": True}:
            return args[0].logcumsumexp(-1)[..., -1:]
        if func is nn.functional.one_hot and args[1:]:
            return (args[0].unsqueeze(-1) == torch.arange(args[1])).long()
        if func is torch.broadcast_tensors and len({each.shape for each in args}) == 1:
            return args  # or the trace would keep an unused distribution alive
        return func(*args, **kwargs)
