"""A hint that memory will soon be read, which Numba does not give by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE_BYTES = 64
LINE_COLUMNS = LINE_BYTES // 4  # Of float32.


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """For reading, into the second-level cache, as data. Any address is harmless."""
    byte_pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte_pointer, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, byte_pointer), i32(0), i32(2), i32(1)])


def _prefetch(_typing: Any, array: Any, _element: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values = context.make_array(array)(context, builder, arguments[0])
        emit_prefetch(builder, builder.gep(values.data, [arguments[1]]))

    return types.void(array, types.int64), generate


# prefetch(array, element), where the elements are counted as if the array were flat.
prefetch: Any = intrinsic(_prefetch)
