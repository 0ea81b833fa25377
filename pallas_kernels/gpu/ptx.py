"""Inline PTX, and the few steps between threads for which Pallas has no operation.

JAX's GPU interpreter cannot run inlined code, so each use has a stand-in in plain operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Bool, Float32, Shaped

from pallas_kernels.operands import Index
from pallas_kernels.private_jax import interpreting, wgmma_fragment

Ref = Any
Accumulator = Float32[Array, "rows columns"]  # It is a matmul's result, in a warpgroup's registers.

SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
# These are the register layouts of an accumulator, of a value for each of its rows, and for each column.
ACCUMULATOR, PER_ROW, PER_COLUMN = (
    plgpu.Layout.WGMMA,
    plgpu.Layout.WGMMA.reduce(1),
    plgpu.Layout.WGMMA.reduce(0),
)
# jax 0.11 has no such field, and does not need it.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})  # type: ignore[arg-type]


def in_registers(x: Array | Ref) -> bool:
    return isinstance(jax.typeof(getattr(x, "ref", x)), jax.core.ShapedArray)


def inlined(
    emit: Callable[..., Any],
    *arguments: Array | Ref,
    returns: Array | jax.ShapeDtypeStruct | None = None,
    read_only: Ref = None,
) -> Any:
    """Lowers to the MLIR that `emit(*arguments)` builds.

    Arrays must be scalars, `PER_ROW` or `ACCUMULATOR`, and tiles in shared memory must be swizzled.
    If an argument is a ref to a kernel's input, it must also be given as `read_only`.
    """

    def kind(x: Array | Ref) -> Any:
        if in_registers(x):
            return PER_ROW if x.ndim == 1 else ACCUMULATOR
        if x is read_only:
            return _READ_ONLY
        is_tile = x.dtype.itemsize <= 2 and jax.typeof(getattr(x, "ref", x)).memory_space == plgpu.SMEM
        return plgpu.RefType(SWIZZLED if is_tile else ())

    kinds = tuple(map(kind, arguments))
    result = (
        None if returns is None else plgpu.ShapeDtypeStruct(returns.shape, returns.dtype, layout=ACCUMULATOR)
    )
    return plgpu.inline_mgpu(arg_types=kinds, return_type=result)(lambda _, *x: emit(*x))(*arguments)


def assemble(
    lines: Sequence[str], inputs: Sequence[ir.Value], results: str = "", updates: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    """Emits inline PTX. `results` has an "f" or an "r" for each; they start as `updates`, if given.

    In `lines`, the results are numbered from $0, and the inputs after them.
    """
    types = {"f": ir.F32Type.get(), "r": _integer(32), "l": _integer(64)}
    letters = {kind: letter for letter, kind in types.items()}
    constraints = [*(f"={x}" for x in results), *(letters[x.type] for x in inputs), *range(len(updates))]
    kinds = [types[letter] for letter in results]
    whole = llvm.StructType.get_literal(kinds) if kinds[1:] else next(iter(kinds), None)
    done = llvm.inline_asm(
        whole,
        [*inputs, *updates],
        "{\n" + "".join(f"{line};\n" for line in lines) + "}",
        ",".join(map(str, constraints)),
        has_side_effects=True,
        convergent=True,
    )
    if len(kinds) < 2:
        return [done][: len(kinds)]
    return [llvm.extractvalue(kind, done, [index]) for index, kind in enumerate(kinds)]


def operands(first: int, count: int) -> str:
    """Spells a PTX vector of consecutive operands."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def address(ref: ir.Value) -> ir.Value:
    """Returns the address, which has 32 bits in shared memory and 64 in global."""
    return llvm.ptrtoint(_integer(32 if mgpu.utils.is_smem_ref(ref) else 64), mgpu.utils.memref_ptr(ref))


def slab_bytes(tile: ir.Value) -> int:
    return mgpu.utils.bytewidth(tile.type.element_type) * tile.type.get_strides_and_offset()[0][0]


def thread() -> ir.Value:
    """Returns the thread's number in its warpgroup."""
    return arith.andi(mgpu.thread_idx(), mgpu.c(127, _integer(32)))


def registers(tile: mgpu.FragmentedArray) -> list[ir.Value]:
    """Lists a thread's fragment: for each 8 columns, two values of its upper row and two of its lower."""
    pairs = tile.registers.flat
    if isinstance(tile.mlir_dtype, ir.F32Type):
        return [vector.extract(pair, [], [index]) for pair in pairs for index in range(pair.type.shape[0])]
    return [mgpu.utils.bitcast(pair, _integer(32)) for pair in pairs]


