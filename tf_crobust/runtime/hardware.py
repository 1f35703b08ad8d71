"""Choose the execution path for the devices at hand."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config as tf_config

from tf_crobust.config import STRATEGIES
from tf_crobust.errors import UserError, check_choice
from tf_crobust.runtime import cluster

# Set to 0, it keeps XLA off, as --noxla does.
XLA_VARIABLE = "CROBUST_XLA"
# Keras 2 does not mark these as Keras 3 does.
_LAYERS_WITHOUT_XLA = ("RandomRotation", "RandomTranslation", "RandomZoom")
_JOBS = ("chief", "worker")
_BFLOAT16_CAPABILITY = (8, 0)  # Ampere is the first GPU to compute in it.


def configure(xla: bool = True, deterministic: bool = False) -> None:
    """Applies `--xla` and `--deterministic`. Call it before TensorFlow runs any op."""
    share_gpu_memory()
    if not xla:
        os.environ[XLA_VARIABLE] = "0"
    if deterministic:
        tf.config.experimental.enable_op_determinism()


def share_gpu_memory() -> None:
    """Takes a GPU's memory as it is needed, where TensorFlow would take all of it at once."""
    for gpu in tf.config.list_physical_devices("GPU"):
        # A caller who has already used or divided the GPU has made that choice.
        with contextlib.suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)


def describe(tpu: str | None = None) -> str:
    """The devices that work will run on. It starts none of them."""
    if tpu:
        return f"the TPU {tpu}"
    if tpus := tf.config.list_physical_devices("TPU"):
        return f"{len(tpus)} TPU core(s)"
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    names = [detail.get("device_name", "unnamed") for detail in details]
    return f"{len(names)} GPU(s): {', '.join(names)}" if names else "the CPU"


def unused_gpu_warning() -> str | None:
    """A sentence if the driver lists a GPU that TensorFlow does not, and nobody hid it."""
    if tf.config.list_physical_devices("GPU") or not cluster.gpus():
        return None
    return (
        "This host has an NVIDIA GPU that TensorFlow cannot use. Install the gpu extra "
        '(pip install ".[gpu]" in the checkout); TF_CPP_MIN_LOG_LEVEL=0 shows what is missing.'
    )


def refuse_mixed_cuda() -> None:
    """Builds of cuDNN and NCCL for two versions of CUDA overwrite each other's files."""
    names = {
        str(found.name).lower().replace("_", "-") for found in importlib.metadata.distributions()
    }
    for library in ("cudnn", "nccl"):
        builds = sorted(name for name in names if name.startswith(f"nvidia-{library}-cu"))
        if len(builds) > 1:
            raise UserError(
                f"{' and '.join(builds)} are both installed, and overwrite each other's files. In "
                'a new environment, pip install ".[gpu,hub,onnx]" "tensorflow==2.20.*" '
                '"torch<2.11" takes builds of TensorFlow and PyTorch that share CUDA 12.'
            )


def io_options() -> dict[str, str]:
    """For saving and loading a model: a remote TPU's host cannot see this machine's files."""
    jobs = {
        tf.DeviceSpec.from_string(device.name).job for device in tf.config.list_logical_devices()
    }
    return {"experimental_io_device": "/job:localhost"} if jobs > {"localhost"} else {}


@functools.cache  # A process may join a cluster only once.
def get_strategy(name: str = "auto", tpu: str | None = None) -> tf.distribute.Strategy:
    """The strategy of that name. Call this before TensorFlow runs any op."""
    check_choice("strategy", name, STRATEGIES)
    if name == "auto":
        if len(cluster.workers()[0]) > 1:
            name = "multi_worker"
        elif tpu or tf.config.list_physical_devices("TPU"):
            name = "tpu"
        elif len(tf.config.list_physical_devices("GPU")) > 1:
            name = "mirrored"
        else:
            return tf.distribute.get_strategy()
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    if name == "multi_worker":
        if not cluster.workers()[0]:
            raise UserError("--strategy=multi_worker needs the cluster described in TF_CONFIG.")
        return tf.distribute.MultiWorkerMirroredStrategy()
    return _tpu_strategy(tpu)


@contextlib.contextmanager
def explaining_lost_workers() -> Iterator[None]:
    """TensorFlow tells of a worker's end by failing whichever op next waits for it."""
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if len(cluster.workers()[0]) < 2 or not re.search("Collective|/job:", error.message):
            raise
        raise UserError(
            "Another worker has stopped or cannot be reached, and its own output may say why. "
            "Start the same command again on every worker to resume."
        ) from error


