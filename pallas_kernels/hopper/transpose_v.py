"""Transposing a tile of 8-bit V in shared memory, in the producer, as FlashAttention-3 does for FP8.

An 8-bit wgmma cannot transpose its operands, so P V needs V as [dim, keys]. Doing that here lets a cache keep
its usual layout. Each 16 keys come out in the order 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, which is how the
threads of an accumulator hold them, so that P becomes an operand with no shuffle (see `wgmma.as_operand`).
"""

from typing import Any

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import Ref
from pallas_kernels.private_jax import interpreting

# A warp takes 32 keys, 16 channels at a time. ldmatrix transposes pairs of bytes, and prmt parts the pairs.
_ADDRESSES = [
    ".reg .b32 thread, low, odd, row, chunk, source, target, at, first, second, a<32>, b<4>",
    "mov.u32 thread, %tid.x",
    "and.b32 row, thread, 127",
    "and.b32 low, thread, 7",
    "mad.lo.s32 source, row, 128, $0",
    "mad.lo.s32 source, low, 16, source",  # This is the swizzle.
    # Half of a matrix's rows are even channels and half are odd ones, or they would share banks.
    "bfe.u32 odd, thread, 2, 1",
    "bfe.u32 at, thread, 3, 1",
    "xor.b32 odd, odd, at",
    "mad.lo.s32 row, low, 2, odd",
    "bfe.u32 chunk, thread, 4, 3",
    "and.b32 at, row, 7",
    "xor.b32 chunk, chunk, at",
    "mad.lo.s32 target, row, 128, $1",
    "mad.lo.s32 target, chunk, 16, target",
    "bfe.u32 at, thread, 4, 1",
    "mad.lo.s32 first, at, 0x1111, 0x6420",
    "xor.b32 second, first, 0x1111",
]


_AT_ONCE = 2  # This many loads are in flight together. Each takes four of the producer's few registers.


def _load(index: int) -> list[str]:
    registers = ", ".join(f"a{4 * index + i}" for i in range(4))
    return [
        f"xor.b32 at, source, {16 * index}",
        f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{registers}}}, [at]",
    ]


def _store(index: int) -> list[str]:
    a = 4 * index
    return [
        *(f"prmt.b32 b{i}, a{a + (i & 2)}, a{a + (i | 1)}, {('first', 'second')[i & 1]}" for i in range(4)),
        f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [target + {2048 * index}], {{b0, b1, b2, b3}}",
    ]


def transpose(source: Ref, target: Ref) -> None:
    """Writes a [1, 128 keys, 128 channels] tile as [1, 128 channels, 128 keys]."""
    if interpreting():
        target[0] = source[0].T
        return
    lines = [*_ADDRESSES]
    for index in range(8 + _AT_ONCE):
        lines += (_store(index - _AT_ONCE) if index >= _AT_ONCE else []) + (_load(index) if index < 8 else [])

    def emit(source: Any, target: Any) -> None:
        ptx.assemble(lines, [ptx.address(source), ptx.address(target)])

    ptx.inlined(emit, source, target)