def as_accumulator(values: Sequence[ir.Value], rows: int = 64) -> mgpu.FragmentedArray:
    """Undoes `registers`, for float32 and int32."""
    kind, pairs = ir.VectorType.get((2,), values[0].type), np.empty(len(values) // 2, object)
    pairs[:] = [vector.from_elements(kind, values[i : i + 2]) for i in range(0, len(values), 2)]
    shape = mgpu.WGMMA_LAYOUT.registers_shape((rows, 128 * len(values) // rows))
    return wgmma_fragment(pairs.reshape(shape))


def as_words(words: Sequence[ir.Value]) -> mgpu.FragmentedArray:
    """Undoes `registers` for 64 rows of 16 bits. It calls them bfloat16, whatever their bits mean."""
    pairs = np.empty(len(words), object)
    pairs[:] = [mgpu.utils.bitcast(word, ir.VectorType.get((2,), ir.BF16Type.get())) for word in words]
    return wgmma_fragment(pairs.reshape(mgpu.WGMMA_LAYOUT.registers_shape((64, 4 * len(words)))))


_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def _scalar(lines: Sequence[str], *inputs: ir.Value, result: Any = _INDEX) -> mgpu.FragmentedArray:
    (value,) = assemble(lines, inputs, "r" if result.dtype == jnp.int32 else "f")
    return mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(result.dtype))


def uniform(value: Shaped[Array, ""]) -> Shaped[Array, ""]:
    """Shows ptxas that the value is warp-uniform, so that what follows from it can use uniform registers."""
    if interpreting():
        return value
    lines = ["shfl.sync.idx.b32 $0, $1, 0, 31, -1"]
    kind = jax.ShapeDtypeStruct((), value.dtype)
    return inlined(lambda x: _scalar(lines, x.registers.item(), result=kind), value, returns=kind)


def atomic_increment(counters: Ref, index: Index | int, broadcast: Ref, *, acq_rel: bool = False) -> Index:
    """Adds 1 to a counter in global memory, once for the whole warpgroup, and returns its old value.

    With `acq_rel`, it also sees all that was written before the earlier increments. `broadcast` is the
    int32[1] in shared memory through which the value reaches all threads.
    """
    if interpreting():
        number = counters[index]
        counters[index] = number + 1
        return number.astype(jnp.int32)
    lines = [
        ".reg .pred first",
        "setp.eq.u32 first, $3, 0",
        "bar.sync $4, 128",
        f"@first atom.{'acq_rel' if acq_rel else 'relaxed'}.gpu.global.add.s32 $0, [$1], 1",
        "@first st.shared.s32 [$2], $0",
        "bar.sync $4, 128",
        "ld.shared.s32 $0, [$2]",
    ]

    def emit(counter: ir.Value, broadcast: ir.Value) -> mgpu.FragmentedArray:
        barrier = mgpu.utils.warpgroup_barrier_idx(sync=False)
        return _scalar(lines, address(counter), address(broadcast), thread(), barrier)

    return uniform(inlined(emit, counters.at[jax.ds(index, 1)], broadcast, returns=_INDEX))


def all_below(values: Float32[Array, "64 8"], limit: float, *, per_warp: bool = False) -> Bool[Array, ""]:
    """Votes over the warpgroup or, with no barrier, over each warp's 16 rows. NaN is below nothing."""
    if interpreting():
        return (values < limit).all()
    lines = [
        ".reg .pred below",
        f"setp.lt.f32 below, $2, {limit:e}",
        *(f"setp.lt.and.f32 below, ${index}, {limit:e}, below" for index in (3, 4, 5)),
        "vote.sync.all.pred below, below, -1" if per_warp else "bar.red.and.pred below, $1, 128, below",
        "selp.s32 $0, 1, 0, below",
    ]

    def emit(values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _scalar(lines, mgpu.utils.warpgroup_barrier_idx(sync=False), *registers(values))

    below = inlined(emit, values, returns=_INDEX)
    return (below if per_warp else uniform(below)) == 1


def fence_proxy_async() -> None:
    """Orders a thread's own reads and writes of shared memory before TMA's and wgmma's later ones.

    It is `plgpu.commit_smem` without the wait for the other threads, for use before a barrier's arrival.
    """
    if interpreting():
        return plgpu.commit_smem()
    return inlined(lambda: assemble(["fence.proxy.async.shared::cta"], []))


def end_basic_block() -> None:
    """Ends the basic block. ptxas moves a wgmma's wait above all arithmetic in the wait's own block."""
    if not interpreting():
        lines = [
            ".reg .pred never",
            "again: setp.gt.u32 never, $0, 1024",
            "@never nanosleep.u32 1",
            "@never bra.uni again",
        ]
        inlined(lambda: assemble(lines, [mgpu.utils.warpgroup_barrier_idx(sync=True)]))


def prevent_branch_merge() -> None:
    """Keeps a branch from being merged with a similar one, which would keep both's addresses in registers."""
    if not interpreting():
        inlined(lambda: assemble([".reg .b32 unused"], []))