def _tpu_strategy(tpu: str | None) -> tf.distribute.Strategy:
    address = tpu or os.environ.get("TPU_NAME")
    if not address and not tf.config.list_physical_devices("TPU"):
        raise UserError(
            "TensorFlow sees no TPU. On a TPU VM it needs the tpu extra, as the plain wheel cannot "
            "drive one; a remote TPU is named with --tpu."
        )
    is_named = address and address != "local" and not address.startswith("grpc://")
    if is_named and not importlib.util.find_spec("googleapiclient"):
        raise UserError(
            f"To look up the TPU {address}, install the tpu extra, or give its grpc:// address."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(address or "local")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the one that writes files."""
    return bool(strategy.extended.should_checkpoint) if is_multi_worker(strategy) else True


def place_among_workers(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """This process's number from 0, and how many there are."""
    if not is_multi_worker(strategy):
        return 0, 1
    resolver = strategy.cluster_resolver
    chiefs, others = (len(resolver.cluster_spec().as_dict().get(job, ())) for job in _JOBS)
    return resolver.task_id + chiefs * (resolver.task_type == "worker"), chiefs + others


def is_multi_worker(strategy: tf.distribute.Strategy) -> bool:
    """Whether the strategy spans several processes."""
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    """Whether the strategy runs on a TPU."""
    return isinstance(strategy, tf.distribute.TPUStrategy)


def span_over_workers(strategy: tf.distribute.Strategy, value: int) -> tuple[int, int]:
    """The least and the greatest `value` among the workers. Each waits here for the others."""
    values = _of_each_replica(strategy, np.int64(value))
    return int(values.min()), int(values.max())


def from_chief(strategy: tf.distribute.Strategy, values: np.ndarray) -> np.ndarray:
    """The chief's array, on every worker. Each gives one of the same shape."""
    return _of_each_replica(strategy, values)[0]


def _of_each_replica(strategy: tf.distribute.Strategy, value: Any) -> np.ndarray:
    if not is_multi_worker(strategy):
        return value[None]
    local = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(value[None])
    )
    return strategy.gather(local, axis=0).numpy()


def barrier(strategy: tf.distribute.Strategy) -> None:
    """Waits until every worker has come this far."""
    span_over_workers(strategy, 0)


def has_accelerator() -> bool:
    """Whether TensorFlow sees a GPU or a TPU."""
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def wants_xla() -> bool:
    """XLA pays on a GPU. On a CPU its convolution gradients are far slower than oneDNN's.

    A TPU needs no request: its strategy compiles all that it runs.
    """
    # XLA has no repeatable form of max pooling's gradient on a GPU, as cuDNN has.
    is_free = allows_xla() and not tf_config.is_op_determinism_enabled()
    return is_free and bool(tf.config.list_logical_devices("GPU"))


@tf.autograph.experimental.do_not_convert
def allows_xla() -> bool:
    """False if the user has switched XLA off."""
    return os.getenv(XLA_VARIABLE) != "0"


def compiled(function: Callable[..., Any]) -> Any:
    """The function under XLA, unless that is off. It fuses elementwise ops, on a CPU too."""
    return _as_graph(function, allows_xla())


@functools.cache
def _as_graph(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    return tf.function(function, jit_compile=xla, autograph=False)


def suits_xla(layers: Iterable[object]) -> bool:
    """Whether none of the layers is known to use an op that XLA lacks."""
    return all(
        getattr(layer, "supports_jit", True) and type(layer).__name__ not in _LAYERS_WITHOUT_XLA
        for layer in layers
    )


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Stops GPUs from rounding float32 products to TF32."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def resolve_precision(precision: str, strategy: tf.distribute.Strategy) -> str:
    """Turns `auto` into bfloat16 where the hardware has it, else into float32."""
    if precision != "auto":
        return precision
    if is_tpu(strategy):
        return "bfloat16"
    if gpus := tf.config.list_physical_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        native = min(d.get("compute_capability", (0, 0)) for d in details) >= _BFLOAT16_CAPABILITY
    else:
        cpuinfo = Path("/proc/cpuinfo")
        features = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
        native = bool(features & {"avx512_bf16", "amx_bf16"})
        native &= os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return "bfloat16" if native else "float32"
