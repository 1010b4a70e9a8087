"""A `Network` on a `TableEncoder` as one compiled call, and its gradient as another.

This is the CPU backend of those two classes. Their PyTorch code is the definition, runs on other
devices, and is what the tests hold these kernels to.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import njit
from numba.extending import register_jitable
from torch import Tensor

from imrl.nn.arrays import array
from imrl.nn.simd import put, row, total, where_positive, zeros

MAX_WIDTH = 128  # wider rows overflow the registers, and PyTorch's products are faster

Array = np.ndarray
Sizes = tuple[int, int, int]  # the second input's size, the depth, the output's size
# The table rows of every input, where each input's start, and its weights for the first rows.
Bags = tuple[Array, Array, Array]


@register_jitable
def unpack(dense: Any, hidden: int, sizes: Sizes) -> tuple[Any, Any, Any, Any]:
    """Views of a network's dense weights, which are one vector so that Adam sees one tensor.

    They are the second input's weights, the middle layers (each with its bias as a last row),
    the head's weights and the head's bias.
    """
    extra, depth, outputs = sizes
    middle = extra * hidden
    head = middle + (depth - 1) * (hidden + 1) * hidden
    bias = head + outputs * hidden
    return (
        dense[:middle].reshape(extra, hidden),
        dense[middle:head].reshape(depth - 1, hidden + 1, hidden),
        dense[head:bias].reshape(outputs, hidden),
        dense[bias:],
    )


@njit
def _aligned(depth: int, count: int, width: int) -> Array:
    """An empty array that starts on a cache line, so that no load straddles two."""
    size = depth * count * width
    room = np.empty(size + 16, np.float32)
    skip = -np.intp(room.ctypes.data // 4) % 16
    return room[skip : skip + size].reshape(depth, count, width)


@njit
def _product(out: Array, left: Array, right: Array, zero: Any) -> None:
    """`out = left @ right`, four rows at a time so that each row of `right` is loaded once."""
    last = len(left) - 1
    for i in range(0, len(left), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        first = second = third = fourth = zero
        for inner in range(left.shape[1]):
            weights = row(right, inner, zero)
            first += weights * left[i, inner]
            second += weights * left[np.uintp(j), inner]
            third += weights * left[np.uintp(k), inner]
            fourth += weights * left[np.uintp(m), inner]
        put(out, i, first)
        put(out, j, second)
        put(out, k, third)
        put(out, m, fourth)


@njit
def _dots(left: Array, right: Array, zero: Any) -> Array:
    """`left @ right.T`."""
    out = np.empty((len(left), len(right)), np.float32)
    for i in range(len(left)):
        values = row(left, i, zero)
        for j in range(len(right)):
            out[i, j] = total(values * row(right, j, zero))
    return out


@njit(inline="always")
def _look_up(table: Array, bags: Bags, i: int, zero: Any) -> Any:
    (rows, starts, numbers), value = bags, zero
    for at in range(starts[i], starts[i + 1]):
        value += row(table, rows[np.uintp(at)], zero)
    for j in range(numbers.shape[1]):
        value += row(table, j, zero) * numbers[i, j]
    return value


@njit
def _scatter(d_table: Array, bags: Bags, above: Array, zero: Any) -> None:
    rows, starts, numbers = bags
    _product(d_table, numbers.T, above, zero)
    for i in range(len(above)):
        value = row(above, i, zero)
        for at in range(starts[i], starts[i + 1]):
            index = rows[np.uintp(at)]
            put(d_table, index, row(d_table, index, zero) + value)


@njit
def _forward(
    table: Array, dense: Array, sizes: Sizes, bags: Bags, extra: Array, zero: Any
) -> tuple[Array, Array]:
    hidden = table.shape[1]
    side, middle, head, bias = unpack(dense, hidden, sizes)
    layers = _aligned(len(middle) + 1, len(extra), hidden)
    layer = layers[0]
    for i in range(len(layer)):
        value = _look_up(table, bags, i, zero)
        for j in range(len(side)):
            value += row(side, j, zero) * extra[i, j]
        put(layer, i, where_positive(value, value))
    for depth in range(len(middle)):
        layer, offset = layers[depth + 1], row(middle[depth], hidden, zero)
        _product(layer, layers[depth], middle[depth], zero)
        for i in range(len(layer)):
            value = row(layer, i, zero) + offset
            put(layer, i, where_positive(value, value))
    out = _dots(layer, head, zero)
    for i in range(len(out)):
        for j in range(len(bias)):
            out[i, j] += bias[j]
    return out, layers


@njit
def _backward(
    d_table: Array,
    dense: Array,
    sizes: Sizes,
    bags: Bags,
    extra: Array,
    layers: Array,
    d_out: Array,
    zero: Any,
) -> tuple[Array, Array]:
    hidden, d_dense = d_table.shape[1], np.zeros_like(dense)
    side, middle, head, _ = unpack(dense, hidden, sizes)
    d_side, d_middle, d_head, d_bias = unpack(d_dense, hidden, sizes)
    for i in range(len(d_out)):
        for j in range(len(d_bias)):
            d_bias[j] += d_out[i, j]
    _product(d_head, d_out.T, layers[-1], zero)
    above, weights, d_layers = d_out, head, _aligned(*layers.shape)
    for depth in range(len(middle), -1, -1):
        layer, here, summed = layers[depth], d_layers[depth], zero
        _product(here, above, weights, zero)
        for i in range(len(here)):
            value = where_positive(row(layer, i, zero), row(here, i, zero))
            summed += value
            put(here, i, value)
        above = here
        if depth:
            put(d_middle[depth - 1], hidden, summed)
            _product(d_middle[depth - 1], layers[depth - 1].T, here, zero)
            weights = _aligned(1, hidden, hidden)[0]
            for j in range(hidden):
                for k in range(hidden):
                    weights[j, k] = middle[depth - 1, k, j]
    _product(d_side, extra.T, above, zero)
    _scatter(d_table, bags, above, zero)
    return d_dense, _dots(above, side, zero)


@cache
def _kernels(width: int) -> SimpleNamespace:
    def forward(table: Array, dense: Array, sizes: Sizes, bags: Bags, extra: Array) -> Any:
        return _forward(table, dense, sizes, bags, extra, zeros(width))

    def backward(d_table: Array, inputs: Any, layers: Array, d_out: Array) -> Any:
        dense, sizes, bags, extra = inputs
        return _backward(d_table, dense, sizes, bags, extra, layers, d_out, zeros(width))

    def look_up(table: Array, bags: Bags) -> Array:
        out = np.empty((len(bags[2]), width), np.float32)
        for i in range(len(out)):
            put(out, i, _look_up(table, bags, i, zeros(width)))
        return out

    def scatter(d_table: Array, bags: Bags, d_out: Array) -> None:
        _scatter(d_table, bags, d_out, zeros(width))

    kernels = SimpleNamespace()
    for kernel in (forward, backward, look_up, scatter):
        # Cached code is linked by name, so two widths under one name could run each other's.
        kernel.__qualname__ = f"{kernel.__name__}_{width}"
        setattr(kernels, kernel.__name__, njit(cache=True)(kernel))
    return kernels


def suits(table: Tensor) -> bool:
    """Whether these kernels can run on `table`."""
    return table.is_cpu and table.dtype is torch.float32 and table.shape[1] <= MAX_WIDTH


def embed(table: Tensor, bags: Bags) -> Tensor:
    """The encoder alone, for each bag of table rows."""
    return _Embed.apply(table, bags)


def run(table: Tensor, dense: Tensor, sizes: Sizes, bags: Bags, extra: Tensor | None) -> Tensor:
    """The network's output for each bag of table rows, and each row of `extra`."""
    if torch.is_grad_enabled():
        return _Fused.apply(table, dense, extra, sizes, bags)
    return _evaluate(table, dense, extra, sizes, bags)[0]


