"""Compiling kernels with Numba. Import this module lazily, because Numba is slow to import."""

import hashlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# Numba's annotation keeps the first parameter of an intrinsic, which callers do not pass.
define_intrinsic: Callable[[Any], Any] = intrinsic


def compile_kernel(function: Callable[..., int], signature: str) -> Callable[..., int]:
    """Return `function` compiled for `signature`, from the disk cache if possible."""
    # Numba numbers the cache files of a function without a lock, so concurrent processes can pair
    # one's index with another's machine code. A name for each variant makes that race harmless.
    code = function.__code__
    target = cpu_target.target_context.codegen().magic_tuple()
    # The `repr` of a nested function's code has an address, which differs between processes.
    constants = [getattr(constant, "co_code", constant) for constant in code.co_consts]
    variant = repr((signature, target, numba.__version__, code.co_code, constants))
    digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
    renamed = FunctionType(code, function.__globals__)
    renamed.__qualname__ = f"{function.__name__.lstrip('_')}_{digest}"
    try:
        return numba.njit(signature, nogil=True, cache=True)(renamed)
    except RuntimeError, OSError:  # no cache directory is writable, or the disk is full
        return numba.njit(signature, nogil=True)(renamed)


def get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@define_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. An invalid index has no effect."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = get_element_pointer(context, builder, array, *values)
        pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        # The flags select a read, all cache levels, and the data cache.
        arguments = [pointer, *map(ir.IntType(32), (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        builder.call(function, arguments)

    return types.void(array, types.uint64), generate_code
