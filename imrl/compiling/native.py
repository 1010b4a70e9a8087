"""Compiling a traced graph by Inductor, which is `torch.compile`'s backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)

from imrl.compiling.scratch import with_lasting_scratch
from imrl.compiling.toolchain import FLAGS

ROWS = 8  # of a product, whose sums fill a CPU's adders and still fit its registers
SMALL = 128 * 128  # weights in a layer, past which MKL's use of the cache wins
LONG = 512  # terms in a sum, past which it does too

aten = torch.ops.aten
stored = torch.ops._inductor_test.realize.default  # a copy, whose input Inductor works out once


def native(traced: fx.GraphModule, examples: list[Any]) -> Any:
    """A function of a list of the graph's inputs, which must be laid out like `examples`."""
    _store_lone_numbers(traced.graph)
    on_cpu = all(each.is_cpu for each in examples)
    patches = {
        "cpp_wrapper": False,
        "size_asserts": False,
        "alignment_asserts": False,
        "compile_threads": 1,
        **FLAGS,
        "post_grad_custom_pre_pass": _Inline() if on_cpu else None,
    }
    compiled = torch._inductor.standalone_compile(
        fx.GraphModule({}, traced.graph),
        examples,
        dynamic_shapes="from_example_inputs",
        options={"config_patches": patches},
        donate_graph_module=True,
    )
    if not (on_cpu and PyCodeCache.modules):  # which is empty if the caches are turned off
        return lambda inputs: compiled(*inputs)
    return with_lasting_scratch(PyCodeCache.modules[-1])  # which has just been loaded


def _store_lone_numbers(graph: fx.Graph) -> None:
    """Inductor would work one, such as Adam's step size, out anew for each element it meets."""
    for node in list(graph.nodes):
        if _dims(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for lone in (each for each in node.all_input_nodes if _dims(each) == 0):
                with graph.inserting_before(node):
                    node.replace_input_with(lone, graph.call_function(stored, (lone,)))


def _dims(node: fx.Node) -> int | None:
    return getattr(node.meta.get("val"), "ndim", None)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` as sums, which compile to twice the speed of a small call to MKL.

    Inductor runs sums of one shape in one loop, so the `ROWS` of them share each load of `right`.
    """
    if 1 in (*left.shape, *right.shape):  # which can merge with its neighbours
        return (left.unsqueeze(-1) * right).sum(1)
    count = next(count for count in range(ROWS, 0, -1) if len(left) % count == 0)
    rows = stored(left).unflatten(0, (-1, count)).unbind(1)
    right = force_stride_order(right, (right.shape[1], 1))
    return torch.stack([(row.unsqueeze(-1) * right).sum(1) for row in rows], 1).flatten(0, 1)


def _is_small(match: Match) -> bool:
    left, right = (each.meta["val"] for each in match.args[-2:])
    sides = sorted([*left.shape, right.shape[1]])
    copied = 0 if right.is_contiguous() else right.numel()
    small = 0 < sides[0] * sides[1] <= SMALL and copied <= SMALL
    return left.dtype is torch.float32 and small and (len(right) <= LONG or sides[0] == 1)


class _Inline(CustomGraphPass):
    """Replaces the operators for which Inductor would leave its own code."""

    def __call__(self, graph: fx.Graph) -> None:
        patterns = PatternMatcherPass()

        def inline(pattern: CallFunction, by: Callable[..., Tensor], **options: Any) -> None:
            register = register_graph_pattern(pattern, pass_dict=patterns, **options)
            register(lambda match, *args: match.replace_by_example(by, args))

        inline(CallFunction(aten.mm.default, Arg(), Arg()), product, extra_check=_is_small)
        inline(
            CallFunction(aten.addmm.default, Arg(), Arg(), Arg(), beta=1, alpha=1),
            lambda bias, left, right: bias + product(left, right),
            extra_check=_is_small,
        )
        patterns.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
