"""What the TPU compiler says of the real span: `python -m benchmarks.tpu_compiler`. It needs no TPU.

Nothing here runs or is timed.
"""

import argparse
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from benchmarks.jax_programs import with_backward
from benchmarks.layouts import capacity_for, training_span
from benchmarks.sizes import REAL
from pallas_kernels.splash.kernels import KEYS_AT_ONCE
from pallas_kernels.splash.plan import Tile, largest_tile

GENERATIONS = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}
KERNELS = ("fwd", "dq", "dkv")
SPAN = training_span(REAL)
CAPACITY = capacity_for(SPAN.rows)
# Without these, libtpu asks a cloud's metadata server what machine this is.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def tpu_mesh(topology: str, shape: tuple[int, int, int] = (1, 1, 1)) -> Mesh:
    """Chips that exist only for the compiler. One process at a time can load it."""
    if jax.config.jax_platforms == "cpu":
        os.environ.update(_OFFLINE)
    elif "tpu" not in (jax.config.jax_platforms or ""):
        raise RuntimeError(
            f"set JAX_PLATFORMS=cpu, or tpu,cpu on a TPU host; got {jax.config.jax_platforms!r}"
        )
    chips = topologies.get_topology_desc(topology, "tpu").devices[: math.prod(shape)]
    return Mesh(np.reshape(chips, shape), ("batch", "rows", "heads"))


def compile_on(mesh: Mesh, function: Callable[..., Any], *arguments: Any) -> Any:
    """Arguments without a sharding are whole on every chip. The mesh tells splash the generation."""

    def place(x: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None) or NamedSharding(mesh, P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*jax.tree.map(place, arguments)).compile()


def compile_span(mesh: Mesh) -> Any:
    """Forward and backward through `auto`, with a traced caption length and a sample per batch shard."""
    batch = mesh.shape["batch"]
    sharding = NamedSharding(mesh, P(*mesh.axis_names)) if mesh.size > 1 else None
    x = jax.ShapeDtypeStruct((batch, CAPACITY, REAL.heads, REAL.dim), jnp.bfloat16, sharding=sharding)

    def attend(q: Any, k: Any, v: Any, head_rows: Any) -> Any:
        return rj.attention(q, k, v, SPAN.mask(CAPACITY, head_rows), sharding=sharding)

    return compile_on(mesh, with_backward(attend), x, x, x, x, np.zeros(batch, np.int32))


def collectives(compiled: Any) -> list[tuple[str, int]]:
    """Each collective in a compiled program, with the bytes of its result on one device."""

    def size(result: str) -> int:
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        return sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays
        )

    return [(name, size(result)) for result, name in _COLLECTIVE.findall(compiled.as_text())]


def _compile_unmasked(mesh: Mesh, tile: Tile) -> Any:
    """Splash as it ships, with no mask, on the same tiles."""
    rows = CAPACITY + -CAPACITY % max(tile)
    sizes = splash_attention.BlockSizes(*tile, KEYS_AT_ONCE, *tile, KEYS_AT_ONCE, *tile)
    everything = splash_attention.MultiHeadMask([splash_attention.FullMask((rows, rows))] * REAL.heads)
    kernel = splash_attention.make_splash_mha_single_device(everything, block_sizes=sizes)
    x = jax.ShapeDtypeStruct((REAL.heads, rows, REAL.dim), jnp.bfloat16)
    return compile_on(mesh, with_backward(lambda q, k, v, _: kernel(q, k, v)), x, x, x, x, None)


def _take_bundles(dump: Path) -> list[int]:
    """The instruction bundles of each kernel just compiled. Empties the dump, which is large."""
    counts = []
    for kernel in KERNELS:
        (analysis,) = dump.glob(f"*splash_mha_{kernel}_*schedule-analysis_final_bundles.txt")
        counts.append(int(re.findall(r"total scheduled bundles:\s*(\d+)", analysis.read_text())[0]))
    for path in dump.iterdir():
        path.unlink()
    return counts


def print_bundles() -> None:
    with tempfile.TemporaryDirectory() as dump:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        print(
            "| Chip | Tile | Tiles visited | Of those, partial | forward | dq | dk and dv |\n"
            + "|---" * 7
            + "|"
        )
        for name, topology in GENERATIONS.items():
            mesh = tpu_mesh(topology)
            tile = largest_tile(mesh.devices.flat[0].device_kind, REAL.dim, 2)
            full, partial = map(np.asarray, SPAN.mask(CAPACITY).tiles(*tile))
            compile_span(mesh)
            ours = _take_bundles(Path(dump))
            _compile_unmasked(mesh, tile)
            pairs = zip(ours, _take_bundles(Path(dump)), strict=True)
            costs = " | ".join(f"{masked} / {plain} = {masked / plain:.3f}" for masked, plain in pairs)
            shares = f"{(full | partial).mean():.1%} | {partial.sum() / (full | partial).sum():.1%}"
            print(f"| {name} | {tile.q} x {tile.kv} | {shares} | {costs} |", flush=True)


def print_memory() -> None:
    cases = [(topology, (1, 1, 1)) for topology in GENERATIONS.values()]
    cases += [("v6e:2x4", shape) for shape in ((1, 1, 8), (1, 8, 1))]
    cases += [("v6e:8x8", shape) for shape in ((1, 8, 8), (1, 64, 1), (8, 8, 1))]
    print("| Chips | batch x rows x heads | Arguments | Results | Temporaries | Sent | Collectives |")
    print("|---" * 7 + "|")
    for topology, shape in cases:
        compiled = compile_span(tpu_mesh(topology, shape))
        memory, found = compiled.memory_analysis(), collectives(compiled)
        # A device keeps its own share of an all-to-all.
        sent = sum(size for _, size in found) * (1 - 1 / shape[1])
        sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes, sent
        kinds = [name for name, _ in found]
        cells = [
            f"{math.prod(shape)} {topology.split(':')[0]}",
            " x ".join(map(str, shape)),
            *(f"{size / 1e6:.0f} MB" for size in sizes),
            ", ".join(f"{kinds.count(name)} {name}" for name in sorted(set(kinds))) or "none",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tables = {"bundles": print_bundles, "memory": print_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    jax.config.update("jax_platforms", "cpu")
    tables[parser.parse_args().table]()
