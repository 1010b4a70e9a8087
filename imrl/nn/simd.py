"""A Numba value that holds one row of a float32 matrix in vector registers.

Numba keeps arrays in memory, which makes a small matrix product twice as slow as it need be.
A row's width is part of its type: kernels start from `zeros(width)`, with a constant width, and
pass that on as the `like` of `row`. Rows support `+` and `*`, and `row * number`.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FUSE = ["contract"]  # lets a product and a sum become one instruction


class Row(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"Row({width})")
        self.width = width


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Row) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix, index, like = args
    array = context.make_array(signature.args[0])(context, builder, matrix)
    first = cgutils.get_item_pointer(
        context, builder, signature.args[0], array, [index, index.type(0)]
    )
    return builder.bitcast(first, like.type.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    """A row of zeros."""
    kind = Row(width.literal_value)
    return kind(width), lambda context, *_: context.get_value_type(kind)(None)


@intrinsic
def row(_: Any, matrix: Any, index: Any, like: Row) -> Any:
    """`matrix[index]`, for a C-ordered matrix as wide as `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4, typ=args[2].type)

    return like(matrix, types.intp, like), emit


@intrinsic
def put(_: Any, matrix: Any, index: Any, value: Row) -> Any:
    """`matrix[index] = value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(matrix, types.intp, value), emit


@intrinsic
def where_positive(_: Any, test: Row, value: Row) -> Any:
    """`value`, but 0 where `test <= 0`. A NaN passes, as it does through PyTorch's ReLU."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        nothing = args[0].type(None)
        return builder.select(builder.fcmp_unordered(">", args[0], nothing), args[1], nothing)

    return value(test, value), emit


@intrinsic
def total(_: Any, value: Row) -> Any:
    """The sum of a row's numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number, name = ir.FloatType(), f"llvm.vector.reduce.fadd.v{value.width}f32"
        kind = ir.FunctionType(number, [number, args[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [number(0), args[0]], fastmath=["reassoc"])

    return types.float32(value), emit


@intrinsic
def _add(_: Any, left: Row, right: Row) -> Any:
    return left(left, right), lambda _, builder, __, args: builder.fadd(*args, flags=_FUSE)


@intrinsic
def _multiply(_: Any, left: Row, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, factor = args
        if not isinstance(right, Row):
            lanes = ir.VectorType(ir.IntType(32), left.width)(None)
            factor = builder.insert_element(vector.type(None), factor, ir.IntType(32)(0))
            factor = builder.shuffle_vector(factor, factor, lanes)
        return builder.fmul(vector, factor, flags=_FUSE)

    return left(left, right if isinstance(right, Row) else types.float32), emit


@overload(operator.add)
@overload(operator.iadd)
def _plus(left: Any, right: Any) -> Any:
    def plus(left: Any, right: Any) -> Any:
        return _add(left, right)

    return plus if isinstance(left, Row) else None


@overload(operator.mul)
def _times(left: Any, right: Any) -> Any:
    def times(left: Any, right: Any) -> Any:
        return _multiply(left, right)

    return times if isinstance(left, Row) else None