def _evaluate(
    table: Tensor, dense: Tensor, extra: Tensor | None, sizes: Sizes, bags: Bags
) -> tuple[Tensor, Any, Array]:
    second = np.empty((len(bags[2]), 0), np.float32) if extra is None else array(extra)
    inputs, rows = (array(dense), sizes, bags, second), array(table)
    out, layers = _kernels(rows.shape[1]).forward(rows, *inputs)
    return torch.from_numpy(out), inputs, layers


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, bags: Bags) -> Tensor:
        ctx.shape, ctx.bags = table.shape, bags
        return torch.from_numpy(_kernels(table.shape[1]).look_up(array(table), bags))

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None]:
        d_table = torch.zeros(ctx.shape, dtype=torch.float32)
        _kernels(ctx.shape[1]).scatter(d_table.numpy(), ctx.bags, array(d_out[0]))
        return d_table, None


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, dense: Tensor, *rest: Any) -> Tensor:
        out, ctx.inputs, ctx.layers = _evaluate(table, dense, *rest)
        ctx.save_for_backward(table, dense)  # so that autograd notices a change in place
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_table = torch.zeros_like(ctx.saved_tensors[0])
        backward = _kernels(d_table.shape[1]).backward
        d_dense, d_extra = backward(d_table.numpy(), ctx.inputs, ctx.layers, array(d_out[0]))
        d_extra = torch.from_numpy(d_extra) if ctx.needs_input_grad[2] else None
        return d_table, torch.from_numpy(d_dense), d_extra, None, None
