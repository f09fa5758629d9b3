"""Operations on unsigned 64-bit words that a processor has and Numba lacks."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD, _DOUBLE_WORD = ir.IntType(64), ir.IntType(128)


def _reader(bits: int) -> Callable[..., Any]:
    @intrinsic
    def read(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(pointer, align=1), _WORD)

        return types.uint64(types.int64), generate

    return read


read8, read32, read64 = _reader(8), _reader(32), _reader(64)
"""These return the little-endian number at an address, which need not be aligned."""


def _high_product(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.mul(*(builder.zext(argument, _DOUBLE_WORD) for argument in arguments))
        return builder.trunc(builder.lshr(product, _DOUBLE_WORD(64)), _WORD)

    return types.uint64(types.uint64, types.uint64), generate


def _swap_bytes(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(arguments[0])

    return types.uint64(types.uint64), generate


high_product: Callable[..., Any] = intrinsic(_high_product)
"""Returns the upper 64 bits of the product of two words."""
swap_bytes: Callable[..., Any] = intrinsic(_swap_bytes)
"""Returns a word with its bytes in the opposite order."""
