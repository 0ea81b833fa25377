"""Streams H3 with random weights from its first chunk, and prints each chunk's time and the peak memory.

The benchmark's cases time one later chunk. The first chunk and the first slide are other programs, and a card
must hold them too.
"""

import argparse
import os
import time
from collections.abc import Sequence

import jax
import numpy as np

import rtcwm_jax as rj
from benchmarks.random_models import abstract_model, filled, h3_inputs
from benchmarks.sizes import REAL, SMALL

CHUNKS = 9  # The window first slides in the seventh.


def _peak() -> str:
    stats = jax.devices()[0].memory_stats()  # A CPU has none.
    return f", peak {stats['peak_bytes_in_use'] / 2**30:.1f} GiB so far" if stats else ""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.h3_stream", description=__doc__)
    parser.add_argument("--quantize", action="store_true", help="keep the caches in 8 bits")
    parser.add_argument("--small", action="store_true", help="use toy sizes, which a CPU can run")
    flags = parser.parse_args(arguments)
    config, noise, proxy, text, options = h3_inputs(SMALL if flags.small else REAL, flags.quantize)
    model = filled(abstract_model(rj.models.H3, config))
    stream = model.start(text, noise.shape[-2:], **options)
    print(f"{jax.devices()[0].device_kind}: {stream}. Chunks 1, 2 and 7 include compiling.", flush=True)
    for number, key in enumerate(jax.random.split(jax.random.key(0), CHUNKS), 1):
        start = time.perf_counter()
        chunk, stream = jax.block_until_ready(model.generate(stream, key, proxy))
        seconds = time.perf_counter() - start
        if not np.isfinite(np.asarray(chunk)).all():
            raise SystemExit(f"chunk {number} is not finite")
        print(f"chunk {number}: {seconds:.2f} s{_peak()}", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    main()
