"""A product with a matrix of zeros and ones, of which only the places of the ones are listed.

Row `i` has its ones at `rows[spans[i, 0] : spans[i, 1]]`, and at least one. The kernels treat a run
of columns as one value, which stays in the CPU's registers. A loop over those columns would store
each partial sum, since two arrays might overlap.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import get_item_pointer
from numba.extending import intrinsic, models, register_model
from torch import Tensor

LONGEST = 128  # run of columns, which fills AVX2's registers


def product(values: Tensor, rows: Tensor, spans: Tensor, size: int, transposed: bool) -> Tensor:
    """The matrix times `values`, or its transpose times them. The result has `size` rows."""
    width = values.shape[1]
    result = values.new_empty(size, width)
    kernel = _kernels(min(LONGEST, 2 ** (width.bit_length() - 1)))[transposed]
    kernel(result.numpy(), values.contiguous().numpy(), rows.numpy(), spans.numpy())
    return result


@cache
def _kernels(length: int) -> tuple[Any, Any]:
    """For runs of `length` columns. The last run may do some columns again."""

    def gather(sums: np.ndarray, table: np.ndarray, rows: np.ndarray, spans: np.ndarray) -> None:
        for i in range(len(spans)):
            for first in range(0, sums.shape[1], length):
                j = min(first, sums.shape[1] - length)
                total = _load(table, rows[np.uintp(spans[i, 0])], j, length)
                for at in range(spans[i, 0] + 1, spans[i, 1]):
                    total = _add(total, _load(table, rows[np.uintp(at)], j, length))
                _store(sums, i, j, total)

    def scatter(table: np.ndarray, values: np.ndarray, rows: np.ndarray, spans: np.ndarray) -> None:
        zeros = np.zeros((1, length), table.dtype)
        for first in range(0, table.shape[1], length):
            j = min(first, table.shape[1] - length)
            for row in range(len(table)):
                _store(table, row, j, _load(zeros, 0, 0, length))
            for i in range(len(spans)):
                value = _load(values, i, j, length)
                for at in range(spans[i, 0], spans[i, 1]):
                    row = rows[np.uintp(at)]
                    _store(table, row, j, _add(_load(table, row, j, length), value))

    for kernel in (gather, scatter):  # under one name, Numba's cache could mix lengths up
        kernel.__qualname__ = f"{kernel.__name__}_{length}"
    return njit(gather, cache=True), njit(scatter, cache=True)


class _Run(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Run({dtype}, {length})")


@register_model(_Run)
class _AsVector(models.PrimitiveModel):
    def __init__(self, manager: Any, run: _Run) -> None:
        number = manager.lookup(run.dtype).get_value_type()
        super().__init__(manager, run, ir.VectorType(number, run.length))


def _address(context: Any, builder: Any, matrix: Any, args: Any, run: _Run) -> Any:
    array = context.make_array(matrix)(context, builder, args[0])
    first = get_item_pointer(context, builder, matrix, array, args[1:3])
    return builder.bitcast(first, context.get_value_type(run).as_pointer())


@intrinsic(prefer_literal=True)
def _load(_: Any, matrix: Any, i: Any, j: Any, length: Any) -> Any:
    """`matrix[i, j : j + length]`, for a constant `length`."""
    run = _Run(matrix.dtype, length.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, matrix, args, run), align=1)

    return run(matrix, types.intp, types.intp, length), emit


@intrinsic
def _store(_: Any, matrix: Any, i: Any, j: Any, run: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, matrix, args, run), align=1)

    return types.void(matrix, types.intp, types.intp, run), emit


@intrinsic
def _add(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda context, builder, _, args: builder.fadd(*args)
