"""Makes the settings that JAX and torch must see before they start, and then runs the benchmark."""

import os
import signal
import sys

if __name__ == "__main__":
    # JAX takes memory only as it needs it, which leaves the rest to torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    # A cache on disk would hide the time to compile.
    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
    # Workers are forked, so no import may start CUDA by asking whether there is a GPU.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # Cases compile side by side already, and a pool of compilers takes longer to start than it saves.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # JAX's matmuls go to cuBLAS, as torch's do, which also spares most of a minute of tuning.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}".strip()

    # As with Ctrl-C, the workers end too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from benchmarks.run import main

    sys.exit(main())
