"""Faster ways to a matrix product on a CPU than MKL, which Inductor would call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)

from imrl.nn.operators import register

ROWS = 8  # of a product, whose sums fill a CPU's adders and still fit its registers
SMALL = 128 * 128  # weights in a layer, past which a library's use of the cache wins
LONG = 512  # terms in a sum, past which it does too
LARGE = 2**21  # terms in all, which repay a call to oneDNN

aten = torch.ops.aten
stored = torch.ops._inductor_test.realize.default  # a copy, whose input Inductor works out once

# Inductor's own call to oneDNN takes only constant weights.
_LINEAR = register(
    "linear",
    "(Tensor inputs, Tensor weights) -> Tensor",
    lambda *two: torch.ops.mkldnn._linear_pointwise.default(*two, None, "none", [], ""),
    lambda inputs, weights: inputs.new_empty(len(inputs), len(weights)),
)


def by_sums(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` as sums, which compile to twice the speed of a small call to MKL.

    Inductor runs sums of one shape in one loop, so the `ROWS` of them share each load of `right`.
    """
    if 1 in (*left.shape, *right.shape):  # which can merge with its neighbours
        return (left.unsqueeze(-1) * right).sum(1)
    count = next(count for count in range(ROWS, 0, -1) if len(left) % count == 0)
    rows, right = stored(left).unflatten(0, (-1, count)).unbind(1), _dense(right)
    return torch.stack([(row.unsqueeze(-1) * right).sum(1) for row in rows], 1).flatten(0, 1)


def by_onednn(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, at twice the speed where `mkl_is_slow`."""
    return _LINEAR(_dense(left), _dense(right.T))


def mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's CPUs."""
    cpu = torch.cpu.get_capabilities()
    return cpu.get("avx512_f", False) and "AMD" in cpu["cpu_name"]


def _dense(matrix: Tensor) -> Tensor:
    """Inductor takes `contiguous` as a mere hint."""
    return force_stride_order(matrix, (matrix.shape[1], 1))


def _way(match: Match) -> Callable[[Tensor, Tensor], Tensor] | None:
    left, right = (each.meta["val"] for each in match.args[-2:])
    sides = sorted([*left.shape, right.shape[1]])
    if left.dtype is not torch.float32:
        return None
    copied = 0 if right.is_contiguous() else right.numel()
    small = 0 < sides[0] * sides[1] <= SMALL and copied <= SMALL
    if small and (len(right) <= LONG or sides[0] == 1):
        return by_sums
    return by_onednn if math.prod(sides) >= LARGE and mkl_is_slow() else None


def _replace(match: Match, *inputs: fx.Node) -> None:
    if way := _way(match):
        whole = way if len(inputs) == 2 else lambda bias, left, right: bias + way(left, right)
        match.replace_by_example(whole, inputs)


class FasterProducts(CustomGraphPass):
    """Gives each product in a graph, with or without a bias, its fastest way."""

    def __call__(self, graph: fx.Graph) -> None:
        patterns = PatternMatcherPass()
        plain = CallFunction(aten.mm.default, Arg(), Arg())
        biased = CallFunction(aten.addmm.default, Arg(), Arg(), Arg(), beta=1, alpha=1)
        for pattern in (plain, biased):
            register_graph_pattern(pattern, pass_dict=patterns)(_replace)
        patterns.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), extra=str(mkl_is_slow()))
