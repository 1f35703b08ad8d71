"""A bundle's program on a device. It needs JAX and NumPy alone."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np
from jaxlib import xla_client

from benchmarks.portable import bundle

# XLA leaves convolutions out of its CUDA graphs, so the host launches them one by one.
_CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
}
# XLA would compile dozens of Triton kernels for each product, which takes minutes in all.
_QUICK_COMPILING = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}


def start() -> Any:
    """JAX's first device, whose memory is taken only as it is needed."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    return jax.devices()[0]


def is_cuda(device: Any) -> bool:
    return "cuda" in device.client.platform_version


def with_own_stream(device: Any) -> Any:
    """The same GPU through a new client, so that its kernels overlap with those of others."""
    if not is_cuda(device):
        return device
    return xla_client.make_c_api_client("cuda", {"preallocate": False}).local_devices()[0]


class Loaded:
    """A compiled program, with the variables that it updates."""

    def __init__(
        self,
        folder: Path,
        name: str,
        arrays: dict[str, np.ndarray],
        device: Any,
        cuda_graphs: bool = False,
    ) -> None:
        self.facts, self._device = bundle.read_json(folder / f"{name}.json"), device
        flags = (
            _QUICK_COMPILING | (_CUDA_GRAPHS if cuda_graphs else {}) if is_cuda(device) else None
        )
        options = jax.extend.backend.get_compile_options(1, 1, env_options_overrides=flags)
        options.executable_build_options.use_spmd_partitioning = False
        text = bundle.read_program(folder, name)
        self._program = device.client.compile_and_load(text, [device], options)
        count = sum(key.startswith("input_") for key in arrays)
        stored = [bundle.unpacked(arrays[f"input_{n}"], n) for n in range(count)]
        self.inputs = jax.device_put(stored, device)

    def __call__(self, *arguments: Any) -> list[Any]:
        self.inputs[: len(arguments)] = [jax.device_put(a, self._device) for a in arguments]
        outputs = self._program.execute(self.inputs)
        for output, place in self.facts["updates"]:
            self.inputs[place] = outputs[output]
        return outputs
