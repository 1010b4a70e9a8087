"""A whole row of a matrix as one value in Numba, which can then stay in the CPU's registers.

A loop over the row would store each partial sum, since two arrays might overlap. A matrix must be
contiguous, and `width` must be a constant that equals its number of columns.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


class Row(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Row({dtype}, {width})")


@register_model(Row)
class _Vector(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        number = manager.lookup(row.dtype).get_value_type()
        super().__init__(manager, row, ir.VectorType(number, row.width))


def _address(context: Any, builder: Any, signature: Any, args: Any, row: Row) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    first = builder.gep(matrix.data, [builder.mul(args[1], args[1].type(row.width))])
    return builder.bitcast(first, context.get_value_type(row).as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, at: Any, width: Any) -> Any:
    """`matrix[at]`."""
    row = Row(matrix.dtype, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, row), align=1)

    return row(matrix, types.intp, width), emit


@intrinsic
def store(_: Any, matrix: Any, at: Any, row: Any) -> Any:
    """`matrix[at] = row`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, row), align=1)

    return types.void(matrix, types.intp, row), emit


@intrinsic
def plus(_: Any, left: Any, right: Any) -> Any:
    """`left + right`."""
    return left(left, right), lambda context, builder, signature, args: builder.fadd(*args)
