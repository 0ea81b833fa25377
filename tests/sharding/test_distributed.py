"""Two processes, joined on loopback, share one span. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from tests.helpers.attention import TOY, TOY_SPAN, assert_accurate, both_passes, dense_span, random_inputs
from tests.helpers.paths import ROOT

PROCESSES, DEVICES_EACH, CAPACITY = 2, 2, 404


def span_inputs():
    return random_inputs(CAPACITY, heads=4, dim=8, dtype=np.float32)


def take_part(port, process, folder):
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, PROCESSES, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), P(None, "rows"))
    own_rows = (np.split(x, PROCESSES, axis=1)[process] for x in span_inputs())
    inputs = [jax.make_array_from_process_local_data(sharding, x) for x in own_rows]
    mask = rj.df_mask(*TOY_SPAN, geometry=TOY, capacity=CAPACITY)
    results = both_passes(*inputs, mask, backend="xla", sharding=sharding)
    assert not any(x.is_fully_addressable for x in results)
    np.save(folder / f"{process}.npy", multihost_utils.process_allgather(results, tiled=True))


def test_two_processes_compute_one_spans_gradients(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(port), str(process), tmp_path],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"},
        )
        for process in range(PROCESSES)
    ]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * PROCESSES
    finally:
        for process in processes:
            process.kill()
    first, second = (np.load(tmp_path / f"{process}.npy") for process in range(PROCESSES))
    np.testing.assert_array_equal(first, second)
    assert_accurate(first, *span_inputs(), dense_span(*TOY_SPAN, capacity=CAPACITY))


if __name__ == "__main__":
    take_part(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
